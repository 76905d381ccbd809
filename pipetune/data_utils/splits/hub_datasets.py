"""The files of a Hugging Face data set, sorted into splits by their names. No code of the data set is run."""

from __future__ import annotations

import logging
import re
from collections import defaultdict
from pathlib import PurePosixPath
from typing import Collection

from pipetune.data_utils.readers.sources import unpacked_name
from pipetune.utilities import hub
from pipetune.utilities.errors import UserError, suggestion
from pipetune.utilities.wording import counted, listed, quoted

log = logging.getLogger(__name__)

# A data set that comes in several of these is read in the first.
_SUFFIXES = (".parquet", ".jsonl", ".json", ".csv", ".tsv", ".xlsx")
_NOT_DATA = re.compile(r"(^|/)(\.|(dataset_infos?|dataset_dict|config|state|metadata)\.json$)")
_SPLIT_WORDS = {
    "train": {"train", "training"},
    "validation": {"validation", "valid", "val", "dev"},
    "test": {"test", "testing", "eval", "evaluation"},
}
_DEFAULT_CONFIGS = ("default", "plain_text")
# Where the Hub keeps its own Parquet copy of a data set that has only a loading script.
_CONVERTED_REVISION = "refs/convert/parquet"
_NO_DATA_FILES = "it has no Parquet, JSON or CSV files, and pipetune runs no loading scripts"


def _split_in(part: str) -> str | None:
    words = set(re.findall(r"[a-z]+", part.lower()))
    split = next((split for split, spellings in _SPLIT_WORDS.items() if words & spellings), None)
    return f"{split}_mismatched" if split and "mismatched" in words else split


def _by_config_and_split(files: list[str]) -> dict[str, dict[str, list[str]]]:
    data_files = sorted(
        name for name in files if unpacked_name(name).suffix in _SUFFIXES and not _NOT_DATA.search(name)
    )
    splits = {name: next(filter(None, map(_split_in, PurePosixPath(name).parts[::-1])), None) for name in data_files}
    if not any(splits.values()):
        splits = dict.fromkeys(data_files, "train")
    configs: dict[str, dict[str, list[str]]] = defaultdict(lambda: defaultdict(list))
    for name, split in splits.items():
        if split:
            folders = [part for part in PurePosixPath(name).parts[:-1] if part != "data" and not _split_in(part)]
            configs["/".join(folders) or "default"][split].append(name)
    return configs


def _choose_config(repository: str, configs: Collection[str], given: str) -> str:
    if given in configs:
        return given
    usual = [config for config in configs if config in _DEFAULT_CONFIGS or len(configs) == 1]
    if usual and not given:
        return usual[0]
    doubt = f"has no config {quoted(given)}.{suggestion(given, configs)}" if given else "has several configs."
    raise UserError(
        f"--data.hub-dataset: {repository} {doubt} Add one of {listed(sorted(configs), 20)}, "
        f"as in {repository}:{min(configs)}."
    )


def _in_one_format(files: list[str]) -> list[str]:
    suffix = min((unpacked_name(name).suffix for name in files), key=_SUFFIXES.index)
    chosen = [name for name in files if unpacked_name(name).suffix == suffix]
    shards = re.search(r"\d-of-(\d+)", chosen[0])
    if hub.is_offline() and shards and len(chosen) < int(shards[1]):
        raise hub.HubError(
            f"the cache has only {len(chosen)} of the shards like {chosen[0]}, and HF_HUB_OFFLINE is set"
        )
    return chosen


def _parts(name: str) -> tuple[str, str | None, str]:
    """The repository, revision and config of `owner/name:config@REVISION`, or of `owner/name@REVISION:config`."""
    rest, revision = hub.split_name(name)
    repository, _, config = rest.partition(":")
    revision, _, later_config = (revision or "").partition(":")
    return repository, revision or None, config or later_config


def _list_configs(repository: str, revision: str | None) -> tuple[dict[str, dict[str, list[str]]], str | None]:
    """The files by config and split, and the revision that has them."""
    try:
        configs = _by_config_and_split(hub.list_files(repository, kind="dataset", revision=revision))
    except hub.HubError:
        if revision or not hub.is_offline():
            raise
        # Of a data set with only a script, the cache has the Parquet copy alone.
        files = hub.list_files(repository, kind="dataset", revision=_CONVERTED_REVISION)
        return _by_config_and_split(files), _CONVERTED_REVISION
    if configs:
        return configs, revision
    if revision:
        raise hub.HubError(f"{_NO_DATA_FILES}. Without the @, the Hub's Parquet copy is read")
    try:
        configs = _by_config_and_split(hub.list_files(repository, kind="dataset", revision=_CONVERTED_REVISION))
    except hub.HubError as error:
        if not error.not_found:
            raise
    if not configs:
        raise hub.HubError(_NO_DATA_FILES)
    return configs, _CONVERTED_REVISION


def download_splits(name: str, wanted: Collection[str]) -> tuple[dict[str, list[str]], str]:
    """The local files of each split, and the name with their commit. `wanted` holds train, validation, test."""
    repository, revision, given_config = _parts(name)
    paths: dict[str, list[str]] = {}
    try:
        configs, revision = _list_configs(repository, revision)
        if hub.is_offline():
            log.warning("HF_HUB_OFFLINE is set, so only the cached splits and configs of %s are seen", repository)
        splits = configs[_choose_config(repository, configs, given_config)]
        for split in sorted(split for split in splits if split.partition("_")[0] in wanted):
            files = _in_one_format(splits[split])
            log.info("%s: %s is %s, %s.", name, split, counted(len(files), "file"), listed(files, 3))
            for file in files:
                # The first file is of the commit that was listed, and fixes it for the others.
                path = hub.download(repository, file, kind="dataset", revision=revision, newest=not paths)
                revision = hub.commit_of(path, file)
                paths.setdefault(split, []).append(str(path))
    except hub.HubError as error:
        raise UserError(
            f"--data.hub-dataset: {repository} cannot be read: {error}. Or download the files, and pass them as "
            "--data.train-file."
        ) from None
    unpinned = f"{repository}:{given_config}" if given_config else repository
    return paths, f"{unpinned}@{revision}" if paths else name
