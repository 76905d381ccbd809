"""What a function gets in place of arrays while it is recorded."""

from __future__ import annotations

from dataclasses import dataclass, replace
from typing import Any, NoReturn

import numpy as np

from pipetune.backends.cpu.kernels.tiles import Format
from pipetune.backends.cpu.recording.graph import Size, Slot, Unrecordable, View


def _refuse(*operands: Any) -> NoReturn:
    raise Unrecordable("an operator")


class _Operand:
    __array_ufunc__ = None
    __add__ = __radd__ = __sub__ = __rsub__ = __mul__ = __rmul__ = __truediv__ = __rtruediv__ = __neg__ = _refuse
    __lt__ = __le__ = __gt__ = __ge__ = __getitem__ = __and__ = __or__ = __invert__ = _refuse


@dataclass(eq=False)
class Symbol(_Operand):
    """A float array. Its last axis is the columns of its view, and the other axes together are the rows."""

    recorder: Any
    view: View
    shape: tuple[Size, ...]
    packed_as: Format | None = None  # for a weight that was packed for good
    dtype = np.dtype(np.float32)

    @property
    def rows(self) -> Size:
        return self.view.storage.rows

    @property
    def columns(self) -> Size:
        return self.view.columns

    def __add__(self, other: Any) -> Any:
        return self.recorder.add(self, other) if isinstance(other, (Symbol, int, float)) else NotImplemented

    def __mul__(self, other: Any) -> Any:
        return self.recorder.multiply(self, other) if isinstance(other, (Symbol, int, float)) else NotImplemented

    __radd__ = __add__
    __rmul__ = __mul__


@dataclass(frozen=True)
class HostArray(_Operand):
    """An integer array of the micro-batch, or an array that NumPy derives from such. Kernels read it as it is."""

    slot: Slot
    shape: tuple[Size, ...]
    dtype = np.dtype(np.int32)


@dataclass(frozen=True)
class Seed:
    """A dropout seed, with what has been added to it."""

    slot: Slot
    offsets: tuple[int, ...] = (0, 0)

    def __add__(self, offsets: np.ndarray) -> Seed:
        return replace(self, offsets=tuple((offsets + self.offsets).tolist()))
