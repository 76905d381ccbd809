"""The parts of a classifier's recipe that follow the model and the data.

They were chosen on rows cut from the training files. With a sentence encoder, a head from a probe did best on few rows
a class, and one from the priors on multi-label data. A high learning rate for the head undid what a probe had gained.
"""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any, Iterable

from pipetune.data_utils.schemas.rows import Split
from pipetune.data_utils.splits.dataset import Dataset
from pipetune.data_utils.tokens.examples import Examples
from pipetune.options.training import HeadStart, Options
from pipetune.tasks.classification import calibration
from pipetune.tasks.classification.classifier import Classifier
from pipetune.tasks.classification.head import MOST_PROBED_ROWS
from pipetune.tasks.classification.labels import class_counts
from pipetune.utilities.arithmetic import ceil_div
from pipetune.utilities.wording import listed

# The rows that a head is fitted to are read on the host, whatever trains. This is a few minutes of two cores.
_MOST_HOST_FLOPS = 3e13
_FEWEST_EPOCHS, _MOST_EPOCHS, _ENOUGH_UPDATES = 3, 10, 120
_HEAD_RATE_FROM_PRIORS = 1e-2
_FEWEST_TO_CHOOSE_AN_EPOCH = 300
_UPDATES_OF_A_STUDENT = 3000  # with a head that starts at random


@dataclass(frozen=True)
class Recipe:
    """What is done to the head before training, and with the validation rows after it."""

    head_start: HeadStart = "random"
    trains_on_held_out: bool = False
    calibrates: bool = False


def _suits_the_host(classifier: Classifier, examples: Examples) -> bool:
    flops_per_token = sum(block.flops_per_token for block in classifier.blocks)
    return bool(flops_per_token * examples.lengths.mean() * min(len(examples), MOST_PROBED_ROWS) <= _MOST_HOST_FLOPS)


def _usual_start(classifier: Classifier, examples: Examples) -> HeadStart:
    if classifier.labels.problem == "multi_label":
        # From zero logits, the first epochs go on learning that most labels are absent. A probe does worse than the
        # priors here: it learns the few rows of each rare label by heart, and leaves the encoder little gradient.
        return "priors"
    return "probe" if classifier.reads_embeddings and _suits_the_host(classifier, examples) else "random"


def _epochs_for(updates: int, options: Options, epoch_size: int) -> int:
    enough = ceil_div(updates, ceil_div(epoch_size, options.global_batch.examples_per_update))
    return min(_MOST_EPOCHS, max(_FEWEST_EPOCHS, enough))


def _length_and_rates(options: Options, start: HeadStart, epoch_size: int) -> dict[str, Any]:
    """For a sentence encoder. Other models get the run's defaults, which suit a head that starts at random."""
    chosen: dict[str, Any] = {}
    if not (options.num_epochs or options.total_num_train_samples):
        chosen["num_epochs"] = _epochs_for(_ENOUGH_UPDATES, options, epoch_size)
    optimizer = options.optimizer_opts
    if start == "priors" and optimizer.name == "AdamW" and not optimizer.learning_rate.head_learning_rate:
        chosen["optimizer_opts.learning_rate.head_learning_rate"] = _HEAD_RATE_FROM_PRIORS
    return chosen


def absent_classes(dataset: Dataset, scored: Split) -> list[str]:
    """Returns the classes or labels that are trained on, but that none of the `scored` rows has."""
    labels = dataset.labels
    if labels.problem == "regression" or scored.targets is None:
        return []
    trained = sum(class_counts(labels, phase.targets) for phase in dataset.phases if phase.targets is not None)
    is_absent = (trained > 0) & (class_counts(labels, scored.targets) == 0)
    return [name for name, absent in zip(labels.names, is_absent) if absent and name != labels.other]


def why_last_weights(recipe: Recipe, dataset: Dataset) -> str:
    """Returns the reason, if the validation rows should not choose among the epochs."""
    if "validation" not in dataset.held_out:
        return ""
    is_few = len(dataset.held_out["validation"]) < _FEWEST_TO_CHOOSE_AN_EPOCH
    if recipe.trains_on_held_out or (dataset.labels.other and is_few):
        return "so few validation rows could choose an epoch only by luck"
    absent = absent_classes(dataset, dataset.held_out["validation"])
    return f"no validation row has {listed(absent)}" if absent else ""


def advice(classifier: Classifier, training: Iterable[Examples]) -> str:
    """Returns what to try if a baseline beats the model."""
    ideas = ["more --epochs", "another --lr", "a larger --model, or one for the texts' language and field"]
    if classifier.long_texts != "windows" and any(examples.cut_rows for examples in training):
        ideas.insert(0, "--long-texts windows, since the model did not read all rows to their end")
    return f"Try {'; '.join(ideas)}; or correct the labels that look wrong"


def choose_recipe(
    options: Options,
    classifier: Classifier,
    dataset: Dataset,
    examples: Examples,
    epoch_size: int,
    *,
    has_guesses: bool = False,
    needs_one_epoch: bool = False,
) -> tuple[Recipe, dict[str, Any]]:
    """The recipe, and the options that spell it out. `epoch_size` is that of the first phase's sampler.

    A run `has_guesses` if its head starts from prototypes. `needs_one_epoch` is that of its `TrainingRows`.
    """
    start = "probe" if has_guesses else options.head_start or _usual_start(classifier, examples)
    chosen: dict[str, Any] = {"head_start": start}
    is_new_sentence_head = classifier.reads_embeddings and start != "random" and not classifier.keeps_head
    if is_new_sentence_head:
        chosen.update(_length_and_rates(options, start, epoch_size))
    if not options.uses_own_data:
        return Recipe(start), chosen
    if not (options.num_epochs or options.total_num_train_samples):
        if needs_one_epoch:
            chosen["num_epochs"] = 1
        elif options.teacher and not is_new_sentence_head:
            chosen["num_epochs"] = _epochs_for(_UPDATES_OF_A_STUDENT, options, epoch_size)

    refits = options.data.train_on_held_out
    if refits is None:
        # After later phases, a fit to all rows would undo their having come last.
        is_split_off = dataset.split_off is not None and "validation" in dataset.held_out
        is_small_set = is_split_off and len(dataset.phases) == 1 and len(examples) <= MOST_PROBED_ROWS
        refits = is_new_sentence_head and start == "probe" and is_small_set
        # The threshold of "other" holds only for the head that it was fitted for.
        refits = refits and not options.data.other_class
    chosen["data.train_on_held_out"] = refits
    validation_rows = len(dataset.held_out.get("validation", ()))
    has_classes = dataset.labels.problem != "regression"
    calibrates = options.data.calibrate and has_classes and validation_rows >= calibration.FEWEST_ROWS
    return Recipe(start, refits and validation_rows > 0, calibrates), chosen
