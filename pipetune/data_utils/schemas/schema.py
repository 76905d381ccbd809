"""What a task needs of a file: the usual names of its fields, and what is known of one file before it is opened."""

from __future__ import annotations

from dataclasses import dataclass
from typing import AbstractSet, Literal, Sequence

from pipetune.data_utils.readers.spec import ReadSpec
from pipetune.data_utils.schemas.usual_names import (
    ID_TIERS,
    LABEL_TIERS,
    TEXT_TIERS,
    USUAL_NAMES,
    Tiers,
    names,
    tiers,
)

Labels = Literal["required", "optional", "ignored"]


@dataclass(frozen=True)
class Schema:
    """The usual names of a task's fields. Any of them also marks a row as a header."""

    task: str
    texts: Tiers = ()
    labels: Tiers = ()
    ids: Tiers = ID_TIERS
    other_names: AbstractSet[str] = frozenset()
    part: str = ""  # which of its files, if the task has several kinds

    @property
    def name(self) -> str:
        return self.part or self.task

    @property
    def usual_names(self) -> frozenset[str]:
        return frozenset().union(*self.texts, *self.labels, *self.ids, self.other_names)


@dataclass(frozen=True)
class Request:
    """What one file is opened for."""

    schema: Schema
    labels: Labels = "required"
    split: str | None = None  # train, validation, test or unlabelled; None outside a run
    text_count: int | None = None  # how many texts the model reads, if that is settled
    group_column: str | None = None  # only a training file must have it
    class_names: AbstractSet[str] = frozenset()  # the labels that are known already
    output_names: Sequence[str] = ()  # a model's outputs, if they may be named after label columns
    target_flag: str = ""  # names the file of T5's targets, if this one has only sources
    earlier: Sequence[ReadSpec] = ()  # of the files that this one should be read like
    earlier_names: AbstractSet[str] = frozenset()  # the keys of all the first file's columns


CLASSIFICATION = Schema("classification", TEXT_TIERS, LABEL_TIERS, other_names=USUAL_NAMES)

_TARGET_TIERS = tiers(
    "target targets targettext tgt output", "summary highlights translation answer response completion"
)
TEXT_TO_TEXT = Schema(
    "text_to_text",
    TEXT_TIERS,
    _TARGET_TIERS + LABEL_TIERS,
    other_names=USUAL_NAMES | names("source src article prompt"),
)
TARGET_LINES = Schema("text_to_text", part="targets")
