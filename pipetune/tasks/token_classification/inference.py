"""Finds entities with any fine-tuned Hugging Face tagger of the supported families."""

from __future__ import annotations

from collections import Counter
from functools import partial
from typing import Any, Iterable, Iterator, Mapping, TextIO

from pipetune.backends.engine import InferenceEngine
from pipetune.data_utils.readers.tags import Span
from pipetune.data_utils.schemas.rows import Split
from pipetune.data_utils.schemas.schema import Labels
from pipetune.data_utils.schemas.tagging import Document
from pipetune.data_utils.schemas.tally import Tally
from pipetune.data_utils.sniffing.reading import Reading
from pipetune.data_utils.splits.span_files import read_documents
from pipetune.data_utils.tokens.examples import Examples
from pipetune.model.pretrained import Pretrained
from pipetune.model.weights import InitialWeights
from pipetune.options.inference import EvaluateOptions, LoadOptions, PredictOptions
from pipetune.tasks.task import Answers, Inference, Input, OnProgress
from pipetune.tasks.token_classification import outputs
from pipetune.tasks.token_classification.collator import TaggingCollator
from pipetune.tasks.token_classification.metrics import Comparison
from pipetune.tasks.token_classification.tag_set import TagSet
from pipetune.tasks.token_classification.tagger import PURPOSE, USUAL_LENGTH, Tagged, Tagger, Text, type_counts
from pipetune.tasks.token_classification.type_names import check_type_names, warn_of_unknown_types
from pipetune.tasks.windowed import WindowedEncoder, in_chunks


class TaggingInference(Inference):
    """Streams its input a chunk at a time."""

    text_count: int | None = 1
    gives_offsets = True

    def __init__(self, options: LoadOptions, pretrained: Pretrained) -> None:
        encoder = WindowedEncoder.of(pretrained, options, USUAL_LENGTH, with_question=False)
        self._tagger = Tagger(encoder, TagSet.of_model(pretrained.config))
        self.workload, self.collator = encoder.workload(self._tagger.blocks), TaggingCollator(Examples.concatenate([]))

    @staticmethod
    def recognises(options: LoadOptions, pretrained: Pretrained) -> bool:
        return pretrained.has_head_for(PURPOSE)

    def weights(self) -> InitialWeights:
        return self._tagger.encoder.trained_weights(self.workload.blocks)

    def open(self, options: EvaluateOptions) -> Input:
        labels: Labels = "ignored" if isinstance(options, PredictOptions) else "required"
        reading = Reading.of_model(options, self._tagger.encoder.pretrained.settings)
        documents = read_documents(options.input, reading, None, labels)
        chunks = in_chunks(documents, lambda document: len(document.text))
        source = ", ".join(options.input)
        return Input(None, partial(self._predictions, chunks), partial(self._scores, chunks, source))

    def answers(self, texts: Split, engine: InferenceEngine) -> Answers:
        documents = [Document(name, texts.source, text) for name, text in zip(texts.ids, texts.texts[0])]
        encoded = self._tagger.encode(documents, Tally())
        logits = self._tagger.logits(encoded, engine)
        return Answers(list(outputs.prediction_rows(encoded.texts, self._tagger.decode(encoded, logits))), 0, logits)

    def _tagged(
        self, chunks: Iterator[list[Document]], engine: InferenceEngine, on_progress: OnProgress
    ) -> Iterator[tuple[list[Text], list[Tagged]]]:
        tally = Tally()
        for documents in chunks:
            encoded = self._tagger.encode(documents, tally)
            yield encoded.texts, self._tagger.decode(encoded, self._tagger.logits(encoded, engine))
            on_progress(len(documents))
        tally.report()

    def _predictions(
        self, chunks: Iterator[list[Document]], engine: InferenceEngine, on_progress: OnProgress
    ) -> Iterator[dict[str, Any]]:
        for texts, predictions in self._tagged(chunks, engine, on_progress):
            yield from outputs.prediction_rows(texts, predictions)

    def _scores(
        self, chunks: Iterator[list[Document]], source: str, engine: InferenceEngine, on_progress: OnProgress
    ) -> dict[str, Any]:
        counts: Counter[str] = Counter()

        def rows() -> Iterator[tuple[list[Span], list[Span], int]]:
            for texts, predictions in self._tagged(chunks, engine, on_progress):
                counts.update(type_counts(texts))
                for text, tagged in zip(texts, predictions):
                    yield text.entities or [], tagged.entities, len(text.words)

        compared = Comparison(rows())
        check_type_names(self._tagger.tags, counts, source)
        warn_of_unknown_types(self._tagger.tags, counts, source)
        return {"rows": compared.rows, **compared.score(), **compared.details()}

    def write(self, stream: TextIO, rows: Iterable[Mapping[str, Any]], suffix: str) -> int:
        return outputs.write(stream, rows, suffix)

    def summary(self, row: Mapping[str, Any]) -> str:
        return ", ".join("{label}: {text} ({score:.2f})".format(**entity) for entity in row["entities"])
