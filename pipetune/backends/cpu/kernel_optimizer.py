"""The weight update as tables of steps, with one for each weight."""

from __future__ import annotations

import math
from itertools import accumulate
from typing import Any, Callable, Mapping, Sequence

import numpy as np

from pipetune.backends.cpu.arrays import address
from pipetune.backends.cpu.kernels import optimizer as kernels
from pipetune.backends.cpu.kernels.compiling import Kernel
from pipetune.backends.cpu.kernels.steps import Team, step_words
from pipetune.backends.cpu.kernels.target import Target
from pipetune.backends.cpu.optimizer import Optimizer, values_of
from pipetune.model.blocks import Parameter
from pipetune.optimization import optimizers
from pipetune.optimization.optimizers import SparseGradient
from pipetune.options.training import OptimizerOptions
from pipetune.utilities.arithmetic import ceil_div

_VALUES_PER_THREAD = 2**17


def _rows(parameter: Parameter) -> tuple[int, int, int]:
    """Returns the rows of a weight, their width, and the rows of a task."""
    width = parameter.shape[-1]
    return parameter.size // width, width, max(1, kernels.VALUES_PER_TASK // width)


def _most_tasks(parameter: Parameter) -> int:
    rows, _, rows_per_task = _rows(parameter)
    return max(ceil_div(rows, rows_per_task), ceil_div(parameter.size, kernels.VALUES_PER_TASK))


class KernelOptimizer(Optimizer):
    """The gradient of any weight but a table must be the same array in every update."""

    def __init__(
        self,
        options: OptimizerOptions,
        parameters: Sequence[Parameter],
        weights: Mapping[str, Any],
        team: Team,
        target: Target,
        threads: int,
    ) -> None:
        # What the rule does not read must not be compiled into the kernel.
        unread = dict.fromkeys(["learning_rate", "max_grad_norm", "loss_scaling"])
        super().__init__(options.model_copy(update=unread), parameters, weights)
        self._team = team
        self._target = target
        self._threads = max(1, min(threads, sum(p.size for p in parameters) // _VALUES_PER_THREAD))
        self._scalars = np.zeros((len(parameters), kernels.SCALARS), np.float32)
        self._first_tasks = [0, *accumulate(map(_most_tasks, parameters))]
        self._sums = np.zeros(2 * self._first_tasks[-1], np.float32)  # two for each task
        tables = [p for p in parameters if p.kind == "table"]
        self._sources = {p.name: np.empty(p.shape[0], np.int64) for p in tables}
        self._has_moments = {p.name: np.zeros(p.shape[0], bool) for p in tables}
        self._steps: dict[tuple[str, int], np.ndarray] = {}

    def set_moment(self, group: str, name: str, value: np.ndarray) -> None:
        super().set_moment(group, name, value)
        if name in self._has_moments:
            self._has_moments[name] |= value.any(1)

    def _run(self, purpose: str, step_of: Callable[[int, np.ndarray], list[int]], gradients: Mapping[str, Any]) -> None:
        self._sums.fill(0)
        steps = []
        for number, parameter in enumerate(self.parameters):
            if parameter.kind == "table" or (purpose, number) not in self._steps:
                words = step_of(number, values_of(gradients[parameter.name]))
                self._steps[purpose, number] = np.array(words, np.int64)
            steps.append(self._steps[purpose, number])
        table = np.concatenate(steps)
        self._team.run(table, address(table), self._threads, 0)

    def _sums_of(self, number: int) -> int:
        return address(self._sums[2 * self._first_tasks[number] :])

    def _norm_step(self, number: int, gradient: np.ndarray) -> list[int]:
        tasks = ceil_div(gradient.size, kernels.VALUES_PER_TASK)
        arguments = [gradient.size, address(gradient), self._sums_of(number)]
        return step_words(Kernel(kernels.sum_of_squares), self._target, tasks, arguments)

    def norm(self, gradients: Mapping[str, Any]) -> float:
        self._run("norm", self._norm_step, gradients)
        return math.sqrt(self._sums.sum(dtype=np.float64))

    def _update_step(self, number: int, gradient: np.ndarray, measures: bool = False) -> list[int]:
        parameter = self.parameters[number]
        is_table = parameter.kind == "table"
        settings = {"options": self.options, "decays": parameter.decays, "is_table": is_table, "measures": measures}
        rows, width, rows_per_task = _rows(parameter)
        by_row = [address(each[parameter.name]) if is_table else 0 for each in (self._sources, self._has_moments)]
        arguments = [rows, width, rows_per_task, address(self._scalars[number]), address(gradient), *by_row]
        arguments += [self._sums_of(number), *map(address, self.states[parameter.name])]
        return step_words(Kernel.of(kernels.step, **settings), self._target, ceil_div(rows, rows_per_task), arguments)

    def _trust_ratios(self, gradients: Mapping[str, Any]) -> np.ndarray:
        self._run("measure", lambda number, gradient: self._update_step(number, gradient, measures=True), gradients)
        norms = np.sqrt(np.add.reduceat(self._sums.reshape(-1, 2), self._first_tasks[:-1], dtype=np.float64))
        with np.errstate(divide="ignore", invalid="ignore"):
            ratios = optimizers.trust_ratio(self.ops, *norms.T)
        return np.where([parameter.decays for parameter in self.parameters], ratios, 1)

    def apply(self, gradients: Mapping[str, Any], factor: float, rates: Sequence[float], count: int) -> None:
        for name, sources in self._sources.items():
            gradient = gradients[name]
            sources.fill(-1)
            read = gradient.indices if isinstance(gradient, SparseGradient) else slice(None)
            sources[read] = np.arange(len(values_of(gradient)))
        self._scalars[:] = factor, 0, *optimizers.bias_corrections(self.ops, self.options, np.float64(count))
        self._scalars[:, 1] = rates * self._trust_ratios(gradients) if self.options.name == "LAMB" else rates
        self._run("update", self._update_step, gradients)
