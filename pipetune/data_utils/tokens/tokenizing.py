"""Turns texts and text pairs into examples that fit the model."""

from __future__ import annotations

from dataclasses import replace
from typing import Sequence, TypeVar

import numpy as np

from pipetune.data_utils.tokens.chunking import bounded_chunks
from pipetune.data_utils.tokens.examples import Examples
from pipetune.data_utils.tokens.tokenizer import Tokenizer
from pipetune.utilities.arithmetic import ceil_div
from pipetune.utilities.errors import UserError

_ROWS_PER_CHUNK = 4096
_Token = TypeVar("_Token")  # an id or its offsets: both are cut by the lengths alone, and so stay aligned


def _truncated_lengths(lengths: Sequence[int], budget: int) -> list[int]:
    """How many tokens each text keeps. The longer one is cut first, as under Hugging Face's `longest_first`."""
    if len(lengths) == 1:
        return [min(lengths[0], budget)]
    shorter = min(min(lengths), budget // 2)
    longer = min(max(lengths), budget - shorter)
    return [longer, shorter] if lengths[0] > lengths[1] else [shorter, longer]


def equal_chunks(tokens: list[_Token], most: int) -> list[list[_Token]]:
    """The fewest chunks of equal size that hold `tokens`. No tokens make one empty chunk."""
    count = max(1, ceil_div(len(tokens), most))
    size = max(1, ceil_div(len(tokens), count))
    return [tokens[start : start + size] for start in range(0, max(1, len(tokens)), size)]


def _windows_of_both(texts: Sequence[list[_Token]], budget: int) -> list[Sequence[list[_Token]]]:
    """Cuts both texts of a pair into the same number of parts, and pairs those in order."""
    count = ceil_div(sum(map(len, texts)), budget)
    while sum(ceil_div(len(text), count) for text in texts) > budget:
        count += 1
    return [
        [text[len(text) * part // count : len(text) * (part + 1) // count] for text in texts] for part in range(count)
    ]


def fit_to_budget(
    texts: Sequence[list[_Token]], budget: int, long_texts: str, max_windows: int | None
) -> tuple[list[Sequence[list[_Token]]], bool]:
    """Returns the tokens of each text in each segment, and whether any are lost."""
    if sum(map(len, texts)) <= budget:
        return [texts], False
    kept = _truncated_lengths([len(text) for text in texts], budget)
    if long_texts == "head_tail":
        # A quarter from the start and the rest from the end did best in Sun et al. 2019, "How to Fine-Tune BERT".
        return [[text[: size // 4] + text[len(text) - (size - size // 4) :] for text, size in zip(texts, kept)]], True
    if long_texts == "tail":
        return [[text[len(text) - size :] for text, size in zip(texts, kept)]], True
    cut = [text[:size] for text, size in zip(texts, kept)]
    if long_texts == "head":
        return [cut], True
    are_both_long = sum(size < len(text) for text, size in zip(texts, kept)) > 1
    if are_both_long and max_windows is None:
        return _windows_of_both(texts, budget), False
    longest = max(range(len(texts)), key=lambda index: (len(texts[index]), index))
    read = texts[longest] if max_windows is None else texts[longest][: max_windows * kept[longest]]
    windows = equal_chunks(read, kept[longest])
    is_cut = are_both_long or len(read) < len(texts[longest])
    return [[*cut[:longest], window, *cut[longest + 1 :]] for window in windows], is_cut


def encode_texts(
    tokenizer: Tokenizer,
    columns: Sequence[Sequence[str]],
    max_length: int,
    long_texts: str,
    keep_offsets: bool = False,
    max_windows: int | None = None,
) -> Examples:
    """`columns` holds one list of texts, or two for pairs. `keep_offsets` sets `Examples.offsets`."""
    template = tokenizer.template(len(columns))
    budget = max_length - template.special_tokens
    if budget < len(columns):
        raise UserError(
            f"max_seq_length {max_length} leaves no room for text beside {template.special_tokens} special tokens. "
            "Raise --max-seq-length."
        )
    if long_texts == "head" and tokenizer.keeps_ends:
        long_texts = "tail"
    parts = []
    chunks = list(bounded_chunks(zip(*columns), _ROWS_PER_CHUNK, lambda row: sum(map(len, row))))
    for rows in chunks or [[]]:
        chunk = list(zip(*rows))
        examples = []
        full_lengths = []
        are_cut = []
        for texts in zip(*map(tokenizer.encode, chunk)):
            segments, is_cut = fit_to_budget(texts, budget, long_texts, max_windows)
            examples.append([template.fill(segment) for segment in segments])
            full_lengths.append(sum(map(len, texts)) + template.special_tokens)
            are_cut.append(is_cut)
        part = Examples.from_segments(examples, full_lengths, are_cut)
        if keep_offsets:
            offsets = []
            for spans in zip(*map(tokenizer.offsets, chunk)):
                span_segments, _ = fit_to_budget(spans, budget, long_texts, max_windows)
                offsets += [token for segment in span_segments for token in template.fill_offsets(segment)]
            part = replace(part, offsets=np.array(offsets, np.int32).reshape(-1, 3))
        parts.append(part)
    return Examples.concatenate(parts)
