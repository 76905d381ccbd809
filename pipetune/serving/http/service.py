"""The model as the routes see it: texts go in, and each one's result comes back."""

from __future__ import annotations

import asyncio
from collections import defaultdict
from concurrent.futures import ThreadPoolExecutor
from typing import Any, NamedTuple, Sequence

import numpy as np

from pipetune.backends.engine import InferenceEngine
from pipetune.data_utils.readers.cells import normalize_cell
from pipetune.data_utils.schemas.rows import Split
from pipetune.options.serving import ServeOptions
from pipetune.serving.http.batcher import Batcher
from pipetune.serving.http.metrics import Metrics
from pipetune.serving.http.refusals import Refusal, too_many_inputs
from pipetune.serving.http.turns import tokens_per_round
from pipetune.serving.model import Model
from pipetune.tasks.task import EmbedsTexts
from pipetune.tasks.truncation import TRUNCATED
from pipetune.utilities.wording import counted

# Within both limits, counting tokens takes about a millisecond, and the event loop does it itself.
_QUICK_CHARACTERS = 4096
_QUICK_INPUTS = 16
_COUNTING_THREADS = 2
_COUNTED_CHARACTERS = 8192  # of a text. The tokens of the rest are estimated, to save tokenizing it twice
_CHARACTERS_PER_TOKEN = 4
_SPECIAL_TOKENS = 2  # as most models put around a text
_TOKENIZED_PER_COMPUTED = 50  # about so many tokens are tokenized in the time that a small model takes for one
_GENERATIONS_AT_ONCE = 2  # a short output then need not wait for a long one
_WARM_UP_INPUTS = 8


class Input(NamedTuple):
    """One text or one pair. An embedding model puts the prefix of `kind` before it."""

    texts: tuple[str, ...]
    kind: str | None = None


class Result(NamedTuple):
    """What the model makes of one input."""

    row: dict[str, Any]  # as `Predictor.predict` gives it
    values: np.ndarray | None  # a classifier's or a ranker's logits, or an embedding
    is_cut: bool  # the input was too long for the model
    tokens: int = 0  # that an embedding model has read
    is_unfinished: bool = False  # the generated text stopped at its limit


def _label_names(model: Model) -> list[str]:
    """Returns the names of the model's outputs, as far as its config gives them."""
    by_index = model.pretrained.config.get("id2label") or {}
    return [str(by_index[index]) for index in sorted(by_index, key=int)]


