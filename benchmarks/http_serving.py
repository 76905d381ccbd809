"""`pipetune serve` against FastAPI over ONNX Runtime and against Infinity, with one SST-2 sentence a request."""

from __future__ import annotations

import argparse
import asyncio
import contextlib
import statistics
import sys
import time
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any, Callable, NamedTuple, Sequence

import numpy as np

import pipetune
from benchmarks import http_load
from benchmarks.harness import (
    CORES,
    MINILM,
    ROOT,
    SEED,
    Figures,
    absolute,
    in_turn,
    positive,
    print_table,
    run_job,
    run_python,
    say,
    with_range,
)
from benchmarks.samples import Rows
from benchmarks.serving_peers import FLOAT32, INT8

MODELS = {"distilbert": "distilbert/distilbert-base-uncased-finetuned-sst-2-english", "minilm": MINILM}
OURS = "pipetune"
CALLERS = 32
_CHECKED_TEXTS = 8
_LEAST_COSINE = 0.9  # between a server's outputs and `Predictor`'s. ONNX Runtime's int8 is this far from ours
_LONE_BLOCK = 10  # texts that one side takes before the other has its turn
# Each is (texts in a batch, workers). The first is plain dynamic batching, and the others pad less.
_PEER_SETTINGS = [(CALLERS, 1), (4, CORES), (8, CORES)]


class Contestant(NamedTuple):
    """How to start a server, to ask it about a text, and to read its probabilities or its embedding."""

    command: list[str]
    request: Callable[[str], bytes]
    outputs: Callable[[Any], list[float]]
    folder: Path = ROOT  # to start it in


def _by_label(labels: Sequence[dict[str, Any]]) -> list[float]:
    return [label["score"] for label in sorted(labels, key=lambda label: label["label"])]


def sentences(glue: str | None) -> list[str]:
    """Returns SST-2's validation sentences, in a seeded random order."""
    texts = [record["sentence1"] for record in Rows.of_glue("sst2", "validation", glue, MODELS["distilbert"]).records]
    return [texts[index] for index in np.random.RandomState(SEED).permutation(len(texts))]


@dataclass(frozen=True)
class Case:
    """A model in one precision. Its exports are made on first use, and kept in `folder`."""

    name: str
    precision: str
    folder: Path

    @property
    def embeds(self) -> bool:
        return self.name == "minilm"

    def model(self) -> str:
        if self.precision == FLOAT32:
            return MODELS[self.name]
        exported = self.folder / f"{self.name}-pipetune-int8"
        if not exported.exists():
            run_python("-m", "pipetune", "export", "--model", MODELS[self.name], "--output", str(exported), "--int8")
        return str(exported)

    def graph_folder(self) -> str:
        folder = self.folder / f"{self.name}-fused"
        if not (folder / INT8 / "model.onnx").exists():
            run_job("http_peer", "convert", model=MODELS[self.name], folder=str(folder), embeds=self.embeds)
        return str(folder / self.precision)

    def outputs(self, predictor: Any, texts: Sequence[str]) -> np.ndarray:
        """Returns `Predictor`'s embeddings, or its probabilities in the order of the labels' names."""
        if self.embeds:
            return predictor.embed(texts)
        return np.array([[row["prob_NEGATIVE"], row["prob_POSITIVE"]] for row in predictor.predict(texts)])

    def ours(self) -> Contestant:
        command = [sys.executable, "-m", "pipetune", "serve", "--model", self.model()]
        if self.embeds:
            return Contestant(command, lambda text: http_load.post("/embed", {"inputs": text}), lambda reply: reply[0])
        return Contestant(command, lambda text: http_load.post("/predict", {"inputs": text}), _by_label)

    def fastapi(self, batch: int, workers: int) -> Contestant:
        settings = ["--batch", str(batch), "--workers", str(workers)]
        command = [sys.executable, "-m", "benchmarks.http_peer", self.graph_folder(), *settings]
        return Contestant(command, lambda text: http_load.post("/predict", {"inputs": text}), list)

    def infinity(self, program: Path) -> Contestant:
        """Its ONNX Runtime engine, on the same fused graph. It finds a local graph only in its working folder."""
        folder = Path(self.graph_folder())
        command = [str(program), "v2", "--model-id", ".", "--engine", "optimum", "--device", "cpu"]
        command += ["--onnx-disable-optimize", "--no-model-warmup", "--pooling-method", "mean"]
        command += ["--batch-size", "8", "--served-model-name", "model", "--log-level", "warning"]
        if self.embeds:
            return Contestant(
                command,
                lambda text: http_load.post("/embeddings", {"input": [text]}),
                lambda reply: reply["data"][0]["embedding"],
                folder,
            )
        return Contestant(
            command,
            lambda text: http_load.post("/classify", {"input": [text]}),
            lambda reply: _by_label(reply["data"][0]),
            folder,
        )


