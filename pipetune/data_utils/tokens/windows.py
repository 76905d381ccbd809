"""Cuts texts into overlapping windows. Each window is an example of its own, so a text may have any length."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Iterator, NamedTuple, Sequence

import numpy as np

from pipetune.data_utils.tokens.examples import Examples
from pipetune.data_utils.tokens.offsets import token_spans
from pipetune.data_utils.tokens.tokenizer import Tokenizer

_TEXTS_PER_CHUNK = 2048


class Window(NamedTuple):
    """One example, and the part of its text that it holds."""

    example: int
    tokens: range  # of the text
    lead: int  # the tokens before them in the example: special ones, and any question


@dataclass(frozen=True)
class Windows:
    """Some texts as the model reads them."""

    examples: Examples
    by_text: list[list[Window]]
    tokens: list[np.ndarray]  # of each text: [tokens, 2], their characters
    is_question_cut: list[bool]  # of each text

    @property
    def cut_questions(self) -> int:
        return sum(self.is_question_cut)

    def place(self, window: Window, tokens: range) -> slice:
        """Where some of the window's `tokens` are among those of all examples."""
        start = int(self.examples.segment_starts[window.example]) + window.lead - window.tokens.start
        return slice(start + tokens.start, start + tokens.stop)

    def best_places(self, text: int) -> Iterator[tuple[range, slice]]:
        """Each token of a text once, in the window where it has the most around it."""
        windows = self.by_text[text]
        middles = [(before.tokens.stop + after.tokens.start) // 2 for before, after in zip(windows, windows[1:])]
        for window, start, stop in zip(windows, [0, *middles], [*middles, windows[-1].tokens.stop]):
            yield range(start, stop), self.place(window, range(start, stop))


def room_for_text(tokenizer: Tokenizer, max_length: int, *, with_question: bool) -> int:
    return max_length - tokenizer.template(1 + with_question).special_tokens


def encode_windows(
    tokenizer: Tokenizer, texts: Sequence[str], questions: Sequence[str] | None, max_length: int, overlap: int
) -> Windows:
    """A question comes before its text in every window, and is cut at half of the room."""
    template = tokenizer.template(1 if questions is None else 2)
    whole_room, special_lead = max_length - template.special_tokens, sum(len(ids) for ids, _ in template.gaps[:-1])
    parts = []
    by_text = []
    tokens = []
    is_question_cut = []
    count = 0
    for chunk_start in range(0, len(texts), _TEXTS_PER_CHUNK):
        chunk = slice(chunk_start, chunk_start + _TEXTS_PER_CHUNK)
        different = list(dict.fromkeys(texts[chunk]))  # a context has several questions
        spans = map(token_spans, different, tokenizer.offsets(different))
        encoded = dict(zip(different, zip(tokenizer.encode(different), spans)))
        asked = [[] for _ in texts[chunk]] if questions is None else tokenizer.encode(questions[chunk])
        segments = []
        for text, whole_question in zip(texts[chunk], asked):
            (ids, own_spans), question = encoded[text], whole_question[: whole_room // 2]
            room = whole_room - len(question)
            shared = min(overlap, room // 2)
            windows = []
            for start in range(0, max(1, len(ids) - shared), room - shared):
                part = ids[start : start + room]
                segments.append(template.fill([part] if questions is None else [question, part]))
                windows.append(Window(count, range(start, start + len(part)), special_lead + len(question)))
                count += 1
            by_text.append(windows)
            tokens.append(own_spans)
            is_question_cut.append(len(question) < len(whole_question))
        parts.append(Examples.from_segments([[segment] for segment in segments], [len(ids) for ids, _ in segments]))
    return Windows(Examples.concatenate(parts), by_text, tokens, is_question_cut)
