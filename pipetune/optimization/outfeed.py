"""How figures leave the training step without making the host wait for each micro-batch."""

from __future__ import annotations

import math
from collections import deque
from dataclasses import dataclass, field
from typing import Any, Mapping

import numpy as np

LOSS_SUMS = ("loss", "correct", "counted")  # what a loss function gives for each micro-batch


class OutfeedQueue:
    """The host's counterpart of the SDK's `IPUOutfeedQueue`. Tensors stay on their device until they are dequeued."""

    def __init__(self) -> None:
        self._entries: deque[Mapping[str, Any]] = deque()

    def enqueue(self, tensors: Mapping[str, Any]) -> None:
        self._entries.append(tensors)

    def __len__(self) -> int:
        return len(self._entries)

    def dequeue(self, count: int | None = None) -> dict[str, np.ndarray]:
        """The oldest `count` entries, or all, with a leading axis for the enqueues."""
        entries = [self._entries.popleft() for _ in range(count or len(self._entries))]
        names = entries[0] if entries else ()
        return {name: np.array([np.asarray(entry[name]) for entry in entries]) for name in names}


def exact_sum(values: np.ndarray) -> float:
    """A sum that does not depend on the order in which replicas finished."""
    numbers = np.ravel(values).tolist()
    return math.fsum(numbers) if all(map(math.isfinite, numbers)) else math.nan


@dataclass(frozen=True)
class UpdateReport:
    """What the two queues, of micro-batches and of weight updates, say about one update."""

    loss: float
    correct: float  # of `counted` targets; both are 0 where accuracy means nothing
    counted: float
    learning_rate: float
    grad_norm: float  # before clipping; not finite if the update was skipped
    loss_scale: float
    details: Mapping[str, float] = field(default_factory=dict)  # any other sums that the loss function gives

    @property
    def skipped(self) -> bool:
        return not math.isfinite(self.grad_norm)

    @classmethod
    def from_outfeeds(cls, steps: Mapping[str, Any], update: Mapping[str, Any], loss_scale: float) -> UpdateReport:
        """`steps` holds the update's micro-batches over all replicas, and `update` its one weight update."""
        loss, correct, counted = (exact_sum(steps[name]) for name in LOSS_SUMS)
        learning_rate, grad_norm = (float(np.ravel(update[name])[0]) for name in ("learning_rate", "grad_norm"))
        details = {name: exact_sum(steps[name]) for name in steps if name not in LOSS_SUMS}
        return cls(loss, correct, counted, learning_rate, grad_norm, loss_scale, details)
