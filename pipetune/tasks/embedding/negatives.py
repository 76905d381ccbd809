"""Makes the training pairs of a collection, and mines hard negatives for them with the starting model."""

from __future__ import annotations

import logging

import numpy as np

from pipetune.backends.engine import InferenceEngine
from pipetune.data_utils.schemas.collection import Collection
from pipetune.tasks.embedding.collator import MOST_GIVEN_NEGATIVES, TrainingPairs
from pipetune.tasks.retrieval import search
from pipetune.tasks.retrieval.embedder import DOCUMENT, QUERY, Embedder, Encoded, normalised
from pipetune.utilities.wording import counted

log = logging.getLogger(__name__)

NO_PASSAGE = -1

# A passage that scores nearly as well as the positive one often answers the query too, though nobody has said so.
_MARGIN = 0.05


def mine(embedder: Embedder, collection: Collection, count: int, engine: InferenceEngine) -> np.ndarray:
    """Returns [queries, count]: the passages nearest to each query that are clearly further than its relevant ones."""
    log.info(
        "Mining %s for each query among %s",
        counted(count, "hard negative"),
        counted(len(collection.passages), "passage"),
    )
    queries = normalised(embedder.vectors(embedder.encode(collection.queries, QUERY), engine))
    passages = normalised(embedder.vectors(embedder.encode(collection.passages, DOCUMENT), engine))
    hits = search.by_vectors(queries, passages, search.DEPTH + count)
    mined = np.full((len(queries), count), NO_PASSAGE, np.int64)
    for query, answers in enumerate(collection.answers()):
        positive_score = (passages[collection.relevant(query)] @ queries[query]).min()
        is_far = hits.scores[query] < positive_score - _MARGIN * abs(positive_score)
        known = answers | collection.grades[query].keys()
        found = [passage for passage in hits.passages[query][is_far].tolist() if passage not in known][:count]
        mined[query, : len(found)] = found
    short = int((mined == NO_PASSAGE).any(1).sum())
    if short:
        log.info(
            "%s fewer, since the nearest passages score as well as the right one",
            counted(short, "query has", "queries have"),
        )
    return mined


def placeholders(collection: Collection, count: int) -> np.ndarray:
    """Returns any passages in the place of mined ones, for a run that only plans or compiles."""
    return np.arange(len(collection.queries) * count).reshape(-1, count) % len(collection.passages)


def training_pairs(embedder: Embedder, collection: Collection, mined: np.ndarray) -> TrainingPairs:
    """Tokenises only the passages that training reads, which may be few of a large corpus."""
    queries = range(len(collection.queries))
    answers = collection.answers()
    mined_lists = [[passage for passage in row if passage != NO_PASSAGE] for row in mined.tolist()]
    given_lists = [[each for each in collection.negatives(query) if each not in answers[query]] for query in queries]
    used = sorted({passage for row in (*collection.grades, *mined_lists) for passage in row})
    numbers = {passage: number for number, passage in enumerate(used)}
    passages: Encoded = embedder.encode([collection.passages[passage] for passage in used], DOCUMENT)
    most_given = min(MOST_GIVEN_NEGATIVES, max(map(len, given_lists)))
    return TrainingPairs(
        queries=embedder.encode(collection.queries, QUERY),
        passages=passages,
        pairs=np.array([[query, numbers[passage]] for query in queries for passage in collection.relevant(query)]),
        answers=[{numbers[passage] for passage in row if passage in numbers} for row in answers],
        given_negatives=[[numbers[passage] for passage in row] for row in given_lists],
        mined_negatives=[[numbers[passage] for passage in row] for row in mined_lists],
        negatives_per_pair=most_given + mined.shape[1],
    )
