"""Tokenised examples in flat arrays, which cost five bytes a token however many rows there are."""

from __future__ import annotations

from dataclasses import dataclass, replace
from itertools import chain
from typing import Sequence, Tuple

import numpy as np

from pipetune.data_utils.row_keys import hashed

# The token ids and the token types of one segment.
Segment = Tuple[Sequence[int], Sequence[int]]


def _starts(sizes: Sequence[int] | np.ndarray) -> np.ndarray:
    return np.concatenate([[0], np.cumsum(sizes, dtype=np.int64)]).astype(np.int64)


def _ranges(starts: np.ndarray, sizes: np.ndarray) -> np.ndarray:
    """The concatenation of range(start, start + size) for each pair."""
    return np.repeat(starts - _starts(sizes)[:-1], sizes) + np.arange(sizes.sum())


@dataclass(frozen=True)
class Examples:
    """An example is one or more segments: sequences that the model reads on their own, special tokens included."""

    token_ids: np.ndarray  # int32 [tokens]
    type_ids: np.ndarray  # int8 [tokens]
    segment_starts: np.ndarray  # [segments + 1], into the tokens
    example_starts: np.ndarray  # [examples + 1], into the segments
    full_lengths: np.ndarray  # [examples], tokens before any were cut
    is_cut: np.ndarray  # bool [examples]: whether some of the text is in none of the segments
    # int32 [tokens, 3]: which text of the pair, start character, end character; all -1 for a special token
    offsets: np.ndarray | None = None

    @classmethod
    def from_segments(
        cls, examples: Sequence[Sequence[Segment]], full_lengths: Sequence[int], is_cut: Sequence[bool] | None = None
    ) -> Examples:
        segments = list(chain.from_iterable(examples))
        return cls(
            np.fromiter(chain.from_iterable(ids for ids, _ in segments), np.int32),
            np.fromiter(chain.from_iterable(types for _, types in segments), np.int8),
            _starts([len(ids) for ids, _ in segments]),
            _starts([len(example) for example in examples]),
            np.asarray(full_lengths, np.int64),
            np.zeros(len(examples), bool) if is_cut is None else np.array(is_cut, bool),
        )

    @classmethod
    def concatenate(cls, parts: Sequence[Examples]) -> Examples:
        """Joins the parts' examples. The result has offsets only if every part has them."""
        parts = parts or [cls.from_segments([], [])]
        offsets = [part.offsets for part in parts if part.offsets is not None]
        return cls(
            np.concatenate([part.token_ids for part in parts]),
            np.concatenate([part.type_ids for part in parts]),
            _starts(np.concatenate([np.diff(part.segment_starts) for part in parts])),
            _starts(np.concatenate([np.diff(part.example_starts) for part in parts])),
            np.concatenate([part.full_lengths for part in parts]),
            np.concatenate([part.is_cut for part in parts]),
            np.concatenate(offsets) if len(offsets) == len(parts) else None,
        )

    def __len__(self) -> int:
        return len(self.full_lengths)

    @property
    def lengths(self) -> np.ndarray:
        """[examples], the tokens that the model reads."""
        return np.diff(self.segment_starts[self.example_starts])

    @property
    def cut_rows(self) -> int:
        return int(self.is_cut.sum())

    @property
    def segment_counts(self) -> np.ndarray:
        return np.diff(self.example_starts)

    def token_keys(self) -> np.ndarray:
        """Returns a hash of each example's token ids."""
        borders = self.segment_starts[self.example_starts].tolist()
        return hashed(self.token_ids[start:end].tobytes() for start, end in zip(borders, borders[1:]))

    def divided(self, most_segments: int) -> tuple[Examples, np.ndarray]:
        """Divides examples into equal parts of up to so many segments. Also returns the example of each part."""
        counts = self.segment_counts
        parts = -(-counts // most_segments)
        owners = np.repeat(np.arange(len(self)), parts)
        part_numbers = np.arange(len(owners)) - _starts(parts)[owners]
        first_segments = self.example_starts[owners] + part_numbers * counts[owners] // parts[owners]
        starts = np.append(first_segments, self.example_starts[-1])
        divided = replace(
            self, example_starts=starts, full_lengths=self.full_lengths[owners], is_cut=self.is_cut[owners]
        )
        return divided, owners

    def segment_lengths(self, example: int) -> list[int]:
        borders = self.segment_starts[self.example_starts[example] : self.example_starts[example + 1] + 1].tolist()
        return [end - start for start, end in zip(borders, borders[1:])]

    def span(self, example: int, segment: int) -> slice:
        """Where one segment lies in `token_ids`, `type_ids` and `offsets`."""
        index = self.example_starts[example] + segment
        return slice(self.segment_starts[index], self.segment_starts[index + 1])

    def segment(self, example: int, segment: int) -> tuple[np.ndarray, np.ndarray]:
        span = self.span(example, segment)
        return self.token_ids[span], self.type_ids[span]

    def take(self, rows: np.ndarray) -> Examples:
        segment_counts = np.diff(self.example_starts)[rows]
        segments = _ranges(self.example_starts[rows], segment_counts)
        token_counts = np.diff(self.segment_starts)[segments]
        tokens = _ranges(self.segment_starts[segments], token_counts)
        starts = _starts(token_counts), _starts(segment_counts)
        offsets = None if self.offsets is None else self.offsets[tokens]
        return Examples(
            self.token_ids[tokens], self.type_ids[tokens], *starts, self.full_lengths[rows], self.is_cut[rows], offsets
        )
