"""What the tasks that read every token share: an encoder over windows, and their place in a run."""

from __future__ import annotations

import logging
from dataclasses import dataclass
from itertools import chain
from pathlib import Path
from typing import Any, Callable, Iterator, Mapping, Sequence, TypeVar

import numpy as np

from pipetune.backends.engine import InferenceEngine
from pipetune.backends.plan import Workload
from pipetune.data_utils.batching.batches import Collator, encoder_inputs, prediction_batches
from pipetune.data_utils.batching.packing import Row, Shape
from pipetune.data_utils.tokens.chunking import bounded_chunks
from pipetune.data_utils.tokens.examples import Examples
from pipetune.data_utils.tokens.windows import Windows, encode_windows, room_for_text
from pipetune.model import token_heads
from pipetune.model.blocks import Block
from pipetune.model.families.base import EncoderConfig
from pipetune.model.pretrained import Pretrained
from pipetune.model.weights import InitialWeights, Tensors
from pipetune.options.inference import LoadOptions
from pipetune.options.training import Options
from pipetune.tasks import checks
from pipetune.tasks.task import finite
from pipetune.tasks.unknown_tokens import warn_of_unknown_inputs
from pipetune.utilities import wording
from pipetune.utilities.errors import UserError

log = logging.getLogger(__name__)

_Row = TypeVar("_Row")
_MOST_OVERLAP = 128
_CHUNK_ROWS = 512


def window_inputs(
    examples: Examples, rows: Sequence[Row], shape: Shape | None
) -> tuple[dict[str, np.ndarray], np.ndarray, np.ndarray]:
    """A micro-batch's inputs; and for each slot, its example or -1, and the position of its first token."""
    inputs = encoder_inputs([[examples.segment(piece.example, 0) for piece in row] for row in rows], shape)
    starts = inputs.pop("slots")
    held = np.full(starts.shape, -1, np.int64)
    for index, row in enumerate(rows):
        held[index, : len(row)] = [piece.example for piece in row]
    return inputs, held, starts


def in_chunks(rows: Iterator[_Row], characters_of: Callable[[_Row], int]) -> Iterator[list[_Row]]:
    """Returns the rows in chunks that are bounded both in rows and in characters.

    The first chunk is read at once, so that a mistake at the start of a file shows before the model loads.
    """
    chunks = bounded_chunks(rows, _CHUNK_ROWS, characters_of)
    return chain([next(chunks)], chunks)


@dataclass(frozen=True)
class WindowedEncoder:
    """Turns texts into windows, and windows into the logits of their tokens."""

    pretrained: Pretrained
    config: EncoderConfig
    max_length: int
    overlap: int

    @classmethod
    def of(
        cls, pretrained: Pretrained, options: Options | LoadOptions, usual_length: int, *, with_question: bool
    ) -> WindowedEncoder:
        """A model that is applied keeps the lengths that it was trained with, unless the options set others."""
        config = pretrained.encoder_config()
        stored = pretrained.settings if "doc_stride" in pretrained.settings else {}
        wanted = options.max_seq_length or stored.get("max_seq_length") or min(usual_length, config.max_length)
        if wanted > config.max_length:
            raise UserError(
                f"max_seq_length is {wanted}, but {pretrained.name} reads at most {config.max_length} tokens. Lower "
                "--max-seq-length to that; longer texts are read in windows."
            )
        room = room_for_text(pretrained.tokenizer, wanted, with_question=with_question)
        if room < 2:
            raise UserError(f"max_seq_length {wanted} leaves no room for text. Raise --max-seq-length.")
        overlap = options.doc_stride
        if overlap is None:
            usual = min(_MOST_OVERLAP, wanted // 3, room // 2)
            overlap = usual if options.max_seq_length else stored.get("doc_stride", usual)
        if overlap > room // 2:
            raise UserError(
                f"doc_stride is {overlap}, but windows of {wanted} tokens can share at most {room // 2}. Lower "
                "--doc-stride, or raise --max-seq-length."
            )
        return cls(pretrained, config, wanted, overlap)

    @property
    def settings(self) -> dict[str, Any]:
        """Returns the window's length and overlap, under the names of their options."""
        return {"max_seq_length": self.max_length, "doc_stride": self.overlap}

    def encode(self, texts: Sequence[str], questions: Sequence[str] | None = None) -> Windows:
        pretrained = self.pretrained
        windows = encode_windows(pretrained.tokenizer, texts, questions, self.max_length, self.overlap)
        checks.check_vocabulary(windows.examples.token_ids, self.config.vocabulary, "The text", pretrained.name)
        return windows

    def workload(self, blocks: Sequence[Block], encoded: Sequence[Windows] = ()) -> Workload:
        """`encoded` is all of the run's data, the training texts first."""
        if not encoded:
            return Workload(blocks, self.max_length)
        lengths = np.concatenate([windows.examples.lengths for windows in encoded])
        extremes, mean = (int(lengths.min()), int(lengths.max())), float(encoded[0].examples.lengths.mean())
        return Workload(blocks, self.max_length, segment_lengths=extremes, tokens_per_example=mean)

    def initial_weights(self, blocks: Sequence[Block], *, keeps_head: bool) -> InitialWeights:
        return self.pretrained.initial_weights(blocks, [] if keeps_head else token_heads.output_names(blocks[-1]))

    def trained_weights(self, blocks: Sequence[Block]) -> InitialWeights:
        weights = self.initial_weights(blocks, keeps_head=True)
        if weights.new:
            raise UserError(f"{self.pretrained.name} lacks {', '.join(weights.new)}. Give --model a fine-tuned model.")
        return weights

    def logits(self, windows: Windows, collator: Collator, head: Block, engine: InferenceEngine) -> np.ndarray:
        """[the tokens of all windows, the head's outputs side by side]"""
        examples = windows.examples
        logits = np.full((len(examples.token_ids), token_heads.output_count(head)), np.nan, np.float32)
        for batch, outputs in engine.predict(prediction_batches(collator, range(len(examples)), engine.batching)):
            segments, positions = batch.inputs["segments"], batch.inputs["positions"]
            is_real, owners = segments > 0, np.take_along_axis(batch.examples, segments - 1, 1)
            places = examples.segment_starts[owners[is_real]] + positions[is_real]
            logits[places] = np.column_stack([outputs[name][is_real] for name in head.outputs])
        return finite(logits)

    def describe(self, data_name: str, encoded: Mapping[str, Windows], training_texts: Sequence[str]) -> None:
        rows = []
        for name, windows in encoded.items():
            low, middle, high = np.percentile(list(map(len, windows.tokens)), [0, 50, 100]).astype(int)
            rows.append([name, f"{len(windows.by_text):,}", f"{low} / {middle} / {high}", f"{len(windows.examples):,}"])
        columns = ["split", "rows", "tokens: min / median / max", f"windows of {self.max_length}"]
        log.info("Data: %s\n%s", data_name, wording.table(columns, rows))
        if training_texts:
            warn_of_unknown_inputs(self.pretrained.tokenizer, [training_texts], self.pretrained.name)

    def export(
        self, folder: Path, tensors: Tensors, purpose: str, names: Sequence[str], settings: Mapping[str, Any]
    ) -> None:
        """`purpose` ends the name of the class in transformers, which takes the head's width from its `names`."""
        config = {
            "architectures": [self.config.family.architecture_for(purpose)],
            "id2label": {str(index): name for index, name in enumerate(names)},
            "label2id": {name: index for index, name in enumerate(names)},
            "problem_type": None,
        }
        self.pretrained.export(folder, tensors, config, {**self.settings, **settings}, self.max_length)
