"""Sums gradients over micro-batches, replicas and the stages that share a weight."""

from __future__ import annotations

from typing import Any, Sequence

import numpy as np

from pipetune.backends.cpu.arrays import address, side_by_side
from pipetune.model.blocks import Parameter
from pipetune.optimization.optimizers import SparseGradient


class Total:
    """One weight's gradient on one stage of one replica. Those of a table's look-ups stay a list until the update."""

    def __init__(self, array: np.ndarray) -> None:
        self.array = array
        self._address = address(array)
        self.clear()

    def clear(self) -> None:
        self.is_begun = False  # until then, `array` holds an earlier update's values
        self.lookups: list[SparseGradient] = []

    def add(self, gradient: Any) -> None:
        if isinstance(gradient, SparseGradient):
            self.lookups.append(gradient)
        else:
            np.add(self.array if self.is_begun else 0, gradient, out=self.array)
            self.is_begun = True

    def lend(self) -> tuple[int, bool]:
        """Returns the address to which a kernel will write its gradient, and whether it must add to what is there."""
        was_begun = self.is_begun
        self.is_begun = True
        return self._address, was_begun


def totals_for(parameters: Sequence[Parameter]) -> dict[str, Total]:
    """A table's array takes no memory unless something other than a look-up writes to it."""
    arrays = side_by_side({p.name: p.shape for p in parameters if p.trainable and p.kind != "table"})
    arrays.update({p.name: np.zeros(p.shape, np.float32) for p in parameters if p.trainable and p.kind == "table"})
    return {name: Total(array) for name, array in arrays.items()}


def _summed_rows(lookups: Sequence[SparseGradient]) -> SparseGradient:
    """Returns each row that was read, once."""
    indices = np.concatenate([lookup.indices for lookup in lookups])
    rows = lookups[0].values if len(lookups) == 1 else np.concatenate([lookup.values for lookup in lookups])
    read, places = np.unique(indices, return_inverse=True)
    width = rows.shape[1]
    total = np.zeros(len(read) * width, np.float32)
    np.add.at(total, (places[:, None] * width + np.arange(width)).ravel(), rows.ravel())  # far quicker in one dimension
    return SparseGradient(read, total.reshape(-1, width))


def whole_gradient(parts: Sequence[Total], *, may_be_sparse: bool) -> Any:
    """Adds the parts up in their order. The result is the first one's array, or a `SparseGradient`."""
    first = parts[0]
    for part in parts[1:]:
        if part.is_begun:
            first.add(part.array)
    lookups = [lookup for part in parts for lookup in part.lookups]
    if lookups and may_be_sparse and not first.is_begun:
        return _summed_rows(lookups)
    if not first.is_begun:
        first.add(0)
    if lookups:
        read, rows = _summed_rows(lookups)
        first.array[read] += rows
    return first.array
