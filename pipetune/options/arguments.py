"""Turns the arguments of a Python call into options. It tells a config from data, and texts from file names."""

from __future__ import annotations

import difflib
import os
import re
from pathlib import Path
from typing import Any, Iterable, Mapping

from pipetune.options.aliases import OPTION_ALIASES, SHORT_NAMES
from pipetune.options.config_files import MAX_BYTES, find_config, parse_config
from pipetune.options.fields import Section, leaves
from pipetune.options.loading import load_options, with_overrides
from pipetune.options.memory_tables import is_table
from pipetune.options.training import Options
from pipetune.utilities import nested
from pipetune.utilities.errors import UserError

_YAML_SUFFIXES = (".yml", ".yaml")
_DATA_SUFFIXES = (".csv", ".tsv", ".jsonl", ".parquet", ".xlsx", ".conll", ".gz", ".zip")
_RASA_KEY = re.compile(rb"^(\xef\xbb\xbf)?nlu:", re.MULTILINE)  # perhaps after a byte-order mark
_JSON_KEY = re.compile(r'"(\w+)"\s*:')
_PATH_WITHOUT_SPACES = re.compile(r"\S*(/\S*|\.[A-Za-z]\w{0,9})")

_OPTION_NAMES = [*(leaf.name for leaf in leaves(Options)), *OPTION_ALIASES]
_TOP_LEVEL_NAMES = {"config", "extends", "format_version", *(name.partition(".")[0] for name in _OPTION_NAMES)}
# The options that name a model or a run, and so may be given what `train` returned.
_RUN_OPTIONS = ("model", "teacher", "resume", "pretrained_ckpt_path")
# These sections have names that suggest a table.
_KEYWORD_FOR_TABLE = {"data": "train_file", "validation": "validation_file"}


def run_folder_or_itself(value: Any) -> Any:
    """Returns the run folder if `value` is what `train` returned, and otherwise `value`."""
    if isinstance(value, Mapping) and "run_dir" in value:
        return value["run_dir"]
    return value


def _is_path(value: Any) -> bool:
    return isinstance(value, (str, os.PathLike))


def _are_mostly_options(keys: Iterable[Any]) -> bool:
    """A table may have a column such as `name` or `task`, and a config may have a misspelt key."""
    are_options = [str(key).partition(".")[0] in _TOP_LEVEL_NAMES for key in keys]
    return 2 * sum(are_options) > len(are_options) or not are_options


def _is_broken_config(path: Path) -> bool:
    """Returns True if a file that does not parse has a config's keys, so that it gets a config's error."""
    if not os.access(path, os.R_OK) or path.stat().st_size > MAX_BYTES:
        return False
    keys = set(_JSON_KEY.findall(path.read_text(encoding="utf-8", errors="replace")))
    known = {part for name in [*_OPTION_NAMES, *_TOP_LEVEL_NAMES] for part in name.split(".")}
    return 2 * len(keys & known) > len(keys)


def _is_config_file(name: str) -> bool:
    """Returns True if the path names a config, and False if it names training data."""
    suffix = Path(name).suffix.lower()
    if suffix in _DATA_SUFFIXES:
        return False
    try:
        path = find_config(name)
    except UserError:
        is_folder = os.path.isdir(os.path.expanduser(name))
        return not is_folder and suffix in ("", *_YAML_SUFFIXES)
    if path.suffix.lower() in _YAML_SUFFIXES:
        return not (os.access(path, os.R_OK) and _RASA_KEY.search(path.read_bytes()))
    try:
        values = parse_config(path)
    except UserError:
        return _is_broken_config(path)
    return _are_mostly_options(values) and not isinstance(values.get("data"), list)


def _is_option_mapping(value: Any) -> bool:
    """Returns False for a mapping of columns or of splits."""
    return isinstance(value, Mapping) and (not is_table(value) or _are_mostly_options(value))


def _as_keyword(name: str) -> str:
    """Returns how a Python call sets the option of this dotted name."""
    short_names = {full: short for short, full in SHORT_NAMES.items()}
    section, *inner = short_names.get(name, name).split(".")
    if section == "data" and inner:
        return f"{inner[0]}=..."
    value = "..."
    for key in reversed(inner):
        value = f'{{"{key}": {value}}}'
    return f"{section}={value}"


