"""Turns texts and text pairs into examples that fit the model."""

from __future__ import annotations

from typing import Sequence

from pipetune.data_utils.examples import Examples
from pipetune.data_utils.tokenizer import Tokenizer
from pipetune.utilities.errors import UserError

MAX_WINDOWS = 32  # an example's windows share a micro-batch, so they must fit in memory together
_ROWS_PER_CHUNK = 4096


def share_budget(lengths: Sequence[int], budget: int) -> list[int]:
    """How many tokens each text keeps. The longer one is cut first, as under Hugging Face's `longest_first`."""
    if len(lengths) == 1:
        return [min(lengths[0], budget)]
    shorter = min(min(lengths), budget // 2)
    longer = min(max(lengths), budget - shorter)
    return [longer, shorter] if lengths[0] > lengths[1] else [shorter, longer]


def equal_chunks(tokens: list[int], most: int) -> list[list[int]]:
    """The fewest chunks of equal size that hold `tokens`. No tokens make one empty chunk."""
    count = max(1, -(-len(tokens) // most))
    size = max(1, -(-len(tokens) // count))
    return [tokens[start : start + size] for start in range(0, max(1, len(tokens)), size)]


def _fit(texts: Sequence[list[int]], budget: int, long_texts: str) -> list[list[list[int]]]:
    """[segment][text] of token ids"""
    kept = share_budget([len(text) for text in texts], budget)
    if long_texts == "head_tail":
        # A quarter from the start and the rest from the end did best in Sun et al. 2019, "How to Fine-Tune BERT".
        return [[text[: size // 4] + text[len(text) - (size - size // 4) :] for text, size in zip(texts, kept)]]
    cut = [text[:size] for text, size in zip(texts, kept)]
    if long_texts == "head":
        return [cut]
    longest = max(range(len(texts)), key=lambda index: (len(texts[index]), index))
    windows = equal_chunks(texts[longest][: MAX_WINDOWS * kept[longest]], kept[longest])
    return [[*cut[:longest], window, *cut[longest + 1 :]] for window in windows]


def encode_texts(tokenizer: Tokenizer, columns: Sequence[Sequence[str]], max_length: int, long_texts: str) -> Examples:
    """`columns` holds one list of texts, or two for pairs."""
    template = tokenizer.template(len(columns))
    budget = max_length - template.special_tokens
    if budget < len(columns):
        raise UserError(
            f"max_seq_length {max_length} leaves no room for text beside {template.special_tokens} special tokens. "
            "Raise --max-seq-length."
        )
    chunks = []
    for start in range(0, len(columns[0]), _ROWS_PER_CHUNK):
        examples, full_lengths = [], []
        for texts in zip(*(tokenizer.encode(column[start : start + _ROWS_PER_CHUNK]) for column in columns)):
            length = sum(map(len, texts))
            segments = [texts] if length <= budget else _fit(texts, budget, long_texts)
            examples.append([template.fill(segment) for segment in segments])
            full_lengths.append(length + template.special_tokens)
        chunks.append(Examples.from_segments(examples, full_lengths))
    return Examples.concatenate(chunks)
