"""The weight update in plain NumPy."""

from __future__ import annotations

import math
from typing import Any, Mapping, Sequence

import numpy as np

from pipetune.backends.cpu.arrays import side_by_side
from pipetune.model.blocks import Parameter
from pipetune.model.numpy_ops import NumpyOps
from pipetune.optimization import optimizers
from pipetune.optimization.optimizers import SparseGradient
from pipetune.options.training import OptimizerOptions


def values_of(gradient: Any) -> np.ndarray:
    return gradient.values if isinstance(gradient, SparseGradient) else gradient


class Optimizer:
    """Holds the moments, and changes the weights in place. A gradient is an array or a `SparseGradient`."""

    def __init__(self, options: OptimizerOptions, parameters: Sequence[Parameter], weights: Mapping[str, Any]) -> None:
        self.options = options
        self.parameters = parameters
        self.moments = {group: side_by_side({p.name: p.shape for p in parameters}) for group in options.moment_names}
        self.states = {p.name: [weights[p.name], *(each[p.name] for each in self.moments.values())] for p in parameters}
        self.ops: Any = NumpyOps()

    def set_moment(self, group: str, name: str, value: np.ndarray) -> None:
        self.moments[group][name][...] = value

    def norm(self, gradients: Mapping[str, Any]) -> float:
        return math.sqrt(sum(np.square(values_of(each)).sum(dtype=np.float64) for each in gradients.values()))

    def apply(self, gradients: Mapping[str, Any], factor: float, rates: Sequence[float], count: int) -> None:
        """`factor` clips the gradients, and `rates` has a learning rate for each parameter."""
        for parameter, learning_rate in zip(self.parameters, rates):
            gradient = gradients[parameter.name]
            clipped = values_of(gradient) * factor
            clipped = gradient._replace(values=clipped) if isinstance(gradient, SparseGradient) else clipped
            state = self.states[parameter.name]
            changed = optimizers.apply_update(
                self.ops, self.options, state, clipped, np.float32(learning_rate), np.float32(count), parameter.decays
            )
            for array, value in zip(state, changed):
                array[...] = value
