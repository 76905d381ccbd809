"""Files from the Hugging Face Hub, with failures that end within seconds."""

from __future__ import annotations

import logging
import threading
from concurrent.futures import Future
from concurrent.futures import TimeoutError as FutureTimeout
from pathlib import Path
from typing import Callable, TypeVar

ANSWER_SECONDS = 15

_Result = TypeVar("_Result")


class HubError(Exception):
    """The Hub did not deliver. The message is a clause for the caller, who knows which option is the way out."""

    def __init__(self, reason: str, *, not_found: bool = False) -> None:
        super().__init__(reason)
        self.not_found = not_found


def _within_deadline(request: Callable[[], _Result]) -> _Result:
    """The client retries for minutes and lets the environment lengthen its time-outs, so the deadline is ours."""
    outcome: Future[_Result] = Future()

    def ask() -> None:
        try:
            outcome.set_result(request())
        except Exception as error:
            outcome.set_exception(error)

    threading.Thread(target=ask, daemon=True).start()
    try:
        return outcome.result(ANSWER_SECONDS)
    except FutureTimeout:
        raise HubError(f"the Hub did not answer within {ANSWER_SECONDS} seconds") from None
    except Exception as error:
        raise _explain(error) from None


def _explain(error: Exception) -> HubError:
    status = getattr(getattr(error, "response", None), "status_code", None)
    if status in (401, 403, 404):
        return HubError(f"the Hub answered {status}: it does not exist, or it needs a login", not_found=True)
    if status:
        return HubError(f"the Hub answered {status}")
    if type(error).__name__ == "HFValidationError":
        return HubError("that is not a valid Hub name", not_found=True)
    return HubError(f"the Hub could not be reached: {type(error).__name__}")


def download(repository: str, filename: str, *, kind: str = "model", revision: str | None = None) -> Path:
    """The cached file, downloaded if it is not there yet. A cached file is used without asking the Hub."""
    import huggingface_hub

    logging.getLogger("huggingface_hub").setLevel(logging.ERROR)
    try:
        cached = huggingface_hub.try_to_load_from_cache(repository, filename, repo_type=kind, revision=revision)
    except ValueError as error:
        raise _explain(error) from None
    if isinstance(cached, str):
        return Path(cached)
    if cached is not None:
        raise HubError(f"it has no {filename}", not_found=True)
    url = huggingface_hub.hf_hub_url(repository, filename, repo_type=kind, revision=revision)
    try:
        _within_deadline(lambda: huggingface_hub.get_hf_file_metadata(url))
    except HubError as error:
        if not error.not_found:
            raise
        # The real request below fails just as fast, and makes the cache remember an absent file for offline runs.
    try:
        return Path(huggingface_hub.hf_hub_download(repository, filename, repo_type=kind, revision=revision))
    except Exception as error:
        cause = error.__cause__
        raise _explain(cause if isinstance(cause, Exception) and hasattr(cause, "response") else error) from None


def list_files(repository: str, *, kind: str = "model", revision: str | None = None) -> list[str]:
    import huggingface_hub

    return _within_deadline(lambda: huggingface_hub.list_repo_files(repository, repo_type=kind, revision=revision))
