"""Finds a re-ranker's candidates for a table of pairs, with BM25 or with an embedder."""

from __future__ import annotations

import contextlib
import logging
import os
from dataclasses import dataclass, field
from typing import Callable, Mapping

import numpy as np

from pipetune.data_utils.history import History
from pipetune.data_utils.schemas.collection import Collection
from pipetune.data_utils.schemas.pairs import PairSet
from pipetune.data_utils.schemas.ranking import Candidates, Qrels
from pipetune.model.pretrained import Pretrained
from pipetune.options.inference import LoadOptions
from pipetune.options.training import Options
from pipetune.tasks.checks import digest
from pipetune.tasks.retrieval import search
from pipetune.tasks.retrieval.embedder import DOCUMENT, QUERY, Embedder
from pipetune.tasks.task import OpenEngine
from pipetune.utilities.errors import UserError

log = logging.getLogger(__name__)

BM25 = "bm25"

Search = Callable[[Collection, int], np.ndarray]  # gives the best passages of each query, [queries, so many]


def bm25_search(collection: Collection, depth: int) -> np.ndarray:
    return search.by_bm25(collection.queries, collection.passages, depth).passages


@dataclass
class EmbedderSearch:
    """A `Search` with an embedder. A resumed run takes what it found before, which rounding cannot then change."""

    model: str
    history: History
    open_engine: OpenEngine
    computed: dict[str, np.ndarray] = field(default_factory=dict)

    def _search(self, collection: Collection, depth: int) -> np.ndarray:
        log.info("Finding the candidates of %s with %s", collection.source, self.model)
        options = LoadOptions.model_validate({"model": self.model})
        embedder = Embedder.of(Pretrained(options.as_run_options(), self.model), options)
        if embedder.lacks_e5_prompts:
            embedder = embedder.with_e5_prompts()
        engine = self.open_engine(embedder.workload, embedder.collator, embedder.initial_weights())
        with contextlib.closing(engine):
            queries = embedder.vectors(embedder.encode(collection.queries, QUERY), engine)
            passages = embedder.vectors(embedder.encode(collection.passages, DOCUMENT), engine)
        return search.by_vectors(embedder.comparable(queries), embedder.comparable(passages), depth).passages

    def __call__(self, collection: Collection, depth: int) -> np.ndarray:
        name = f"candidates_{digest(collection.query_keys.texts, collection.passage_keys, str(depth))}"
        stored = self.history.computed.get(name)
        self.computed[name] = self._search(collection, depth) if stored is None else stored
        return self.computed[name]


@dataclass
class RankingData:
    """The candidates of each split, the judgements, and the texts of the queries and of the documents by id."""

    candidates: dict[str, Candidates] = field(default_factory=dict)
    qrels: Qrels = field(default_factory=dict)
    queries: dict[str, str] = field(default_factory=dict)
    documents: dict[str, str] = field(default_factory=dict)


def _registered(texts: dict[str, str], name: str, text: str, split: str) -> str:
    """Returns the id under which a text is kept. Two files may use one id for different texts."""
    while texts.setdefault(name, text) != text:
        name = f"{split}-{name}"
    return name


def _add_split(data: RankingData, split: str, collection: Collection, find: Search, depth: int) -> None:
    """Held-out queries get the first stage's passages alone, so that their scores are those of the two stages."""
    found = find(collection, depth)
    pairs = []
    scores = []
    for query, answers in enumerate(collection.answers()):
        name = collection.query_ids[query]
        while name in data.queries:  # each split has its own judgements, even of the same text
            name = f"{split}-{name}"
        data.queries[name] = collection.queries[query]
        grades = collection.grades[query]
        passages = [passage for passage in found[query].tolist() if passage in grades or passage not in answers]
        if split == "train":
            passages = list(dict.fromkeys([*passages, *grades]))
        ids = {
            passage: _registered(data.documents, collection.passage_ids[passage], collection.passages[passage], split)
            for passage in [*passages, *grades]
        }
        data.qrels[name] = {ids[passage]: max(0, grade) for passage, grade in grades.items()}
        pairs += [(name, ids[passage]) for passage in passages]
        scores += [-float(rank) for rank in range(len(passages))]
    data.candidates[split] = Candidates(collection.source, pairs, [0] * len(pairs), scores)


def with_candidates(splits: Mapping[str, PairSet], find: Search, depth: int) -> RankingData:
    data = RankingData()
    # The held-out splits come first, so that their predictions keep the ids of their files.
    for split in sorted(splits, key=lambda name: name == "train"):
        pair_set = splits[split]
        if pair_set.is_scored:
            raise UserError(
                f"The scores of {pair_set.source} are read as similarities, and a re-ranker learns relevance. Pass "
                "--data.score-means relevance, where above 0 is relevant; or learn the scores with "
                "--task classification."
            )
        _add_split(data, split, Collection.of(pair_set), find, depth)
    data.candidates = {split: data.candidates[split] for split in splits}
    return data


def search_for(options: Options, history: History, open_engine: OpenEngine | None) -> Search:
    """Without an engine, as in a dry run, BM25 stands in for an embedder."""
    model = options.first_stage or BM25
    if os.path.basename(model).casefold() == BM25 or open_engine is None:  # a config's names become paths if they exist
        return bm25_search
    return EmbedderSearch(model, history, open_engine)
