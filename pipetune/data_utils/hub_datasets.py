"""The files of a Hugging Face data set, sorted into splits by their names. No code of the data set is run."""

from __future__ import annotations

import logging
import re
from collections import defaultdict
from pathlib import PurePosixPath
from typing import Collection

from pipetune.data_utils.tables.sources import unpacked_name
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
    return [name for name in files if unpacked_name(name).suffix == suffix]


def _list_configs(repository: str) -> tuple[dict[str, dict[str, list[str]]], str | None]:
    """The files by config and split, and the revision that has them."""
    configs = _by_config_and_split(hub.list_files(repository, kind="dataset"))
    if configs:
        return configs, None
    try:
        configs = _by_config_and_split(hub.list_files(repository, kind="dataset", revision=_CONVERTED_REVISION))
    except hub.HubError as error:
        if not error.not_found:
            raise
    if not configs:
        raise hub.HubError("it has no Parquet, JSON or CSV files, and pipetune runs no loading scripts")
    return configs, _CONVERTED_REVISION


def download_splits(name: str, wanted: Collection[str]) -> dict[str, list[str]]:
    """The local files of each split of `owner/name` or `owner/name:config`. `wanted` holds train, validation, test."""
    repository, _, given_config = name.partition(":")
    paths = {}
    try:
        configs, revision = _list_configs(repository)
        splits = configs[_choose_config(repository, configs, given_config)]
        for split in sorted(split for split in splits if split.partition("_")[0] in wanted):
            files = _in_one_format(splits[split])
            log.info("%s: %s is %s, %s.", name, split, counted(len(files), "file"), listed(files, 3))
            paths[split] = [str(hub.download(repository, file, kind="dataset", revision=revision)) for file in files]
    except hub.HubError as error:
        raise UserError(
            f"--data.hub-dataset: {repository} cannot be read: {error}. Check the name, or download the files and "
            "pass them as --data.train-file."
        ) from None
    return paths
