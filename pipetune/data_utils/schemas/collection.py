"""Queries, the passages to search, and which of those answer which query. Each text is there once."""

from __future__ import annotations

import math
from dataclasses import dataclass
from typing import Sequence

import numpy as np

from pipetune.data_utils.row_keys import RowKeys, text_keys
from pipetune.data_utils.schemas.pairs import Pair, PairSet


def _first_of_each(texts: Sequence[str]) -> tuple[list[int], list[int], np.ndarray]:
    """Returns the first row of each distinct text, each row's number among those, and their keys."""
    keys = text_keys(texts)
    numbers: dict[int, int] = {}
    first_rows: list[int] = []
    for row, key in enumerate(keys.tolist()):
        if key not in numbers:
            numbers[key] = len(first_rows)
            first_rows.append(row)
    return first_rows, [numbers[key] for key in keys.tolist()], keys[first_rows]


def _distinct_ids(names: Sequence[str], fallback: str) -> list[str]:
    """Returns the file's ids if they can name the texts in a TREC run, and otherwise numbered ones."""
    are_usable = len(set(names)) == len(names) and all(len(name.split()) == 1 for name in names)
    return list(names) if are_usable else [f"{fallback}{number}" for number in range(len(names))]


@dataclass(frozen=True)
class Collection:
    """Texts that differ only in case, spacing or accents count as one. Every query has a relevant passage."""

    source: str
    queries: list[str]
    query_ids: list[str]
    query_keys: RowKeys
    passages: list[str]
    passage_ids: list[str]
    passage_keys: np.ndarray
    grades: list[dict[int, int]]  # for each query, by passage. Above 0 is relevant, and 0 is a known negative

    @classmethod
    def of(cls, pair_set: PairSet) -> Collection:
        pairs = pair_set.pairs
        with_passages: list[Pair] = [*pairs, *pair_set.other_passages]
        query_rows, query_numbers, query_keys = _first_of_each([pair.query for pair in pairs])
        passage_rows, passage_numbers, passage_keys = _first_of_each([pair.passage for pair in with_passages])
        grades: list[dict[int, int]] = [{} for _ in query_rows]
        for pair, query, passage in zip(pairs, query_numbers, passage_numbers):
            grades[query][passage] = max(grades[query].get(passage, 0), math.ceil(pair.score))
        return cls(
            source=pair_set.source,
            queries=[pairs[row].query for row in query_rows],
            query_ids=_distinct_ids([pairs[row].id for row in query_rows], "q"),
            query_keys=RowKeys.of(query_keys, [pairs[row].group for row in query_rows]),
            passages=[with_passages[row].passage for row in passage_rows],
            passage_ids=_distinct_ids([with_passages[row].passage_id for row in passage_rows], "p"),
            passage_keys=passage_keys,
            grades=grades,
        )

    def relevant(self, query: int) -> list[int]:
        return [passage for passage, grade in self.grades[query].items() if grade > 0]

    def negatives(self, query: int) -> list[int]:
        """Returns the passages that the file gives as wrong for a query."""
        return [passage for passage, grade in self.grades[query].items() if grade <= 0]

    def own_texts(self) -> list[int | None]:
        """Returns, for each query, the passage that is the query's own text, if there is one."""
        by_key = {key: passage for passage, key in enumerate(self.passage_keys.tolist())}
        return [by_key.get(key) for key in self.query_keys.texts.tolist()]

    def answers(self) -> list[set[int]]:
        """Returns the passages that must never be each query's negatives.

        Those are its relevant ones. Among paraphrases they are also its own text, and the queries that it answers.
        """
        own_texts = self.own_texts()
        answers = [set(self.relevant(query)) for query in range(len(self.queries))]
        as_queries = {passage: query for query, passage in enumerate(own_texts) if passage is not None}
        for passage, query in as_queries.items():
            answers[query].add(passage)
            for other in self.relevant(query):
                if other in as_queries:
                    answers[as_queries[other]].add(passage)
        return answers
