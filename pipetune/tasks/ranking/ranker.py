"""A pretrained encoder with a ranking head: what training, `predict` and `evaluate` share."""

from __future__ import annotations

import logging
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, Mapping, Sequence

import numpy as np

from pipetune.backends.engine import Engine
from pipetune.backends.plan import Workload
from pipetune.data_utils.batches import Batching
from pipetune.data_utils.trec import Candidates
from pipetune.model.blueprint import BlockSpec, parameters_of
from pipetune.model.encoder_spec import EncoderSpec, classifier_blocks
from pipetune.model.pretrained import Pretrained
from pipetune.model.ranker_spec import cedr_blocks
from pipetune.model.weights import StartingWeights
from pipetune.tasks.checks import check_vocabulary
from pipetune.tasks.ranking.collator import Chunking, RankingCollator
from pipetune.tasks.task import predicted_outputs
from pipetune.utilities.errors import UserError
from pipetune.utilities.wording import counted

if TYPE_CHECKING:
    from pipetune.model.block import BlockFactory

log = logging.getLogger(__name__)

VANILLA = "vanilla_bert"
_CEDR_QUERY_LENGTH, _VANILLA_QUERY_LENGTH = 20, 64
_MOST_SLOTS = 4  # in a row of fixed shape; the heads compute a whole document's worth for each
_TEXTS_PER_CALL = 2048

Tokens = Mapping[str, np.ndarray]  # by id


@dataclass(frozen=True)
class Ranker:
    pretrained: Pretrained
    spec: EncoderSpec
    name: str
    chunking: Chunking

    @classmethod
    def of(
        cls, pretrained: Pretrained, spec: EncoderSpec, name: str, length: int, query: int | None, document: int
    ) -> Ranker:
        query = query or min(_VANILLA_QUERY_LENGTH if name == VANILLA else _CEDR_QUERY_LENGTH, max(1, length // 4))
        special_tokens = pretrained.tokenizer.template(2).special_tokens
        chunking = Chunking(length, query, document, name != VANILLA, special_tokens)
        if chunking.room(query) < 1:
            raise UserError(
                f"max_seq_length {length} leaves no room for a document beside a query of {query} tokens and "
                f"{special_tokens} special ones. Raise --max-seq-length, or lower --max-query-length."
            )
        return cls(pretrained, spec, name, chunking)

    @property
    def blocks(self) -> list[BlockSpec]:
        if self.name == VANILLA:
            return classifier_blocks(self.spec, 1)
        return cedr_blocks(self.spec, self.name, self.chunking.query_length)

    def workload(self, *, paired: bool, candidates: Sequence[tuple[np.ndarray, np.ndarray]] = ()) -> Workload:
        members, tokens = 1 + paired, [len(query) + len(document) for query, document in candidates]
        return Workload(
            self.blocks,
            self.chunking.max_length,
            most_segments=members * self.chunking.most_chunks,
            most_slots=_MOST_SLOTS,
            tokens_per_example=members * (self.chunking.special_tokens + float(np.mean(tokens))) if tokens else None,
        )

    def starting_weights(self) -> StartingWeights:
        return self.pretrained.starting_weights(parameters_of(self.blocks))

    def build_model(self, factory: BlockFactory, input_shapes: Mapping[str, Sequence[int | None]]) -> Any:
        from pipetune.model.classifier import build_classifier
        from pipetune.model.ranker_layers import build_cedr

        if self.name == VANILLA:
            return build_classifier(self.spec, self.blocks, factory, input_shapes)
        return build_cedr(self.spec, self.name, self.chunking.query_length, self.blocks, factory, input_shapes)

    def encode(self, texts: Mapping[str, str]) -> Tokens:
        """Whole texts; `collator` cuts them."""
        names = list(texts)
        tokens: dict[str, np.ndarray] = {}
        for start in range(0, len(names), _TEXTS_PER_CALL):
            part = names[start : start + _TEXTS_PER_CALL]
            encoded = [np.array(ids, np.int32) for ids in self.pretrained.tokenizer.encode([texts[n] for n in part])]
            check_vocabulary(np.concatenate(encoded), self.spec.vocabulary, "--datafiles", self.pretrained.name)
            tokens.update(zip(part, encoded))
        return tokens

    def warn_of_losses(self, queries: Tokens, documents: Tokens) -> None:
        limits = {"query": self.chunking.query_length, "document": self.chunking.document_length}
        for (kind, limit), tokens in zip(limits.items(), (queries, documents)):
            cut, empty = sum(len(ids) > limit for ids in tokens.values()), [n for n in tokens if not len(tokens[n])]
            if cut:
                texts = counted(len(tokens), f"{kind} text")
                log.warning("%s of %s are cut at %d tokens (--max-%s-length)", f"{cut:,}", texts, limit, kind)
            if empty:
                log.warning(
                    "%s, such as '%s', ranked all the same", counted(len(empty), f"empty {kind} text"), empty[0]
                )

    def collator(
        self, candidates: Candidates | None, queries: Tokens, documents: Tokens, *, paired: bool = False
    ) -> RankingCollator:
        chunking = self.chunking
        cut_queries = {name: ids[: chunking.query_length] for name, ids in queries.items()}
        cut_documents = {name: ids[: chunking.document_length] for name, ids in documents.items()}
        pairs = [(cut_queries[query], cut_documents[document]) for query, document in getattr(candidates, "pairs", ())]
        return RankingCollator(pairs, chunking, self.pretrained.tokenizer.template(2), paired)

    def scores(self, collator: RankingCollator, rows: range, engine: Engine, batching: Batching) -> np.ndarray:
        return predicted_outputs(collator, rows, 1, engine, batching)[:, 0]
