"""Tables that a Python call gives in place of files. Each gets a name, which stands in the options as a path does."""

from __future__ import annotations

import logging
import os
from typing import Any, Mapping

import yaml

from pipetune.utilities import nested
from pipetune.utilities.errors import UserError
from pipetune.utilities.wording import listed

log = logging.getLogger(__name__)

_FILE_OPTIONS = "data.train_file", "data.validation_file", "data.test_file", "data.unlabelled_file", "input"
_SPLIT_KEYS = {
    "data.train_file": ("train", "training"),
    "data.validation_file": ("validation", "valid", "val", "dev", "eval"),
    "data.test_file": ("test", "testing"),
}


class MemoryTable(str):
    """The name that messages give a table, such as `<train_file>`, with the user's object attached."""

    content: Any

    @classmethod
    def of(cls, content: Any, name: str) -> MemoryTable:
        table = cls(f"<{name}>")
        table.content = content
        return table

    def with_content(self, content: Any) -> MemoryTable:
        """Returns a table of the same name that holds `content`."""
        return self.of(content, self.strip("<>"))


yaml.SafeDumper.add_representer(MemoryTable, yaml.SafeDumper.represent_str)  # wherever options are shown


def is_table(value: Any) -> bool:
    """Any object that is no path is taken for one. Its reader says if it is of an unknown kind."""
    if isinstance(value, (list, tuple)):  # of records, as opposed to paths or tables
        return any(isinstance(item, (Mapping, tuple)) for item in value)
    if isinstance(value, Mapping):  # of columns or of splits
        return bool(value) and not any(map(_is_scalar, value.values()))
    return not _is_scalar(value)


def _is_scalar(value: Any) -> bool:
    return value is None or isinstance(value, (str, bytes, os.PathLike, int, float))


def _holds_splits(value: Any) -> bool:
    """Returns whether the value maps the names of splits to tables, as a `DatasetDict` does."""
    return isinstance(value, Mapping) and bool(value) and all(map(_is_split, value.values()))


def _is_split(part: Any) -> bool:
    is_column = getattr(part, "ndim", 2) == 1 or hasattr(type(part), "to_frame")
    return is_table(part) and not is_column


def _named(value: Any, name: str) -> Any:
    if _holds_splits(value):
        raise UserError(f"{name} holds the splits {listed(list(map(str, value)))}. Give it one of them.")
    if is_table(value):
        return [MemoryTable.of(value, name)]
    if not isinstance(value, (list, tuple)):
        return value
    return [MemoryTable.of(item, f"{name}[{index}]") if is_table(item) else item for index, item in enumerate(value)]


def _with_splits_apart(values: Mapping[str, Any]) -> Mapping[str, Any]:
    """Splits that are given as `train_file` go to their own options, unless those are set."""
    splits = nested.get(values, "data.train_file")
    if not _holds_splits(splits) or not set(splits) & set(_SPLIT_KEYS["data.train_file"]):
        return values
    values, unused = nested.without(values, "data.train_file"), dict(splits)
    for option, keys in _SPLIT_KEYS.items():
        key = next((key for key in keys if key in splits), None)
        if key and nested.get(values, option) is nested.MISSING:
            values = nested.with_value(values, option, unused.pop(key))
    if unused:
        log.warning("Of the splits in train_file, these are not used: %s.", listed(list(map(str, unused))))
    return values


def _as_plain(value: Any) -> Any:
    """Returns NumPy's numbers as Python's, and an array of names, such as `frame.columns[2:]`, as a list."""
    if isinstance(value, dict):
        return {key: _as_plain(item) for key, item in value.items()}
    if isinstance(value, list):
        return [_as_plain(item) for item in value]
    if not hasattr(type(value), "tolist"):
        return value
    is_list_of_names = getattr(value, "ndim", None) == 1 and all(isinstance(item, str) for item in value)
    return value.tolist() if is_list_of_names or getattr(value, "ndim", None) == 0 else value


def with_tables_named(values: Mapping[str, Any]) -> dict[str, Any]:
    """Returns nested options with a `MemoryTable` for each table among them, and with plain values for the others."""
    result = dict(_with_splits_apart(values))
    for option in _FILE_OPTIONS:
        value = nested.get(result, option)
        if value is not nested.MISSING:
            result = nested.with_value(result, option, _named(value, option.rpartition(".")[2]))
    if isinstance(result.get("later_phases"), (list, tuple)):
        result["later_phases"] = phases = list(result["later_phases"])
        for index, phase in enumerate(phases):
            if isinstance(phase, Mapping) and "train_file" in phase:
                phases[index] = {**phase, "train_file": _named(phase["train_file"], f"later_phases[{index}]")}
    return _as_plain(result)
