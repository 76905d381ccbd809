"""The `ops` that a function gets while it is recorded: the tape over a `Recorder`, with kernels for the composites."""

from __future__ import annotations

from functools import partial
from typing import Any

from pipetune.backends.cpu.autodiff.rules import RULES, ByArgument, Rule
from pipetune.backends.cpu.autodiff.tape import TapeOps
from pipetune.backends.cpu.recording import derived
from pipetune.backends.cpu.recording.graph import Unrecordable
from pipetune.backends.cpu.recording.recorder import Pattern, Recorder
from pipetune.backends.cpu.recording.symbols import HostArray, Symbol
from pipetune.model.attention import AttentionConfig, Relative
from pipetune.model.ops import Array


def _each(gradients: list[Symbol]) -> ByArgument:
    return [partial(gradients.__getitem__, number) for number in range(len(gradients))]


def _attention(ops: Recorder, g: Symbol, y: Symbol, pattern: Pattern, *inputs: Symbol) -> ByArgument:
    return [None, *_each(ops.attention_backward(g, pattern, *inputs))]


_KERNEL_RULES: dict[str, Rule] = {
    "normalize": lambda ops, g, y, x, weight, eps, centred: _each(ops.normalize_backward(g, x, weight, eps, centred)),
    "attention": _attention,
    "column_of_losses": lambda ops, g, y, logits, labels: _each([ops.losses_backward(g, y, logits, labels)]),
    "turn": lambda ops, g, y, x, turns, head_width, direction: _each([ops.turn(g, turns, head_width, -direction)]),
    "take_rows": lambda ops, g, y, x, indices: _each([ops.scatter_rows(g, indices, x.rows)]),
}


class RecordedOps(TapeOps):
    """Any operation without a kernel raises `Unrecordable`."""

    rules = {**RULES, **_KERNEL_RULES}  # noqa: RUF012
    inner: Recorder

    def matmul(self, *arguments: Any, **settings: Any) -> Array:
        raise Unrecordable("a matmul that is no dense layer")

    def layer_norm(self, x: Array, weight: Array, bias: Array, epsilon: float) -> Array:
        return self.layer_norm_without_bias(x, weight, epsilon) + bias

    def layer_norm_without_bias(self, x: Array, weight: Array, epsilon: float) -> Array:
        return self.apply("normalize", x, weight, epsilon, True)

    def rms_norm(self, x: Array, weight: Array, epsilon: float) -> Array:
        return self.apply("normalize", x, weight, epsilon, False)

    def rotate(self, x: Array, positions: HostArray, heads: int, base: float) -> Array:
        head_width = x.shape[-1] // heads
        return self.apply("turn", x, self.inner.derive(derived.turns, 0, positions, head_width, base), head_width, 1)

    def cross_entropy(self, logits: Array, labels: HostArray) -> Array:
        """Returns a column, since a recorded array has rows."""
        return self.apply("column_of_losses", logits, self.inner.derive(derived.wide, 0, labels))

    def at_slots(self, x: Array, segments: HostArray, slots: HostArray) -> Array:
        return self.apply("take_rows", x, self.inner.derive(derived.slot_tokens, 1, segments, slots))

    def segments_at_slots(self, segments: HostArray, slots: HostArray) -> HostArray:
        return self.inner.derive(derived.slot_segments, 2, segments, slots)

    def reached_rows(self, table: Array, buckets: Any, segments: HostArray) -> tuple[Array, HostArray]:
        reached = self.inner.derive(derived.reached_buckets, 0, buckets, segments)
        rows = self.apply("take_rows", table, self.inner.derive(derived.rows_of, 1, reached))
        return rows, self.inner.derive(derived.from_lowest, 0, reached)

    def _by_bucket(self, tokens: list[Array], table: Array) -> Array:
        """Returns [tokens, heads x buckets]: for each head, the products of its part of the tokens and of a table."""
        by_head = self.split(table, len(tokens), 1)
        return self.concatenate([self.linear(x, vectors) for x, vectors in zip(tokens, by_head)], 1)

    def attend(
        self,
        queries: Array,
        keys: Array,
        values: Array,
        segments: HostArray,
        key_segments: HostArray,
        how: AttentionConfig,
        relative: Relative | None = None,
        seed: Any = None,
    ) -> Array:
        spans = self.inner.derive(derived.spans, 1, segments, key_segments, how.heads)
        if relative is None:
            return self.apply("attention", Pattern(how, spans, None, 0, seed), queries, keys, values)
        if relative.bias is not None:
            table = self.reshape(relative.bias, [-1, how.heads]) * (1 / how.scale)  # the kernel scales all terms
            rows = queries.shape[0]
            ones = self.inner.outside(self.inner.derive(derived.ones, 0, segments).slot, rows, (rows, 1))
            terms = [self._by_bucket([ones] * how.heads, table)]
        else:
            table = relative.keys
            pairs = (queries, relative.keys), (keys, relative.queries)
            terms = [self._by_bucket(self.split(tokens, how.heads, 1), vectors) for tokens, vectors in pairs]
        pattern = Pattern(how, spans, self.inner.derive(derived.wide, 1, relative.buckets), table.shape[0], seed)
        return self.apply("attention", pattern, queries, keys, values, *terms)
