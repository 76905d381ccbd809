"""An update of a model in several stages. Each has programs of its own, which the host launches in schedule order.

A launch returns at once and a device runs its launches in turn, so the stages overlap as the schedule has it.
Activations and their gradients go from device to device.
"""

from __future__ import annotations

from itertools import product
from typing import Any, Hashable, Sequence

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from pipetune.backends import schedules
from pipetune.backends.engine import LossFunction, UpdateLoss, sum_names
from pipetune.backends.xla import step, update_loss
from pipetune.backends.xla.launcher import Launcher, Program
from pipetune.backends.xla.rule import Rule, squared_norm
from pipetune.backends.xla.stage import BY_REPLICA, EVERYWHERE, REPLICAS, Arrays, Stage, State, as_entry, own_entry
from pipetune.backends.xla.step import Loaded, Step
from pipetune.data_utils.batching.batches import ByReplica
from pipetune.model.ops import Array


@jax.tree_util.register_pytree_node_class
class _Saved:
    """What a forward pass leaves for its backward pass: JAX's pullback, less the weights, which would be copies."""

    def __init__(self, arrays: Sequence[Array], structure: Any, weight_names: tuple[str | None, ...]) -> None:
        self.arrays, self.structure, self.weight_names = arrays, structure, weight_names

    @classmethod
    def of(cls, pullback: Any, weights: Arrays) -> _Saved:
        leaves, structure = jax.tree.flatten(pullback)
        by_identity = {id(array): name for name, array in weights.items()}
        names = tuple(by_identity.get(id(leaf)) for leaf in leaves)
        return cls([jnp.asarray(leaf) for leaf, name in zip(leaves, names) if name is None], structure, names)

    def pullback(self, weights: Arrays) -> Any:
        arrays = iter(self.arrays)
        return self.structure.unflatten([weights[name] if name else next(arrays) for name in self.weight_names])

    def tree_flatten(self) -> tuple[Sequence[Array], Any]:
        return self.arrays, (self.structure, self.weight_names)

    @classmethod
    def tree_unflatten(cls, static: Any, arrays: Sequence[Array]) -> _Saved:
        return cls(arrays, *static)


