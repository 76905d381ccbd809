"""How a run read its tables. The export keeps it, so that `predict` and `evaluate` read like files in the same way."""

from __future__ import annotations

import json
import logging
import os
import zlib
from dataclasses import asdict, dataclass, field, replace
from functools import partial
from typing import Any, Callable, Mapping, Sequence

from pipetune.data_utils.labels.columns import Columns, ColumnSpec, matching_columns, unique_title
from pipetune.data_utils.labels.usual_names import USUAL_NAMES
from pipetune.data_utils.tables.formats import format_of
from pipetune.data_utils.tables.sources import encoding_of, unpacked_name
from pipetune.data_utils.tables.table import Table, name_key
from pipetune.options.fields import flag
from pipetune.options.memory_tables import MemoryTable
from pipetune.options.training import FileFormatOptions
from pipetune.utilities.errors import UserError

log = logging.getLogger(__name__)

_FORMAT_OPTIONS = {"header", "delimiter", "quoting", "sheet"}


def header_digest(names: Sequence[str]) -> int:
    """Tells a table's columns again without publishing their names. Without a header, it tells their number."""
    return zlib.crc32(json.dumps(list(names)).encode())


@dataclass(frozen=True)
class ColumnChoice:
    """The columns that were read of one kind of table: by name, or by number from 1 where they have none."""

    header: int  # the `header_digest`
    texts: list[str]
    labels: list[str]
    id: str | None = None
    suffix: str = ""  # of the file
    by_name: bool = True  # else the titles mean nothing in a table with other columns

    @classmethod
    def of(cls, path: str, table: Table, columns: Columns) -> ColumnChoice:
        title = partial(unique_title, table)
        texts, labels = list(map(title, columns.texts)), list(map(title, columns.labels))
        by_name = [*texts, *labels] == [table.names[column] for column in (*columns.texts, *columns.labels)]
        id_title = None if columns.id is None else title(columns.id)
        suffix = "" if os.path.isdir(path) else unpacked_name(path).suffix.lower()  # a folder's is part of its name
        return cls(header_digest(table.names), texts, labels, id_title, suffix, by_name)


@dataclass
class Reading:
    """The columns of each kind of table, the training file's first, and the options that the user gave for them."""

    tables: list[ColumnChoice] = field(default_factory=list)
    options: dict[str, Any] = field(default_factory=dict)

    @classmethod
    def begun_with(cls, options: FileFormatOptions) -> Reading:
        names = {*_FORMAT_OPTIONS, "encoding", "label_separator", "no_label"}
        return cls([], options.model_dump(include=names, exclude_none=True))

    @classmethod
    def of_export(cls, settings: Mapping[str, Any]) -> Reading:
        stored = settings.get("reading")
        return cls([ColumnChoice(**table) for table in stored["tables"]], stored["options"]) if stored else cls()

    def as_settings(self) -> dict[str, Any]:
        return {"reading": asdict(self)}

    def add(self, choice: ColumnChoice) -> None:
        if choice not in self.tables:
            self.tables.append(choice)

    @property
    def column_names(self) -> list[str]:
        return [name for choice in self.tables if choice.by_name for name in (*choice.texts, *choice.labels)]

    @property
    def label_names(self) -> list[str]:
        """Those of the training file's label columns, if it has a header."""
        return self.tables[0].labels if self.tables and self.tables[0].by_name else []

    @property
    def format_options(self) -> dict[str, Any]:
        return {name: value for name, value in self.options.items() if name in _FORMAT_OPTIONS}

    def encoding_for(self, path: str, given: str | None) -> str | None:
        """A code page decodes nearly anything, so it would turn a UTF-8 file into nonsense."""
        stored = self.options.get("encoding")
        if given or not stored or isinstance(path, MemoryTable) or format_of(path) != "text":
            return given
        return None if encoding_of(path, quietly=True) == "utf-8" else stored

    def _choice_for(self, table: Table) -> ColumnChoice | None:
        digest = header_digest(table.names)
        alike = [choice for choice in self.tables if choice.header == digest]
        named = [c for c in self.tables if c.by_name and all(_has_named(table, name) for name in c.texts)]
        return next(iter([*alike, *named]), None)

    def open_alike(self, path: str, given: FileFormatOptions, open_with: Callable[[Any], Table]) -> Table | None:
        """The table under the stored options, if that shows it to be like one of the run's."""
        if unpacked_name(path).suffix.lower() not in {choice.suffix for choice in self.tables}:
            return None
        unset = {name: value for name, value in self.format_options.items() if getattr(given, name) is None}
        try:
            table = open_with(given.model_copy(update=unset))
        except UserError:
            return None
        first_row = table.sample[0][1] if table.sample else []
        hides_header = unset.get("header") is False and any(name_key(cell) in USUAL_NAMES for cell in first_row)
        if hides_header or self._choice_for(table) is None:
            return None
        if unset:
            flags = ", ".join(f"{flag(name)} {json.dumps(value)}" for name, value in sorted(unset.items()))
            log.info("%s is read as in training: %s.", path, flags)
        return table

    def preferring(self, table: Table, spec: ColumnSpec) -> ColumnSpec:
        """`spec` with the run's columns, wherever this table has them and the user has named no others."""
        choice = self._choice_for(table)
        is_alike = choice is not None and choice.header == header_digest(table.names)
        labels = choice.labels if choice and choice.labels else self.label_names
        if not (is_alike or all(_has_named(table, name) for name in labels)):
            labels = []
        has_id = choice and choice.id and (is_alike or _has_named(table, choice.id))
        given = {*spec.given_texts, *spec.given_labels}
        taken = {column for name in given for column in matching_columns(table, name)}

        def if_free(names: Sequence[str]) -> Sequence[str]:
            return () if any(taken.intersection(matching_columns(table, name)) for name in names) else names

        return replace(
            spec,
            preferred_texts=if_free(choice.texts if choice else ()),
            preferred_labels=if_free(labels) or spec.preferred_labels,
            given_id=spec.given_id or (choice.id if choice and has_id else None),
        )


def _has_named(table: Table, name: str) -> bool:
    """By its name, as opposed to its number."""
    return any(name_key(table.names[column]) == name_key(name) for column in matching_columns(table, name))
