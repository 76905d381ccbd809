"""Lays recorded steps out as a table for one set of sizes, and gives each matrix its place in memory.

The table does not hold the addresses yet. Such a word is a slot's number in its highest bits, and an offset below.
"""

from __future__ import annotations

from typing import Any, NamedTuple, Sequence

import numpy as np

from pipetune.backends.cpu.arrays import CACHE_LINE
from pipetune.backends.cpu.kernels.packing import SPARE_ROWS
from pipetune.backends.cpu.kernels.steps import step_words
from pipetune.backends.cpu.kernels.target import Target
from pipetune.backends.cpu.recording.graph import Epilogue, Formula, Size, Slot, Step, Storage, View, Words
from pipetune.utilities.arithmetic import round_up

RESERVED_SLOTS = 4  # that every program has
_PLAIN_NUMBER, TABLE, SAVED, TEMPORARY = range(RESERVED_SLOTS)
_SLOT_SHIFT = 52
_ELEMENT_BYTES = {"float32": 4, "bfloat16": 2}
_WORK_PER_THREAD = 2**21  # less is done before another thread has joined


class CallTable(NamedTuple):
    """One pass for one set of sizes."""

    offsets: np.ndarray
    slots: np.ndarray  # of each word
    threads: int  # that it can keep busy
    scratch_bytes: int
    temporary_bytes: int


class Pass:
    """The steps of a forward or backward pass, each with its epilogues, and what they wait for."""

    def __init__(self, steps: Sequence[tuple[Step, list[Step]]], first: int) -> None:
        """`first` is the number of the first step in its graph."""
        self.steps = steps
        self.lifetimes: dict[Storage, tuple[int, int]] = {}  # the first and last step that touches one of its own
        self.awaited: list[int] = []  # for each step, how many steps must be finished before it
        for number, (step, epilogues) in enumerate(steps):
            touched = [view.storage for part in (step, *epilogues) for view in part.views]
            for storage in (storage for storage in touched if not storage.slot):
                self.lifetimes[storage] = self.lifetimes.get(storage, (number,))[0], number
            # It waits for the steps that wrote what it reads, and for whatever the step before it waited for.
            writers = [storage.ready - first for storage in touched if storage.ready - first < number]
            self.awaited.append(max([0, *self.awaited[-1:], *(writer + 1 for writer in writers)]))


class Layout:
    """The places of a program's matrices. The `saved` ones last from the forward pass to the backward pass."""

    def __init__(self, sizes: dict[Formula, int], saved: Sequence[Storage], target: Target) -> None:
        self._sizes = sizes
        self._target = target
        self._places: dict[Storage, tuple[int, int]] = {}  # the address, and the stride in bytes
        self.saved_bytes = 0
        for storage in saved:
            stride, size = self._room(storage)
            self._places[storage] = (SAVED << _SLOT_SHIFT) + self.saved_bytes, stride
            self.saved_bytes += size

    def value(self, size: Size) -> int:
        if isinstance(size, int):
            return size
        if size not in self._sizes:
            self._sizes[size] = size.function(*map(self.value, size.operands))
        return self._sizes[size]

    def _room(self, storage: Storage) -> tuple[int, int]:
        """A row takes an odd number of cache lines, or the rows of a tile would compete for the same cache sets."""
        stride = round_up(self.value(storage.columns) * _ELEMENT_BYTES[storage.dtype], CACHE_LINE) | CACHE_LINE
        return stride, stride * round_up(self.value(storage.rows), SPARE_ROWS)

    def _place_temporaries(self, steps: Pass) -> int:
        """Each takes over the memory of the latest finished one of its size. Returns the bytes that they all take."""
        total = 0
        by_size: dict[int, list[tuple[int, int]]] = {}  # (the last step that uses it, its offset)
        for storage, (first, last) in steps.lifetimes.items():
            if storage in self._places:
                continue
            stride, size = self._room(storage)
            taken = by_size.setdefault(size, [])
            free = max((entry for entry in taken if entry[0] < steps.awaited[first]), default=None)
            if free:
                taken.remove(free)
            offset = free[1] if free else total
            total += 0 if free else size
            taken.append((last, offset))
            self._places[storage] = (TEMPORARY << _SLOT_SHIFT) + offset, stride
        return total

    def _matrix(self, view: View, stride_unit: int | None = None) -> tuple[int, int]:
        storage = view.storage
        element = _ELEMENT_BYTES[storage.dtype]
        if storage.slot:
            self._places[storage] = storage.slot.number << _SLOT_SHIFT, self.value(storage.columns) * element
        start, stride = self._places[storage]
        return start + self.value(view.first) * element, stride // (stride_unit or element)

    def _words(self, step: Step, epilogues: list[int], after: int) -> list[int]:
        words: list[Any] = []
        for argument in step.arguments:
            kind = type(argument)
            if kind is View and step.tasks == 0 and argument.storage.rows == 1:
                words += self._matrix(argument)[0], 0  # which broadcasts the row in an epilogue
            elif kind is View:
                words += self._matrix(argument)
            elif kind is Words:
                words += self._matrix(argument.view, 4)
            elif kind is Slot:
                words.append(argument.number << _SLOT_SHIFT)
            else:
                words.append(epilogues.pop(0) if kind is Epilogue else self.value(argument))
        return step_words(step.kernel, self._target, self.value(step.tasks), words, after)

    def table(self, steps: Pass) -> CallTable:
        temporary_bytes = self._place_temporaries(steps)
        words: list[int] = []
        ends = [0]
        for (step, epilogues), awaited in zip(steps.steps, steps.awaited):
            addresses = []
            for epilogue in epilogues:
                addresses.append((TABLE << _SLOT_SHIFT) + 8 * len(words))
                words += self._words(epilogue, [], 0)
            words += self._words(step, addresses, ends[awaited])
            ends.append(len(words))
        array = np.array(words, np.int64)
        slots = np.maximum(array >> _SLOT_SHIFT, _PLAIN_NUMBER)
        threads = max(1, sum(self.value(step.work) for step, _ in steps.steps) // _WORK_PER_THREAD)
        scratch = max((self.value(step.scratch) for step, _ in steps.steps), default=0)
        return CallTable(array - (slots << _SLOT_SHIFT), slots.astype(np.int16), threads, scratch, temporary_bytes)