class _Programs:
    """Those of one stage. A total is one replica's (gradients, loss sums) over the micro-batches so far."""

    def __init__(self, launcher: Launcher, stage: Stage, loss: LossFunction, rule: Rule) -> None:
        self._stage, self._loss, self._rule = stage, loss, rule
        mesh, weights, each = stage.mesh, stage.weight_specs, BY_REPLICA
        zeros = stage.on_each_replica(self._zeros, (weights,), each)
        forward = stage.on_each_replica(self._forward, (weights, EVERYWHERE, each, each), each)
        backward = stage.on_each_replica(self._backward, (each, weights, each, each), each)
        differentiate = stage.on_each_replica(self._output_gradients, (EVERYWHERE, each, each), each)
        self.output_gradients = Program(launcher, "loss", differentiate, mesh, each)
        self.zeros = Program(launcher, "zeros", zeros, mesh, each)
        self.forward = Program(launcher, "forward", forward, mesh, each)
        self.backward = Program(launcher, "backward", backward, mesh, each, donated=0)
        self.finish = Program(launcher, "finish", self._finish, mesh, (stage.gradient_specs(), EVERYWHERE, EVERYWHERE))
        self.figures = Program(launcher, "figures", self._figures, mesh, EVERYWHERE)
        self.apply = Program(launcher, "apply", self._apply, mesh, stage.state_specs(rule.moment_names), donated=0)

    def _zeros(self, weights: Arrays) -> Any:
        return as_entry(
            (
                {name: jnp.zeros_like(weights[name]) for name in self._stage.trainable},
                jnp.zeros(len(sum_names(self._loss))),
            )
        )

    def _forward(self, weights: Arrays, loss_scale: Array, batch: Arrays, entering: Arrays) -> Any:
        """(what goes on, what is saved). The last stage sends the loss's gradient on, to its own backward pass.

        If the loss couples the update's examples, it sends its outputs on as any other stage does.
        """
        stage, batch = self._stage, own_entry(batch)
        ends_in_loss = stage.is_last and not isinstance(self._loss, UpdateLoss)

        def run(trained: Arrays, entering: Arrays) -> tuple[Arrays, Array]:
            outputs = stage.forward({**weights, **trained}, {**batch, **entering}, training=True)
            if not ends_in_loss:
                return outputs, jnp.zeros(len(sum_names(self._loss)))
            sums = step.loss_sums(self._loss, outputs, batch)
            return {"loss": sums[0]}, sums

        trained = {name: weights[name] for name in stage.trainable}
        outputs, pullback, sums = jax.vjp(run, trained, own_entry(entering), has_aux=True)
        return as_entry(({"loss": loss_scale} if ends_in_loss else outputs, (_Saved.of(pullback, weights), sums)))

    def _output_gradients(self, loss_scale: Array, outputs: Sequence[Arrays], labels: Sequence[Arrays]) -> Any:
        """Returns the gradients of each micro-batch's outputs, and the loss's sums."""
        joined = [jax.tree.map(lambda *entries: jnp.concatenate(entries), *by_turn) for by_turn in (outputs, labels)]
        gradients, sums = update_loss.output_gradients(self._loss, joined[0], joined[1], loss_scale)
        by_turn = [{name: array[turn] for name, array in gradients.items()} for turn in range(len(outputs))]
        return as_entry((by_turn, sums))

    def _backward(self, total: Any, weights: Arrays, kept: Any, upstream: Arrays) -> Any:
        total, (saved, sums), upstream = own_entry((total, kept, upstream))
        gradients, downstream = saved.pullback(weights)(upstream)
        return as_entry((jax.tree.map(jnp.add, total, (gradients, sums)), downstream))

    def _finish(self, total: Any, from_borrowers: Sequence[Arrays], loss_scale: Array) -> tuple[Arrays, Array, Array]:
        """(the summed gradients, the squared norm of those that it owns, the loss sums)"""
        stage = self._stage

        def over_replicas(total: Any) -> tuple[Arrays, Array]:
            gradients, sums = own_entry(total)
            return stage.sum_over_replicas(gradients), lax.psum(sums, REPLICAS)

        gradients, sums = stage.on_each_replica(over_replicas, (BY_REPLICA,), (stage.gradient_specs(), EVERYWHERE))(
            total
        )
        for borrowed in from_borrowers:
            gradients.update({name: gradients[name] + gradient for name, gradient in borrowed.items()})
        owned = {name: gradient for name, gradient in gradients.items() if name in stage.owned}
        return gradients, squared_norm(owned, loss_scale), sums

    def _figures(self, sums: Array, squares: Sequence[Array], loss_scale: Array) -> Array:
        return step.figures(sums, jnp.sqrt(sum(squares)), loss_scale)

    def _apply(self, state: State, gradients: Arrays, figures: Array, rate: Array) -> State:
        return self._rule.apply(state, gradients, figures[step.FIGURES.index("grad_norm")], rate, self._stage.owned)


def weights_by_stage(launcher: Launcher, stages: Sequence[Stage], states: Sequence[State], meshes: Any) -> list[Arrays]:
    """All that each stage uses, on that stage's mesh."""
    weights = {name: array for state in states for name, array in state.weights.items()}
    return [
        {name: launcher.move(weights[name], mesh) for name in stage.parameters} for stage, mesh in zip(stages, meshes)
    ]


