"""A regression learns standardised targets, so that their scale and offset do not matter. Exports keep their units."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Collection, Iterator

import numpy as np

from pipetune.model.weights import Tensors

_FARTHEST = 10  # standard deviations from the mean, beyond which a head's answers are in other units


@dataclass(frozen=True)
class TargetScale:
    """target = mean + deviation * what the engine computes. `head` names the last layer's weight and bias."""

    mean: float
    deviation: float
    head: Collection[str]

    @classmethod
    def of(cls, targets: np.ndarray, head: Collection[str]) -> TargetScale:
        return cls(float(targets.mean(dtype=np.float64)), float(targets.std(dtype=np.float64)) or 1.0, head)

    @property
    def rounding(self) -> float:
        """The step between the answers that a saved model can give near the mean, since it computes in float32."""
        return float(np.spacing(np.float32(abs(self.mean))))

    def standardised(self, targets: np.ndarray) -> np.ndarray:
        return ((targets.astype(np.float64) - self.mean) / self.deviation).astype(np.float32)

    def in_units(self, outputs: np.ndarray) -> np.ndarray:
        return (outputs.astype(np.float64) * self.deviation + self.mean).astype(np.float32)

    def exported(self, tensors: Tensors) -> Iterator[tuple[str, np.ndarray]]:
        """With a head that answers in the targets' units."""
        for name, tensor in tensors:
            if name in self.head:
                tensor = self.in_units(tensor) if tensor.ndim == 1 else tensor.astype(np.float32) * self.deviation
            yield name, tensor

    def imported(self, tensor: np.ndarray) -> np.ndarray:
        """The reverse, for the weight or the bias of a trained head."""
        return self.standardised(tensor) if tensor.ndim == 1 else tensor / np.float32(self.deviation)

    def suits(self, head: Collection[np.ndarray]) -> bool:
        return all(np.abs(self.imported(tensor)).max() < _FARTHEST for tensor in head)
