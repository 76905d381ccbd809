"""Hashes that tell which rows have the same text, or belong to the same group, without keeping the text."""

from __future__ import annotations

import hashlib
import re
import unicodedata
from dataclasses import dataclass
from typing import Iterable, Sequence

import numpy as np

NO_KEYS = np.zeros(0, np.uint64)

_ROWS_AT_A_TIME = 1024
_ASCII_SPACES = bytes(code for code in range(128) if chr(code).isspace())
_BETWEEN_ROWS = "\0"
_BETWEEN_TEXTS = "\1"
_ACCENTS_AND_INVISIBLES = re.compile("[\u0300-\u036f\u00ad\u200b-\u200f\u2060\ufeff]")
# Groups that share a text are joined, unless that makes one of more than this share of the rows, and of more than
# this many times the size of the largest before.
_LARGEST_JOINED_SHARE = 0.1
_LARGEST_GROWTH = 3


def hashed(values: Iterable[bytes]) -> np.ndarray:
    """Returns a uint64 for each value. Run folders store these, so the hash must never change."""
    digests = b"".join([hashlib.blake2b(value, digest_size=8).digest() for value in values])
    return np.frombuffer(digests, "<u8")


def _normalised(rows: str) -> bytes:
    if rows.isascii():  # for which bytes give the same far sooner
        return rows.encode().lower().translate(None, _ASCII_SPACES)
    rows = _ACCENTS_AND_INVISIBLES.sub("", unicodedata.normalize("NFKD", rows))
    return "".join(rows.casefold().split()).encode(errors="replace")


def text_keys(*columns: Sequence[str]) -> np.ndarray:
    """Returns a key for each row. Many tokenizers see no difference in case, spacing or accents, so none counts."""
    keys = [NO_KEYS]
    for start in range(0, len(columns[0]), _ROWS_AT_A_TIME):
        parts = [column[start : start + _ROWS_AT_A_TIME] for column in columns]
        rows = parts[0] if len(parts) == 1 else list(map(_BETWEEN_TEXTS.join, zip(*parts)))
        joined = _BETWEEN_ROWS.join(rows)  # normalising many rows at once is several times as fast
        if joined.count(_BETWEEN_ROWS) >= len(rows):
            joined = _BETWEEN_ROWS.join(row.replace(_BETWEEN_ROWS, "") for row in rows)
        keys.append(hashed(_normalised(joined).split(_BETWEEN_ROWS.encode())))
    return np.concatenate(keys)


def group_numbers(*keys: np.ndarray) -> np.ndarray:
    """Numbers the rows' groups in the order of their first rows. Rows that share a key of any kind are one group."""
    _, numbers = np.unique(keys[0], return_inverse=True)
    others = [more for more in keys[1:] if not np.array_equal(more, keys[0])]
    if others:
        numbers = _connected_rows([keys[0], *others])
    _, first_rows = np.unique(numbers, return_index=True)
    return np.argsort(np.argsort(first_rows))[numbers]


def _connected_rows(keys: Sequence[np.ndarray]) -> np.ndarray:
    """Links each row to the first one that has its key, and numbers the connected components."""
    from scipy import sparse

    count = len(keys[0])
    linked_rows = []
    for kind in keys:
        _, first_rows, key_numbers = np.unique(kind, return_index=True, return_inverse=True)
        linked_rows.append(first_rows[key_numbers])
    edges = (np.tile(np.arange(count), len(keys)), np.concatenate(linked_rows))
    graph = sparse.coo_matrix((np.ones(count * len(keys)), edges), shape=(count, count))
    _, components = sparse.csgraph.connected_components(graph, directed=False)
    return components


@dataclass(frozen=True)
class RowKeys:
    """The keys of some rows: that of the text that the model reads, and that of `data.group_column`."""

    texts: np.ndarray
    groups: np.ndarray  # a row without a group has its text's key here too

    @classmethod
    def of(cls, texts: np.ndarray, group_names: Sequence[str] = ()) -> RowKeys:
        """Takes the `text_keys`, and the rows' cells in the group column if there is one."""
        if not any(group_names):
            return cls(texts, texts)
        # No normalised text holds a line break, so a group's key is never that of a text.
        of_names = hashed(f"\n{name.strip().casefold()}".encode(errors="replace") for name in group_names)
        has_group = np.array([bool(name.strip()) for name in group_names])
        return cls(texts, np.where(has_group, of_names, texts))

    def take(self, rows: np.ndarray) -> RowKeys:
        return RowKeys(self.texts[rows], self.groups[rows])

    def is_among(self, known: np.ndarray) -> np.ndarray:
        """Returns whether each row's text or group is among these keys."""
        if not len(known):
            return np.zeros(len(self.texts), bool)
        return np.isin(self.texts, known) | np.isin(self.groups, known)

    def group_numbers(self, *clusters: np.ndarray) -> np.ndarray:
        """Returns a number for each row, which is equal for rows that must stay on one side of a split.

        `clusters` are keys of other ties, such as one article. A text that nearly every customer has written, such as
        "thanks", would make one group of them all. The groups then stay apart, and the split must deal with that text.
        """
        apart = group_numbers(self.groups, *clusters)
        if self.groups is self.texts or not len(apart):
            return apart
        joined = group_numbers(self.texts, self.groups, *clusters)
        limit = max(_LARGEST_JOINED_SHARE * len(apart), _LARGEST_GROWTH * np.bincount(apart).max())
        return apart if np.bincount(joined).max() > limit else joined


def all_keys(parts: Iterable[RowKeys], known: np.ndarray = NO_KEYS) -> np.ndarray:
    """Returns the distinct keys of these rows' texts and groups, together with those that are `known`."""
    keys = [known]
    for part in parts:
        keys += [part.texts, part.groups]
    return np.unique(np.concatenate(keys))
