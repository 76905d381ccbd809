"""A pretrained encoder with a ranking head: what training, `predict` and `evaluate` share."""

from __future__ import annotations

import logging
from dataclasses import dataclass, replace
from typing import Any, Iterable, Mapping, Sequence

import numpy as np

from pipetune.backends.engine import InferenceEngine
from pipetune.backends.plan import Workload
from pipetune.model.blocks import Block
from pipetune.model.cedr import cedr_blocks
from pipetune.model.encoder import classifier_blocks
from pipetune.model.families import read_encoder_config
from pipetune.model.families.base import EncoderConfig
from pipetune.model.pretrained import Pretrained
from pipetune.model.sentence_folders import SentenceModel
from pipetune.model.sentence_head import cross_encoder_blocks
from pipetune.model.weights import InitialWeights
from pipetune.options.inference import LoadOptions
from pipetune.options.training import Options
from pipetune.tasks.checks import check_vocabulary, sequence_limit
from pipetune.tasks.ranking.chunking import CandidateParts, Chunking, Part
from pipetune.tasks.ranking.collator import RankingCollator
from pipetune.tasks.task import predict_logits
from pipetune.utilities.arithmetic import ceil_div
from pipetune.utilities.errors import UserError
from pipetune.utilities.model_source import SETTINGS_KEY
from pipetune.utilities.wording import counted

log = logging.getLogger(__name__)

VANILLA = "vanilla_bert"
PACRR = "cedr_pacrr"  # its weights have a place for each token of a query

_CEDR_QUERY_LENGTH = 20
_MOST_SLOTS = 4  # in a row of fixed shape; the heads compute a whole document's worth for each
_TEXTS_PER_CALL = 2048
# The size of a part. The memory of CEDR's heads grows with its square, so their parts are smaller.
_VANILLA_CHUNKS_PER_PART = 16
_CEDR_CHUNKS_PER_PART = 4
_USUAL_CHUNK_LENGTH = 512  # a part has fewer chunks if those are longer

Tokens = Mapping[str, np.ndarray]  # by id


def encode(pretrained: Pretrained, texts: Mapping[str, str], source: str = "--datafiles") -> Tokens:
    """Returns the token ids of each whole text."""
    vocabulary = read_encoder_config(pretrained.config, pretrained.name).vocabulary
    names = list(texts)
    tokens: dict[str, np.ndarray] = {}
    for start in range(0, len(names), _TEXTS_PER_CALL):
        part = names[start : start + _TEXTS_PER_CALL]
        encoded = [np.array(ids, np.int32) for ids in pretrained.tokenizer.encode([texts[name] for name in part])]
        check_vocabulary(np.concatenate(encoded), vocabulary, source, pretrained.name)
        tokens.update(zip(part, encoded))
    return tokens


def warn_of_empty_texts(queries: Tokens, documents: Tokens) -> None:
    for kind, tokens in {"query": queries, "document": documents}.items():
        empty = [name for name, ids in tokens.items() if not len(ids)]
        if empty:
            log.warning("%s, such as '%s', ranked all the same", counted(len(empty), f"empty {kind} text"), empty[0])


def _pooling(pretrained: Pretrained, config: EncoderConfig) -> str:
    """Returns which tokens a ModernBERT's head reads: those that it was trained on, and for a new head the first."""
    saved = pretrained.resumed_config or pretrained.head_config
    settings = saved.get(SETTINGS_KEY) or {}
    if "ranker" in settings:
        return settings.get("head_pooling", "first")
    if config.family.mean_pooling == "setting" and pretrained.has_head_for("ForSequenceClassification"):
        return pretrained.head_pooling
    return "first"


def _modules(pretrained: Pretrained, name: str) -> SentenceModel | None:
    """Returns the head of a cross-encoder that has it in modules of Sentence Transformers, as Ettin's do."""
    if name != VANILLA or not pretrained.is_modular_cross_encoder:
        return None
    model = pretrained.sentence_model
    if model.head.width != 1 or model.prompt(None) or model.lowers_case:
        raise UserError(
            f"{pretrained.name} has several outputs, a prompt or do_lower_case, which a ranker cannot have. Choose "
            "another --model."
        )
    return replace(model, head=replace(model.head, pools_prompt=True))


