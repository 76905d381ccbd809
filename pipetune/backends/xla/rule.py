"""The end of an update, on the devices: unscaling, clipping, the optimizer's rule, and the loss scale's next value."""

from __future__ import annotations

from typing import Mapping

import jax.numpy as jnp
import numpy as np

from pipetune.backends.engine import Job
from pipetune.backends.xla.ops import JaxOps
from pipetune.backends.xla.stage import Arrays, State
from pipetune.model.blocks import Parameter
from pipetune.model.ops import Array
from pipetune.optimization import optimizers

_OPS = JaxOps()


def squared_norm(gradients: Mapping[str, Array], loss_scale: Array) -> Array:
    """Returns the sum of the squares of the unscaled gradients. The square of a scaled one could overflow.

    Those of one shape are added element by element first, so that one kernel reads them all.
    """
    by_shape: dict[tuple[int, ...], Array] = {}
    for gradient in gradients.values():
        by_shape[gradient.shape] = by_shape.get(gradient.shape, 0) + jnp.square(gradient / loss_scale)
    return sum((jnp.sum(squares) for squares in by_shape.values()), jnp.float32(0))


class Rule:
    """The host takes no part in it, not even when an update overflows and is skipped."""

    def __init__(self, job: Job, precision: str) -> None:
        self._options = job.options.optimizer_opts
        self._head_factor = job.rates.head_factor if job.rates else 1.0
        self._scale = optimizers.LossScale.for_precision(precision, self._options.loss_scaling)
        self.moment_names = self._options.moment_names if job.loss else ()
        self.stored_counters = ["applied_updates", *(["loss_scale", "clean_updates"] if self._scale.dynamic else [])]

    def counters(self, stored: Mapping[str, float]) -> dict[str, np.ndarray]:
        """As they begin, or as a checkpoint has them."""
        first = {
            "applied_updates": np.int32(0),
            "loss_scale": np.float32(self._scale.value),
            "clean_updates": np.int32(0),
        }
        known = {name: stored[name] for name in self.stored_counters if name in stored}
        return {name: np.array(known.get(name, value), value.dtype) for name, value in first.items()}

    def _next_counters(self, counters: Arrays, is_finite: Array) -> Arrays:
        """As `LossScale.record` does it on the host."""
        scale, clean = counters["loss_scale"], counters["clean_updates"]
        if self._scale.dynamic:
            clean = jnp.where(is_finite, clean + 1, 0)
            grows = clean >= optimizers.UPDATES_BEFORE_GROWTH
            scale = jnp.where(is_finite, jnp.where(grows, 2 * scale, scale), jnp.maximum(1.0, scale / 2))
            clean = jnp.where(grows, 0, clean)
        return {"applied_updates": counters["applied_updates"] + is_finite, "loss_scale": scale, "clean_updates": clean}

    def apply(
        self, state: State, gradients: Arrays, norm: Array, rate: Array, parameters: Mapping[str, Parameter]
    ) -> State:
        """`gradients` still carry the loss scale. `norm` does not, and spans all stages."""
        is_finite = jnp.isfinite(norm)
        factor = optimizers.clip_factor(norm, self._options.max_grad_norm, jnp.minimum) / state.counters["loss_scale"]
        count = (state.counters["applied_updates"] + 1).astype(jnp.float32)
        weights, moments = dict(state.weights), {group: dict(state.moments[group]) for group in self.moment_names}
        groups = [weights, *moments.values()]
        for name, gradient in gradients.items():
            parameter, before = parameters[name], [group[name] for group in groups]
            own_rate = rate * self._head_factor if parameter.in_head else rate
            after = optimizers.apply_update(
                _OPS, self._options, before, gradient * factor, own_rate, count, parameter.decays
            )
            for group, old, new in zip(groups, before, after):
                group[name] = jnp.where(is_finite, new, old)
        return State(weights, moments, self._next_counters(state.counters, is_finite))
