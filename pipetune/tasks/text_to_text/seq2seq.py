"""A T5 with its prefix and limits: what training, `predict` and `evaluate` share."""

from __future__ import annotations

import logging
from dataclasses import dataclass, replace
from typing import Any, Mapping, NamedTuple, Sequence

import numpy as np

from pipetune.backends.engine import InferenceEngine
from pipetune.backends.plan import Sides, Workload
from pipetune.data_utils.tokens.examples import Examples
from pipetune.data_utils.tokens.tokenizing import encode_texts
from pipetune.model.families import read_t5_config
from pipetune.model.families.t5 import LM_HEAD, SHARED, T5Config, t5_blocks
from pipetune.model.pretrained import Pretrained
from pipetune.model.weights import InitialWeights
from pipetune.options.fields import Section
from pipetune.tasks.checks import check_vocabulary
from pipetune.tasks.task import OnProgress
from pipetune.tasks.text_to_text import generation
from pipetune.tasks.text_to_text.collator import TextPairCollator
from pipetune.utilities.arithmetic import ceil_div, round_up
from pipetune.utilities.errors import UserError
from pipetune.utilities.wording import counted

log = logging.getLogger(__name__)

# T5's relative positions allow any length, but attention's memory grows with its square. Hence these limits.
_MOST_SOURCE_TOKENS = 2048
_MOST_TARGET_TOKENS = 1024
_FEWEST_TARGET_TOKENS = 128
PRETRAINED_LENGTH = 512  # of the sequences that T5 was pretrained on

SETTINGS = "prefix", "max_seq_length", "max_target_length", "long_texts", "num_beams"  # that a saved model stores
_FLOAT16_OBJECTION = (
    "T5's feed-forward outputs exceed float16's range and turn into NaN, which no loss scale can prevent. "
    "Use --precision float32, or mixed_bfloat16 on a CPU, GPU or TPU."
)


def t5_config(pretrained: Pretrained, dropout: float | None = None, *, reads_weights: bool = True) -> T5Config:
    """transformers 5 writes `tie_word_embeddings: true` into every config, so only the weights tell of the head."""
    config = read_t5_config(pretrained.config, pretrained.name, dropout)
    store = pretrained.store if reads_weights else None
    if store is None:
        return config
    has_lm_head = LM_HEAD in store.shapes and SHARED in store.shapes
    if has_lm_head and config.scales_output:
        has_lm_head = not np.array_equal(store.read(LM_HEAD), store.read(SHARED))
    if not (has_lm_head or config.scales_output or pretrained.has_head_for("ForConditionalGeneration")):
        log.warning(
            "%s has no %s, so the word table stands in for it. A published Flan-T5 or mT5 has one of its own: if you "
            "converted this with AutoModel, do so again with AutoModelForSeq2SeqLM",
            *(pretrained.name, LM_HEAD),
        )
    return replace(config, has_lm_head=has_lm_head)


class Generated(NamedTuple):
    """What a model wrote for some sources."""

    texts: list[str]
    is_unfinished: list[bool]  # whether each text had not ended at `max_target_length`


@dataclass(frozen=True)
class Seq2SeqModel:
    """Turns sources and targets into examples, and sources into generated texts."""

    pretrained: Pretrained
    config: T5Config
    prefix: str = ""
    max_seq_length: int = _MOST_SOURCE_TOKENS
    max_target_length: int = PRETRAINED_LENGTH
    long_texts: str = "head"
    num_beams: int = 1

    @classmethod
    def of(cls, pretrained: Pretrained, config: T5Config, options: Section, stored: Mapping[str, Any]) -> Seq2SeqModel:
        """Each of the `SETTINGS` comes from the options, or else from `stored`."""
        values = {**stored, **options.model_dump(exclude_none=True)}
        if values.get("long_texts") == "windows":
            raise UserError(
                "--long-texts windows is for classifiers. Use head or head_tail, or raise --max-seq-length."
            )
        return cls(pretrained, config, **{name: values[name] for name in SETTINGS if name in values})

    def with_room_for(self, targets: Sequence[str]) -> Seq2SeqModel:
        """Returns a model that may write twice the longest of these targets, since new ones can be longer."""
        longest = int(self._encode(targets, _MOST_TARGET_TOKENS, "head").lengths.max())
        return replace(self, max_target_length=min(round_up(2 * longest, _FEWEST_TARGET_TOKENS), _MOST_TARGET_TOKENS))

    def with_rows_for(self, longest_source: int) -> Seq2SeqModel:
        """Returns a model to plan fixed shapes with, whose rows are longer than usual only if a source is."""
        length = max(PRETRAINED_LENGTH, round_up(longest_source, _FEWEST_TARGET_TOKENS))
        return replace(self, max_seq_length=min(self.max_seq_length, length))

    @property
    def workload(self) -> Workload:
        source = self.max_seq_length
        target = self.max_target_length
        sides = Sides(source, target, ceil_div(100 * target, source))
        return Workload(t5_blocks(self.config), source, float16_objection=_FLOAT16_OBJECTION, sides=sides)

    def initial_weights(self) -> InitialWeights:
        weights = self.pretrained.initial_weights(self.workload.blocks)
        if weights.new:
            raise UserError(f"{self.pretrained.name} lacks {', '.join(weights.new)}. Use a complete checkpoint.")
        return weights

    def _encode(self, texts: Sequence[str], max_length: int, long_texts: str) -> Examples:
        examples = encode_texts(self.pretrained.tokenizer, [texts], max_length, long_texts)
        check_vocabulary(examples.token_ids, self.config.vocabulary, "The data", self.pretrained.name)
        return examples

    def encode_sources(self, texts: Sequence[str]) -> Examples:
        prefix = self.prefix.rstrip() + " "  # without a prefix, the space is stripped again
        return self._encode([(prefix + text).strip() for text in texts], self.max_seq_length, self.long_texts)

    def encode_targets(self, texts: Sequence[str]) -> Examples:
        return self._encode(texts, self.max_target_length, "head")

    def collator(self, sources: Sequence[Examples] = (), targets: Sequence[Examples] = ()) -> TextPairCollator:
        sides = Examples.concatenate(sources), Examples.concatenate(targets)
        return TextPairCollator(*sides, self.max_seq_length, self.max_target_length, self.config.start_id)

    def generate(
        self, sources: Examples, engine: InferenceEngine, on_progress: OnProgress = lambda rows: None
    ) -> Generated:
        ids = [sources.segment(row, 0)[0] for row in range(len(sources))]
        outputs = generation.generate(engine, self.config, ids, self.max_target_length, self.num_beams, on_progress)
        texts = [self.pretrained.tokenizer.decode(output).strip() for output in outputs]
        return Generated(texts, [len(output) == self.max_target_length for output in outputs])

    def warn_of_unfinished(self, count: int) -> None:
        if count:
            texts = counted(count, "generated text was", "generated texts were")
            log.warning("%s cut at %d tokens; --max-target-length allows more", texts, self.max_target_length)
