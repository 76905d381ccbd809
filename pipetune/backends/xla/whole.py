"""An update of a model in one stage, as one program: all micro-batches, the sum over replicas, and the rule."""

from __future__ import annotations

from functools import partial
from typing import Mapping, Sequence

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from pipetune.backends.engine import LossFunction, UpdateLoss, sum_names
from pipetune.backends.xla import step, update_loss
from pipetune.backends.xla.launcher import Compilation, Launcher, Program
from pipetune.backends.xla.rule import Rule, squared_norm
from pipetune.backends.xla.stage import BY_REPLICA, EVERYWHERE, REPLICAS, Arrays, Stage, State, as_entry, own_entry
from pipetune.backends.xla.step import Loaded, Step
from pipetune.data_utils.batching.batches import ByReplica
from pipetune.data_utils.batching.even import FilledBatching
from pipetune.model.ops import Array

_DEPTH = "update/depth"  # beside the micro-batches, where their number varies: how many of them are real


def _padded(arrays: Mapping[str, np.ndarray], room: int) -> dict[str, np.ndarray]:
    """Returns the micro-batches with zeros after them up to the depth `room`, and with their true depth."""
    replicas, depth = arrays["seed"].shape[:2]
    padded = {_DEPTH: np.full(replicas, depth, np.int32)}
    for name, array in arrays.items():
        padded[name] = np.zeros((replicas, room, *array.shape[2:]), array.dtype)
        padded[name][:, :depth] = array
    return padded


class WholeStep(Step):
    """Its micro-batches are arrays of [replicas, depth, ...]."""

    def __init__(self, launcher: Launcher, stage: Stage, loss: LossFunction, rule: Rule) -> None:
        self._launcher, self._stage, self._loss, self._rule = launcher, stage, loss, rule
        results = stage.state_specs(rule.moment_names), EVERYWHERE
        self._update = Program(launcher, "update", self._next_state, stage.mesh, results, donated=0)
        self._gradients = Program(launcher, "gradients", self._summed, stage.mesh, (stage.gradient_specs(), EVERYWHERE))

    def _coupled_gradients(
        self, weights: Arrays, loss_scale: Array, batches: Arrays, depth: Array
    ) -> tuple[Arrays, Array]:
        """With several micro-batches, a first pass gives the loss all their outputs, and a second has the gradients."""
        stage = self._stage
        trained = {name: weights[name] for name in stage.trainable}
        room = len(batches["seed"])

        def forward(trained: Arrays, turn: Array) -> Arrays:
            batch = {name: array[turn] for name, array in batches.items()}
            return stage.forward({**weights, **trained}, batch, training=True)

        if room == 1:
            outputs, pullback = jax.vjp(partial(forward, turn=0), trained)
            upstream, sums = update_loss.output_gradients(self._loss, as_entry(outputs), batches, loss_scale)
            return pullback(own_entry(upstream))[0], sums

        def keep_outputs(turn: Array, kept: Arrays) -> Arrays:
            return {name: kept[name].at[turn].set(output) for name, output in forward(trained, turn).items()}

        def accumulate(turn: Array, totals: Arrays) -> Arrays:
            _, pullback = jax.vjp(partial(forward, turn=turn), trained)
            (gradients,) = pullback({name: array[turn] for name, array in upstream.items()})
            return jax.tree.map(jnp.add, totals, gradients)

        shapes = jax.eval_shape(forward, trained, 0)
        empty = {name: jnp.zeros((room, *output.shape), output.dtype) for name, output in shapes.items()}
        outputs = lax.fori_loop(0, depth, keep_outputs, empty)
        upstream, sums = update_loss.output_gradients(self._loss, outputs, batches, loss_scale)
        return lax.fori_loop(0, depth, accumulate, jax.tree.map(jnp.zeros_like, trained)), sums

    def _on_replica(self, weights: Arrays, loss_scale: Array, batches: Arrays) -> tuple[Arrays, Array]:
        stage = self._stage
        batches = own_entry(batches)
        depth = batches.pop(_DEPTH, len(batches["seed"]))
        trained = {name: weights[name] for name in stage.trainable}

        def scaled_loss(trained: Arrays, batch: Arrays) -> tuple[Array, Array]:
            sums = step.loss_sums(self._loss, stage.forward({**weights, **trained}, batch, training=True), batch)
            return sums[0] * loss_scale, sums

        def accumulate(turn: Array, totals: tuple[Arrays, Array]) -> tuple[Arrays, Array]:
            batch = {name: array[turn] for name, array in batches.items()}
            return jax.tree.map(jnp.add, totals, differentiate(trained, batch))

        differentiate = jax.grad(scaled_loss, has_aux=True)
        if isinstance(self._loss, UpdateLoss):
            gradients, sums = self._coupled_gradients(weights, loss_scale, batches, depth)
        elif len(batches["seed"]) == 1:  # a loop would only add its gradients to zeros
            gradients, sums = differentiate(trained, own_entry(batches))
        else:
            zeros = jax.tree.map(jnp.zeros_like, trained), jnp.zeros(len(sum_names(self._loss)))
            gradients, sums = lax.fori_loop(0, depth, accumulate, zeros)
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
        arrays = step.stacked(
            [step.stacked([step.arrays_of(batch) for batch in replica_batches]) for replica_batches in micro_batches]
        )
        batching = self._stage.plan.batching
        if isinstance(batching, FilledBatching):
            arrays = _padded(arrays, batching.room_for(len(micro_batches[0])))
        batches = self._launcher.put_parts(arrays, self._stage.placed(BY_REPLICA))
        rate_everywhere = self._launcher.put(np.array(rate, np.float32), self._stage.placed(EVERYWHERE))
        return Loaded(step.shapes_of(arrays), batches, rate_everywhere)

    def compilations(self, states: Sequence[State], updates: Sequence[Loaded]) -> list[Compilation]:
        by_key = {loaded.key: (states[0], loaded.batches, loaded.rate) for loaded in updates}
        return [Compilation(self._update, key, arguments) for key, arguments in by_key.items()]

    def update(self, states: Sequence[State], loaded: Loaded) -> tuple[list[State], Array]:
        state, figures = self._update(loaded.key, states[0], loaded.batches, loaded.rate)
        return [state], figures

    def gradients(self, states: Sequence[State], loaded: Loaded) -> tuple[Arrays, Array]:
        return self._gradients(loaded.key, states[0], loaded.batches)
