"""`/embed` gives the vectors of `Predictor`."""

import random
from concurrent.futures import ThreadPoolExecutor

import numpy as np

import pipetune
from tests import kit
from tests.serving.http.servers import TEXTS, answer, served

LONG_TEXT = " ".join(kit.WORDS * 400)


def test_a_mix_of_callers_get_the_vectors_of_the_predictor(models):
    chance = random.Random(0)
    texts = [*TEXTS, LONG_TEXT, "", "  Cafe\u0301 \U0001f600 red "]
    bodies = [
        {
            "inputs": chance.choices(texts, k=chance.choice([1, 1, 2, 9])),
            "prompt_name": chance.choice([None, "query", "document"]),
            "normalize": chance.random() < 0.5,
            "dimensions": chance.choice([None, 5]),
        }
        for _ in range(40)
    ]
    with served(models["embedder"], max_batch_tokens=100) as client, ThreadPoolExecutor(8) as callers:
        replies = list(callers.map(lambda body: answer(client, "/embed", **body), bodies))
    with pipetune.load(models["embedder"]) as predictor:
        for body, reply in zip(bodies, replies, strict=True):
            expected = predictor.embed(body["inputs"], body["prompt_name"])[:, : body["dimensions"]]
            if body["normalize"]:
                expected = expected / np.linalg.norm(expected, axis=1, keepdims=True)
            np.testing.assert_allclose(reply, expected, atol=1e-5)


def test_an_embedder_tells_of_cuts_and_refuses_what_it_cannot_do(models):
    with served(models["embedder"]) as client:
        assert client.get("/info").json()["model_type"] == {"embedding": {"pooling": "mean", "dimensions": 16}}
        cut = client.post("/v1/embeddings", json={"input": ["red", LONG_TEXT]})
        assert cut.headers["X-Truncated-Inputs"] == "1"
        assert cut.json()["usage"]["prompt_tokens"] == 3 + 32
        assert client.post("/embed", json={"inputs": LONG_TEXT, "truncate": False}).status_code == 422
        assert "more than the 16" in client.post("/embed", json={"inputs": "red", "dimensions": 17}).json()["error"]
        assert "serves POST /embed" in client.post("/predict", json={"inputs": "red"}).json()["error"]
