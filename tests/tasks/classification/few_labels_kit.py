"""Small runs with unlabelled texts, on an encoder whose vectors tell the classes apart."""

import numpy as np
from scipy import sparse

import pipetune
from pipetune.tasks.classification.neighbours import TextVectors, unit
from tests import kit

CLASSES = list(kit.WORDS[:3])  # each is the word that its texts are full of
OUTSIDE = kit.WORDS[3]
_FILLERS = kit.WORDS[4:]


def write_encoder(folder):
    """With weights this small, a text's vector is about the mean of its words' embeddings."""
    return kit.as_sentence_encoder(kit.write_small_bert(folder, stddev=0.02))


def rows_about(words, count, seed):
    random = np.random.RandomState(seed)
    rows = []
    for index in range(count):
        word = words[index % len(words)]
        text = " ".join(random.permutation([*[word] * 5, *random.choice(_FILLERS, 4)]))
        rows.append({"id": f"r{seed}-{index}", "text": text, "label": word})
    return rows


def without_labels(rows, **more):
    return [{"id": row["id"], "text": row["text"], **more} for row in rows]


def wordless(vectors):
    """Returns texts that have these vectors, and share no word."""
    return TextVectors(unit(vectors), sparse.csr_matrix((len(vectors), 1), dtype=np.float32))


def train(model, folder, options=None, **data):
    """Lists of rows among `data` are written to files beside the run's folder."""
    for name, value in data.items():
        if name.endswith("_file") and isinstance(value, list) and isinstance(value[0], dict):
            data[name] = kit.write_rows(folder.parent / f"{folder.name}_{name}.csv", value)
    return pipetune.train({"model": model, "backend": "cpu", "run_dir": folder, "data": data, **(options or {})})
