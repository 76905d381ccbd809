"""A pretrained encoder as a model that turns each text into a vector."""

from __future__ import annotations

import re
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Mapping, Sequence

import numpy as np

from pipetune.backends.engine import InferenceEngine
from pipetune.backends.plan import Workload
from pipetune.data_utils.batching.batches import MicroBatch, UpdateSeed, encoder_inputs, prediction_batches
from pipetune.data_utils.batching.packing import Row, Shape
from pipetune.data_utils.tokens.examples import Examples
from pipetune.data_utils.tokens.tokenizing import encode_texts
from pipetune.model.blocks import Block
from pipetune.model.families.base import EncoderConfig
from pipetune.model.pretrained import Pretrained
from pipetune.model.sentence_folders import SentenceModel
from pipetune.model.sentence_head import EMBEDDING, PROMPT_LENGTHS, embedder_blocks
from pipetune.model.weights import InitialWeights
from pipetune.options.inference import LoadOptions
from pipetune.options.training import Options
from pipetune.tasks.checks import check_vocabulary, sequence_limit
from pipetune.tasks.task import finite
from pipetune.utilities.errors import UserError

QUERY = "query"
DOCUMENT = "document"

# The e5 models were trained with these prefixes, which their files do not state.
_E5_NAME = re.compile(r"(?:^|/)(?:multilingual-)?e5-(?:small|base|large)(?:-v2|-unsupervised)?(?:@.*|/)?$")
_E5_PROMPTS = {QUERY: "query: ", DOCUMENT: "passage: "}
_POOLING_MODES = {"first": "cls", "mean": "mean"}  # by the option `pooling`
_TEXTS_AT_A_TIME = 8192  # that are sorted by length and packed together


@dataclass(frozen=True)
class Encoded:
    """Tokenised texts of one kind. Each is one segment."""

    examples: Examples
    prompt_length: int | None  # the tokens that the pooling leaves out; None for a model that pools them all

    def __len__(self) -> int:
        return len(self.examples)


def text_inputs(
    rows: Sequence[Sequence[tuple[Encoded, int]]], shape: Shape | None, like: Encoded
) -> dict[str, np.ndarray]:
    """Returns the arrays that an embedder reads, for rows of (some texts, the number of one of them)."""
    inputs = encoder_inputs([[texts.examples.segment(number, 0) for texts, number in row] for row in rows], shape)
    if like.prompt_length is not None:
        inputs[PROMPT_LENGTHS] = np.zeros_like(inputs["slots"])
        for index, row in enumerate(rows):
            inputs[PROMPT_LENGTHS][index, : len(row)] = [texts.prompt_length for texts, _ in row]
    return inputs


class TextCollator:
    """Makes the micro-batches of prediction, in which an example is one text."""

    def __init__(self, texts: Encoded) -> None:
        self._texts = texts
        self._lengths = texts.examples.lengths.tolist()

    def sizes(self, example: int, shape: Shape | None = None) -> Sequence[int]:
        return [self._lengths[example]]

    def loss_weights(self, examples: np.ndarray) -> np.ndarray:
        return np.zeros(len(examples))

    def collate(
        self, rows: Sequence[Row], weights: Mapping[int, float], shape: Shape | None, seed: UpdateSeed | None = None
    ) -> MicroBatch:
        inputs = text_inputs([[(self._texts, piece.example) for piece in row] for row in rows], shape, self._texts)
        examples = np.full(inputs["slots"].shape, -1, np.int64)
        for index, row in enumerate(rows):
            examples[index, : len(row)] = [piece.example for piece in row]
        zeros = np.zeros(examples.shape, np.float32)
        real_tokens = sum(piece.size for row in rows for piece in row)
        return MicroBatch(inputs, zeros, zeros, examples, real_tokens, inputs["token_ids"].size)


