"""The seam between a run and a started back end: what each hands the other."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any, Callable, Dict, Hashable, Iterable, Iterator, Mapping, NamedTuple, Protocol, Sequence

import numpy as np

from pipetune.data_utils.batching.batches import Batching, ByReplica, MicroBatch, TrainingFeed
from pipetune.model.ops import Array, Ops
from pipetune.model.weights import Tensors
from pipetune.optimization.outfeed import LOSS_SUMS, UpdateReport
from pipetune.optimization.schedules import LearningRates
from pipetune.options.training import Options

WEIGHTS = "weights"  # the group of tensors beside the optimizer's moments

# (ops, the head's outputs by name, targets, weights) -> float32 scalars: `loss`, which is the weighted sum over a
# micro-batch, and `correct` of `counted` targets.
LossFunction = Callable[[Ops, Mapping[str, Array], Array, Array], Mapping[str, Array]]

# Called after each execution with its updates' reports; returns True to stop. It may predict, and read the state.
ExecutionCallback = Callable[[Sequence[UpdateReport]], bool]

Outputs = Dict[str, np.ndarray]  # of the head, by name


@dataclass(frozen=True)
class DetailedLoss:
    """A `LossFunction` that gives more sums, named in `details`. They are weighted as the loss is, and logged."""

    function: LossFunction
    details: tuple[str, ...]

    def __call__(self, ops: Ops, outputs: Mapping[str, Array], targets: Array, weights: Array) -> Mapping[str, Array]:
        return self.function(ops, outputs, targets, weights)


@dataclass(frozen=True)
class UpdateLoss:
    """A `LossFunction` that couples an update's examples, as in-batch negatives do. Its workload says so too.

    An engine calls it with the outputs, targets and weights of all the update's slots, in any order and in rows of any
    length. Where it cannot keep every micro-batch's activations until then, it makes their forward passes again.
    """

    function: LossFunction

    def __call__(self, ops: Ops, outputs: Mapping[str, Array], targets: Array, weights: Array) -> Mapping[str, Array]:
        return self.function(ops, outputs, targets, weights)


def sum_names(loss: LossFunction | None) -> tuple[str, ...]:
    return (*LOSS_SUMS, *(loss.details if isinstance(loss, DetailedLoss) else ()))


@dataclass(frozen=True)
class Job:
    """What an engine needs beside its plan. Without a loss and learning rates, it only predicts."""

    options: Options
    filler: MicroBatch  # has no example, and shows the arrays' ranks and types
    loss: LossFunction | None = None
    rates: LearningRates | None = None
    threads: int | None = None  # the most in any pool on a CPU. None: one for each core


class Lookahead(NamedTuple):
    """Lets an engine start updates before it has reported the earlier ones, so that its devices never wait."""

    may_pass: Callable[[int], bool]  # whether the run can do without the weights as they are after so many updates
    on_reports: Callable[[Sequence[UpdateReport]], None]  # in place of the execution callback, for those passed


class Gradients(NamedTuple):
    """An update's loss, and its dense float32 gradient for each trainable weight, without loss scale or clipping."""

    loss: float
    norm: float  # as the update would compute it
    by_weight: dict[str, np.ndarray]


class TimeSpan(NamedTuple):
    """A stretch of work in a measured update, in seconds from the update's start."""

    replica: int
    stage: int
    kind: str  # forward, backward or update
    start: float
    end: float


class Runner(Protocol):
    """Runs a function of the whole model's weights, outside the pipeline, as generation needs."""

    dtype: str = "float32"  # for the arithmetic
    compiles_shapes: bool = False  # then each new shape of the inputs costs a compilation

    def __call__(self, function: Callable[..., Any], config: Hashable, *inputs: Any) -> Any:
        """`function(ops, weights, config, *inputs)`, with float32 weights by name.

        Inputs are nests of NumPy arrays or of earlier results. Results stay on the device; `np.asarray` reads them.
        """


class InferenceEngine(Protocol):
    """A model with its weights, which it applies."""

    batching: Batching  # how the micro-batches that it is given must be made
    is_thread_safe: bool = False
    framework: str | None = None  # the one that it runs on, if that cannot work after a fork

    def predict(self, batches: Iterable[MicroBatch]) -> Iterator[tuple[MicroBatch, Outputs]]:
        """Each micro-batch with its outputs, in order and without dropout."""

    def runners(self) -> Sequence[Runner]:
        """One for each thread that is worth running, with the present weights. Drop them before the next update."""
        raise TypeError("This engine is for encoders, which do not generate.")

    def close(self) -> None:
        """Lets go of threads and devices, where the back end can."""
        return None


class Engine(InferenceEngine, Protocol):
    """A model on its devices, which it trains and applies. Its weights mean nothing until they are assigned."""

    model: Any = None  # the Keras model that it trains, if any. Otherwise users' callbacks get a `KerasView`
    timeline: Sequence[TimeSpan] = ()  # of a recent update; empty where the back end cannot measure it

    def assign(self, group: str, tensors: Tensors) -> None:
        """Sets the `WEIGHTS`, or one of the optimizer's moments."""

    def tensors(self, group: str) -> Iterator[tuple[str, np.ndarray]]:
        """Yields a group's tensors by name. They may be views, which the next update changes."""

    def counters(self) -> dict[str, float]:
        """The optimizer's scalars: `applied_updates`, and the loss scale's state where it has any."""

    def restore_counters(self, counters: Mapping[str, float]) -> None: ...

    def compile_training(self, feed: TrainingFeed) -> None:
        """Compiles the graphs of an update. The weights are worthless afterwards."""

    def compilation_summary(self) -> str:
        """What --compile-only has done, as the start of a sentence."""
        return "Compiled every graph of the run"

    def fit(
        self,
        feed: TrainingFeed,
        start: int,
        stop: int,
        on_execution_end: ExecutionCallback,
        lookahead: Lookahead | None = None,
    ) -> None:
        """Makes the updates from `start` up to `stop`."""

    def gradients(self, micro_batches: ByReplica) -> Gradients:
        """Returns the gradients of one update, and changes no state."""

    def any_worker(self, *flags: bool) -> list[bool]:
        """Returns, for each flag, whether any process has set it. All must call this at the same point."""
