"""Which examples make up each update: a pure function of the seed and the update's number."""

from __future__ import annotations

from bisect import bisect_right
from dataclasses import dataclass
from itertools import accumulate
from typing import Protocol, Sequence

import numpy as np

from pipetune.utilities.arithmetic import ceil_div


class Sampler(Protocol):
    """Chooses the examples of an epoch: always `epoch_size` of them, by nothing but the generator that it is given."""

    @property
    def epoch_size(self) -> int: ...

    def draw(self, random: np.random.RandomState) -> np.ndarray:
        """One epoch's examples, in order."""


@dataclass(frozen=True)
class ShuffleSampler:
    """Every example once in each epoch."""

    examples: np.ndarray

    @property
    def epoch_size(self) -> int:
        return len(self.examples)

    def draw(self, random: np.random.RandomState) -> np.ndarray:
        return random.permutation(self.examples)


@dataclass(frozen=True)
class BalancedSampler:
    """Every row of the rarest class and, drawn anew each epoch, as many of each other class."""

    by_class: Sequence[np.ndarray]

    @property
    def epoch_size(self) -> int:
        return len(self.by_class) * min(map(len, self.by_class))

    def draw(self, random: np.random.RandomState) -> np.ndarray:
        each = min(map(len, self.by_class))
        return random.permutation(np.concatenate([random.permutation(rows)[:each] for rows in self.by_class]))


@dataclass(frozen=True)
class PhaseOrder:
    """The length of one phase of training, whose last epoch may be cut short."""

    sampler: Sampler
    examples: int  # to train on, over all epochs
    batch_size: int

    @property
    def updates_per_epoch(self) -> int:
        return ceil_div(self.sampler.epoch_size, self.batch_size)  # the last, short update is kept

    @property
    def updates(self) -> int:
        epochs, rest = divmod(self.examples, self.sampler.epoch_size)
        return epochs * self.updates_per_epoch + ceil_div(rest, self.batch_size)


@dataclass(frozen=True)
class Position:
    """Where in the training an update lies."""

    phase: int
    epoch: int  # within the phase
    ends_epoch: bool
    epochs_done: float  # within the phase, once this update is made


class Order:
    """Gives the examples of any update, whatever was asked before. Updates count from 0, through all phases."""

    def __init__(self, phases: Sequence[PhaseOrder], seed: int) -> None:
        self.phases = phases
        self._seed = seed
        self._starts = [0, *accumulate(phase.updates for phase in phases)]
        self._last_draw: dict[tuple[int, int], np.ndarray] = {}  # (phase, epoch) -> examples

    def __len__(self) -> int:
        return self._starts[-1]

    def _locate(self, update: int) -> tuple[int, int, int, int]:
        """Returns an update's phase and epoch, and its start and end within that epoch's examples."""
        index = bisect_right(self._starts, update) - 1
        phase = self.phases[index]
        epoch, step = divmod(update - self._starts[index], phase.updates_per_epoch)
        available = min(phase.sampler.epoch_size, phase.examples - epoch * phase.sampler.epoch_size)
        return index, epoch, step * phase.batch_size, min((step + 1) * phase.batch_size, available)

    def position(self, update: int) -> Position:
        index, epoch, _, end = self._locate(update)
        size = self.phases[index].sampler.epoch_size
        return Position(index, epoch, end == size or update + 1 == self._starts[index + 1], epoch + end / size)

    def size(self, update: int) -> int:
        _, _, start, end = self._locate(update)
        return end - start

    def examples(self, update: int) -> np.ndarray:
        index, epoch, start, end = self._locate(update)
        drawn = self._last_draw.get((index, epoch))
        if drawn is None:
            # RandomState, unlike Generator, promises the same stream in every NumPy version.
            random = np.random.RandomState([self._seed, index, epoch])
            drawn = self.phases[index].sampler.draw(random)
            self._last_draw = {(index, epoch): drawn}
        return drawn[start:end]
