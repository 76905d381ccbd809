"""Generates with a fine-tuned T5, or with a pretrained one."""

from __future__ import annotations

from functools import partial
from itertools import chain
from typing import Any, Iterator, Literal

import numpy as np

from pipetune.backends.engine import InferenceEngine
from pipetune.data_utils.schemas.rows import Split
from pipetune.data_utils.sniffing.formats import expected_rows
from pipetune.data_utils.sniffing.reading import Reading
from pipetune.data_utils.splits.text_pairs import PairReader
from pipetune.model.families import ENCODER_DECODERS
from pipetune.model.pretrained import Pretrained
from pipetune.model.weights import InitialWeights
from pipetune.options.inference import EvaluateOptions, LoadOptions, PredictOptions
from pipetune.tasks.task import Answers, Inference, Input, OnProgress
from pipetune.tasks.text_to_text import metrics
from pipetune.tasks.text_to_text.outputs import prediction_rows
from pipetune.tasks.text_to_text.seq2seq import Generated, Seq2SeqModel, t5_config
from pipetune.tasks.truncation import stream_dropping_if_unused


class TextToTextInference(Inference):
    """Streams its input a chunk at a time."""

    text_count: int | None = 1
    gives_plain_predictions = True

    def __init__(self, options: LoadOptions, pretrained: Pretrained) -> None:
        self._model = Seq2SeqModel.of(pretrained, t5_config(pretrained), options, pretrained.settings)
        self.workload, self.collator = self._model.workload, self._model.collator()

    @staticmethod
    def recognises(options: LoadOptions, pretrained: Pretrained) -> bool:
        return pretrained.config.get("model_type") in ENCODER_DECODERS

    def weights(self) -> InitialWeights:
        return self._model.initial_weights()

    def open(self, options: EvaluateOptions) -> Input:
        kept = options.keep_columns if isinstance(options, PredictOptions) else []
        reader = PairReader(Reading.of_model(options, self._model.pretrained.settings), kept)
        targets: Literal["ignored", "required"] = "ignored" if isinstance(options, PredictOptions) else "required"
        stream = reader.stream(options.input, options.target_file, targets, "--target-file")
        chunks = chain([next(stream)], stream)
        return Input(expected_rows(options.input), partial(self._predictions, chunks), partial(self._scores, chunks))

    def answers(self, texts: Split, engine: InferenceEngine) -> Answers:
        sources = self._model.encode_sources(texts.texts[0])
        generated = self._model.generate(sources, engine)
        rows = list(prediction_rows(texts, sources.is_cut, generated))
        is_source_cut = sources.is_cut.tolist()
        return Answers(rows, sources.cut_rows, is_source_cut=is_source_cut, is_unfinished=generated.is_unfinished)

    def _generated(
        self, chunks: Iterator[Split], engine: InferenceEngine, on_progress: OnProgress
    ) -> Iterator[tuple[Split, np.ndarray, Generated]]:
        """Yields each chunk, which of its sources were cut, and what the model wrote for them."""
        cut = 0
        unfinished = 0
        for chunk in chunks:
            sources = self._model.encode_sources(chunk.texts[0])
            generated = self._model.generate(sources, engine, on_progress)
            cut += sources.cut_rows
            unfinished += sum(generated.is_unfinished)
            yield chunk, sources.is_cut, generated
        self.warn_of_cut_rows(cut)
        self._model.warn_of_unfinished(unfinished)

    def _predictions(
        self, chunks: Iterator[Split], engine: InferenceEngine, on_progress: OnProgress
    ) -> Iterator[dict[str, Any]]:
        parts = (prediction_rows(*part) for part in self._generated(chunks, engine, on_progress))
        return stream_dropping_if_unused(chain.from_iterable(parts))

    def _scores(self, chunks: Iterator[Split], engine: InferenceEngine, on_progress: OnProgress) -> dict[str, Any]:
        parts = [
            metrics.row_statistics(generated.texts, chunk.texts[1])
            for chunk, _, generated in self._generated(chunks, engine, on_progress)
        ]
        return {"rows": sum(map(len, parts)), **metrics.score(np.concatenate(parts))}
