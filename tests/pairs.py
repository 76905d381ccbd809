"""Made-up pairs, and small embedders. It runs on Python 3.8 and needs no PyTorch."""

import json
from pathlib import Path

import numpy as np

from tests.kit import WORDS, write_rows, write_small_bert


def made_up_pairs(count, seed, negatives=0, scored=False):
    """A query has the first words of its passage. No text is there twice."""
    random = np.random.RandomState(seed)
    texts = {}
    while len(texts) < count * (1 + negatives):
        words = random.choice(WORDS, random.randint(6, 20))
        texts.setdefault(" ".join(words[:4]), " ".join(words))
    passages = list(texts.values())
    rows = []
    for index, query in enumerate(list(texts)[:count]):
        row = {"id": f"r{seed}-{index}", "query": query, "passage": passages[index]}
        row.update({f"negative_{n + 1}": passages[count * (n + 1) + index] for n in range(negatives)})
        if scored:
            row["score"] = round(random.randint(0, 11) * 0.45, 2)
        rows.append(row)
    return rows


def embedding(folder, training_rows=21, **kind):
    """The options of an embedder on made-up pairs."""
    folder.mkdir(exist_ok=True)
    changes = {"task": "embedding"}
    for seed, (split, count) in enumerate([("train", training_rows), ("validation", 13)]):
        changes[f"data.{split}_file"] = write_rows(folder / f"{split}.csv", made_up_pairs(count, seed, **kind))
    return changes


def write_small_embedder(folder, **config):
    """A small BERT with the files that Sentence Transformers 2 wrote for all-MiniLM-L6-v2, and a limit of 16 tokens."""
    write_small_bert(folder, **config)
    kinds = {"": "Transformer", "1_Pooling": "Pooling", "2_Normalize": "Normalize"}
    modules = [
        {"idx": index, "name": str(index), "path": path, "type": f"sentence_transformers.models.{kind}"}
        for index, (path, kind) in enumerate(kinds.items())
    ]
    Path(folder, "1_Pooling").mkdir()
    files = {
        "modules.json": modules,
        "1_Pooling/config.json": {"word_embedding_dimension": 16, "pooling_mode_mean_tokens": True},
        "sentence_bert_config.json": {"max_seq_length": 16, "do_lower_case": False},
    }
    for name, content in files.items():
        Path(folder, name).write_text(json.dumps(content))
    return str(folder)
