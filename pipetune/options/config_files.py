"""Reads YAML and JSON configs, and the configs that they extend."""

from __future__ import annotations

import json
import os
from pathlib import Path
from typing import Any, Iterable, Mapping, Sequence

import yaml

from pipetune.options.aliases import translate_keys
from pipetune.options.migrations import migrated_config
from pipetune.options.roles import INPUT_PATHS, names_where
from pipetune.options.training import Phase
from pipetune.utilities import nested
from pipetune.utilities.encodings import decode_text
from pipetune.utilities.errors import UserError, suggestion

MAX_BYTES = 2**20
MAX_VALUES = 100_000  # with aliases expanded
MAX_DEPTH = 20

_PACKAGE = Path(__file__).resolve().parent.parent
SHIPPED = _PACKAGE / "configs" if (_PACKAGE / "configs").is_dir() else _PACKAGE.parent / "configs"

_TARGET_FILES = ("train_target_file", "validation_target_file", "test_target_file")
_PHASE_PATHS = names_where(lambda role: role.input_path, Phase)
_RATES = "optimizer_opts.learning_rate"

# Setting the option on the left retires what a lower layer said about those on the right, which would contradict it.
_REPLACES = {
    "num_epochs": ["total_num_train_samples"],
    "total_num_train_samples": ["num_epochs"],
    f"{_RATES}.warmup_frac": [f"{_RATES}.warmup_updates"],
    f"{_RATES}.warmup_updates": [f"{_RATES}.warmup_frac"],
    "model": ["bert_config"],
    "bert_config": ["model"],
    "glue_task": ["data", "later_phases"],
    "generated_dataset": ["data", "later_phases"],
    "data.train_file": ["glue_task", "data.validation_file", "data.test_file", "data.hub_dataset", *_TARGET_FILES],
    "data.hub_dataset": ["glue_task", "data.train_file", "data.validation_file", "data.test_file"],
    "pipeline.stages": ["pipeline.device_mapping", "ipu_config.matmul_available_memory_proportion_per_pipeline_stage"],
}
_TRAINING_DATA = ("glue_task", "data.train_file", "data.hub_dataset")
_UNSET: tuple[Any, ...] = (nested.MISSING, None, [], False, "false")


def overlay(base: Mapping[str, Any], override: Mapping[str, Any]) -> dict[str, Any]:
    """`override` on top of `base`, less what it retires there."""
    has_training_data = any(nested.get(base, name) not in _UNSET for name in _TRAINING_DATA)
    for name, retired in _REPLACES.items():
        if name.startswith("data.") and not has_training_data:
            continue  # the test file of a config that has only class names belongs to no other training data
        if nested.get(override, name) not in (*_UNSET, nested.get(base, name)):
            for other in retired:
                base = nested.without(base, other)
    return nested.merge(base, override)


class _TextLoader(yaml.SafeLoader):
    """Leaves scalars as text, for the option's type to interpret: `no` is a class name as often as it is false."""

    source = ""

    def refusal(self, node: yaml.Node, problem: str) -> UserError:
        return UserError(f"{self.source}, line {node.start_mark.line + 1}: {problem}.")

    def check(self, root: yaml.Node) -> None:
        """Refuses what PyYAML would take: a key that is set twice, and aliases that expand without end."""
        pending = [(root, 0)]
        for node, depth in pending:
            if len(pending) > MAX_VALUES or depth > MAX_DEPTH:
                raise self.refusal(
                    node, f"more than {MAX_VALUES:,} values or {MAX_DEPTH} levels. Remove runaway aliases"
                )
            if isinstance(node, yaml.SequenceNode):
                pending += [(item, depth + 1) for item in node.value]
            if isinstance(node, yaml.MappingNode):
                names = set()
                for key, value in node.value:
                    if not isinstance(key, yaml.ScalarNode) or key.value in names:
                        is_name = isinstance(key, yaml.ScalarNode)
                        problem = f"'{key.value}' is set twice" if is_name else "a key is not a name"
                        raise self.refusal(key, f"{problem}. Keep one plain entry")
                    names.add(key.value)
                    key.tag = key.tag if key.value == "<<" else self.DEFAULT_SCALAR_TAG
                    pending.append((value, depth + 1))

    def refuse_tag(self, node: yaml.Node) -> None:
        raise self.refusal(node, f"the tag {node.tag} is not supported. Write a plain value")


for _kind in ("bool", "int", "float", "timestamp", "value"):
    _TextLoader.add_constructor(f"tag:yaml.org,2002:{_kind}", lambda _, node: node.value)
_TextLoader.add_constructor(None, _TextLoader.refuse_tag)


