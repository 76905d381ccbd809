"""`pipetune.load`, and the `Predictor` that it gives."""

from __future__ import annotations

import contextlib
import logging
import os
import sys
import threading
import weakref
from collections import abc
from numbers import Integral
from typing import Any, ContextManager, Iterable, Iterator, Literal, Sequence, Union

import numpy as np

from pipetune.backends.engine import InferenceEngine
from pipetune.backends.forks import claim_framework
from pipetune.data_utils.readers.cells import normalize_cell
from pipetune.data_utils.readers.limits import MAX_CELL_CHARACTERS
from pipetune.data_utils.schemas.rows import Split
from pipetune.options.inference import LoadOptions
from pipetune.options.loading import validate
from pipetune.serving.model import Model
from pipetune.serving.relevance import relevance_scores
from pipetune.tasks.task import EmbedsTexts
from pipetune.tasks.truncation import drop_if_unused
from pipetune.utilities import terminal
from pipetune.utilities.errors import UserError
from pipetune.utilities.wording import counted, shortened

log = logging.getLogger(__name__)

PathLike = Union[str, "os.PathLike[str]"]

KIND_WARNING = "This model has prefixes for queries and documents, and these texts get neither. Choose one with %s"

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
        self._task = model.task
        self._embedder = model.inference if isinstance(model.inference, EmbedsTexts) else None
        self._engine: InferenceEngine | None = model.start()
        self._turn: ContextManager[Any] = contextlib.nullcontext() if self._engine.is_thread_safe else threading.Lock()
        self._warns = logging.getLevelName(model.options.logging) <= logging.WARNING
        self._warns_of_kind = bool(self._warns and self._embedder and self._embedder.needs_kind)
        self._is_closed = False
        self._make_lock()
        self._calls: list[tuple[int, int]] = []  # the process and the thread of each that has begun
        _predictors.add(self)

    def _make_lock(self) -> None:
        self._lock = threading.RLock()  # Ctrl-C can leave a `with` on the condition itself locked
        self._idle = threading.Condition(self._lock)

    @contextlib.contextmanager
    def _call(self) -> Iterator[InferenceEngine]:
        """Gives the engine, which `close` will not let go of until the call has ended."""
        caller = os.getpid(), threading.get_ident()
        try:
            with self._lock:
                self._calls.append(caller)
                engine = None if self._is_closed else self._engine
            if engine is None:
                raise UserError("This Predictor is closed. Make another with pipetune.load.")
            if engine.framework:
                claim_framework(engine.framework)
            yield engine
        finally:
            with self._lock, contextlib.suppress(ValueError):  # Ctrl-C came before it was noted
                self._calls.remove(caller)
                self._idle.notify_all()
                self._release_if_done()

    def _warn_of_cuts(self, count: int) -> None:
        if count and self._warns:
            self._warns = False  # once, or a service's log would be full of it
            self._inference.warn_of_cut_rows(count)

    def predict(self, text: str | Iterable[str], text_pair: str | Iterable[str] | None = None) -> list[dict[str, Any]]:
        """Returns the rows of `pipetune.predict`: one for each text, in order, and so a list of one for a single text.

        >>> predictor.predict(["I was charged twice"])[0]["prediction"]
        'billing'
        """
        if self._embedder:
            self._embedder.refuse_to_predict()
        texts = checked_texts(text, "text")
        pairs = None if text_pair is None else checked_texts(text_pair, "text_pair")
        check_pairing(texts, pairs, self._inference.text_count, ("text", "text_pair"))
        columns = [texts] if pairs is None else [texts, pairs]
        if not self._inference.gives_offsets:  # cleaned as a file's cells are
            columns = [list(map(normalize_cell, column)) for column in columns]
        with self._call() as engine:
            return self._rows(columns, engine)

    def _rows(self, columns: list[list[str]], engine: InferenceEngine) -> list[dict[str, Any]]:
        rows = []
        cut = 0
        count = len(columns[0])
        for start in range(0, count, _ROWS_AT_A_TIME):
            part = slice(start, start + _ROWS_AT_A_TIME)
            chunk = Split("The text", list(map(str, range(count)[part])), [column[part] for column in columns], None)
            with self._turn:
                answers = self._inference.answers(chunk, engine)
            rows += answers.rows
            cut += answers.cut
        self._warn_of_cuts(cut)
        return drop_if_unused(rows)

    def embed(self, texts: str | Iterable[str], kind: Literal["query", "document"] | None = None) -> np.ndarray:
        """Returns a float32 array with one row for each text, and so with one row for a single text.

        `kind` chooses the prefix that the model has for queries or for documents.

        >>> predictor.embed(["How do I reset my password?"], kind="query").shape
        (1, 384)
        """
        embedder = self._embedder
        if embedder is None:
            raise UserError(
                f"This model does {self._task.replace('_', ' ')}, and gives no vectors. Load an embedder, or read this "
                'encoder as one with pipetune.load(MODEL, pooling="mean").'
            )
        if kind not in (None, "query", "document"):
            raise UserError(f'kind is {shortened(repr(kind), 40)}. Give "query" or "document", or leave it out.')
        cleaned = list(map(normalize_cell, checked_texts(texts, "texts")))
        if kind is None and self._warns_of_kind:
            self._warns_of_kind = False
            log.warning(KIND_WARNING, 'kind="query" or kind="document"')
        vectors = np.empty((len(cleaned), embedder.dimensions), np.float32)
        with self._call() as engine:
            for start in range(0, len(cleaned), _ROWS_AT_A_TIME):
                part = slice(start, start + _ROWS_AT_A_TIME)
                with self._turn:
                    embeddings = embedder.embeddings(cleaned[part], engine, kind)
                vectors[part] = embeddings.vectors
                self._warn_of_cuts(int(embeddings.is_cut.sum()))
        return vectors

    def rank(self, query: str, documents: Iterable[str], top_k: int | None = None) -> list[dict[str, Any]]:
        """Returns each document's `index` and `score`, best first, by a cross-encoder or by an embedder.

        >>> predictor.rank("reset password", ["Our opening hours", "Choose a new password"], top_k=1)
        [{'index': 1, 'score': 2.71}]
        """
        if not isinstance(query, str):
            raise UserError(
                f"query is a {type(query).__name__}, not a text. Give one str, and call rank for each query."
            )
        if top_k is not None and (isinstance(top_k, bool) or not isinstance(top_k, Integral) or top_k < 1):
            raise UserError(f"top_k is {shortened(repr(top_k), 40)}. Give a whole number from 1, or leave it out.")
        (asked,) = map(normalize_cell, checked_texts(query, "query"))
        cleaned = list(map(normalize_cell, checked_texts(documents, "documents")))
        scores: list[float] = []
        with self._call() as engine:
            for start in range(0, len(cleaned), _ROWS_AT_A_TIME):
                with self._turn:
                    relevance = relevance_scores(
                        self._inference, asked, cleaned[start : start + _ROWS_AT_A_TIME], engine
                    )
                scores += relevance.scores.tolist()
                self._warn_of_cuts(relevance.cut)
        best_first = sorted(range(len(scores)), key=lambda index: -scores[index])
        return [{"index": index, "score": scores[index]} for index in best_first[:top_k]]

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
    """`model` is a run folder, a saved model, a Hub name or an ONNX folder."""
    checked = validate(LoadOptions, {"model": model, **options})
    with terminal.logging_to(sys.stderr, checked.logging):
        return Predictor(Model(checked))