def _cedr_query_length(pretrained: Pretrained, name: str, length: int, queries: Iterable[np.ndarray]) -> int:
    """CEDR's heads need a fixed length. It is that of the longest query, up to a quarter of a chunk."""
    saved = pretrained.head_config.get(SETTINGS_KEY) or {}
    if name == PACRR and saved.get("ranker") == PACRR:
        return saved["max_query_length"]
    return min(max([_CEDR_QUERY_LENGTH, *map(len, queries)]), max(1, length // 4))


def _chunks_per_part(chunking: Chunking, trained_document_length: int | None) -> int:
    """A ranker that is trained with a limit on documents has learnt to read so many tokens in one part."""
    if chunking.long_texts != "windows":
        return 1
    if trained_document_length:
        return ceil_div(trained_document_length, chunking.room(chunking.query_length or chunking.room(0) // 2))
    most = _CEDR_CHUNKS_PER_PART if chunking.reads_states else _VANILLA_CHUNKS_PER_PART
    return max(1, most * _USUAL_CHUNK_LENGTH // max(_USUAL_CHUNK_LENGTH, chunking.max_length))


@dataclass(frozen=True)
class Ranker:
    """Turns queries and documents into the examples of one of the four heads, and those into scores."""

    pretrained: Pretrained
    config: EncoderConfig
    name: str
    chunking: Chunking
    modules: SentenceModel | None = None

    @classmethod
    def of(
        cls,
        pretrained: Pretrained,
        name: str,
        options: Options | LoadOptions,
        stored: Mapping[str, Any],
        queries: Iterable[np.ndarray] = (),
    ) -> Ranker:
        """Each limit comes from the options, or else from the `stored` settings of a model that is only applied."""
        config = pretrained.encoder_config()
        config = replace(config, pooling=_pooling(pretrained, config))
        modules = _modules(pretrained, name)
        own_limit = min(modules.max_length, config.max_length) if modules and modules.max_length else None
        wanted_length = options.max_seq_length or stored.get("max_seq_length") or own_limit
        length = sequence_limit(wanted_length, config, pretrained.name)
        query_length = options.max_query_length or stored.get("max_query_length")
        if name != VANILLA and not query_length:
            query_length = _cedr_query_length(pretrained, name, length, queries)

        # A model from elsewhere scores a long pair as transformers does, unless the user says how much to read.
        document_length = options.max_document_length or stored.get("max_document_length")
        if document_length != stored.get("max_document_length"):
            stored = {**stored, "long_texts": "windows", "max_windows": None}
        usual_long_texts = "windows" if name != VANILLA or "ranker" in stored else "head"
        long_texts: str = options.long_texts or stored.get("long_texts") or usual_long_texts
        if name != VANILLA and long_texts != "windows":
            raise UserError(
                f"{name} reads a document in chunks, so it has no --long-texts {long_texts}. Leave that out; "
                "--max-document-length reads less."
            )
        if long_texts == "head" and pretrained.tokenizer.keeps_ends:
            long_texts = "tail"

        chunking = Chunking(
            max_length=length,
            special_tokens=pretrained.tokenizer.template(2).special_tokens,
            query_length=query_length,
            document_length=document_length,
            long_texts=long_texts,
            max_windows=stored.get("max_windows"),
            reads_states=name != VANILLA,
        )
        if chunking.room(query_length or 1) < 1:
            raise UserError(
                f"max_seq_length {length} leaves no room for a document beside a query of {query_length or 1} tokens "
                f"and {chunking.special_tokens} special ones. Raise --max-seq-length, or lower --max-query-length."
            )
        trained_length = stored.get("max_document_length") if "max_seq_length" in stored else document_length
        chunking = replace(chunking, chunks_per_part=_chunks_per_part(chunking, trained_length))
        return cls(pretrained, config, name, chunking, modules)

    @property
    def settings(self) -> dict[str, Any]:
        """What a saved model needs in order to score as this ranker does."""
        chunking = self.chunking
        return {
            "ranker": self.name,
            "max_seq_length": chunking.max_length,
            "max_query_length": chunking.query_length,
            "max_document_length": chunking.document_length,
            "long_texts": "head" if chunking.long_texts == "tail" else chunking.long_texts,
            "head_pooling": self.config.pooling,
        }

    @property
    def blocks(self) -> list[Block]:
        if self.modules:
            return cross_encoder_blocks(self.config, self.modules.head)
        if self.name == VANILLA:
            return classifier_blocks(self.config, 1, grouped=True)
        assert self.chunking.query_length
        return cedr_blocks(self.config, self.name, self.chunking.query_length)

    def workload(self, *, paired: bool, training_parts: Sequence[Part] = ()) -> Workload:
        members = 2 if paired else 1
        special_tokens = self.chunking.special_tokens
        tokens = [sum(special_tokens + len(query) + len(text) for query, text in part) for part in training_parts]
        mean = members * float(np.mean(tokens)) if tokens else None
        segments = members * self.chunking.chunks_per_part
        return Workload(self.blocks, self.chunking.max_length, segments, _MOST_SLOTS, tokens_per_example=mean)

    def with_chunks_per_part(self, count: int) -> Ranker:
        return replace(self, chunking=replace(self.chunking, chunks_per_part=count))

    def initial_weights(self) -> InitialWeights:
        if self.modules:
            return self.pretrained.initial_weights_with_modules(self.blocks)
        return self.pretrained.initial_weights(self.blocks)

    def parts(self, pairs: Iterable[tuple[str, str]], queries: Tokens, documents: Tokens) -> CandidateParts:
        return CandidateParts.of(((queries[query], documents[document]) for query, document in pairs), self.chunking)

    def collator(self, parts: Sequence[Part] = (), *, paired: bool = False) -> RankingCollator:
        return RankingCollator(parts, self.chunking, self.pretrained.tokenizer.template(2), paired)

    def scores(self, candidates: CandidateParts, engine: InferenceEngine) -> np.ndarray:
        """Returns one score for each candidate. Every route to a score ends here."""
        logits = predict_logits(self.collator(candidates.parts), range(len(candidates.parts)), 1, engine)
        return candidates.candidate_scores(logits[:, 0])

    @property
    def limits(self) -> str:
        """Names each limit that can cut a pair, and the option that raises it."""
        chunking = self.chunking
        limits = []
        if chunking.query_length:
            limits.append(f"a query keeps {chunking.query_length:,} tokens (--max-query-length)")
        if chunking.document_length:
            limits.append(f"a document keeps {chunking.document_length:,} tokens (--max-document-length)")
        if chunking.long_texts != "windows":
            limits.append(f"a pair keeps {chunking.max_length:,} tokens (--long-texts windows reads it whole)")
        elif chunking.max_windows:
            limits.append(f"a pair keeps {chunking.max_windows} windows (--max-document-length reads more)")
        return "; ".join(limits)

    def warn_of_cuts(self, count: int, noun: str) -> None:
        if count:
            log.warning("%s cut: %s", counted(count, f"{noun} was", f"{noun}s were"), self.limits)