def parse_yaml(text: str, source: str) -> Any:
    """Returns the values in a YAML text, with scalars as text or None."""
    try:
        loader = _TextLoader(text)
        loader.source = source
        root = loader.get_single_node()
        if root is None:
            return None
        loader.check(root)
        return loader.construct_document(root)
    except yaml.YAMLError as error:
        mark = getattr(error, "problem_mark", None)
        place = f"{source}, line {mark.line + 1}" if mark else source
        problem = getattr(error, "problem", None) or str(error).splitlines()[0]
        if "\\t" in str(error):
            raise UserError(f"{place}: {problem}. Indent with spaces, not tabs.") from None
        if "\u00a0" in text:
            raise UserError(f"{place}: {problem}. Replace the file's no-break spaces with plain ones.") from None
        raise UserError(f"{place}: {problem}. Check the indentation, colons and quotes there.") from None
    except RecursionError:
        raise UserError(f"{source} is nested more than {MAX_DEPTH} levels deep. Flatten it.") from None


def _parse_json(text: str, source: str) -> Any:
    def unique(pairs: Sequence[tuple[str, Any]]) -> dict[str, Any]:
        found: dict[str, Any] = {}
        for key, value in pairs:
            if key in found:
                raise UserError(f"{source}: '{key}' is set twice. Keep one.")
            found[key] = value
        return found

    try:
        return json.loads(text, object_pairs_hook=unique)
    except RecursionError:
        raise UserError(f"{source} is nested more than {MAX_DEPTH} levels deep. Flatten it.") from None
    except json.JSONDecodeError as error:
        raise UserError(f"{source}, line {error.lineno}: {error.msg}. Check the commas and quotes there.") from None


def find_config(name: str, beside: Path | None = None) -> Path:
    """A path, or the name of a shipped config. One that extends its shipped namesake does not find itself."""
    path = Path(os.path.expanduser(name))
    local = beside.parent / path if beside else path
    shipped = [SHIPPED / path.name, SHIPPED / f"{path.name}.yml"] if str(path.parent) in (".", "configs") else []
    has_namesake = bool(shipped) and shipped[0].is_file()
    for candidate in (local, *shipped):
        if candidate.is_file() and not (beside and has_namesake and candidate.samefile(beside)):
            return candidate
    if (local / "config.yml").is_file():
        return local / "config.yml"
    asked_by = f"{beside} extends" if beside else "--config names"
    names = sorted(config.name for config in SHIPPED.glob("*.yml"))
    raise UserError(
        f"{asked_by} {name}, but there is no such file."
        f"{suggestion(path.name, names)} The shipped configs are {', '.join(names)}."
    )


def anchor_paths(values: Mapping[str, Any], folder: Path) -> dict[str, Any]:
    """Makes the input paths that exist under `folder` absolute. Others are left to mean what they mean to a shell."""

    def anchored(value: Any) -> Any:
        if isinstance(value, list):
            return [anchored(item) for item in value]
        if isinstance(value, dict):
            return {key: anchored(item) if key in _PHASE_PATHS else item for key, item in value.items()}
        if isinstance(value, str) and value and os.path.exists(folder / os.path.expanduser(value)):
            return os.path.abspath(folder / os.path.expanduser(value))
        return value

    result = dict(values)
    for name in INPUT_PATHS:
        value = nested.get(values, name)
        if value is not nested.MISSING:
            result = nested.with_value(result, name, anchored(value))
    return result


def _expand_dotted_keys(values: Mapping[str, Any], source: Path) -> dict[str, Any]:
    """`global_batch.size: 8` means what its flag means."""
    result: dict[str, Any] = {}
    for key, value in values.items():
        if nested.get(result, key) is not nested.MISSING and not isinstance(value, dict):
            raise UserError(f"{source}: '{key}' is set twice. Keep one.")
        result = nested.with_value(result, key, value)
    return result


def parse_config(path: Path) -> dict[str, Any]:
    """Returns the values of one file, as they are written."""
    try:
        if path.stat().st_size > MAX_BYTES:
            raise UserError(f"{path} is over {MAX_BYTES // 2**20} MB, too large for a config. Is it a data file?")
        text = decode_text(path.read_bytes(), str(path))
    except OSError as error:
        raise UserError(f"{path} cannot be read: {error.strerror}. Check its permissions.") from None
    parse = _parse_json if path.suffix.lower() == ".json" else parse_yaml
    values = parse(text, str(path))
    if not isinstance(values, (dict, type(None))):
        raise UserError(f"{path} must hold options as `name: value` lines. For a data file, use --data.train-file.")
    return _expand_dotted_keys(values or {}, path)


def read_config(path: Path, extended_by: Iterable[Path] = ()) -> dict[str, Any]:
    """The options that `path` sets, on top of those of the config that it `extends`."""
    chain = [*extended_by, path.resolve()]
    if chain[-1] in chain[:-1]:
        raise UserError(f"Configs extend each other in a circle: {' -> '.join(map(str, chain))}. Remove one `extends`.")
    values = migrated_config(parse_config(path), str(path))
    parent = values.pop("extends", None)
    values = anchor_paths(translate_keys(values), path.parent)
    if parent is None:
        return values
    if not isinstance(parent, str):
        raise UserError(f"{path}: `extends` takes the name of one config.")
    return overlay(read_config(find_config(parent, beside=path), chain), values)
