"""The events of a run, the list that passes them to callbacks, and the callback that every run has."""

from __future__ import annotations

import contextlib
from pathlib import Path
from typing import Any, Callable, ContextManager, Mapping, Sequence

from pipetune.keras_extensions.callbacks.stock import arguments_for
from pipetune.utilities.analysis import ErrorAnalysis
from pipetune.utilities.writing import to_json


class RunCallback:
    """The base of pipetune's callbacks. They get Keras's events, and also each update, the results and the end."""

    def on_record(self, record: Mapping[str, Any]) -> None:
        """Called with each line of metrics.jsonl: of training, or with `val_` keys of a validation."""

    def on_train_batch_end(self, batch: int, logs: Mapping[str, Any]) -> None:
        self.on_record(logs)

    def on_test_end(self, logs: Mapping[str, Any]) -> None:
        self.on_record(logs)

    def on_update(self, update: int) -> None:
        """Called after every execution, logged or not."""

    def on_results(self, results: Mapping[str, Any], analyses: Mapping[str, ErrorAnalysis]) -> None:
        """Called with the content of results.json, and each split's analysis."""

    def on_close(self, succeeded: bool) -> None:
        """Called however the run ends."""


def _call_each(callbacks: Sequence[Any], event: str, arguments: Sequence[Any]) -> None:
    for callback in callbacks:
        if hasattr(callback, event):
            getattr(callback, event)(*arguments_for(callback, arguments))


class CallbackList:
    """Calls each callback in turn, on the calling thread. Keras 3's own list may defer that to another thread."""

    def __init__(
        self, built_in: Sequence[Any], users: Sequence[Any], model_at_hand: Callable[[], ContextManager[None]]
    ) -> None:
        """The user's callbacks come last, and run inside `model_at_hand`, which lets them see and set the weights."""
        self._built_in = built_in
        self._users = users
        self._model_at_hand = model_at_hand

    def call(self, event: str, *arguments: Any) -> None:
        """Calls the method of this name on each callback that has it."""
        _call_each(self._built_in, event, arguments)
        if any(hasattr(callback, event) for callback in self._users):
            with self._model_at_hand():
                _call_each(self._users, event, arguments)


class MetricsFile(RunCallback):
    """Writes metrics.jsonl."""

    def __init__(self, path: Path, keep_bytes: int) -> None:
        """What lies beyond `keep_bytes` was logged after the checkpoint that the run resumes from, and comes again."""
        kept = path.read_bytes()[:keep_bytes] if path.exists() else b""
        self._stream = open(path, "ab")  # noqa: SIM115 - open for the whole run
        self._stream.truncate(kept.rfind(b"\n") + 1)

    def on_record(self, record: Mapping[str, Any]) -> None:
        self._stream.write(to_json(dict(record)).encode() + b"\n")
        self._stream.flush()

    def on_close(self, succeeded: bool) -> None:
        with contextlib.suppress(OSError):  # a full disk, which the failed write has already reported
            self._stream.close()