class Service:
    """A started model with its queue and its metrics."""

    def __init__(self, model: Model, options: ServeOptions, engine: InferenceEngine) -> None:
        self.options = options
        self.model = model
        self.metrics = Metrics()
        self.max_batch_tokens = options.max_batch_tokens or tokens_per_round(engine.batching)
        self.counting_threads = _COUNTING_THREADS
        self.embedder = model.inference if isinstance(model.inference, EmbedsTexts) else None
        self.label_names = _label_names(model)
        self._tokenizer = model.pretrained.tokenizer
        self._counting = ThreadPoolExecutor(_COUNTING_THREADS, thread_name_prefix="pipetune-count")
        batches_at_once = _GENERATIONS_AT_ONCE if model.task == "text_to_text" else 1
        self._batcher = Batcher(self._compute, engine, self.metrics, self.max_batch_tokens, batches_at_once)
        self._has_warned_of_cuts = False
        self.sample_row = self._warm_up(engine)  # shows the columns of the model's predictions

    def _warm_up(self, engine: InferenceEngine) -> dict[str, Any]:
        """Compiles the kernels, so that the first caller does not wait for that. Returns a row of predictions."""
        sample = Input(("Hello.",) * (self.model.inference.text_count or 1))
        self._compute([sample] * _WARM_UP_INPUTS, engine)
        (alone,) = self._compute([sample], engine)  # which takes other kernels
        return alone.row

    async def results(self, inputs: Sequence[Input], *, may_truncate: bool = True) -> list[Result]:
        """Checks a request's inputs against the limits, queues them, and returns their results in order."""
        characters = sum(len(text) for each in inputs for text in each.texts)
        self._check_size(len(inputs), characters)
        if characters <= _QUICK_CHARACTERS and len(inputs) <= _QUICK_INPUTS:
            token_counts = self._token_counts(inputs)
        else:
            token_counts = await asyncio.get_running_loop().run_in_executor(self._counting, self._token_counts, inputs)
        results: list[Result] = await self._batcher.run(inputs, token_counts)
        self._check_cuts(results, may_truncate)
        return results

    def _check_size(self, count: int, characters: int) -> None:
        options = self.options
        if count == 0:
            raise Refusal(400, "The list of inputs is empty. Send at least one.", "Empty")
        if count > options.max_inputs:
            raise too_many_inputs(count, options.max_inputs)
        if characters > options.max_body_bytes:  # only a query that is paired with many documents can do this
            raise Refusal(
                413,
                f"With the query before each document, the request has {characters:,} characters, and the limit is "
                f"{options.max_body_bytes:,}. Shorten the query, or raise the server's --max-body-bytes.",
            )

    def _check_cuts(self, results: Sequence[Result], may_truncate: bool) -> None:
        cut = [index for index, result in enumerate(results) if result.is_cut]
        if not cut:
            return
        if not may_truncate:
            raise Refusal(
                422,
                f"`truncate` is false, but {counted(len(cut), 'input does', 'inputs do')} not fit the model, first the "
                f"one at index {cut[0]}. Shorten it, or leave `truncate` out.",
            )
        self.metrics.truncated_inputs.inc(len(cut))
        if not self._has_warned_of_cuts:
            self._has_warned_of_cuts = True  # once, or the log would be full of it
            self.model.inference.warn_of_cut_rows(len(cut))

    def _length(self, text: str) -> int:
        """Counts the tokens of one text. A list of texts would wait for the tokenizer's pool, which may be busy."""
        (ids,) = self._tokenizer.encode([text[:_COUNTED_CHARACTERS]])
        return len(ids) + max(0, len(text) - _COUNTED_CHARACTERS) // _CHARACTERS_PER_TOKEN

    def _token_counts(self, inputs: Sequence[Input]) -> list[int]:
        """Returns the room that each input takes in a batch."""
        distinct = {text for each in inputs for text in each.texts}
        lengths = {text: self._length(text) for text in distinct}
        counts = [_SPECIAL_TOKENS + sum(lengths[text] for text in each.texts) for each in inputs]
        if self.embedder:  # it has no windows, so the rest of a long text costs only its tokenizing
            limit = self.model.inference.workload.max_length
            return [min(count, max(limit, count // _TOKENIZED_PER_COMPUTED)) for count in counts]
        return counts

    def _compute(self, inputs: Sequence[Input], engine: InferenceEngine) -> list[Result]:
        """One call of the model takes only single texts or only pairs, and one prefix."""
        groups: dict[tuple[int, str | None], list[int]] = defaultdict(list)
        for index, each in enumerate(inputs):
            groups[len(each.texts), each.kind].append(index)
        results: dict[int, Result] = {}
        for (_, kind), indices in groups.items():
            columns = [list(column) for column in zip(*(inputs[index].texts for index in indices))]
            if not self.model.inference.gives_offsets:  # cleaned as `Predictor` does it
                columns = [list(map(normalize_cell, column)) for column in columns]
            if self.embedder:
                results.update(zip(indices, self._embed(columns[0], kind, engine)))
            else:
                results.update(zip(indices, self._predict(columns, engine)))
        return [results[index] for index in range(len(inputs))]

    def _predict(self, columns: list[list[str]], engine: InferenceEngine) -> list[Result]:
        ids = [str(index) for index in range(len(columns[0]))]
        answers = self.model.inference.answers(Split("The text", ids, columns, None), engine)
        if self.model.task == "text_to_text":
            by_text = zip(answers.rows, answers.is_source_cut, answers.is_unfinished)
            return [Result(row, None, is_cut, is_unfinished=is_unfinished) for row, is_cut, is_unfinished in by_text]
        has_row_logits = self.model.task in ("classification", "ranking")
        logits = answers.logits if has_row_logits and answers.logits is not None else [None] * len(ids)
        return [Result(row, values, bool(row.get(TRUNCATED))) for row, values in zip(answers.rows, logits)]

    def _embed(self, texts: list[str], kind: str | None, engine: InferenceEngine) -> list[Result]:
        assert self.embedder
        vectors, token_counts, are_cut = self.embedder.embeddings(texts, engine, kind)
        by_text = zip(vectors, are_cut.tolist(), token_counts.tolist())
        return [Result({}, vector, is_cut, tokens) for vector, is_cut, tokens in by_text]

    def close(self) -> None:
        """Waits for the work that has begun. The engine stays open."""
        self._counting.shutdown()
        self._batcher.close()
