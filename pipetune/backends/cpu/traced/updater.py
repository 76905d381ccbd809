"""The weight update: one norm over all stages, then each block's weights on their own device."""

from __future__ import annotations

import math
from concurrent.futures import Executor
from dataclasses import dataclass
from typing import Any, Callable, Collection, Iterator, Mapping, NamedTuple, Sequence

import numpy as np
import tensorflow as tf

from pipetune.backends.cpu.devices import on_device
from pipetune.backends.cpu.gradients import GradientSum, take_rows, take_totals
from pipetune.backends.cpu.plan import CpuPlan
from pipetune.backends.cpu.traced.programs import Program
from pipetune.data_utils.batching.batches import seed_pair
from pipetune.keras_extensions.graphs import cached_graph
from pipetune.keras_extensions.tensorflow_ops import TensorFlowOps
from pipetune.model.blocks import Parameter
from pipetune.model.weights import Tensors
from pipetune.optimization import optimizers
from pipetune.options.training import OptimizerOptions, Options

_FLOAT32_EXPONENT_BITS = 0x7F800000
_FLOAT16_SMALLEST_NORMAL = 2.0**-14
_FLOAT16_PRECISION = 2.0**-10


def round_stochastically(x: tf.Tensor, seed: tf.Tensor) -> tf.Tensor:
    """float32 to one of its two float16 neighbours, such that the expected result is x itself."""
    power_of_two = tf.bitcast(tf.bitwise.bitwise_and(tf.bitcast(x, tf.int32), _FLOAT32_EXPONENT_BITS), tf.float32)
    spacing = tf.maximum(power_of_two, _FLOAT16_SMALLEST_NORMAL) * _FLOAT16_PRECISION
    steps = x / spacing
    below = tf.floor(steps)
    goes_up = tf.random.stateless_uniform(tf.shape(x), seed, alg="philox") < steps - below
    return tf.cast((below + tf.cast(goes_up, tf.float32)) * spacing, tf.float16)


class _Kind(NamedTuple):
    shape: tuple[int, ...]
    decays: bool
    in_head: bool
    is_sparse: bool


@dataclass(frozen=True)
class _Rule:
    """All that decides a group's programs."""

    options: OptimizerOptions
    rounds_at_random: bool
    kinds: tuple[_Kind, ...]

    def programs(self, state: Sequence[tf.Variable]) -> tuple[Program, Program]:
        gradients = [tf.TensorSpec([None, *kind.shape[1:]] if kind.is_sparse else kind.shape) for kind in self.kinds]
        indices = [tf.TensorSpec([None], tf.int32) for kind in self.kinds if kind.is_sparse]
        like = [tf.TensorSpec([4]), tf.TensorSpec([2], tf.int32), *gradients, *indices, *state]
        squared_norm = Program(lambda *parts: [2 * tf.add_n([tf.nn.l2_loss(p) for p in parts])], gradients)
        # XLA turns the rule's dozen passes over memory into three.
        return squared_norm, Program(self._apply, like, xla=True)

    def _apply(self, scalars: tf.Tensor, seed: tf.Tensor, *tensors: Any) -> list[tf.Tensor]:
        factor, encoder_rate, head_rate, count = tf.unstack(scalars)
        rest = iter(tensors[len(self.kinds) :])
        gradients = [
            optimizers.SparseGradient(next(rest), values * factor) if kind.is_sparse else values * factor
            for kind, values in zip(self.kinds, tensors)
        ]
        for index, (kind, gradient) in enumerate(zip(self.kinds, gradients)):
            variables = [next(rest) for _ in range(1 + len(self.options.moment_names))]
            state = [tf.cast(variable, tf.float32) for variable in variables]
            rate = head_rate if kind.in_head else encoder_rate
            state = optimizers.apply_update(TensorFlowOps(), self.options, state, gradient, rate, count, kind.decays)
            if variables[0].dtype == tf.float16 and self.rounds_at_random:
                state[0] = round_stochastically(state[0], seed + tf.constant([0, index]))
            for variable, new in zip(variables, state):
                variable.assign(tf.cast(new, variable.dtype), read_value=False)
        return []


@dataclass
class _Group:
    """The trainable weights that one block owns. Equal groups share their programs."""

    parameters: list[Parameter]
    device: str
    state: list[tf.Variable]  # for each parameter, its weight and then its moments
    squared_norm: Program
    apply: Program