def _unknown_keyword(keyword: str) -> UserError:
    by_last_part = {name.rpartition(".")[2]: name for name in reversed(_OPTION_NAMES)}
    nearest = difflib.get_close_matches(keyword, by_last_part, n=1)
    if nearest:
        return UserError(f"Unknown option '{keyword}'. Did you mean {_as_keyword(by_last_part[nearest[0]])}?")
    return UserError(f"Unknown option '{keyword}'. `pipetune train --help-all` lists them.")


def _nested_keywords(keywords: Mapping[str, Any]) -> dict[str, Any]:
    """Returns keywords as nested options. An option of the section `data` may go without that prefix."""
    values: dict[str, Any] = {}
    for keyword, value in keywords.items():
        if keyword in _KEYWORD_FOR_TABLE and is_table(value) and not isinstance(value, (Mapping, Section)):
            raise UserError(f"{keyword} takes a dict of options. Give the table as {_KEYWORD_FOR_TABLE[keyword]}=.")
        if "." in keyword or keyword in _TOP_LEVEL_NAMES:
            name = keyword
        elif f"data.{keyword}" in _OPTION_NAMES:
            name = f"data.{keyword}"
        else:
            raise _unknown_keyword(keyword)
        values = nested.with_value(values, name, run_folder_or_itself(value) if name in _RUN_OPTIONS else value)
    return values


def training_options(source: Any, keywords: Mapping[str, Any]) -> Options:
    """Returns the options of `pipetune.train(source, **keywords)`. The source is the training data or a config."""
    values = _nested_keywords(keywords)
    config = values.pop("config", None)
    is_config_file = _is_path(source) and _is_config_file(os.fspath(source))
    if is_config_file or isinstance(source, Options) or _is_option_mapping(source):
        if config is not None:
            raise UserError("The first argument already holds options, and so does config. Give only one of them.")
        if is_config_file:
            return load_options(source, **values)
        if isinstance(source, Options):
            return with_overrides(source, values)
        return load_options(**nested.merge(_nested_keywords({str(key): source[key] for key in source}), values))
    if source is None:
        return load_options(config, **values)
    return load_options(config, **_with_training_data(values, source))


def _with_training_data(values: Mapping[str, Any], data: Any) -> dict[str, Any]:
    if isinstance(data, (bytes, int, float)):
        raise UserError(f"train cannot learn from {data!r:.40}. Give it a table, or the path of a file or a config.")
    if isinstance(data, (list, tuple)) and not data:
        raise UserError("The list of training data is empty. Check the step that made it.")
    if nested.get(values, "data.train_file") is not nested.MISSING:
        raise UserError("The first argument is the training data, and so is train_file. Give only one of them.")
    return nested.with_value(values, "data.train_file", data)


def check_callback_list(callbacks: Any) -> None:
    """Refuses a second table or a list of labels, which other libraries take in the place of our callbacks."""
    is_sequence = isinstance(callbacks, (list, tuple))
    if not is_sequence or any(isinstance(each, (str, int, float, list, tuple, dict)) for each in callbacks):
        raise UserError(
            "The second argument of train is a list of callbacks. Give labels as a column, as in "
            'train({"text": texts, "label": labels}), and validation rows as validation_file=table.'
        )


def _looks_like_path(text: str) -> bool:
    if text.lower().endswith(_DATA_SUFFIXES) or _PATH_WITHOUT_SPACES.fullmatch(text):
        return True
    return "\0" not in text and os.path.exists(os.path.expanduser(text))


def are_texts(value: Any) -> bool:
    """Returns True for a text or a list of texts, and False for files and tables.

    Strings are file names only if every one of them exists or looks like a path. A misspelt file name then gets an
    error, and one text such as "README.md" among others is still a text.
    """
    items = value if isinstance(value, (list, tuple)) else [value]
    if any(isinstance(item, os.PathLike) or is_table(item) or isinstance(item, (Mapping, tuple)) for item in items):
        return False
    strings = [item for item in items if isinstance(item, str)]
    if not strings or all(map(_looks_like_path, strings)):
        if strings and not any(os.path.exists(os.path.expanduser(name)) for name in strings):
            raise UserError(
                f"There is no file {strings[0]!r:.200}. Check the path, or if it is a text, give it as text=."
            )
        return False
    return True
