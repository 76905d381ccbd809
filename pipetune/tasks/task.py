"""What a run asks of a task, and the steps that all tasks share."""

from __future__ import annotations

from dataclasses import dataclass, field
from pathlib import Path
from typing import (
    Any,
    Callable,
    Collection,
    Iterable,
    Iterator,
    Literal,
    Mapping,
    NamedTuple,
    Protocol,
    Sequence,
    TextIO,
    Union,
    runtime_checkable,
)

import numpy as np

from pipetune.backends.engine import Engine, InferenceEngine, LossFunction
from pipetune.backends.plan import Workload
from pipetune.data_utils.batching.batches import Collator, prediction_batches
from pipetune.data_utils.batching.order import Sampler
from pipetune.data_utils.history import SplitRecord
from pipetune.data_utils.schemas.rows import Split
from pipetune.data_utils.sniffing.reading import Reading
from pipetune.model.ops import Array, Ops
from pipetune.model.pretrained import Pretrained
from pipetune.model.weights import InitialWeights, Tensors
from pipetune.options.inference import EvaluateOptions, LoadOptions
from pipetune.tasks.scorer import Scorer
from pipetune.tasks.truncation import warn_of_cut_rows
from pipetune.utilities.analysis import ErrorAnalysis, Findings
from pipetune.utilities.errors import TrainingError
from pipetune.utilities.writing import write_rows

# How much of its data a task reads:
#   local    what is on this machine without a download. A file that the user named must be there
#   shapes   what decides graphs of free shape, if it is on this machine
#   lengths  the same and the texts, whose lengths decide fixed shapes
DataAccess = Literal["local", "shapes", "lengths", "all"]

# A user's own scores: (sources, predictions, references) -> one score, or several by name.
Evaluator = Callable[[Sequence[str], Sequence[str], Sequence[str]], Union[float, Mapping[str, float]]]

OnProgress = Callable[[int], None]  # called with the number of rows just finished

# Opens some blocks with their weights on this machine's CPU, whatever the run's back end.
HostEngine = Callable[[Workload, Collator, Tensors], InferenceEngine]

# The same before the run's own engine starts, on the run's GPUs or TPUs if it has any to itself.
OpenEngine = HostEngine

LOWER_IS_BETTER = ("loss", "mse", "mae")


@dataclass(frozen=True)
class Evaluation:
    """A model's predictions for one split, and their scores."""

    rows: int  # those that were scored, or all if none has a label
    metrics: dict[str, float]  # empty for unlabelled rows
    outputs: Any  # in the task's own form; it gets them back for writing and analysing
    details: dict[str, Any] = field(default_factory=dict)  # for results.json alone
    outcomes: np.ndarray | None = None  # of the labelled rows, as the task's `Scorer` takes them


class Task(Protocol):
    """A run's data, model, loss and metrics. Making one reads the data, and reports every mistake in it."""

    name: str  # of the data, for the run's name
    workload: Workload  # with the model's blocks
    initial_weights: Callable[[], InitialWeights]
    loss: LossFunction
    collator: Collator  # of the training examples
    samplers: Sequence[Sampler]  # one per phase; none if no training data was read
    splits: list[str]  # those to evaluate
    metric_names: list[str]  # the leading one first
    token_lengths: np.ndarray  # of the training examples, before any are cut
    resolved_options: dict[str, Any]  # what the task chose for options that were left unset, by dotted name
    changed_by_export: Collection[str] = ()  # tensors that a checkpoint must also keep as they are
    reading: Reading | None = None  # how each of its files was read
    folds: np.ndarray | None = None  # `Dataset.folds`, if the task can be cross-validated
    split_record: SplitRecord = SplitRecord()
    why_last_weights: str = ""  # the reason, if the validation rows should not choose the weights to save

    def label_rows(self, open_engine: OpenEngine, on_host: HostEngine) -> None:
        """Lets a model label the texts that have no label, before a real run is planned."""
        return None

    def describe(self) -> None:
        """Logs a look at the data."""

    def fingerprint(self) -> dict[str, str]:
        """A digest of each part of the data that decides the run's course. A resume compares them."""

    def compile_evaluation(self, engine: Engine) -> None:
        """Compiles the graphs that validation and test share, without their data."""
        list(engine.predict([self.collator.collate([], {}, engine.batching.shape)] * engine.batching.replicas))

    def before_training(self, engine: Engine, start: InitialWeights, on_host: HostEngine) -> None:
        """A new run's engine has been given `start`. A task may fit some of the new weights to its data."""
        return None

    def evaluate(self, split: str, engine: Engine) -> Evaluation:
        """Predicts one of the `splits` with the engine's present weights, and scores it if it has labels."""

    def scorer(self, split: str) -> Scorer:
        """Returns the scorer of one of the `splits` that has labels."""

    def input_texts(self, split: str) -> Sequence[Sequence[str]]:
        """Returns what the model reads of one of the `splits`: one column of texts, two for pairs, or none."""

    def after_training(
        self, engine: Engine, validation: Evaluation | None, on_host: HostEngine
    ) -> tuple[Evaluation | None, Findings]:
        """The engine has the weights that were chosen, and `validation` is theirs. The other splits come later.

        A task may fit more to the validation rows, such as thresholds, and put it into the engine's weights. It then
        returns the evaluation of those weights.
        """
        return validation, Findings()

    def analyse(self, split: str, evaluation: Evaluation) -> ErrorAnalysis:
        """What the report shows of that split beside its scores."""

    def write_predictions(self, split: str, evaluation: Evaluation, run_folder: Path) -> None:
        """Writes them under `predictions/`, in the order of the input."""

    def export(self, folder: Path, tensors: Tensors) -> None:
        """Writes a folder that transformers loads, with the settings that the task's `Inference` needs."""


