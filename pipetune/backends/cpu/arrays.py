"""Memory for the kernels: it begins on a cache line, and its address is known."""

from __future__ import annotations

import math
from typing import Callable, Mapping, Sequence

import numpy as np

from pipetune.utilities.arithmetic import round_up

CACHE_LINE = 64  # bytes
FLOAT_BYTES = 4


def address(array: np.ndarray) -> int:
    return array.__array_interface__["data"][0]


class Memory:
    """Some bytes. The system gives a page only when it is first written. `make` is `np.empty` or `np.zeros`."""

    def __init__(self, size: int, make: Callable[..., np.ndarray] = np.empty) -> None:
        room = make(size + CACHE_LINE, np.uint8)
        start = address(room)
        skipped = -start % CACHE_LINE
        self.size = size
        self.address = start + skipped
        self.bytes = room[skipped : skipped + size]

    def floats(self, shape: Sequence[int], offset: int = 0) -> np.ndarray:
        return np.ndarray(shape, np.float32, self.bytes, offset)


def side_by_side(shapes: Mapping[str, Sequence[int]]) -> dict[str, np.ndarray]:
    """Returns float32 zeros of these shapes in one allocation, which is large enough to get huge pages."""
    offsets = np.cumsum([0, *(round_up(FLOAT_BYTES * math.prod(shape), CACHE_LINE) for shape in shapes.values())])
    memory = Memory(int(offsets[-1]), np.zeros)
    return {name: memory.floats(shape, offset) for (name, shape), offset in zip(shapes.items(), offsets)}


class MemoryPool:
    """Lends memory, since fresh pages cost more than the kernels that fill them. It serves one thread at a time."""

    def __init__(self) -> None:
        self._free: list[Memory] = []

    def take(self, size: int) -> Memory:
        """Returns the smallest that is large enough, or else replaces the largest, with room to grow."""
        self._free.sort(key=lambda memory: memory.size)
        for index, memory in enumerate(self._free):
            if memory.size >= size:
                return self._free.pop(index)
        del self._free[-1:]
        return Memory(size + size // 2)

    def give_back(self, memory: Memory) -> None:
        self._free.append(memory)
