"""Where tokens and words lie in a text. Offsets count code points, as Python's slices do."""

from __future__ import annotations

from typing import Sequence

import numpy as np

from pipetune.data_utils.tokens.boundaries import continues_word, trimmed


def token_spans(text: str, offsets: Sequence[tuple[int, int]]) -> np.ndarray:
    """int32 [tokens, 2], each column in order. Some tokenizers count the space before a word, and some drop accents."""
    spans = np.array([trimmed(text, start, end) for start, end in offsets], np.int32).reshape(-1, 2)
    return np.maximum.accumulate(spans, 0)


def covering(spans: np.ndarray, start: int, end: int) -> range:
    """The tokens or words that overlap these characters."""
    # To search for a number of another type, NumPy would first convert the whole column.
    offset_type = spans.dtype.type
    first = spans[:, 1].searchsorted(offset_type(start), "right")
    stop = spans[:, 0].searchsorted(offset_type(end), "left")
    return range(int(first), int(stop))


def words_of(text: str, tokens: np.ndarray) -> np.ndarray:
    """[words, 2]: the tokens, joined within each run of letters and digits. Each sign is a word, as for BERT."""
    words: list[list[int]] = []
    for start, end in tokens.tolist():
        if words and start < end and (start < words[-1][1] or (start == words[-1][1] and continues_word(text, start))):
            words[-1][1] = end
        elif start < end:
            words.append([start, end])
    return np.array(words, np.int32).reshape(-1, 2)
