"""Generates with a fine-tuned T5, or with a pretrained one."""

from __future__ import annotations

from itertools import chain
from typing import TYPE_CHECKING, Any, Callable, Iterator, Mapping, Sequence

import numpy as np

from pipetune.backends.engine import Engine
from pipetune.data_utils.batches import Batching, Collator
from pipetune.data_utils.dataset import Split
from pipetune.data_utils.tables.formats import estimate_rows
from pipetune.data_utils.text_pairs import PairReader
from pipetune.model.pretrained import Pretrained
from pipetune.options.inference import EvaluateOptions, PredictOptions
from pipetune.options.training import TARGET_LENGTH
from pipetune.tasks import checks
from pipetune.tasks.text_to_text import metrics
from pipetune.tasks.text_to_text.writer import SOURCE_LENGTH, Writer, t5_spec

if TYPE_CHECKING:
    from pipetune.model.block import BlockFactory


class AppliedWriter:
    def __init__(self, options: EvaluateOptions, pretrained: Pretrained) -> None:
        settings = pretrained.settings
        if isinstance(options, PredictOptions) and options.text:
            chunks: Iterator[Split] = iter([checks.typed_texts(options, 1)])
        else:
            reader, predicts = (
                PairReader(options, settings.get("text_columns", ())),
                isinstance(options, PredictOptions),
            )
            chunks = reader.stream(
                options.input, options.target_file, "ignored" if predicts else "required", "--target-file"
            )
        self._chunks = chain([next(chunks)], chunks)  # a mistake in the file shows before the model loads
        self._writer = Writer(
            pretrained,
            t5_spec(pretrained),
            settings.get("prefix", "") if options.prefix is None else options.prefix,
            options.max_seq_length or settings.get("max_seq_length", SOURCE_LENGTH),
            options.max_target_length or settings.get("max_target_length", TARGET_LENGTH),
            options.long_texts or settings.get("long_texts", "head"),
            options.num_beams or settings.get("num_beams", 1),
        )
        self.workload, self.weights = self._writer.workload, self._writer.starting_weights()
        self.collator: Collator = self._writer.collator()
        self.expected_rows = estimate_rows(options.input) if options.input else None

    def build_model(self, factory: BlockFactory, input_shapes: Mapping[str, Sequence[int | None]]) -> Any:
        return self._writer.build_model(factory, input_shapes)

    def _written(self, engine: Engine, advance: Callable[[int], None]) -> Iterator[tuple[Split, list[str]]]:
        cut = 0
        for chunk in self._chunks:
            sources = self._writer.encode_sources(chunk.texts[0])
            cut += sources.cut_rows
            yield chunk, self._writer.write(sources, engine, advance)
        checks.warn_of_cut_rows(cut, self._writer.max_source, "--max-seq-length keeps more")

    def predictions(
        self, engine: Engine, batching: Batching, advance: Callable[[int], None]
    ) -> Iterator[dict[str, Any]]:
        for chunk, texts in self._written(engine, advance):
            yield from ({"id": name, "prediction": text} for name, text in zip(chunk.ids, texts))

    def scores(self, engine: Engine, batching: Batching, advance: Callable[[int], None]) -> dict[str, Any]:
        parts = [metrics.row_statistics(texts, chunk.texts[1]) for chunk, texts in self._written(engine, advance)]
        return {"rows": sum(map(len, parts)), **metrics.score(np.concatenate(parts))}
