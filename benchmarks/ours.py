"""pipetune's side of the measurements that its command does not report."""

from __future__ import annotations

import contextlib
import json
import time
from pathlib import Path
from typing import Any, Iterator, Mapping

from safetensors.numpy import save_file

import pipetune
from benchmarks.harness import Figures
from pipetune.backends.engine import WEIGHTS
from pipetune.data_utils.tokens.tokenizer import Tokenizer
from pipetune.run.setup import Setup, set_up
from pipetune.utilities.model_source import ModelSource


@contextlib.contextmanager
def _started(options: Mapping[str, Any]) -> Iterator[tuple[Setup, Any]]:
    setup = set_up(pipetune.load_options(**options))
    with contextlib.closing(setup.start_engine()) as engine:
        engine.assign(WEIGHTS, setup.task.initial_weights())
        yield setup, engine


def predict(options: Mapping[str, Any]) -> Figures:
    """Rows a second of the validation file, tokenising included, after a warm-up on the test file."""
    records = map(json.loads, Path(options["data.validation_file"]).read_text().splitlines())
    texts = [cell for record in records for cell in record.values() if isinstance(cell, str)]
    tokenizer = Tokenizer(ModelSource(options["model"]))
    with _started({**options, "do_training": False}) as (setup, engine):
        setup.task.evaluate("test", engine)
        started = time.perf_counter()
        tokenizer.encode(texts)  # the set-up has done this already, off the clock
        rows = setup.task.evaluate("validation", engine).rows
        return {"rate": rows / (time.perf_counter() - started)}


def make_updates(options: Mapping[str, Any], count: int) -> Figures:
    """Without the checkpoint and the export, so that the process's peak memory is that of the updates."""
    with _started(options) as (setup, engine):
        engine.fit(setup.feed, 0, count, lambda reports: False)
    return {}


def save_gradients(options: Mapping[str, Any], paths: Mapping[str, str]) -> Figures:
    """Those of the first update, to a file for each precision."""
    for precision, path in paths.items():
        with _started({**options, "precision": precision}) as (setup, engine):
            micro_batches = setup.feed.micro_batches(0, range(setup.plan.batching.replicas))
            save_file(engine.gradients(micro_batches).by_weight, path)
    return {}
