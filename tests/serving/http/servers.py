"""Small models of each task, and real servers for them on loopback."""

import contextlib
import http.client
import json
import queue
import socket
import threading
import time

import httpx
import numpy as np
from prometheus_client.parser import text_string_to_metric_families
from safetensors.numpy import save_file

from pipetune.backends.cpu.inference import CpuInference
from pipetune.model import token_heads
from pipetune.model.blocks import parameters_of
from pipetune.model.families import read_encoder_config
from pipetune.options.serving import ServeOptions
from pipetune.serving.http.server import running
from pipetune.utilities.model_source import SETTINGS_KEY
from tests import kit

PATIENCE = 60  # seconds, after which a test that waits has failed
TEXTS = [row["text"] for row in kit.made_up_rows(40, seed=4)]
COLOURS = ["red", "green", "blue"]
THRESHOLDS = {"red": 0.02, "green": 0.5, "blue": 0.98}


def _write_classifier(folder, names, settings=None, **config):
    config.update({"architectures": ["BertForSequenceClassification"], "id2label": dict(enumerate(names))})
    return kit.write_small_bert(folder, outputs=len(names), **config, **{SETTINGS_KEY: settings or {}})


def _write_token_model(folder, purpose, make_blocks, **config):
    kit.write_small_bert(folder, architectures=[f"BertFor{purpose}"], **config)
    random = np.random.RandomState(0)
    parameters = parameters_of(make_blocks(read_encoder_config(kit.SMALL_BERT, "small")))
    tensors = {
        p.name: (0.3 * random.randn(*p.shape) + (p.kind == "norm_weight")).astype(np.float32) for p in parameters
    }
    save_file(tensors, str(folder / "model.safetensors"), metadata={"format": "pt"})
    return str(folder)


def _write_embedder(folder):
    """As Sentence Transformers saves one that has prompts, and does not normalise."""
    kit.write_small_bert(folder)
    modules = [("", "Transformer"), ("1_Pooling", "Pooling")]
    files = {
        "modules.json": [
            {"idx": index, "name": str(index), "path": path, "type": f"sentence_transformers.models.{kind}"}
            for index, (path, kind) in enumerate(modules)
        ],
        "config_sentence_transformers.json": {"prompts": {"query": "sings ", "document": "the paper "}},
    }
    for name, content in files.items():
        (folder / name).write_text(json.dumps(content))
    return kit.as_sentence_encoder(folder)


def write_models(folder):
    """Returns the folder of each kind of model."""
    tags = dict(enumerate(["O", "B-colour", "I-colour", "B-place", "I-place"]))
    return {
        "classifier": _write_classifier(folder / "classifier", COLOURS, {"temperature": 2.0}),
        "single texts": _write_classifier(folder / "single", COLOURS, {"text_count": 1, "long_texts": "windows"}),
        "multi-label": _write_classifier(
            folder / "multi", COLOURS, {"thresholds": THRESHOLDS}, problem_type="multi_label_classification"
        ),
        "regression": _write_classifier(folder / "regression", ["stars"], {"text_count": 1}),
        "cross-encoder": _write_classifier(folder / "cross", ["LABEL_0"]),
        "ranker": _write_classifier(
            folder / "ranker", ["relevance"], {"ranker": "vanilla_bert", "max_query_length": 8}
        ),
        "tagger": _write_token_model(
            folder / "tagger", "TokenClassification", lambda config: token_heads.tagger_blocks(config, 5), id2label=tags
        ),
        "question answering": _write_token_model(folder / "qa", "QuestionAnswering", token_heads.answer_blocks),
        "embedder": _write_embedder(folder / "embedder"),
        "entailment": _write_classifier(folder / "entailment", ["contradiction", "entailment", "neutral"]),
        "t5": kit.write_small_t5(folder / "t5", flan=False),
    }


def load_options(model):
    """Returns what keeps a random model quick."""
    return {"threads": 2, "max_target_length": 6} if model.endswith("t5") else {"threads": 2}


@contextlib.contextmanager
def served(model, **options):
    """Gives a client of a server that listens on a free port of 127.0.0.1."""
    checked = ServeOptions(model=model, port=0, **{**load_options(model), **options})
    with running(checked) as server, httpx.Client(base_url=server.url, timeout=PATIENCE, trust_env=False) as client:
        yield client


def answer(client, path, **body):
    response = client.post(path, json=body)
    assert response.status_code == 200, response.text
    return response.json()


def metric(client, name, **labels):
    families = text_string_to_metric_families(client.get("/metrics").text)
    samples = [sample for family in families for sample in family.samples]
    return sum(sample.value for sample in samples if sample.name == name and labels.items() <= sample.labels.items())


def wait_until(condition):
    deadline = time.monotonic() + PATIENCE
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.01)


def connect(client):
    return socket.create_connection(("127.0.0.1", client.base_url.port), PATIENCE)


def begin_request(client, inputs, unsent_bytes=0):
    """Sends a request to /predict, or its start, and returns the connection and the rest."""
    body = json.dumps({"inputs": inputs}).encode()
    request = b"POST /predict HTTP/1.1\r\nHost: test\r\nContent-Length: %d\r\n\r\n%s" % (len(body), body)
    end = len(request) - unsent_bytes
    connection = connect(client)
    connection.sendall(request[:end])
    return connection, request[end:]


def reply_on(connection):
    """Returns the status and the JSON of the reply that comes on a connection."""
    with http.client.HTTPResponse(connection) as response:
        response.begin()
        return response.status, json.loads(response.read())


class Gate:
    """Once it is shut, holds each turn at the engine until the test lets it pass."""

    def __init__(self, monkeypatch):
        self.turns = queue.SimpleQueue()  # the micro-batches of each turn, as it reaches the gate
        self._passes = threading.Semaphore(0)
        self._is_shut = False
        predict = CpuInference.predict

        def gated(engine, batches):
            batches = list(batches)
            self.turns.put(batches)
            if self._is_shut:
                assert self._passes.acquire(timeout=PATIENCE)
            return predict(engine, batches)

        monkeypatch.setattr(CpuInference, "predict", gated)

    def shut(self):
        self.past_turns()
        self._is_shut = True

    def next_turn(self):
        return self.turns.get(timeout=PATIENCE)

    def past_turns(self):
        return [self.turns.get() for _ in range(self.turns.qsize())]

    def pass_one(self):
        self._passes.release()

    def open(self):
        self._is_shut = False
        self._passes.release()