def _check_outputs(name: str, contestant: Contestant, port: int, texts: Sequence[str], expected: np.ndarray) -> None:
    replies = asyncio.run(http_load.in_sequence(port, [contestant.request(text) for text in texts]))
    outputs = np.array([contestant.outputs(reply) for _, reply in replies])
    cosines = (outputs * expected).sum(1) / np.linalg.norm(outputs, axis=1) / np.linalg.norm(expected, axis=1)
    if not cosines.mean() >= _LEAST_COSINE:
        raise SystemExit(f"The outputs of {name} are not the model's: their mean cosine is {cosines.mean():.3f}")


def _lone_caller(case: Case, predictor: Any, port: int, texts: Sequence[str]) -> list[str]:
    """Returns the median ms of `Predictor`, of the server, and of their difference on the same text."""
    request = case.ours().request
    direct = []
    served = []
    for start in range(0, len(texts), _LONE_BLOCK):
        block = texts[start : start + _LONE_BLOCK]
        for text in block:
            started = time.perf_counter()
            case.outputs(predictor, [text])
            direct.append(time.perf_counter() - started)
        served += [seconds for seconds, _ in asyncio.run(http_load.in_sequence(port, list(map(request, block))))]
    return [f"{1000 * statistics.median(seconds):.2f}" for seconds in (direct, served, np.subtract(served, direct))]


def _under_load(port: int, requests: Sequence[bytes], seconds: float) -> Figures:
    return asyncio.run(http_load.closed_loop(port, requests, CALLERS, seconds))


def _compare(case: Case, texts: Sequence[str], arguments: argparse.Namespace) -> None:
    contestants = {OURS: case.ours()}
    for batch, workers in _PEER_SETTINGS:
        contestants[f"FastAPI, {workers} x {batch} texts"] = case.fastapi(batch, workers)
    if arguments.infinity:
        contestants["Infinity"] = case.infinity(arguments.infinity)
    with contextlib.ExitStack() as stack:
        predictor = stack.enter_context(pipetune.load(case.model(), logging="ERROR"))
        expected = case.outputs(predictor, texts[:_CHECKED_TEXTS])
        ports = {}
        turns = {}
        for name, contestant in contestants.items():
            say(f"Starting {name}")
            ports[name], _ = stack.enter_context(http_load.server(contestant.command, contestant.folder))
            _check_outputs(name, contestant, ports[name], texts[:_CHECKED_TEXTS], expected)
            turns[name] = partial(_under_load, ports[name], list(map(contestant.request, texts)), arguments.seconds)
        lone = _lone_caller(case, predictor, ports[OURS], texts[: arguments.lone_texts])
        peers = [name for name in turns if name != OURS]
        figures = in_turn(turns, arguments.repeats, peers)
    rows = [
        [name, with_range(own, "rate"), with_range(own, "p99", 0), f"{figures[OURS]['rate'] / own['rate']:.2f}x"]
        for name, own in figures.items()
    ]
    title = f"{case.name}, {case.precision}"
    print_table(f"{title}, {CALLERS} callers", ["Server", "Requests a second", "99th percentile, ms", "Our lead"], rows)
    print_table(f"{title}, one caller, median ms", ["Predictor", "pipetune serve", "Difference"], [lone])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--folder", type=absolute, required=True, help="Where the exported models are kept.")
    parser.add_argument("--glue", help="A folder with GLUE's files. Unset: download them.")
    parser.add_argument("--infinity", type=absolute, help="The infinity_emb program, in an environment of its own.")
    parser.add_argument("--models", nargs="+", choices=list(MODELS), default=list(MODELS))
    parser.add_argument("--precisions", nargs="+", choices=[FLOAT32, INT8], default=[FLOAT32, INT8])
    parser.add_argument("--seconds", type=float, default=4, help="Of each turn.")
    parser.add_argument("--repeats", type=positive, default=3)
    parser.add_argument("--lone-texts", type=positive, default=100)
    arguments = parser.parse_args()
    arguments.folder.mkdir(parents=True, exist_ok=True)
    texts = sentences(arguments.glue)
    for name in arguments.models:
        for precision in arguments.precisions:
            _compare(Case(name, precision, arguments.folder), texts, arguments)


if __name__ == "__main__":
    main()
