"""Runs an `EncoderBlock` by the fused passes, in place of its traced programs. The Keras layer is the reference."""

from __future__ import annotations

from typing import Any, NamedTuple, Sequence

import numpy as np
import tensorflow as tf

from pipetune.backends.cpu.arrays import aligned, as_tensor
from pipetune.backends.cpu.devices import on_device
from pipetune.backends.cpu.fused import attention, passes, rowwise
from pipetune.backends.cpu.fused.products import multiply, useful_threads
from pipetune.backends.cpu.fused.scalars import dropout_masks
from pipetune.backends.cpu.gradients import Addend
from pipetune.model.block import SEEDS_PER_BLOCK, Block

_MATRICES = [f"{role}_weight" for role in passes.DENSE_ROLES]
_VECTORS = [f"{role}_bias" for role in passes.DENSE_ROLES]
_VECTORS += [f"{role}_{part}" for role in passes.NORM_ROLES for part in ("weight", "bias")]


def _empty(*shape: int) -> np.ndarray:
    """Aligned, or each vector of a product's result would straddle two cache lines."""
    return aligned(shape)


class _MatrixGradient(Addend):
    def __init__(self, upstream: np.ndarray, x: np.ndarray, threads: int) -> None:
        self._upstream, self._x, self._threads = upstream, x, threads
        self.shape = upstream.shape[1], x.shape[1]

    def add_to(self, total: np.ndarray, *, overwrite: bool) -> None:
        multiply(self._upstream, True, self._x, False, not overwrite, total, self._threads)


class _Saved(NamedTuple):
    hidden: tf.Tensor
    x: np.ndarray  # the tokens that are computed
    picked: np.ndarray | None  # their places, unless they are all
    kept: passes.Activations
    shared: tuple[Any, ...]  # the last arguments of both passes
    threads: int


class FusedEncoder:
    """Has the interface of `BlockPrograms`. The gradient of a matrix is an `Addend`."""

    def __init__(self, block: Block, threads: int) -> None:
        parameters = block.spec.parameters
        self._trainable = [role for role, parameter in parameters.items() if parameter.trainable]
        # A frozen bias is zero or has no effect.
        self._frozen = {role: np.zeros(p.shape, np.float32) for role, p in parameters.items() if not p.trainable}
        self._vector_sizes = [parameters[role].size for role in _VECTORS]
        self._spec, self._threads = block.settings, threads

    def prepare_training(self) -> None:
        pass

    def prepare_inference(self) -> None:
        pass

    def sparse_among(self, trainable: Sequence[str]) -> set[str]:
        return set()

    def _activations(self, computed: int, tokens: int, *, training: bool) -> passes.Activations:
        width, inner = self._spec.width, self._spec.inner_width
        return passes.Activations(
            **{
                name: _empty(computed, width) for name in ("queries", "attended", "first_units", "normed", "last_units")
            },
            keys=_empty(tokens, width),
            values=_empty(tokens, width),
            inner=_empty(computed, inner),
            slopes=_empty(computed if training else 0, inner),
            inverses=_empty(2, computed),
        )

    def _run(self, arguments: Sequence[tf.Tensor], *, training: bool) -> tuple[list[tf.Tensor], _Saved]:
        spec, weights = self._spec, {**self._frozen, **dict(zip(self._trainable, map(np.asarray, arguments)))}
        hidden, *others = arguments[len(weights) :]
        segments, seed, *slots = map(np.asarray, others)
        rows, length = segments.shape
        context = np.asarray(hidden).reshape(-1, spec.width)
        picked = (slots[0] + length * np.arange(rows)[:, None]).ravel() if slots else None
        x = context if picked is None else context[picked]

        spans, scores = attention.spans_of(segments, picked)
        rates = spec.attention_dropout, spec.hidden_dropout * spec.family.dropout_after_attention, spec.hidden_dropout
        kept = self._activations(len(x), len(context), training=training)
        threads = useful_threads(context.size * spec.inner_width, self._threads)
        shared = (
            *(spans, spec.heads, dropout_masks([rate * training for rate in rates], seed[0])),
            *(tuple(weights[role] for role in _MATRICES), tuple(weights[role] for role in _VECTORS)),
            *(kept, _empty(spec.heads * scores), threads),
        )
        out = aligned(x.shape)
        (passes.forward if threads == 1 else passes.forward.py_func)(x, context, spec.epsilon, out, *shared)

        next_seed = np.add(seed, (0, SEEDS_PER_BLOCK), out=aligned(seed.shape, np.int32))
        outputs = [on_device(as_tensor(a), hidden.device) for a in (out.reshape(rows, -1, spec.width), next_seed)]
        return outputs, _Saved(hidden, x, picked, kept, shared, threads)

    def infer(self, *arguments: tf.Tensor) -> list[tf.Tensor]:
        return self._run(arguments, training=False)[0]

    def forward(self, arguments: Sequence[tf.Tensor]) -> tuple[list[tf.Tensor], _Saved]:
        return self._run(arguments, training=True)

    def backward(self, saved: _Saved, upstream: Sequence[tf.Tensor]) -> tuple[list[Any], list[tf.Tensor]]:
        x, kept, hidden = saved.x, saved.kept, np.asarray(saved.hidden)
        context = hidden.reshape(kept.keys.shape)
        of_dense = tuple(_empty(*like.shape) for like in (x, context, context, x, kept.inner, x))
        of_vectors = tuple(np.zeros(size, np.float32) for size in self._vector_sizes)
        of_x = of_context = aligned(context.shape)
        if saved.picked is not None:
            of_x = _empty(*x.shape)
            of_context.fill(0)
        run = passes.backward if saved.threads == 1 else passes.backward.py_func
        of_output = np.asarray(upstream[0]).reshape(x.shape)
        run(of_output, of_dense, of_vectors, _empty(*x.shape), of_x, of_context, *saved.shared)
        if saved.picked is not None:
            rowwise.add_rows(of_x, saved.picked, of_context)

        sources = x, context, context, kept.attended, kept.normed, kept.inner
        addends = [_MatrixGradient(*sides, saved.threads) for sides in zip(of_dense, sources)]
        gradients = dict(zip([*_MATRICES, *_VECTORS], [*addends, *of_vectors]))
        of_hidden = on_device(as_tensor(of_context.reshape(hidden.shape)), saved.hidden.device)
        return [gradients[role] for role in self._trainable], [of_hidden]
