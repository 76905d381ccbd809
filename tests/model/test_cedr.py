"""The rankers against their formulas."""

import itertools
from dataclasses import replace

import numpy as np
import pytest
import torch
import transformers

from pipetune.data_utils.batching.packing import Shape
from tests import kit

CEDR = ("cedr_knrm", "cedr_pacrr", "cedr_drmm")


def cedr_in_numpy(ranker, weights, encoder, query, document):
    """One candidate, with no padding anywhere. Queries have at most 4 tokens, and chunks at most 18 - 4 - 3."""
    chunk_size = -(-len(document) // max(1, -(-len(document) // 11))) or 1
    states = []
    for start in range(0, len(document) or 1, chunk_size):
        chunk = document[start : start + chunk_size]
        ids, types = [2, *query, 3, *chunk, 3], [0] * (len(query) + 2) + [1] * (len(chunk) + 1)
        output = encoder(torch.tensor([ids]), token_type_ids=torch.tensor([types]), output_hidden_states=True)
        states.append(torch.cat(output.hidden_states).detach().double().numpy())
    q, d = states[0][:, 1 : 1 + len(query)], np.concatenate([own[:, len(query) + 2 : -1] for own in states], 1)
    c = np.mean([own[-1, 0] for own in states], 0)
    q, d = (x / (np.linalg.norm(x, axis=2, keepdims=True) + 1e-9) for x in (q, d))
    similarity = np.einsum("liw,ljw->lij", q, d)

    def layer(name, x):
        return weights[f"{ranker}.{name}.weight"] @ x + weights[f"{ranker}.{name}.bias"]

    if ranker == "cedr_knrm":
        kernels = zip([*np.linspace(-0.9, 0.9, 10), 1], [0.1] * 10 + [0.001])
        features = [np.log(1e-6 + np.exp(-((similarity - mu) ** 2) / (2 * s**2)).sum(2)).sum(1) for mu, s in kernels]
        return layer("score", np.concatenate([*features, c]))[0]
    if ranker == "cedr_drmm":
        bins = np.floor(10 * (similarity + 1.000001) / 2)
        rows = [np.concatenate([np.log((bins[:, i] == b).sum(1) + 1e-5) for b in range(11)]) for i in range(len(query))]
        return sum(layer("score", np.maximum(layer("first", np.concatenate([row, c])), 0))[0] for row in rows)
    features = np.zeros((4, 3, 2))
    for n in (1, 2, 3):
        padded, filters = np.pad(similarity, [(0, 0), (0, n - 1), (0, n - 1)]), weights[f"{ranker}.ngram_{n}.weight"]
        for i in range(len(query)):
            windows = [padded[:, i : i + n, j : j + n] for j in range(len(document))]
            found = [((filters * own).sum((1, 2, 3)) + weights[f"{ranker}.ngram_{n}.bias"]).max() for own in windows]
            features[i, n - 1] = sorted([*found, 0, 0], reverse=True)[:2]
    hidden = np.maximum(layer("first", np.concatenate([features.ravel(), c])), 0)
    return layer("score", np.maximum(layer("second", hidden), 0))[0]


@pytest.mark.slow
@pytest.mark.parametrize("ranker", ["vanilla_bert", *CEDR])
def test_scores_follow_the_formula_whatever_shares_the_batch(options, model, tmp_path, ranker):
    with kit.started(options(**kit.ranking(tmp_path, ranker))) as (setup, engine):
        weights, random = kit.snapshot(engine), np.random.RandomState(1)
        for name in weights:  # a new head's biases are zero, which would hide them
            weights[name] += random.rand(*weights[name].shape) * (name.startswith(ranker) and name.endswith("bias")) / 4
        engine.assign("weights", weights.items())
        free = setup.plan.batching
        layouts = free, replace(free, packing=False), replace(free, shape=Shape(rows=5, length=32, slots=3))
        found = []
        for batching in layouts:
            engine.batching = batching
            found.append(setup.task.evaluate("validation", engine).outputs)

    encoder = transformers.BertModel.from_pretrained(model).eval()
    texts = dict(line.split("\t")[1:] for line in (tmp_path / "datafiles").read_text().split("\n")[:-1])
    ids = {name: [kit.VOCABULARY.index(word) for word in text.split()] for name, text in texts.items()}
    for query, document in itertools.product(("q6", "q8"), found[0]["q6"]):
        own_query, own_document = ids[query][:4], ids[document][:26]
        if ranker in CEDR:
            expected = cedr_in_numpy(ranker, weights, encoder, own_query, own_document)
        else:
            count = max(1, -(-len(own_document) // (15 - len(own_query))))
            size, pooled = -(-len(own_document) // count), []
            for chunk in (own_document[index * size : (index + 1) * size] for index in range(count)):
                types = torch.tensor([[0] * (len(own_query) + 2) + [1] * (len(chunk) + 1)])
                pooled.append(
                    encoder(torch.tensor([[2, *own_query, 3, *chunk, 3]]), token_type_ids=types).pooler_output
                )
            expected = weights["classifier.weight"][0] @ torch.cat(pooled).mean(0).detach().numpy()
        assert [scores[query][document] for scores in found] == pytest.approx([expected] * 3, abs=2e-4)
