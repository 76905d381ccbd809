"""What a run asks of a task."""

from __future__ import annotations

from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING, Any, Callable, Iterable, Iterator, Literal, Mapping, Protocol, Sequence

import numpy as np

from pipetune.backends.engine import Engine
from pipetune.backends.plan import Workload
from pipetune.data_utils.batches import Batching, Collator, prediction_batches
from pipetune.data_utils.order import Sampler
from pipetune.model.pretrained import Pretrained
from pipetune.model.weights import StartingWeights
from pipetune.utilities.errors import TrainingError

if TYPE_CHECKING:
    from pipetune.model.block import BlockFactory

# How much of its data a task reads: what is on this machine without a download, what decides the graphs, or all.
Reading = Literal["local", "shapes", "all"]

LOWER_IS_BETTER = ("loss", "mse", "mae")


@dataclass(frozen=True)
class Scored:
    rows: int
    metrics: dict[str, float]  # empty for unlabelled rows
    outputs: Any  # the task's own; it gets them back for writing and explaining
    details: dict[str, Any] = field(default_factory=dict)  # for results.json alone


@dataclass(frozen=True)
class Table:
    title: str
    columns: Sequence[str]
    rows: Sequence[Sequence[Any]]


@dataclass
class Findings:
    """What the report and wandb show about one scored split."""

    baseline_name: str = ""
    baseline: dict[str, float] = field(default_factory=dict)
    intervals: dict[str, tuple[float, float]] = field(default_factory=dict)  # 95%, by bootstrap
    confusion: tuple[Sequence[str], np.ndarray] | None = None  # names, and counts [true, predicted]
    scatter: tuple[np.ndarray, np.ndarray] | None = None  # true and predicted values
    tables: list[Table] = field(default_factory=list)
    samples: Table | None = None  # a few predictions for the terminal


class Task(Protocol):
    name: str  # of the data, for the run's name
    pretrained: Pretrained
    workload: Workload
    collator: Collator  # of the training examples
    samplers: Sequence[Sampler]  # one per phase; none if no training data was read
    splits: list[str]  # those to score
    metric_names: list[str]  # the leading one first
    token_lengths: np.ndarray  # of the training examples, before any are cut
    resolved_options: dict[str, Any]  # what the task chose for options that were left unset, by dotted name

    def describe(self) -> None:
        """Logs a look at the data."""

    def fingerprint(self) -> dict[str, str]:
        """A digest of each part of the data that decides the run's course."""

    def starting_weights(self) -> StartingWeights: ...

    def build_model(self, factory: BlockFactory, input_shapes: Mapping[str, Sequence[int | None]]) -> Any: ...

    def objective(self, targets: Any, outputs: Any, weights: Any) -> Mapping[str, Any]: ...

    def compile_scoring(self, engine: Engine, batching: Batching) -> None: ...

    def score(self, split: str, engine: Engine, batching: Batching) -> Scored: ...

    def findings(self, split: str, scored: Scored) -> Findings: ...

    def write_predictions(self, split: str, scored: Scored, run_folder: Path) -> None: ...

    def export(self, folder: Path, tensors: Iterable[tuple[str, np.ndarray]]) -> None: ...


class AppliedModel(Protocol):
    """A fine-tuned model with its input opened, for `predict` and `evaluate`. `advance` hears of finished rows."""

    workload: Workload
    collator: Collator  # shows the shapes
    weights: StartingWeights
    expected_rows: int | None

    def build_model(self, factory: BlockFactory, input_shapes: Mapping[str, Sequence[int | None]]) -> Any: ...

    def predictions(
        self, engine: Engine, batching: Batching, advance: Callable[[int], None]
    ) -> Iterator[dict[str, Any]]: ...

    def scores(self, engine: Engine, batching: Batching, advance: Callable[[int], None]) -> dict[str, Any]: ...


def predicted_outputs(
    collator: Collator, examples: range, width: int, engine: Engine, batching: Batching
) -> np.ndarray:
    """[examples, width], in order."""
    ordered = np.full((len(examples), width), np.nan, np.float32)
    for batch, outputs in engine.predict(prediction_batches(collator, examples, batching)):
        held = batch.examples >= 0
        ordered[batch.examples[held] - examples.start] = outputs[held]
    if not np.isfinite(ordered).all():
        raise TrainingError(
            "The model's outputs are not finite. Use --precision float32, or train it with a lower "
            "--optimizer-opts.learning-rate.max-learning-rate."
        )
    return ordered


def predict_filler(collator: Collator, engine: Engine, batching: Batching) -> None:
    """Compiles the one graph that validation and test share."""
    list(engine.predict([collator.collate([], {}, batching.shape)] * batching.replicas))
