"""Brings what an earlier release stored up to the present format: a run's config.yml, and a saved model's settings.

Format 1 was written by two releases, and the first had fewer options. So each of its migrations fills in what the
first release did, and whatever the stored values state stays as it is.
"""

from __future__ import annotations

from typing import Any, Mapping

from pipetune.options.fields import ROW_TASKS
from pipetune.utilities import nested
from pipetune.utilities.errors import UserError
from pipetune.utilities.model_source import SETTINGS_KEY
from pipetune.utilities.writing import FORMAT_VERSION

VERSION_KEY = "format_version"

# In format 1 config.yml stated no version. A run wrote all of these, and a person does not.
_KEYS_OF_FORMAT_1 = {"tokenizer", "pretrained_ckpt_path", "do_test", "compile_only", "dry_run"}
_WINDOWS_OF_FORMAT_1 = 32
_UNSET: tuple[Any, ...] = (nested.MISSING, None, [])


def _checked_version(stated: Any, source: str) -> int:
    if not str(stated).isdecimal():
        raise UserError(f"{source}: {VERSION_KEY} is {stated!r}, which is no version. Restore it, or remove it.")
    if int(stated) > FORMAT_VERSION:
        raise UserError(f"{source} has format {stated}, from a newer pipetune. Upgrade pipetune to open it.")
    return int(stated)


def config_version(values: Mapping[str, Any], source: str) -> int:
    """Returns the format of a config. One that a person wrote has the present format."""
    if VERSION_KEY in values:
        return _checked_version(values[VERSION_KEY], source)
    return 1 if values.keys() >= _KEYS_OF_FORMAT_1 else FORMAT_VERSION


def _is_on(value: Any) -> bool:
    """A YAML file's values are still text here."""
    return str(value).lower() == "true"


def _config_from_1_to_2(values: dict[str, Any]) -> dict[str, Any]:
    def stored(name: str) -> Any:
        value = nested.get(values, name)
        return None if value is nested.MISSING else value

    task = values.get("task")
    trains = _is_on(values.get("do_training"))
    has_own_data = any(stored(f"data.{name}") for name in ("train_file", "validation_file", "test_file", "hub_dataset"))
    earlier: dict[str, Any] = {}
    if trains and task in ("classification", "token_classification"):
        earlier["head_start"] = "random"
    if task == "classification":
        earlier["pooling"] = "first"
        if has_own_data:
            earlier.update({"data.no_label": [], "data.scale_targets": False})
        if has_own_data and trains:
            earlier.update({"data.train_on_held_out": False, "data.calibrate": False})
        if values.get("long_texts") == "windows":
            earlier["max_windows"] = _WINDOWS_OF_FORMAT_1
    if trains and _is_on(values.get("do_validation")) and stored("validation.every") != "end":
        refits = task == "classification" and has_own_data and _is_on(stored("data.train_on_held_out"))
        asks_for_best = stored("validation.metric") or stored("validation.patience")
        earlier["validation.export"] = "last" if refits and not asks_for_best else "best"
        if task == "ranking" and not stored("validation.metric"):
            values = nested.with_value(values, "validation.metric", "p_at_20")
    if task not in ROW_TASKS:  # where these had no effect
        values = {
            name: values[name] for name in values if name not in ("folds", "fold", "later_phases", "keep_columns")
        }
    for name, value in earlier.items():
        if nested.get(values, name) is nested.MISSING:
            values = nested.with_value(values, name, value)
    return values


def _config_from_2_to_3(values: dict[str, Any]) -> dict[str, Any]:
    """Training rows without a label used to be left out."""
    has_own_data = any(nested.get(values, f"data.{name}") not in _UNSET for name in ("train_file", "hub_dataset"))
    trains_a_classifier = values.get("task") == "classification" and _is_on(values.get("do_training"))
    if trains_a_classifier and has_own_data and nested.get(values, "data.max_unlabelled_rows") is nested.MISSING:
        return nested.with_value(values, "data.max_unlabelled_rows", 0)
    return values


def migrated_config(values: dict[str, Any], source: str = "config.yml") -> dict[str, Any]:
    """Returns the options of a config in the present format, without its version."""
    version = config_version(values, source)
    if version == 1:
        values = _config_from_1_to_2(values)
    if version <= 2:
        values = _config_from_2_to_3(values)
    return {name: value for name, value in values.items() if name != VERSION_KEY}


def _specs_from_1_to_2(settings: Mapping[str, Any]) -> list[dict[str, Any]]:
    """Format 1 stored the columns of each kind of table, and the first release only the names of the texts."""
    if not settings.get("reading"):
        return [{"text_columns": settings["text_columns"]}] if settings.get("text_columns") else []
    options = settings["reading"]["options"]
    specs = []
    for table in settings["reading"]["tables"]:
        columns = {"text_columns": table["texts"], "label_column": table["labels"], "id_column": table.get("id")}
        identity = {"header_digest": table["header"], "suffix": table.get("suffix", "")}
        is_delimited = table.get("suffix") not in (".json", ".jsonl", ".parquet", ".xlsx")
        specs.append({**columns, **identity, "format": "delimited" if is_delimited else None, "given": options})
    return specs


def _settings_from_1_to_2(settings: Mapping[str, Any]) -> dict[str, Any]:
    earlier: dict[str, Any] = {"tokens_follow_transformers": False}
    if settings.get("task") == "classification":
        earlier["max_windows"] = _WINDOWS_OF_FORMAT_1
    return {**earlier, **settings, "reading": _specs_from_1_to_2(settings), VERSION_KEY: 2}


def migrated_model_config(config: Mapping[str, Any], source: str) -> dict[str, Any]:
    """Returns a model's config.json with its pipetune settings, if it has any, in the present format."""
    settings = config.get(SETTINGS_KEY)
    if settings and _checked_version(settings.get(VERSION_KEY, FORMAT_VERSION), source) == 1:
        return {**config, SETTINGS_KEY: _settings_from_1_to_2(settings)}
    return dict(config)
