"""Files from the Hugging Face Hub. Its client does the caching, the login and the retries."""

from __future__ import annotations

import contextlib
import functools
import logging
import re
import threading
from pathlib import Path, PurePosixPath
from typing import Any, Iterator

from pipetune.utilities.errors import is_disk_full

ANSWER_SECONDS = 15
NOT_CACHED = "it is not in the cache, and HF_HUB_OFFLINE is set"

_COMMIT = re.compile(r"[0-9a-f]{40}")
_LOG_IN = "log in with `hf auth login`, or set HF_TOKEN"
# By the name of the client's exception. Its modules and classes differ between the versions that we support.
_REASONS = {
    "GatedRepoError": f"it is gated. Accept its terms on its page at the Hub, and {_LOG_IN}",
    "RepositoryNotFoundError": f"the Hub has nothing of that name. Check the spelling; if it is private, {_LOG_IN}",
    "RevisionNotFoundError": "it has no branch, tag or commit of the name after the @",
    "HFValidationError": "that is not a valid Hub name",
}


class HubError(Exception):
    """The Hub did not deliver. The message is a clause for the caller, who knows which option is the way out."""

    def __init__(self, reason: str, *, not_found: bool = False) -> None:
        """`not_found` says that the file, or the revision to list, is absent, as opposed to out of reach."""
        super().__init__(reason)
        self.not_found = not_found


def split_name(name: str) -> tuple[str, str | None]:
    """The repository and the revision of `NAME` or `NAME@REVISION`."""
    repository, _, revision = name.partition("@")
    return repository, revision or None


def is_commit(revision: str | None) -> bool:
    return bool(_COMMIT.fullmatch(revision or ""))


def commit_of(cached_file: Path, filename: str) -> str:
    """The cache keeps each file under snapshots/COMMIT/."""
    return cached_file.parents[len(PurePosixPath(filename).parts) - 1].name


def is_offline() -> bool:
    from huggingface_hub import constants

    return bool(constants.HF_HUB_OFFLINE)


def _explain(error: Any, absent: str) -> HubError:
    if type(error).__name__ == "LocalEntryNotFoundError" and error.__cause__:  # the client's wrapper of any failure
        error = error.__cause__
    name, status = type(error).__name__, getattr(getattr(error, "response", None), "status_code", None)
    if name in _REASONS:
        return HubError(_REASONS[name], not_found=name == absent)
    if status == 404:
        return HubError("the Hub answered 404: it does not exist", not_found=True)
    if status in (401, 403):
        return HubError(f"the Hub refused access ({status}). To use an account that has it, {_LOG_IN}")
    if status:
        return HubError(f"the Hub kept answering {status}. Try again later")
    if is_disk_full(error) or isinstance(error, PermissionError):
        return HubError(f"the cache cannot be written ({error.strerror}). Set HF_HOME to a folder with room")
    return HubError(f"the Hub could not be reached ({name}). To use the cache alone, set HF_HUB_OFFLINE=1")


@contextlib.contextmanager
def _errors_explained(absent: str = "") -> Iterator[None]:
    """`absent` names an exception that counts as not found, as a 404 does."""
    from huggingface_hub.utils.logging import get_logger

    clients_log = get_logger()
    level = clients_log.level
    clients_log.setLevel(logging.ERROR)
    try:
        yield
    except HubError:
        raise
    except Exception as error:
        raise _explain(error, absent) from None
    finally:
        clients_log.setLevel(level)


@functools.lru_cache(maxsize=None)
def _check_hub_answers(repository: str, kind: str) -> None:
    """Behind a firewall that drops packets, the client would wait for many minutes. Any answer will do, even none."""
    import huggingface_hub
    from huggingface_hub.utils import get_session

    url = huggingface_hub.hf_hub_url(repository, "README.md", repo_type=kind)

    def ask() -> None:
        with contextlib.suppress(Exception):  # the real request retries, and reports
            get_session().head(url, timeout=2 * ANSWER_SECONDS)

    thread = threading.Thread(target=ask, daemon=True)
    thread.start()
    thread.join(ANSWER_SECONDS)
    if thread.is_alive():
        raise HubError(
            f"the Hub did not answer within {ANSWER_SECONDS} seconds. To use the cache alone, set HF_HUB_OFFLINE=1"
        )


def download(
    repository: str, filename: str, *, kind: str = "model", revision: str | None = None, newest: bool = False
) -> Path:
    """The cached file, downloaded if need be. Only with `newest` is the Hub asked whether the revision has moved."""
    import huggingface_hub

    with _errors_explained():
        cached = huggingface_hub.try_to_load_from_cache(repository, filename, repo_type=kind, revision=revision)
        if cached is None and is_offline():
            raise HubError(NOT_CACHED, not_found=True)
        if cached is None or (newest and not is_offline()):
            _check_hub_answers(repository, kind)
            cached = huggingface_hub.hf_hub_download(repository, filename, repo_type=kind, revision=revision)
    if not isinstance(cached, str):  # the cache's mark for a file that the Hub lacks
        raise HubError(f"it has no {filename}", not_found=True)
    return Path(cached)


def has_file(repository: str, filename: str, *, revision: str | None = None) -> bool:
    """Returns True if a model is known to have the file, without downloading it."""
    import huggingface_hub

    with contextlib.suppress(HubError), _errors_explained():
        cached = huggingface_hub.try_to_load_from_cache(repository, filename, revision=revision)
        if cached is not None or is_offline():
            return isinstance(cached, str)
        _check_hub_answers(repository, "model")
        return huggingface_hub.file_exists(repository, filename, revision=revision)
    return False


def list_files(repository: str, *, kind: str = "model", revision: str | None = None) -> list[str]:
    """Offline, these are the files in the cache."""
    import huggingface_hub

    with _errors_explained(absent="RevisionNotFoundError"):
        if not is_offline():
            _check_hub_answers(repository, kind)
            return huggingface_hub.list_repo_files(repository, repo_type=kind, revision=revision)
        try:
            folder = huggingface_hub.snapshot_download(
                repository, repo_type=kind, revision=revision, local_files_only=True, allow_patterns=[]
            )
        except FileNotFoundError:
            raise HubError(NOT_CACHED, not_found=True) from None
    return [path.relative_to(folder).as_posix() for path in Path(folder).rglob("*") if path.is_file()]
