"""AdamW, LAMB and SGD as plain functions of float32 arrays, with the clipping and loss scaling around them."""

from __future__ import annotations

import math
from dataclasses import dataclass
from typing import Any, Callable, NamedTuple, Sequence

from pipetune.model.ops import Array, Ops
from pipetune.options.training import OptimizerOptions

_FIRST_DYNAMIC_SCALE = 2.0**15
UPDATES_BEFORE_GROWTH = 2000


class SparseGradient(NamedTuple):
    """The gradient of some rows of a table. It holds no row twice, rows of zeros aside."""

    indices: Array
    values: Array


def _bias_correction(ops: Ops, beta: float, count: Array) -> Array:
    """1 - beta ** count, without the cancellation that float32 suffers in the first updates."""
    return -ops.expm1(count * math.log(beta)) if beta else 1.0


def bias_corrections(ops: Ops, options: OptimizerOptions, count: Array) -> tuple[Array, Array]:
    """Returns Adam's factors for the first moment and for the root of the second, in update number `count`."""
    return 1 / _bias_correction(ops, options.beta1, count), ops.rsqrt(_bias_correction(ops, options.beta2, count))


def direction_and_moments(
    ops: Ops,
    options: OptimizerOptions,
    state: Sequence[Array],
    gradient: Any,
    corrections: Sequence[Array],
    decays: bool,
) -> list[Array]:
    """Returns what the weight loses for each unit of the learning rate, and then the next moments."""
    weight, *moments = state

    def plus_gradient(total: Array, term: Callable[[Array], Array] = lambda values: values) -> Array:
        if isinstance(gradient, SparseGradient):
            return ops.add_rows(total, gradient.indices, term(gradient.values))
        return total + term(gradient)

    if options.name == "SGD":
        moments = [plus_gradient(options.momentum * moment) for moment in moments]
        direction = moments[0] if moments else plus_gradient(ops.zeros_like(weight))
    else:
        beta1, beta2 = options.beta1, options.beta2
        first = plus_gradient(beta1 * moments[0], lambda values: (1 - beta1) * values)
        second = plus_gradient(beta2 * moments[1], lambda values: (1 - beta2) * ops.square(values))
        moments = [first, second]
        direction = first * corrections[0] / (ops.sqrt(second) * corrections[1] + options.resolved_epsilon)
    if decays and options.weight_decay_rate:
        direction = direction + options.weight_decay_rate * weight
    return [direction, *moments]


def _joint_norm(ops: Ops, pieces: Sequence[Array]) -> Array:
    return ops.norm(pieces[0]) if len(pieces) == 1 else ops.sqrt(sum(ops.square(ops.norm(piece)) for piece in pieces))


def trust_ratio(ops: Ops, weight_norm: Array, direction_norm: Array) -> Array:
    """Returns LAMB's factor on a weight's learning rate."""
    return ops.where((weight_norm > 0) & (direction_norm > 0), weight_norm / direction_norm, 1.0)


def apply_update_to_pieces(
    ops: Ops,
    options: OptimizerOptions,
    states: Sequence[Sequence[Array]],
    gradients: Sequence[Any],
    learning_rate: Array,
    count: Array,
    decays: bool,
) -> list[list[Array]]:
    """`apply_update` for a weight that is kept in pieces. LAMB's trust ratio is that of the whole."""
    corrections = () if options.name == "SGD" else bias_corrections(ops, options, count)
    steps = [direction_and_moments(ops, options, *piece, corrections, decays) for piece in zip(states, gradients)]
    weights = [state[0] for state in states]
    if options.name == "LAMB" and decays:
        weight_norm, direction_norm = _joint_norm(ops, weights), _joint_norm(ops, [step[0] for step in steps])
        learning_rate = learning_rate * trust_ratio(ops, weight_norm, direction_norm)
    # The tensor comes before the learning rate, since an IPU multiplies where its first operand is.
    return [[weight - direction * learning_rate, *moments] for weight, (direction, *moments) in zip(weights, steps)]


def apply_update(
    ops: Ops,
    options: OptimizerOptions,
    state: Sequence[Array],
    gradient: Any,
    learning_rate: Array,
    count: Array,
    decays: bool,
) -> list[Array]:
    """The next `state`, which is a weight and then its moments. `count` numbers the updates not skipped, from 1.

    Biases and norm weights do not decay, and under LAMB they are not scaled by a trust ratio either. The rows that a
    `SparseGradient` lacks still decay and move, as under a dense gradient.
    """
    return apply_update_to_pieces(ops, options, [state], [gradient], learning_rate, count, decays)[0]


def clip_factor(norm: Any, max_norm: float | None, minimum: Callable[..., Any] = min) -> Any:
    """What to multiply the gradients by. `norm` spans the whole model; for an array, pass `ops.minimum`."""
    return minimum(1.0, max_norm / (norm + 1e-6)) if max_norm else 1.0


@dataclass
class LossScale:
    """Keeps float16 gradients in range. A dynamic scale halves at an overflow, and doubles after many clean updates."""

    value: float
    dynamic: bool
    clean_updates: int = 0

    @classmethod
    def for_precision(cls, precision: str, fixed: float | None) -> LossScale:
        if precision not in ("float16", "mixed_float16"):
            return cls(1.0, dynamic=False)
        return cls(fixed or _FIRST_DYNAMIC_SCALE, dynamic=fixed is None)

    def record(self, *, overflowed: bool) -> None:
        if not self.dynamic:
            return
        self.clean_updates = 0 if overflowed else self.clean_updates + 1
        if overflowed:
            self.value = max(1.0, self.value / 2)
        elif self.clean_updates >= UPDATES_BEFORE_GROWTH:
            self.value, self.clean_updates = self.value * 2, 0
