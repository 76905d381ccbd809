"""Tells which names of models, as runs have stored them, mean the same model."""

from __future__ import annotations

import os
import re
from pathlib import Path
from typing import Iterable, NamedTuple

from pipetune.run.folder import RunFolder
from pipetune.utilities import hub

_IN_THE_HUB_CACHE = re.compile(r"/models--([^/]+)/snapshots/([0-9a-f]{40})$")
_COMMIT_OR_ITS_START = re.compile(r"[0-9a-f]{7,40}")
_DEFAULT_BRANCH = "main"


class _Model(NamedTuple):
    """What a name says of its model. A part that it leaves open is empty."""

    owner: str
    name: str  # of a repository, or the real path of a folder
    revision: str

    def may_mean(self, other: _Model) -> bool:
        """Returns True if `other` agrees with all that this name says."""
        is_commit = _COMMIT_OR_ITS_START.fullmatch(self.revision)
        if is_commit and other.revision.startswith(self.revision):
            return True  # even under another name, as a repository can be renamed
        return self.name == other.name and self.owner in ("", other.owner) and self.revision in ("", other.revision)


def _parse(name: str) -> _Model:
    """Reads a Hub name or an absolute path."""
    if os.path.isabs(name):
        path = Path(name).parent if Path(name).name == "model.safetensors" else Path(name)
        run = RunFolder(path)
        real_path = os.path.realpath(run.model if os.path.isfile(run.config) else path)
        cached = _IN_THE_HUB_CACHE.search(real_path)
        if not cached:
            return _Model("", real_path, "")
        name = f"{cached[1].replace('--', '/')}@{cached[2]}"
    repository, revision = hub.split_name(name)
    owner, _, repository = repository.lower().rpartition("/")
    return _Model(owner, repository, "" if revision in (None, _DEFAULT_BRANCH) else str(revision))


def common_names(names: Iterable[str]) -> dict[str, str]:
    """Maps each name to the fullest one of its model. A name that could mean two of the models stays apart."""
    models = {name: _parse(name) for name in names}

    def fullness(name: str) -> tuple[int, bool, bool]:
        return len(models[name].revision), bool(models[name].owner), not os.path.isabs(name)

    common: dict[str, str] = {}
    distinct: list[str] = []
    for name in sorted(models, key=fullness, reverse=True):
        meant = [other for other in distinct if models[name].may_mean(models[other])]
        if len(meant) == 1:
            common[name] = meant[0]
        else:
            common[name] = next((common[other] for other in common if models[other] == models[name]), name)
        if not meant:
            distinct.append(name)
    return common
