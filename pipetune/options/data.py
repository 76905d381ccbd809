"""The options under `data`: the user's files, how to read them, and how to treat the labels."""

# Pydantic evaluates these annotations at run time, on Python 3.8 too, so they use the `typing` spellings.
# ruff: noqa: UP006, UP007, UP045

from __future__ import annotations

from functools import partial
from typing import Any, Dict, List, Literal, Optional, Union

from pydantic import BeforeValidator, NonNegativeInt, PositiveFloat, WrapValidator
from typing_extensions import Annotated

from pipetune.options.fields import Recipe, RowTasks
from pipetune.options.memory_tables import MemoryTable
from pipetune.options.reading import SEPARATOR_HELP, FileFormatOptions, OneOrMore, ReadsLabels, as_list


def _keeping_table(value: Any, as_text: Any) -> str:
    """Pydantic would make a plain `str` of its name."""
    return value if isinstance(value, MemoryTable) else as_text(value)


def _as_classes(value: Any) -> Any:
    """A list in which some names have a description becomes a mapping. One word may list several names, with commas."""
    items = [value] if isinstance(value, str) else value
    if not isinstance(items, (list, tuple)):
        return value
    if len(items) == 1 and isinstance(items[0], str):
        return items[0].split(",")
    if not any(isinstance(item, dict) for item in items):
        return items
    described: dict[Any, Any] = {}
    for item in items:
        described.update(item if isinstance(item, dict) else {str(item): None})
    return described


Classes = Annotated[Union[List[str], Dict[str, Optional[str]], None], BeforeValidator(_as_classes)]
FilesOrTables = Annotated[List[Annotated[str, WrapValidator(_keeping_table)]], BeforeValidator(as_list)]
Problem = Literal["single_label", "multi_label", "regression"]

CLASSIFICATION = ["classification"]
_FEW_LABELS: dict[str, Any] = {"tasks": CLASSIFICATION, "needs": ["do_training"]}

Training = partial(Recipe, needs=["do_training"])
DataFile = partial(Recipe, input_path=True, resumable=True)  # it may move, because a resume compares the contents


class DataOptions(FileFormatOptions):
    """The user's files or Hub data set, how to read them, and how to treat the labels."""

    # Narrower than for `predict`, which accepts it for T5 too.
    label_separator: Optional[str] = ReadsLabels(None, SEPARATOR_HELP)
    train_file: FilesOrTables = DataFile(list, "Your training file or files, in place of a GLUE task.")
    validation_file: FilesOrTables = DataFile(
        list, "Validation file or files. Unset: split off the training rows.", needs=["do_validation"]
    )
    test_file: FilesOrTables = DataFile(
        list, "File or files to predict after training, and to score if labelled.", needs=["do_test"]
    )
    unlabelled_file: FilesOrTables = DataFile(
        list, "Texts without labels, to learn from and to choose to_label.csv from.", **_FEW_LABELS
    )
    max_unlabelled_rows: Optional[NonNegativeInt] = Recipe(
        None,
        "Use a random sample of at most so many unlabelled rows. Unset: 20,000, or 100,000 with a teacher. With 0, "
        "training rows without a label are left out. Without a teacher, no more than 100,000 are learnt from.",
        **_FEW_LABELS,
    )
    classes: Classes = Recipe(
        None,
        "The class names, or a mapping of names to descriptions. With them, no labelled row is needed.",
        tasks=CLASSIFICATION,
    )
    other_class: Optional[str] = Recipe(
        None, "The name of the answer for texts outside every class. It needs no examples.", min_length=1, **_FEW_LABELS
    )
    answer_rate: float = Recipe(
        0.96,
        "With other_class, the share of the texts inside the classes that should get a class.",
        ge=0.5,
        lt=1,
        **_FEW_LABELS,
    )
    hub_dataset: Optional[str] = Recipe(None, "A Hugging Face data set, as owner/name[:config][@REVISION].")
    test_text_columns: OneOrMore = RowTasks(list, "The test file's text columns, if named differently.", max_length=2)
    problem: Optional[Problem] = Recipe(None, "The kind of labels. Unset: inferred and printed.", tasks=CLASSIFICATION)
    positive_class: Optional[str] = Recipe(
        None,
        "Of two classes, the one that F1 and a submission mean. Unset: by their names and counts, and printed.",
        tasks=CLASSIFICATION,
        source="any",
    )
    scale_targets: bool = Recipe(
        True, "Learn a regression on standardised targets. Predictions keep their units.", tasks=CLASSIFICATION
    )
    group_column: Optional[str] = Recipe(
        None, "Rows that share its value, such as a customer or a document, stay on one side of every split."
    )
    validation_fraction: float = Recipe(
        0.1, "The share of rows held out when none are given. With other_class, up to 0.25 of a small set.", ge=0, lt=1
    )
    split_seed: Optional[int] = Recipe(None, "Fixes which rows are held out. Unset: seed.", ge=0, lt=2**32)
    train_on_held_out: Optional[bool] = Training(
        None,
        "At the end, fit the head to the rows that were held out too. Unset: with a probe, on up to 3,000 rows.",
        tasks=CLASSIFICATION,
    )
    calibrate: bool = Training(
        True, "Fit a temperature, and multi-label thresholds, on the validation rows.", tasks=CLASSIFICATION
    )
    class_weights: Union[Literal["balanced"], Dict[str, PositiveFloat], None] = Recipe(
        None,
        "Loss weights: 'balanced', or a mapping such as {spam: 5}; unnamed classes get 1.",
        tasks=CLASSIFICATION,
        source="any",
    )
    balanced_sampling: bool = Recipe(
        False, "Each epoch, draw as many rows of every class as the rarest has.", tasks=CLASSIFICATION, source="any"
    )
    submission_template: Optional[str] = DataFile(
        None, "A table of ids to fill with test probabilities, joined by id.", tasks=CLASSIFICATION, needs=["do_test"]
    )
