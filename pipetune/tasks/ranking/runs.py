"""Scores as a TREC run."""

from __future__ import annotations

from typing import Iterable, Iterator, Mapping, TextIO

from pipetune.data_utils.schemas.ranking import Scores


def ranked(scores: Scores) -> Iterator[dict[str, object]]:
    """Yields rows in trec_eval's order: by score, and ties by document id, both descending."""
    for query, by_document in scores.items():
        best_first = sorted(((score, document) for document, score in by_document.items()), reverse=True)
        for rank, (score, document) in enumerate(best_first, 1):
            yield {"query": query, "document": document, "rank": rank, "score": score}


def write_run(stream: TextIO, rows: Iterable[Mapping[str, object]]) -> int:
    """Returns the number of lines written."""
    count = 0
    for row in rows:
        stream.write(f"{row['query']} Q0 {row['document']} {row['rank']} {row['score']!r} pipetune\n")
        count += 1
    return count
