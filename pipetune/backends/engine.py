"""The seam between a run and a back end: what each hands the other."""

from __future__ import annotations

from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, Callable, Iterable, Iterator, Mapping, NamedTuple, Protocol, Sequence

import numpy as np

from pipetune.data_utils.batches import MicroBatch, TrainingFeed
from pipetune.keras_extensions.outfeed import UpdateReport
from pipetune.keras_extensions.schedules import LearningRates
from pipetune.options.training import Options

if TYPE_CHECKING:
    from pipetune.model.block import BlockFactory

WEIGHTS = "weights"  # the group of tensors beside the optimizer's moments


@dataclass(frozen=True)
class Job:
    """A task's model and loss, and the recipe's rates."""

    options: Options
    build_model: Callable[[BlockFactory], Any]  # to a Keras functional model with one float32 output
    # (targets, outputs, weights) -> float32 scalars: `loss`, the weighted sum, and `correct` of `counted` targets
    objective: Callable[[Any, Any, Any], Mapping[str, Any]]
    filler: MicroBatch  # shows the arrays' ranks and types
    rates: LearningRates | None  # None if nothing is trained
    lends_model: bool = False  # to users' callbacks, which may set its weights or keep their values


class Span(NamedTuple):
    """A stretch of work in a measured update, in seconds from the update's start."""

    replica: int
    stage: int
    kind: str  # forward, backward or update
    start: float
    end: float


# Hears of the updates of one execution, and answers whether to stop.
ExecutionListener = Callable[[Sequence[UpdateReport]], bool]


class Engine(Protocol):
    model: Any
    is_chief: bool  # of the processes that share a run, the one that writes
    host_devices: Sequence[str]  # for work outside the model's graph, one per thread that is worth running
    timeline: Sequence[Span]  # of a recent update; empty where the back end cannot measure it

    def assign(self, group: str, tensors: Iterable[tuple[str, np.ndarray]]) -> None:
        """Sets weights or moments by their Hugging Face names."""

    def tensors(self, group: str) -> Iterator[tuple[str, np.ndarray]]:
        """Perhaps views, which the next update changes."""

    def counters(self) -> dict[str, float]:
        """The optimizer's scalars: `applied_updates`, and the loss scale's state where it has any."""

    def restore_counters(self, counters: Mapping[str, float]) -> None: ...

    def compile_training(self, feed: TrainingFeed) -> None:
        """Compiles the graphs of an update. The weights are worthless afterwards."""

    def fit(self, feed: TrainingFeed, start: int, stop: int, listener: ExecutionListener) -> None:
        """Makes the updates from `start` up to `stop`. The listener may predict, and read the state."""

    def predict(self, batches: Iterable[MicroBatch]) -> Iterator[tuple[MicroBatch, np.ndarray]]:
        """Each micro-batch with the model's output."""

    def agree(self, *wishes: bool) -> list[bool]:
        """For each wish, whether any process of the run has it. All of them must call this at the same point."""

    def close(self) -> None: ...
