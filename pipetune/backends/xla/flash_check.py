"""Tries flash attention on the card before a run relies on it. No test can, since cuDNN needs a card to compile."""

from __future__ import annotations

import logging
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any, NamedTuple

import jax
import numpy as np

from pipetune.backends.xla import flash
from pipetune.backends.xla.launcher import compiler_options
from pipetune.backends.xla.ops import JaxOps
from pipetune.backends.xla.plan import XlaPlan
from pipetune.model.attention import AttentionConfig
from pipetune.model.blocks import DTYPES, run_blocks
from pipetune.model.ops import Array

log = logging.getLogger(__name__)

_MOST_ERROR = 0.03  # relative, in norm. Rounding to bfloat16 gives about 0.005, and a wrong mask about 1
_SEGMENT_ENDS = (0.01, 0.3, 0.35, 0.9)  # as shares of the trial's row; padding follows the last


class Trial(NamedTuple):
    """A call of flash attention that the run makes."""

    how: AttentionConfig
    length: int
    width: int


@dataclass(frozen=True)
class _RecordingOps(JaxOps):
    """Notes the calls that flash attention would take."""

    trials: list[Trial] = field(default_factory=list, compare=False)

    def _flash(self, queries: Array, keys: Array, values: Array, segments: Array, how: AttentionConfig) -> Array:
        self.trials.append(Trial(how, segments.shape[1], queries.shape[1]))
        return queries


def trials_for(plan: XlaPlan, inputs: dict[str, np.ndarray]) -> list[Trial]:
    """Returns the distinct calls in a forward pass over a micro-batch. It traces the model, and computes nothing."""
    ops = _RecordingOps(flash_attention="xla")
    dtype = DTYPES[plan.precision][1]

    def call(block: Any, arrays: list[Array]) -> list[Array]:
        weights = {role: jax.ShapeDtypeStruct(p.shape, np.float32) for role, p in block.parameters.items()}
        return jax.eval_shape(lambda *given: block.apply(ops, *given, dtype, training=False), weights, arrays)

    run_blocks(plan.blocks, inputs, call)
    return list(dict.fromkeys(ops.trials))


def _error(trial: Trial, ops: JaxOps, dtype: str, device: Any) -> float:
    """Returns the largest relative error among the outputs of prediction and training, and the three gradients."""
    random = np.random.default_rng(0)
    arrays = [random.standard_normal((trial.length, trial.width), np.float32) for _ in range(4)]
    ends = np.array(_SEGMENT_ENDS) * trial.length
    numbers = 1 + np.searchsorted(ends, np.arange(trial.length)).astype(np.int32)
    segments = np.where(numbers > len(ends), 0, numbers)[None]

    def results(ops: JaxOps, arrays: list[Array], segments: Array) -> list[Array]:
        *inputs, upstream = (array.astype(dtype) for array in arrays)
        attend = partial(ops.attend, segments=segments, key_segments=segments, how=trial.how)
        in_prediction = attend(*inputs)  # cuDNN builds another kernel where no gradient is asked for
        in_training, pullback = jax.vjp(attend, *inputs)
        return [array.astype(np.float32) for array in (in_prediction, in_training, *pullback(upstream))]

    @partial(jax.jit, compiler_options=compiler_options(device.platform))
    def errors(arrays: list[Array], segments: Array) -> list[Array]:
        found = results(ops, arrays, segments)
        expected = results(replace(ops, flash_attention=None), arrays, segments)
        return [ops.norm(one - other) / ops.norm(other) for one, other in zip(found, expected)]

    return float(np.max(errors(*jax.device_put((arrays, segments), device))))


def objection(trials: list[Trial], dtype: str, device: Any, using: flash.Implementation) -> str | None:
    """Returns why flash attention cannot be trusted on this device, or None if it agrees with plain attention."""
    for trial in trials:
        try:
            error = _error(trial, JaxOps(is_mixed=True, flash_attention=using), dtype, device)
        except Exception as failure:  # JAX, XLA and cuDNN each refuse in their own way
            log.debug("Flash attention failed", exc_info=True)
            first_line = str(failure).strip().partition("\n")[0]
            return f"it failed with {type(failure).__name__}: {first_line}"
        if not error <= _MOST_ERROR:
            return f"it differs from plain attention by {error:.0%}"
    return None
