"""An update of a model in one stage, as one program: all micro-batches, the sum over replicas, and the rule."""

from __future__ import annotations

from typing import Sequence

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from pipetune.backends import machine
from pipetune.backends.engine import LossFunction, sum_names
from pipetune.backends.xla import step
from pipetune.backends.xla.launcher import Launcher, Program
from pipetune.backends.xla.rule import Rule, squared_norm
from pipetune.backends.xla.stage import BY_REPLICA, EVERYWHERE, REPLICAS, Arrays, Stage, State, own_entry
from pipetune.backends.xla.step import Loaded, Step
from pipetune.data_utils.batching.batches import ByReplica
from pipetune.model.ops import Array


class WholeStep(Step):
    """Its micro-batches are arrays of [replicas, depth, ...]."""

    def __init__(self, launcher: Launcher, stage: Stage, loss: LossFunction, rule: Rule) -> None:
        self._launcher, self._stage, self._loss, self._rule = launcher, stage, loss, rule
        results = stage.state_specs(rule.moment_names), EVERYWHERE
        self._update = Program(launcher, "update", self._next_state, stage.mesh, results, donated=0)
        self._gradients = Program(launcher, "gradients", self._summed, stage.mesh, (stage.gradient_specs(), EVERYWHERE))

    def _on_replica(self, weights: Arrays, loss_scale: Array, batches: Arrays) -> tuple[Arrays, Array]:
        stage, batches = self._stage, own_entry(batches)
        trained = {name: weights[name] for name in stage.trainable}

        def scaled_loss(trained: Arrays, batch: Arrays) -> tuple[Array, Array]:
            sums = step.loss_sums(self._loss, stage.forward({**weights, **trained}, batch, training=True), batch)
            return sums[0] * loss_scale, sums

        def accumulate(totals: tuple[Arrays, Array], batch: Arrays) -> tuple[tuple[Arrays, Array], None]:
            return jax.tree.map(jnp.add, totals, differentiate(trained, batch)), None

        differentiate = jax.grad(scaled_loss, has_aux=True)
        if len(batches["seed"]) == 1:  # a loop would only add its gradients to zeros
            gradients, sums = differentiate(trained, own_entry(batches))
        else:
            zeros = jax.tree.map(jnp.zeros_like, trained), jnp.zeros(len(sum_names(self._loss)))
            (gradients, sums), _ = lax.scan(accumulate, zeros, batches)
        return stage.sum_over_replicas(gradients), lax.psum(sums, REPLICAS)

    def _summed(self, state: State, batches: Arrays) -> tuple[Arrays, Array]:
        stage, loss_scale = self._stage, state.counters["loss_scale"]
        inputs, outputs = (stage.weight_specs, EVERYWHERE, BY_REPLICA), (stage.gradient_specs(), EVERYWHERE)
        gradients, sums = stage.on_each_replica(self._on_replica, inputs, outputs)(state.weights, loss_scale, batches)
        return gradients, step.figures(sums, jnp.sqrt(squared_norm(gradients, loss_scale)), loss_scale)

    def _next_state(self, state: State, batches: Arrays, rate: Array) -> tuple[State, Array]:
        gradients, figures = self._summed(state, batches)
        norm = figures[step.FIGURES.index("grad_norm")]
        return self._rule.apply(state, gradients, norm, rate, self._stage.owned), figures

    def load(self, micro_batches: ByReplica, rate: float) -> Loaded:
        arrays = step.stacked([step.stacked([step.arrays_of(batch) for batch in own]) for own in micro_batches])
        batches = self._launcher.put_parts(arrays, self._stage.placed(BY_REPLICA))
        rate_everywhere = self._launcher.put(np.array(rate, np.float32), self._stage.placed(EVERYWHERE))
        return Loaded(step.shapes_of(arrays), batches, rate_everywhere)

    def prepare(self, states: Sequence[State], updates: Sequence[Loaded]) -> None:
        arguments = {loaded.key: (states[0], loaded.batches, loaded.rate) for loaded in updates}
        self._update.prepare(arguments, threads=machine.this_machine().cores)

    def update(self, states: Sequence[State], loaded: Loaded) -> tuple[list[State], Array]:
        state, figures = self._update(loaded.key, states[0], loaded.batches, loaded.rate)
        return [state], figures

    def gradients(self, states: Sequence[State], loaded: Loaded) -> tuple[Arrays, Array]:
        return self._gradients(loaded.key, states[0], loaded.batches)