class Input(NamedTuple):
    """Files that are opened for `predict` or `evaluate`, and can be read once."""

    expected_rows: int | None
    predictions: Callable[[InferenceEngine, OnProgress], Iterator[dict[str, Any]]]  # all with the same keys
    scores: Callable[
        [InferenceEngine, OnProgress], dict[str, Any]
    ]  # `rows`, and the metrics with the leading one first


class Answers(NamedTuple):
    """What a model makes of some texts."""

    rows: list[dict[str, Any]]  # as `predict` returns them
    cut: int  # how many of the texts were too long
    logits: np.ndarray | None = None
    # A generated row is marked as truncated for either of these two reasons. Other tasks leave them empty.
    is_source_cut: Sequence[bool] = ()
    is_unfinished: Sequence[bool] = ()


class Inference(Protocol):
    """A fine-tuned model, for `load`, `predict`, `evaluate` and `export`. Using it does not change it."""

    workload: Workload
    collator: Collator  # shows the shapes
    text_count: int | None  # 2 if it reads pairs; None if that is not known
    remedy_for_cut_rows: str = "--max-seq-length keeps more"
    output_suffixes: Sequence[str] = (".csv", ".tsv", ".jsonl")  # that `write` knows; with none, any will do
    writes_only_for_files: bool = False  # the predictions for `--text` are then written as plain rows
    gives_plain_predictions: bool = False  # with no probability, score or offset beside them
    gives_offsets: bool = False  # into the texts, which must then reach it just as the user has them

    def __init__(self, options: LoadOptions, pretrained: Pretrained) -> None: ...

    @staticmethod
    def recognises(options: LoadOptions, pretrained: Pretrained) -> bool:
        """Whether this is the task to apply that model for. A model that none recognises is taken for a classifier."""
        return False

    def weights(self) -> InitialWeights:
        """It is an error if the model lacks any."""

    def open(self, options: EvaluateOptions) -> Input:
        """A mistake at the start of a file shows here, before the model loads."""

    def answers(self, texts: Split, engine: InferenceEngine) -> Answers: ...

    def onnx_config(self) -> dict[str, Any]:
        """Returns what an ONNX folder's config.json needs beyond the model's own."""
        return {}

    def warn_of_cut_rows(self, count: int) -> None:
        warn_of_cut_rows(count, self.workload.max_length, self.remedy_for_cut_rows)

    def write(self, stream: TextIO, rows: Iterable[Mapping[str, Any]], suffix: str) -> int:
        """Writes predictions, and counts them."""
        return write_rows(stream, rows, suffix)

    def summary(self, row: Mapping[str, Any]) -> str:
        """One prediction, for the terminal."""
        answers = row["prediction"] if isinstance(row["prediction"], list) else [row["prediction"]]
        return ", ".join(
            f"{name} ({row[f'prob_{name}']:.2f})" if f"prob_{name}" in row else str(name) for name in answers
        )


class Embeddings(NamedTuple):
    """The vectors of some texts."""

    vectors: np.ndarray  # float32 [texts, dimensions]
    token_counts: np.ndarray  # that were read, with the prefix and the special tokens
    is_cut: np.ndarray


@runtime_checkable
class EmbedsTexts(Protocol):
    """What the `Inference` of an embedder has as well."""

    dimensions: int
    pooling: str  # as Sentence Transformers names it
    prefixes: dict[str, str]  # by kind: query and document

    @property
    def needs_kind(self) -> bool:
        """Returns whether queries or documents have a prefix, and a text of no stated kind has none."""

    def embeddings(self, texts: Sequence[str], engine: InferenceEngine, kind: str | None = None) -> Embeddings: ...

    def similarities(self, queries: np.ndarray, documents: np.ndarray) -> np.ndarray:
        """Returns [queries, documents], from their vectors."""

    def refuse_to_predict(self) -> None:
        """Raises the error for a user who asks for labels."""


def loss_sums(ops: Ops, weights: Array, losses: Array, is_correct: Array | None) -> dict[str, Array]:
    """A `LossFunction`'s result, from each target's weight, loss and, where accuracy has a meaning, verdict."""
    counted = ops.zeros_like(weights) if is_correct is None else ops.astype(weights > 0, "float32")
    correct = counted if is_correct is None else counted * ops.astype(is_correct, "float32")
    return {"loss": ops.sum(weights * losses), "correct": ops.sum(correct), "counted": ops.sum(counted)}


def predict_logits(collator: Collator, examples: range, width: int, engine: InferenceEngine) -> np.ndarray:
    """[examples, width], in order, from a head whose `logits` are [rows, slots, width]."""
    logits = np.full((len(examples), width), np.nan, np.float32)
    for batch, outputs in engine.predict(prediction_batches(collator, examples, engine.batching)):
        is_real = batch.examples >= 0
        logits[batch.examples[is_real] - examples.start] = outputs["logits"][is_real]
    return finite(logits)


def finite(logits: np.ndarray) -> np.ndarray:
    if not np.isfinite(logits).all():
        raise TrainingError(
            "The model's outputs are not finite. Use --precision float32, or train it with a lower --lr."
        )
    return logits
