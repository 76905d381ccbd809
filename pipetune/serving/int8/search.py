"""Finds an int8 export that answers as its source does, by keeping more and more of the matrices in float32."""

from __future__ import annotations

import contextlib
import logging
import math
import sys
from typing import Any, Callable, Collection, Iterator, Sequence

from pipetune.data_utils.batching.batches import MicroBatch
from pipetune.serving.int8.changes import Change, VectorChange, change_between
from pipetune.serving.int8.samples import Sample
from pipetune.serving.int8.sensitivity import BatchRecorder, layer_matrices, most_sensitive_first
from pipetune.serving.model import Model
from pipetune.utilities import terminal
from pipetune.utilities.errors import UserError

log = logging.getLogger(__name__)

_FLOAT_SHARES = 1 / 8, 1 / 4, 1 / 2, 3 / 4  # of the matrices. Beyond these, int8 would gain next to nothing


def _float_choices(source: Model, batches: Sequence[MicroBatch]) -> Iterator[list[str]]:
    """Yields the matrices to keep in float32. Most models need none, and then nothing is measured."""
    yield []
    ranked = most_sensitive_first(source.inference.workload.blocks, source.inference.weights(), batches)
    for share in _FLOAT_SHARES:
        yield ranked[: math.ceil(share * len(ranked))]


def _changes(exported: Model, sample: Sample, expected: Sequence[dict[str, Any]]) -> dict[str, Change | VectorChange]:
    """Returns the change under each runtime, up to the first that is too large."""
    changes = {}
    for name, start in exported.runtimes().items():
        with terminal.logging_to(sys.stderr, "ERROR"), contextlib.closing(start()) as engine:
            changes[name] = change_between(expected, sample.predict(exported, engine))
        if not changes[name].is_tolerable:
            break
    return changes


def write_int8(source: Model, sample: Sample, write: Callable[[Collection[str]], Model]) -> tuple[Model, list[str]]:
    """Returns the export and the lines of its report. `write` stores the named weights in int8, and opens that."""
    blocks = source.inference.workload.blocks
    matrices = layer_matrices(blocks)
    large = {*matrices, blocks[0].parameters["word"].name}
    with terminal.logging_to(sys.stderr, "ERROR"), contextlib.closing(source.start()) as engine:
        recorder = BatchRecorder(engine)
        expected = sample.predict(source, recorder)
    batches = recorder.batches
    del engine, recorder  # which hold the source's weights
    for in_float in _float_choices(source, batches):
        exported = write(large - set(in_float))
        changes = _changes(exported, sample, expected)
        lines = [f"{change} under {name}" for name, change in changes.items()]
        kept = f"{len(in_float)} of {len(matrices)} matrices in float32"
        if all(change.is_tolerable for change in changes.values()):
            return exported, [f"On {sample.name} ({len(expected):,}), with {kept}:", *(f"  {line}" for line in lines)]
        log.info("With %s, %s", kept, lines[-1])
    raise UserError(
        f"--int8 changes this model's answers on {sample.name}, so nothing was written. Even with {kept}, {lines[-1]}; "
        f"the limit is {[*changes.values()][-1].limits}. Export it without --int8."
    )
