"""A pretrained encoder with a ranking head: what training, `predict` and `evaluate` share."""

from __future__ import annotations

import logging
from dataclasses import dataclass
from typing import Mapping, Sequence

import numpy as np

from pipetune.backends.plan import Workload
from pipetune.model.blocks import Block
from pipetune.model.cedr import cedr_blocks
from pipetune.model.encoder import classifier_blocks
from pipetune.model.families import EncoderConfig
from pipetune.model.pretrained import Pretrained
from pipetune.model.weights import InitialWeights
from pipetune.tasks.checks import check_vocabulary, sequence_limit
from pipetune.tasks.ranking.collator import Chunking, RankingCollator
from pipetune.utilities.errors import UserError
from pipetune.utilities.wording import counted

log = logging.getLogger(__name__)

VANILLA = "vanilla_bert"
_CEDR_QUERY_LENGTH, _VANILLA_QUERY_LENGTH = 20, 64
_MOST_SLOTS = 4  # in a row of fixed shape; the heads compute a whole document's worth for each
_TEXTS_PER_CALL = 2048

Tokens = Mapping[str, np.ndarray]  # by id


@dataclass(frozen=True)
class Ranker:
    """Turns queries and documents into the examples of one of the four heads."""

    pretrained: Pretrained
    config: EncoderConfig
    name: str
    chunking: Chunking

    @classmethod
    def of(cls, pretrained: Pretrained, name: str, length: int | None, query: int | None, document: int) -> Ranker:
        config = pretrained.encoder_config()
        length = sequence_limit(length, config, pretrained.name)
        query = query or min(_VANILLA_QUERY_LENGTH if name == VANILLA else _CEDR_QUERY_LENGTH, max(1, length // 4))
        special_tokens = pretrained.tokenizer.template(2).special_tokens
        chunking = Chunking(length, query, document, name != VANILLA, special_tokens)
        if chunking.room(query) < 1:
            raise UserError(
                f"max_seq_length {length} leaves no room for a document beside a query of {query} tokens and "
                f"{special_tokens} special ones. Raise --max-seq-length, or lower --max-query-length."
            )
        return cls(pretrained, config, name, chunking)

    @property
    def blocks(self) -> list[Block]:
        if self.name == VANILLA:
            return classifier_blocks(self.config, 1, grouped=True)
        return cedr_blocks(self.config, self.name, self.chunking.query_length)

    def workload(self, *, paired: bool, candidates: Sequence[tuple[np.ndarray, np.ndarray]] = ()) -> Workload:
        members = 2 if paired else 1
        tokens = [len(query) + len(document) for query, document in candidates]
        mean = members * (self.chunking.special_tokens + float(np.mean(tokens))) if tokens else None
        segments = members * self.chunking.most_chunks
        return Workload(self.blocks, self.chunking.max_length, segments, _MOST_SLOTS, tokens_per_example=mean)

    def initial_weights(self) -> InitialWeights:
        return self.pretrained.initial_weights(self.blocks)

    def encode(self, texts: Mapping[str, str]) -> Tokens:
        """Whole texts; `collator` cuts them."""
        names = list(texts)
        tokens: dict[str, np.ndarray] = {}
        for start in range(0, len(names), _TEXTS_PER_CALL):
            part = names[start : start + _TEXTS_PER_CALL]
            encoded = [np.array(ids, np.int32) for ids in self.pretrained.tokenizer.encode([texts[n] for n in part])]
            check_vocabulary(np.concatenate(encoded), self.config.vocabulary, "--datafiles", self.pretrained.name)
            tokens.update(zip(part, encoded))
        return tokens

    def warn_of_losses(self, queries: Tokens, documents: Tokens) -> None:
        limits = {"query": self.chunking.query_length, "document": self.chunking.document_length}
        for (kind, limit), tokens in zip(limits.items(), (queries, documents)):
            cut = sum(len(ids) > limit for ids in tokens.values())
            empty = [name for name, ids in tokens.items() if not len(ids)]
            if cut:
                texts = counted(len(tokens), f"{kind} text")
                log.warning("%s of %s are cut at %d tokens (--max-%s-length)", f"{cut:,}", texts, limit, kind)
            if empty:
                texts = counted(len(empty), f"empty {kind} text")
                log.warning("%s, such as '%s', ranked all the same", texts, empty[0])

    def collator(
        self, pairs: Sequence[tuple[str, str]], queries: Tokens, documents: Tokens, *, paired: bool = False
    ) -> RankingCollator:
        chunking = self.chunking
        cut_queries = {name: ids[: chunking.query_length] for name, ids in queries.items()}
        cut_documents = {name: ids[: chunking.document_length] for name, ids in documents.items()}
        candidates = [(cut_queries[query], cut_documents[document]) for query, document in pairs]
        return RankingCollator(candidates, chunking, self.pretrained.tokenizer.template(2), paired)
