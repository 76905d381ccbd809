"""`pipetune.load`, and the `Predictor` that it gives."""

from __future__ import annotations

import contextlib
import logging
import os
import sys
import threading
import weakref
from collections import abc
from typing import Any, ContextManager, Iterable, Sequence, Union

from pipetune.backends.engine import InferenceEngine
from pipetune.backends.forks import claim_framework
from pipetune.data_utils.readers.cells import normalize_cell
from pipetune.data_utils.readers.limits import MAX_CELL_CHARACTERS
from pipetune.data_utils.schemas.rows import Split
from pipetune.options.inference import LoadOptions
from pipetune.options.loading import validate
from pipetune.serving.model import Model
from pipetune.tasks.truncation import drop_if_unused
from pipetune.utilities import terminal
from pipetune.utilities.errors import UserError
from pipetune.utilities.wording import counted, shortened

PathLike = Union[str, "os.PathLike[str]"]

_ROWS_AT_A_TIME = 4096


def checked_texts(value: object, name: str) -> list[str]:
    is_list = isinstance(value, abc.Iterable) and not isinstance(value, (str, bytes, bytearray, abc.Mapping, abc.Set))
    if getattr(value, "ndim", 1) != 1:  # a data frame would give its columns' names
        is_list = False
    values: list[object] = list(value) if is_list else [value]  # type: ignore[call-overload]
    texts = []
    for index, text in enumerate(values):
        place = f"{name}[{index}]" if is_list else name
        if not isinstance(text, str):
            found = f"the {type(text).__name__} {shortened(repr(text), 40)}" if text is not None else "None"
            raise UserError(f"{place} is {found}, not a text. Give a str, or a list of them; '' stands for no text.")
        if len(text) > MAX_CELL_CHARACTERS:
            raise UserError(f"{place} has {len(text):,} characters; the limit is {MAX_CELL_CHARACTERS:,}. Shorten it.")
        texts.append(text)
    return texts


def check_pairing(texts: Sequence[str], pairs: Sequence[str] | None, wanted: int | None, names: Sequence[str]) -> None:
    """`wanted` is the model's count of texts, and `names` are what the user calls the two."""
    first, second = names
    if pairs is not None and len(pairs) != len(texts):
        raise UserError(f"{first} has {counted(len(texts), 'text')} and {second} {len(pairs)}. Give as many of each.")
    if wanted == 2 and pairs is None:
        raise UserError(f"This model was trained on pairs of texts. Give each second text with {second}.")
    if wanted == 1 and pairs is not None:
        raise UserError(f"This model was trained on single texts. Drop {second}.")


class Predictor:
    """A model that stays in memory. `pipetune.load` makes one, and any number of threads may call it."""

    def __init__(self, model: Model) -> None:
        self._inference = model.inference
        self._engine: InferenceEngine | None = model.start()
        self._turn: ContextManager[Any] = contextlib.nullcontext() if self._engine.is_thread_safe else threading.Lock()
        self._warns = logging.getLevelName(model.options.logging) <= logging.WARNING
        self._is_closed = False
        self._make_lock()
        self._calls: list[tuple[int, int]] = []  # the process and the thread of each that has begun
        _predictors.add(self)

    def _make_lock(self) -> None:
        self._lock = threading.RLock()  # Ctrl-C can leave a `with` on the condition itself locked
        self._idle = threading.Condition(self._lock)

    def predict(self, text: str | Iterable[str], text_pair: str | Iterable[str] | None = None) -> list[dict[str, Any]]:
        """The rows of `pipetune.predict`: one for each text, in order, and so a list of one for a single text."""
        texts = checked_texts(text, "text")
        pairs = None if text_pair is None else checked_texts(text_pair, "text_pair")
        check_pairing(texts, pairs, self._inference.text_count, ("text", "text_pair"))
        columns = [texts] if pairs is None else [texts, pairs]
        if not self._inference.gives_offsets:  # cleaned as a file's cells are
            columns = [list(map(normalize_cell, column)) for column in columns]
        caller = os.getpid(), threading.get_ident()
        try:
            with self._lock:
                self._calls.append(caller)
                engine = None if self._is_closed else self._engine
            if engine is None:
                raise UserError("This Predictor is closed. Make another with pipetune.load.")
            if engine.framework:
                claim_framework(engine.framework)
            return self._rows(columns, engine)
        finally:
            with self._lock, contextlib.suppress(ValueError):  # Ctrl-C came before it was noted
                self._calls.remove(caller)
                self._idle.notify_all()
                self._release_if_done()

    def _rows(self, columns: list[list[str]], engine: InferenceEngine) -> list[dict[str, Any]]:
        rows, cut, count = [], 0, len(columns[0])
        for start in range(0, count, _ROWS_AT_A_TIME):
            part = slice(start, start + _ROWS_AT_A_TIME)
            chunk = Split("The text", list(map(str, range(count)[part])), [column[part] for column in columns], None)
            with self._turn:
                answers = self._inference.answers(chunk, engine)
            rows += answers.rows
            cut += answers.cut
        if cut and self._warns:
            self._warns = False  # once, or a service's log would be full of it
            self._inference.warn_of_cut_rows(cut)
        return drop_if_unused(rows)

    def close(self) -> None:
        """Waits for the calls that have begun, and lets go of the weights and the threads.

        A signal handler cannot wait for the call that it has interrupted. That call lets go when it ends.
        """
        with self._lock:
            self._is_closed = True
            self._idle.wait_for(lambda: self._calling_threads() <= {threading.get_ident()})
            self._release_if_done()

    def _calling_threads(self) -> set[int]:
        """Calls that were under way at a fork never end in the child."""
        return {thread for process, thread in self._calls if process == os.getpid()}

    def _release_if_done(self) -> None:
        if self._is_closed and self._engine is not None and not self._calling_threads():
            engine, self._engine = self._engine, None
            engine.close()

    def __enter__(self) -> Predictor:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()


_predictors: weakref.WeakSet[Predictor] = weakref.WeakSet()


def _unlock_after_fork() -> None:
    """A thread that held a lock at the fork is not there to release it."""
    for predictor in _predictors:
        predictor._make_lock()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_unlock_after_fork)


def load(model: PathLike, **options: Any) -> Predictor:
    """`model` is a run folder, an export, a Hub name or an ONNX folder."""
    checked = validate(LoadOptions, {"model": model, **options})
    with terminal.logging_to(sys.stderr, checked.logging):
        return Predictor(Model(checked))
