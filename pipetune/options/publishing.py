"""What of a run's options, and of a model's config, may be shown to others: nothing from the user's files or disk."""

from __future__ import annotations

import os
import re
from pathlib import PurePosixPath, PureWindowsPath
from typing import Any, Iterable, Mapping

from pipetune.options.fields import Leaf, Section, leaves
from pipetune.options.flags import choices_of
from pipetune.options.roles import INPUT_PATHS
from pipetune.options.training import Options, Phase
from pipetune.utilities import hub, nested

# Texts that can only be pipetune's own words, or that the user has typed for wandb.
_HARMLESS_TEXTS = (
    "bert_config.hidden_act",
    "validation.metric",
    "pipeline.stages",
    "wandb_entity_name",
    "wandb_project_name",
    "wandb_tags",
)
_MODEL_OPTIONS = "model", "tokenizer", "teacher"
_OUTPUT_PATHS = "run_dir", "resume", "save_ckpt_path"
_KEY_OF_A_PATH = re.compile(r"(^|_)(path|file|dir|folder)s?$")
# In a model's config, these hold labels, tokens and prompts, which may well look like a path, as /person/actor does.
_KEY_OF_WORDS = re.compile(r"id2label|label2id|.*_tokens?|prefix")


def hub_name(resolved: str | None) -> str | None:
    """Returns the repository that a run's `model` or `tokenizer` came from, or None if it is a folder.

    A run pins whatever it fetches from the Hub to a commit.
    """
    if not resolved or os.path.exists(os.path.expanduser(resolved)):
        return None
    repository, revision = hub.split_name(resolved)
    is_pinned = hub.is_commit(revision) and not _is_absolute(repository)
    return repository if is_pinned else None


def _is_absolute(text: str) -> bool:
    return PurePosixPath(text).is_absolute() or PureWindowsPath(text).is_absolute() or text.startswith("~/")


def _is_numeric(value: Any) -> bool:
    if isinstance(value, list):
        return all(map(_is_numeric, value))
    return value is None or isinstance(value, (int, float))


def _is_publishable(leaf: Leaf, value: Any) -> bool:
    if leaf.name in _MODEL_OPTIONS and hub_name(value):
        return True
    return _is_numeric(value) or value in choices_of(leaf) or leaf.name in _HARMLESS_TEXTS


def publishable_options(config: Mapping[str, Any], section: type[Section] = Options) -> dict[str, Any]:
    """Returns the options in a run's config.yml that are numbers, switches, fixed choices or models of the Hub.

    Any other text may be a path, a column or a class, so a new option that takes one is left out too.
    """
    published: dict[str, Any] = {}
    for leaf in leaves(section):
        value = nested.get(config, leaf.name)
        if value is nested.MISSING:
            continue
        if leaf.name == "later_phases":
            published[leaf.name] = [publishable_options(phase, Phase) for phase in value]
        elif _is_publishable(leaf, value):
            published = nested.with_value(published, leaf.name, value)
    return published


def _paths(options: Options) -> list[str]:
    """Returns every path that the options name."""
    values = options.model_dump()
    paths = [path for phase in options.later_phases for path in phase.train_file]
    for name in (*INPUT_PATHS, *_OUTPUT_PATHS):
        value = nested.get(values, name)
        paths += value if isinstance(value, list) else [value]
    return [path for path in paths if isinstance(path, str) and not hub_name(path)]


def without_file_names(sentences: Iterable[str], options: Options) -> list[str]:
    """Returns the sentences that name none of the run's files or folders."""
    paths = [os.path.normpath(path) for path in _paths(options)]
    expanded = [os.path.expanduser(path) for path in paths]
    # A folder's bare name, such as `model`, would be found in most sentences.
    file_names = [os.path.basename(path) for path in paths if os.path.splitext(path)[1]]
    patterns = [rf"(?<!\w){re.escape(name)}(?!\w)" for name in (*paths, *expanded, *file_names) if name != "."]
    return [sentence for sentence in sentences if not any(re.search(pattern, sentence) for pattern in patterns)]


def without_paths(config: Mapping[str, Any]) -> dict[str, Any]:
    """Returns a model's or a tokenizer's config without the paths that other programs have noted in it."""
    kept = {}
    for key, value in config.items():
        if _KEY_OF_WORDS.fullmatch(key):
            kept[key] = value
        elif isinstance(value, Mapping):
            kept[key] = without_paths(value)
        elif not _holds_path(key, value):
            kept[key] = value
    return kept


def _holds_path(key: str, value: Any) -> bool:
    items = value if isinstance(value, list) else [value]
    texts = [item for item in items if isinstance(item, str)]
    return any(_KEY_OF_A_PATH.search(key) or _is_absolute(text) for text in texts)
