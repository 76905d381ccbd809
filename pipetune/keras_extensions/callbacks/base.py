"""Our callbacks hear three things that Keras does not tell: every update, the results, and the very end."""

from __future__ import annotations

from typing import Any, Mapping, Sequence

import keras


class RunCallback(keras.callbacks.Callback):
    def on_record(self, record: Mapping[str, Any]) -> None:
        """A line of metrics.jsonl: of training, or with `val_` keys of a validation."""

    def on_train_batch_end(self, batch: int, logs: Mapping[str, Any] | None = None) -> None:
        self.on_record(logs or {})

    def on_test_end(self, logs: Mapping[str, Any] | None = None) -> None:
        self.on_record(logs or {})

    def on_update(self, update: int) -> None:
        """After every execution, logged or not."""

    def on_results(self, results: Mapping[str, Any], findings: Mapping[str, Any]) -> None: ...

    def on_close(self, succeeded: bool) -> None:
        """Called however the run ends."""


class Audience:
    """Tells each callback in turn, on the calling thread. Keras 3's own list may defer that to another thread."""

    def __init__(
        self, callbacks: Sequence[keras.callbacks.Callback], model: keras.Model, params: Mapping[str, Any]
    ) -> None:
        self._callbacks = callbacks
        for callback in callbacks:
            callback.set_model(model)
            callback.set_params(dict(params))

    def tell(self, event: str, *arguments: Any) -> None:
        for callback in self._callbacks:
            if hasattr(callback, event):
                getattr(callback, event)(*arguments)
