"""How alike texts are, and each text's nearest neighbours.

An encoder's vectors put "what is my credit limit" beside "raise my credit limit". Shared tokens and pairs of tokens
tell such texts apart, so the similarity counts both.
"""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any, Iterator, NamedTuple

import numpy as np

from pipetune.data_utils.tokens.examples import Examples

_NEIGHBOURS = 30
_SHARE_OF_WORDS = 0.3  # in the similarity. The rest is the cosine of the vectors
_ROWS_AT_A_TIME = 500


def unit(vectors: np.ndarray) -> np.ndarray:
    """Returns the vectors at length 1."""
    return (vectors / np.maximum(np.linalg.norm(vectors, axis=-1, keepdims=True), 1e-9)).astype(np.float32)


class Neighbours(NamedTuple):
    """Each text's nearest other texts, the nearest first. Both arrays are [texts, neighbours]."""

    rows: np.ndarray
    similarities: np.ndarray


def _terms(token_ids: np.ndarray) -> list[int]:
    """Returns a number for each token, and for each pair of adjacent tokens."""
    tokens = token_ids.astype(np.int64)
    pairs = ((tokens[:-1] + 1) << 32) + tokens[1:]
    return [*tokens.tolist(), *pairs.tolist()]


@dataclass(frozen=True)
class TextVectors:
    """Two descriptions of the same texts, with rows of length 1."""

    dense: np.ndarray  # an encoder's vectors, less their mean
    words: Any  # a sparse matrix of TF-IDF weights

    @classmethod
    def of(cls, vectors: np.ndarray, examples: Examples, counted: int) -> TextVectors:
        """The first `counted` examples alone decide where the vectors' centre is, and what each word weighs."""
        from sklearn.feature_extraction.text import TfidfVectorizer

        documents = np.split(examples.token_ids, np.cumsum(examples.lengths)[:-1])
        vectorizer = TfidfVectorizer(analyzer=_terms, binary=True, min_df=min(2, counted), dtype=np.float32)
        vectorizer.fit(documents[:counted])
        centred = vectors - vectors[:counted].mean(0)  # what all the texts share would make their cosines alike
        return cls(unit(centred), vectorizer.transform(documents))

    def __len__(self) -> int:
        return len(self.dense)

    def __getitem__(self, rows: slice | np.ndarray) -> TextVectors:
        return TextVectors(self.dense[rows], self.words[rows])

    def _similarities(self, others: TextVectors) -> Iterator[tuple[int, np.ndarray]]:
        """Yields the similarities of some rows at a time to all the `others`, each after its first row's number."""
        from threadpoolctl import threadpool_limits

        others_words = others.words.T.tocsr()
        for start in range(0, len(self), _ROWS_AT_A_TIME):
            part = self[start : start + _ROWS_AT_A_TIME]
            with threadpool_limits(1):  # the order of a sum, and so the result, would follow the number of cores
                cosines = part.dense @ others.dense.T
            shared_words = (part.words @ others_words).toarray()
            yield start, (1 - _SHARE_OF_WORDS) * cosines + _SHARE_OF_WORDS * shared_words

    def nearness_to(self, others: TextVectors) -> np.ndarray:
        """Returns each text's similarity to the nearest of the `others`, and at least 0."""
        return np.concatenate([part.max(1, initial=0) for _, part in self._similarities(others)])

    def neighbours(self) -> Neighbours:
        """Finds the neighbours exactly, in time that grows with the square of the number of texts."""
        count = min(_NEIGHBOURS, len(self) - 1)
        rows = []
        similarities = []
        for start, part in self._similarities(self):
            np.fill_diagonal(part[:, start:], -np.inf)
            nearest = np.argpartition(-part, count, axis=1)[:, :count]
            values = np.take_along_axis(part, nearest, 1)
            order = np.argsort(-values, axis=1, kind="stable")
            rows.append(np.take_along_axis(nearest, order, 1))
            similarities.append(np.take_along_axis(values, order, 1))
        return Neighbours(np.concatenate(rows), np.concatenate(similarities))