class TracedUpdater:
    """An `Updater` for any rule. The gradients of the tables in `sparse` are never made dense."""

    def __init__(
        self, plan: CpuPlan, options: Options, weights: Mapping[str, Any], threads: Executor, sparse: Collection[str]
    ) -> None:
        self._plan, self._options, self._threads, self._sparse = plan, options, threads, sparse
        self._moments: dict[str, dict[str, tf.Variable]] = {name: {} for name in options.optimizer_opts.moment_names}
        self._groups: list[_Group] = []
        assigned: set[str] = set()
        for block in plan.blocks:
            parameters = [p for p in block.parameters.values() if p.trainable and p.name not in assigned]
            assigned.update(p.name for p in parameters)
            if parameters:
                self._groups.append(self._group(parameters, weights))
        self._groups.sort(key=lambda group: -sum(p.size for p in group.parameters))  # the longest job starts first

    def _group(self, parameters: list[Parameter], weights: Mapping[str, tf.Variable]) -> _Group:
        state, device = [], weights[parameters[0].name].device
        for parameter in parameters:
            state.append(weights[parameter.name])
            for moments in self._moments.values():
                with tf.device(device):
                    moments[parameter.name] = tf.Variable(tf.zeros(parameter.shape), trainable=False)
                state.append(moments[parameter.name])
        # Rates reach the program as arguments.
        optimizer = self._options.optimizer_opts.model_copy(update={"learning_rate": None, "max_grad_norm": None})
        kinds = tuple(_Kind(p.shape, p.decays, p.in_head, p.name in self._sparse) for p in parameters)
        rule = _Rule(optimizer, self._options.enable_stochastic_rounding, kinds)
        programs = cached_graph((rule, state[0].dtype), lambda: rule.programs(state))
        return _Group(parameters, device, state, *programs)

    def moments(self, group: str) -> Iterator[tuple[str, np.ndarray]]:
        return ((name, np.asarray(variable.value())) for name, variable in self._moments[group].items())

    def set_moment(self, group: str, name: str, value: np.ndarray) -> None:
        self._moments[group][name].assign(value.astype(np.float32, copy=False), read_value=False)

    def take_weights(self, tensors: Tensors) -> Tensors:
        """Nothing but the variables holds them here."""
        return tensors

    def _on_groups(self, work: Callable[[int, _Group], Any]) -> list[Any]:
        def placed(index: int) -> Any:
            with tf.device(self._groups[index].device):
                return work(index, self._groups[index])

        return list(self._threads.map(placed, range(len(self._groups))))

    def totals(self, sums: Sequence[GradientSum]) -> dict[str, Any]:
        def work(_: int, group: _Group) -> dict[str, Any]:
            tables = [p for p in group.parameters if p.name in self._sparse]
            rows = {p.name: take_rows(p.name, p.shape, sums, group.device) for p in tables}
            return {**rows, **take_totals([p for p in group.parameters if p.name not in rows], sums, group.device)}

        return {name: gradient for part in self._on_groups(work) for name, gradient in part.items()}

    def norm(self, gradients: Mapping[str, Any]) -> float:
        def work(_: int, group: _Group) -> list[tf.Tensor]:
            tensors = (gradients[p.name] for p in group.parameters)
            return group.squared_norm(*(on_device(getattr(part, "values", part), group.device) for part in tensors))

        squares = self._on_groups(work)
        return math.sqrt(sum(float(square[0]) for square in squares))

    def apply(
        self, gradients: dict[str, Any], *, factor: float, rates: tuple[float, float], count: int, update: int
    ) -> None:
        scalars = np.array([factor, *rates, count], np.float32)

        def work(index: int, group: _Group) -> None:
            seed = seed_pair(self._options.seed, update, -1 - index)
            parts = [gradients.pop(p.name) for p in group.parameters]
            tensors = [tf.constant(scalars), tf.constant(seed), *(getattr(part, "values", part) for part in parts)]
            tensors += [part.indices for part in parts if isinstance(part, tf.IndexedSlices)]
            group.apply(*(on_device(t, group.device) for t in tensors), *(variable.handle for variable in group.state))

        self._on_groups(work)
