"""Embeds texts with a trained embedder or a published one, and scores it on a file of pairs."""

from __future__ import annotations

import logging
from typing import Any, Iterator, NoReturn, Sequence

import numpy as np

from pipetune.backends.engine import InferenceEngine
from pipetune.data_utils.schemas.rows import Split
from pipetune.data_utils.sniffing.reading import Reading
from pipetune.data_utils.splits.pairs import read_pairs
from pipetune.model.pretrained import Pretrained
from pipetune.model.weights import InitialWeights
from pipetune.options.inference import EmbedOptions, EvaluateOptions, LoadOptions, PredictOptions
from pipetune.tasks.embedding import judging
from pipetune.tasks.embedding.task import judge_of
from pipetune.tasks.retrieval.embedder import DOCUMENT, QUERY, Embedder, normalised
from pipetune.tasks.task import Answers, Embeddings, Inference, Input, OnProgress
from pipetune.utilities.errors import UserError

log = logging.getLogger(__name__)

_COMPARED_TEXTS = 500  # of each kind, when an export is checked against its source


class EmbeddingInference(Inference):
    """With the option `dimensions` it gives the start of each vector, at a length of 1 if the whole has that."""

    text_count: int | None = 1

    def __init__(self, options: LoadOptions, pretrained: Pretrained) -> None:
        embedder = Embedder.of(pretrained, options)
        if (options.dimensions or 0) > embedder.width:
            raise UserError(
                f"--dimensions is {options.dimensions}, but the vectors of {pretrained.name} have only "
                f"{embedder.width}. Give at most that."
            )
        if not (options.pooling or pretrained.has_modules):
            log.warning(
                "%s does not say how it pools, so its vectors are means of the tokens (--pooling)", pretrained.name
            )
        if embedder.lacks_e5_prompts and options.query_prefix is None and options.document_prefix is None:
            log.warning(
                '%s expects prefixes that its files do not state. Pass --query-prefix "query: " --document-prefix '
                '"passage: "',
                pretrained.name,
            )
        self._embedder = embedder
        self.dimensions = options.dimensions or embedder.width
        self.pooling = embedder.model.head.pooling_modes[0]
        self.prefixes = {kind: embedder.model.prompt(kind) for kind in (QUERY, DOCUMENT)}
        self.workload = embedder.workload
        self.collator = embedder.collator
        if isinstance(options, PredictOptions):
            self.refuse_to_predict()

    @staticmethod
    def recognises(options: LoadOptions, pretrained: Pretrained) -> bool:
        """Any encoder gives vectors if the command or an option asks for them."""
        own_options = [options.query_prefix, options.document_prefix, options.dimensions, options.pooling]
        if isinstance(options, EmbedOptions) or any(value is not None for value in own_options):
            return True
        return pretrained.has_modules and not pretrained.is_modular_cross_encoder

    def refuse_to_predict(self) -> NoReturn:
        raise UserError(
            f"{self._embedder.pretrained.name} is an embedder with no classification head, so it cannot predict "
            "labels. Get its vectors with `pipetune embed` or `Predictor.embed`, or fine-tune it with `pipetune train`."
        )

    @property
    def needs_kind(self) -> bool:
        return any(self.prefixes.values()) and not self._embedder.model.prompt(None)

    def weights(self) -> InitialWeights:
        return self._embedder.initial_weights()

    def onnx_config(self) -> dict[str, Any]:
        return self._embedder.model.as_config()

    def embeddings(self, texts: Sequence[str], engine: InferenceEngine, kind: str | None = None) -> Embeddings:
        embedder = self._embedder
        encoded = embedder.encode(texts, kind)
        vectors = embedder.vectors(encoded, engine)
        if self.dimensions < embedder.width:
            vectors = vectors[:, : self.dimensions]
            vectors = normalised(vectors) if embedder.model.head.is_normalised else np.ascontiguousarray(vectors)
        return Embeddings(vectors, encoded.examples.lengths, encoded.examples.is_cut)

    def similarities(self, queries: np.ndarray, documents: np.ndarray) -> np.ndarray:
        return self._embedder.comparable(queries) @ self._embedder.comparable(documents).T

    def answers(self, texts: Split, engine: InferenceEngine) -> Answers:
        """Returns the vectors in the form in which an export is compared with its source."""
        vectors, _, is_cut = self.embeddings(texts.texts[0], engine)
        rows = [{"id": name, "embedding": vector} for name, vector in zip(texts.ids, vectors)]
        return Answers(rows, int(is_cut.sum()), vectors)

    def open(self, options: EvaluateOptions) -> Input:
        embedder = self._embedder
        settings = embedder.pretrained.settings
        reading = Reading.of_model(options, settings) if settings.get("task") == "embedding" else Reading(options)
        judge = judge_of(read_pairs(options.input, reading, None))
        widths = judging.shorter_widths(self.dimensions, settings.get("dimensions"))

        def predictions(engine: InferenceEngine, on_progress: OnProgress) -> Iterator[dict[str, Any]]:
            for texts, kind in zip(judge.columns, judge.kinds):
                vectors = self.embeddings(texts[:_COMPARED_TEXTS], engine, kind).vectors
                yield from ({"embedding": vector} for vector in vectors)

        def scores(engine: InferenceEngine, on_progress: OnProgress) -> dict[str, Any]:
            shortened = embedder.keeping(self.dimensions)
            texts = judging.encoded(judge, shortened)
            self.warn_of_cut_rows(sum(each.examples.cut_rows for each in texts))
            evaluation = judging.evaluate(judge, shortened, texts, engine, widths)
            on_progress(evaluation.rows)
            baselines = judge.baselines(evaluation.outputs)
            return {"rows": evaluation.rows, **evaluation.metrics, **evaluation.details, "baselines": baselines}

        return Input(len(judge.columns[0]), predictions, scores)