@dataclass(frozen=True)
class Embedder:
    """An encoder with its pooling, its modules, its prompts and its limit on tokens."""

    pretrained: Pretrained
    config: EncoderConfig
    model: SentenceModel
    max_length: int

    @classmethod
    def of(cls, pretrained: Pretrained, options: Options | LoadOptions) -> Embedder:
        """Returns the model as it was saved, with the options' departures from that."""
        config = pretrained.encoder_config()
        model = pretrained.sentence_model
        if model.is_cross_encoder:
            raise UserError(
                f"{pretrained.name} is a cross-encoder, which scores pairs and gives no vectors. Use it with "
                "--task ranking, or choose an embedder as --model."
            )
        if options.pooling:
            if len(model.head.pooling_modes) > 1:
                raise UserError(f"{pretrained.name} joins several poolings, so it needs its own. Leave --pooling out.")
            model = replace(model, head=replace(model.head, pooling_modes=(_POOLING_MODES[options.pooling],)))
        given = {QUERY: options.query_prefix, DOCUMENT: options.document_prefix}
        for kind, prefix in given.items():
            if prefix is not None:
                model = model.with_prompt(kind, prefix)
        own_limit = min(model.max_length or config.max_length, config.max_length)
        return cls(
            pretrained, config, model, sequence_limit(options.max_seq_length or own_limit, config, pretrained.name)
        )

    @cached_property
    def blocks(self) -> list[Block]:
        return embedder_blocks(self.config, self.model.head)

    @property
    def width(self) -> int:
        """The number of dimensions of the vectors that it returns."""
        return min(self.model.head.width, self.model.kept_dimensions or self.model.head.width)

    @property
    def workload(self) -> Workload:
        return Workload(self.blocks, self.max_length)

    @property
    def collator(self) -> TextCollator:
        """A collator with no texts, which shows the arrays."""
        return TextCollator(Encoded(Examples.concatenate([]), None if self.model.head.pools_prompt else 0))

    @property
    def lacks_e5_prompts(self) -> bool:
        return bool(_E5_NAME.search(self.pretrained.name)) and not any(self.model.prompts.values())

    def with_e5_prompts(self) -> Embedder:
        return replace(self, model=replace(self.model, prompts=_E5_PROMPTS))

    def keeping(self, dimensions: int) -> Embedder:
        return replace(self, model=replace(self.model, kept_dimensions=dimensions))

    def initial_weights(self) -> InitialWeights:
        return self.pretrained.initial_weights_with_modules(self.blocks)

    def _prompt_length(self, prompt: str) -> int | None:
        if self.model.head.pools_prompt:
            return None
        if not prompt:
            return 0
        tokenizer = self.pretrained.tokenizer
        leading_ids, _ = tokenizer.template(1).gaps[0]
        return len(leading_ids) + len(tokenizer.encode([prompt])[0])

    def encode(self, texts: Sequence[str], kind: str | None) -> Encoded:
        """Tokenises texts after the prompt of their `kind`: a query, a document, or None for the default prompt."""
        prompt = self.model.prompt(kind)
        if prompt:
            texts = [prompt + text for text in texts]
        if self.model.lowers_case:
            prompt = prompt.lower()
            texts = [text.lower() for text in texts]
        examples = encode_texts(self.pretrained.tokenizer, [texts], self.max_length, "head")
        check_vocabulary(examples.token_ids, self.config.vocabulary, "The text", self.pretrained.name)
        return Encoded(examples, self._prompt_length(prompt))

    def vectors(self, texts: Encoded, engine: InferenceEngine) -> np.ndarray:
        """Returns float32 [texts, width], in order."""
        vectors = np.full((len(texts), self.width), np.nan, np.float32)
        collator = TextCollator(texts)
        for start in range(0, len(texts), _TEXTS_AT_A_TIME):
            numbers = range(start, min(len(texts), start + _TEXTS_AT_A_TIME))
            for batch, outputs in engine.predict(prediction_batches(collator, numbers, engine.batching)):
                is_real = batch.examples >= 0
                vectors[batch.examples[is_real]] = outputs[EMBEDDING][is_real][:, : self.width]
        return finite(vectors)

    def comparable(self, vectors: np.ndarray) -> np.ndarray:
        """Returns vectors whose dot products put texts in the order that the model's own similarity does."""
        similarity = self.model.similarity
        if similarity == "dot":
            return vectors
        if similarity == "cosine" or (similarity == "euclidean" and self.model.head.is_normalised):
            return normalised(vectors)
        raise UserError(
            f"{self.pretrained.name} compares texts by '{similarity}', and pipetune only by cosine or dot product. Get "
            "its vectors with `embed` and compare them yourself, or fine-tune it, which makes it a cosine model."
        )


def normalised(vectors: np.ndarray) -> np.ndarray:
    lengths = np.linalg.norm(vectors, axis=1, keepdims=True)
    return vectors / np.maximum(lengths, np.finfo(np.float32).tiny)