class StagedStep(Step):
    """Its micro-batches are, for each stage, a list of arrays of [replicas, ...]."""

    def __init__(self, launcher: Launcher, stages: Sequence[Stage], loss: LossFunction, rule: Rule) -> None:
        self._launcher, self._stages = launcher, stages
        self._is_coupled = isinstance(loss, UpdateLoss)
        self._programs = [_Programs(launcher, stage, loss, rule) for stage in stages]

    def load(self, micro_batches: ByReplica, rate: float) -> Loaded:
        launcher, stages = self._launcher, self._stages
        turns = [step.stacked([step.arrays_of(batch) for batch in turn]) for turn in zip(*micro_batches)]
        batches = [[launcher.put_parts(turn, stage.placed(BY_REPLICA)) for turn in turns] for stage in stages]
        rates = [launcher.put(np.array(rate, np.float32), stage.placed(EVERYWHERE)) for stage in stages]
        return Loaded(step.shapes_of(turns[0]), batches, rates)

    def _moved(self, arrays: Any, stage: int) -> Any:
        return jax.tree.map(lambda array: self._launcher.move(array, self._stages[stage].mesh), arrays)

    def _totals(self, states: Sequence[State], key: Hashable, batches: Sequence[Sequence[Arrays]]) -> list[Any]:
        stages = self._stages
        last = len(stages) - 1
        turns = range(len(batches[0]))
        schedule = stages[0].plan.schedule
        weights = weights_by_stage(self._launcher, stages, states, [stage.mesh for stage in stages])
        totals = [programs.zeros((), stage_weights) for programs, stage_weights in zip(self._programs, weights)]
        kept: dict[tuple[int, int], Any] = {}  # by (stage, micro-batch)
        sent: dict[tuple[int, int], Arrays] = {}  # to (stage, micro-batch), for its next pass

        def forward(index: int, turn: int) -> None:
            received = sent.pop((index, turn), {})
            arguments = weights[index], states[index].counters["loss_scale"], batches[index][turn], received
            result, kept[index, turn] = self._programs[index].forward(key, *arguments)
            receiver = min(index + 1, last)
            sent[receiver, turn] = self._moved(result, receiver)

        def backward(index: int, turn: int) -> None:
            arguments = totals[index], weights[index], kept.pop((index, turn)), sent.pop((index, turn))
            totals[index], result = self._programs[index].backward(key, *arguments)
            if index:
                sent[index - 1, turn] = self._moved(result, index - 1)

        # A schedule that holds every micro-batch's activations anyway needs no second forward pass.
        has_one_pass = self._is_coupled and schedules.in_flight(schedule, last, len(stages), len(turns)) == len(turns)
        if self._is_coupled:
            for turn, index in product(turns, range(len(stages))):
                forward(index, turn)
                if not has_one_pass:
                    del kept[index, turn]
            outputs = [sent.pop((last, turn)) for turn in turns]
            labels = [step.labels_of(batch) for batch in batches[last]]
            differentiate = self._programs[last].output_gradients
            upstream, sums = differentiate((key, len(turns)), states[last].counters["loss_scale"], outputs, labels)
            gradient_totals, _ = totals[last]
            totals[last] = (gradient_totals, sums)
        for index, (kind, turn) in schedules.in_order(schedule, len(stages), len(turns)):
            if kind == schedules.FORWARD:
                if not has_one_pass:
                    forward(index, turn)
                continue
            if self._is_coupled and index == last:
                sent[last, turn] = upstream[turn]
            backward(index, turn)
        return totals

    def _summed(self, states: Sequence[State], loaded: Loaded) -> tuple[list[Arrays], Array]:
        """(the gradients that each stage owns, the figures on the last stage)"""
        totals, last = self._totals(states, loaded.key, loaded.batches), len(self._stages) - 1
        owned: list[Arrays] = []
        borrowed: list[Arrays] = []
        squares, sums = [], []
        for stage in reversed(self._stages):  # a borrower comes after the owner
            returned = [{name: some[name] for name in some if name in stage.owned} for some in borrowed]
            arguments = totals.pop(), self._moved(returned, stage.index), states[stage.index].counters["loss_scale"]
            gradients, square, own_sums = self._programs[stage.index].finish((), *arguments)
            owned.insert(0, {name: gradient for name, gradient in gradients.items() if name in stage.owned})
            borrowed.append({name: gradient for name, gradient in gradients.items() if name not in stage.owned})
            squares.append(self._moved(square, last))
            sums.append(own_sums)
        return owned, self._programs[last].figures((), sums[0], squares, states[last].counters["loss_scale"])

    def update(self, states: Sequence[State], loaded: Loaded) -> tuple[list[State], Array]:
        gradients, figures = self._summed(states, loaded)
        return [
            programs.apply((), states[index], gradients[index], self._moved(figures, index), loaded.rate[index])
            for index, programs in enumerate(self._programs)
        ], figures

    def gradients(self, states: Sequence[State], loaded: Loaded) -> tuple[Arrays, Array]:
        gradients, figures = self._summed(states, loaded)
        return {name: gradient for owned in gradients for name, gradient in owned.items()}, figures
