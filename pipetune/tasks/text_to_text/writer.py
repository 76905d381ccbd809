"""A T5 with its prefix and limits: what training, `predict` and `evaluate` share."""

from __future__ import annotations

import functools
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Any, Callable, Mapping, Sequence

import numpy as np

from pipetune.backends.engine import Engine
from pipetune.backends.plan import Workload
from pipetune.data_utils.encoding import encode_texts
from pipetune.data_utils.examples import Examples
from pipetune.model.blueprint import parameters_of
from pipetune.model.pretrained import Pretrained
from pipetune.model.t5_spec import FLOAT16_OBJECTION, OWN_HEAD, SHARED, T5Spec, t5_blocks
from pipetune.model.weights import StartingWeights
from pipetune.tasks.checks import check_vocabulary
from pipetune.tasks.text_to_text.collator import TextPairCollator
from pipetune.utilities.errors import UserError

if TYPE_CHECKING:
    from pipetune.model.block import BlockFactory
    from pipetune.tasks.text_to_text.generation import Generator

SOURCE_LENGTH = 512


def t5_spec(pretrained: Pretrained, dropout: float | None = None, *, reads_weights: bool = True) -> T5Spec:
    """transformers 5 writes `tie_word_embeddings: true` into every config, so only the weights tell of the head."""
    spec = T5Spec.from_config(pretrained.config, pretrained.name, dropout)
    store = pretrained.store if reads_weights else None
    if store is None:
        return spec
    has_own = OWN_HEAD in store.shapes and SHARED in store.shapes
    if has_own and spec.scales_output:
        has_own = not np.array_equal(store.read(OWN_HEAD), store.read(SHARED))
    return replace(spec, has_own_head=has_own)


@dataclass(frozen=True)
class Writer:
    pretrained: Pretrained
    spec: T5Spec
    prefix: str
    max_source: int
    max_target: int
    long_texts: str
    beams: int

    def __post_init__(self) -> None:
        if self.long_texts == "windows":
            raise UserError(
                "--long-texts windows is for classifiers. Use head or head_tail, or raise --max-seq-length."
            )

    @property
    def workload(self) -> Workload:
        return Workload(t5_blocks(self.spec), self.max_source, float16_objection=FLOAT16_OBJECTION)

    def starting_weights(self) -> StartingWeights:
        weights = self.pretrained.starting_weights(parameters_of(self.workload.blocks))
        if weights.new:
            raise UserError(f"{self.pretrained.name} lacks {', '.join(weights.new)}. Use a complete checkpoint.")
        return weights

    def build_model(self, factory: BlockFactory, input_shapes: Mapping[str, Sequence[int | None]]) -> Any:
        from pipetune.model.t5_layers import build_t5

        return build_t5(self.spec, self.workload.blocks, factory, input_shapes)

    def _encode(self, texts: Sequence[str], max_length: int, long_texts: str) -> Examples:
        examples = encode_texts(self.pretrained.tokenizer, [texts], max_length, long_texts)
        check_vocabulary(examples.token_ids, self.spec.vocabulary, "The data", self.pretrained.name)
        return examples

    def encode_sources(self, texts: Sequence[str]) -> Examples:
        prefix = self.prefix.rstrip() + " " * bool(self.prefix)
        return self._encode([(prefix + text).strip() for text in texts], self.max_source, self.long_texts)

    def encode_targets(self, texts: Sequence[str]) -> Examples:
        return self._encode(texts, self.max_target, "head")

    def collator(self, sources: Sequence[Examples] = (), targets: Sequence[Examples] = ()) -> TextPairCollator:
        sides = Examples.concatenate(sources), Examples.concatenate(targets)
        return TextPairCollator(*sides, self.max_source, self.max_target, self.spec.start_id)

    @functools.cached_property
    def generator(self) -> Generator:
        from pipetune.tasks.text_to_text.generation import Generator

        return Generator(self.spec, self.max_target, self.beams)

    def write(self, sources: Examples, engine: Engine, advance: Callable[[int], None] = lambda rows: None) -> list[str]:
        outputs = self.generator(engine, [sources.segment(row, 0)[0] for row in range(len(sources))], advance)
        return [self.pretrained.tokenizer.decode(ids).strip() for ids in outputs]
