"""Re-ranks a run, or scores pairs, with a trained ranker or with any Hugging Face cross-encoder of one output."""

from __future__ import annotations

import logging
import sys
from contextlib import suppress
from functools import partial
from itertools import chain
from typing import Any, Iterable, Iterator, Mapping, Sequence, TextIO

import numpy as np

from pipetune.backends.engine import InferenceEngine
from pipetune.data_utils.schemas.pairs import PAIRS
from pipetune.data_utils.schemas.ranking import Candidates, Qrels, Scores
from pipetune.data_utils.schemas.rows import LabelSpace, Split
from pipetune.data_utils.schemas.schema import Request
from pipetune.data_utils.sniffing.formats import expected_rows, is_trec_run
from pipetune.data_utils.sniffing.pairs import holds_pairs
from pipetune.data_utils.sniffing.reading import Reading
from pipetune.data_utils.splits.kept_columns import with_kept_columns
from pipetune.data_utils.splits.pairs import read_pairs
from pipetune.data_utils.splits.ranking import read_candidates, read_qrels, read_texts
from pipetune.data_utils.splits.streaming import stream_split
from pipetune.model.pretrained import Pretrained
from pipetune.model.weights import InitialWeights
from pipetune.options.inference import EvaluateOptions, LoadOptions, PredictOptions
from pipetune.options.training import Options
from pipetune.tasks.ranking import first_stage, metrics, runs
from pipetune.tasks.ranking.ranker import PACRR, VANILLA, Ranker, encode, warn_of_empty_texts
from pipetune.tasks.task import Answers, Inference, Input, OnProgress
from pipetune.tasks.truncation import TRUNCATED, stream_dropping_if_unused
from pipetune.utilities import terminal
from pipetune.utilities.errors import UserError
from pipetune.utilities.writing import write_rows

log = logging.getLogger(__name__)

_CANDIDATES_PER_STEP = 512  # of the progress bar
_RELEVANCE = LabelSpace("regression", ("relevance",))


def _names_a_run(options: LoadOptions) -> bool:
    return isinstance(options, EvaluateOptions) and bool(options.datafiles or options.qrels)


def _names_plain_pairs(options: LoadOptions) -> bool:
    """Returns whether a file to score on has only queries and their passages, so that candidates must be found."""
    if type(options) is not EvaluateOptions or not options.input or _names_a_run(options):
        return False
    with terminal.logging_to(sys.stderr, "CRITICAL"), suppress(UserError):
        return holds_pairs(Reading(options).preview(options.input[0], Request(PAIRS, "optional")))
    return False


class RankingInference(Inference):
    """With data files it reads a TREC run, and writes one under any name. Otherwise it reads a table of pairs."""

    text_count: int | None = 2
    gives_plain_predictions = True

    def __init__(self, options: LoadOptions, pretrained: Pretrained) -> None:
        settings = pretrained.settings
        name = settings.get("ranker", VANILLA)
        if options.ranker not in (None, name):
            raise UserError(f"--ranker is {options.ranker}, but {pretrained.name} is a {name}. Leave --ranker out.")
        if name == PACRR and options.max_query_length not in (None, settings["max_query_length"]):
            raise UserError(
                f"The weights of this {name} are for queries of {settings['max_query_length']} tokens. Leave "
                "--max-query-length out, or train a ranker with it."
            )
        ranker = Ranker.of(pretrained, name, options, settings)
        # This head only averages its chunks' scores, so they need not share a micro-batch.
        self._ranker = ranker.with_chunks_per_part(1) if name == VANILLA else ranker
        self.workload = self._ranker.workload(paired=False)
        self.collator = self._ranker.collator()
        self.remedy_for_cut_rows = ranker.limits
        self._writes_run = _names_a_run(options)
        if self._writes_run:
            self.output_suffixes = ()
            self.writes_only_for_files = True

    @staticmethod
    def recognises(options: LoadOptions, pretrained: Pretrained) -> bool:
        """With no ranking option, a cross-encoder from elsewhere runs as a regression, with the same scores."""
        has_ranking_option = options.ranker or options.max_query_length or options.max_document_length
        is_ranker = "ranker" in pretrained.settings or pretrained.is_modular_cross_encoder
        gives_one_score = len(pretrained.config.get("id2label") or ()) == 1 and not pretrained.settings
        return bool(
            is_ranker
            or has_ranking_option
            or _names_a_run(options)
            or (gives_one_score and _names_plain_pairs(options))
        )

    def weights(self) -> InitialWeights:
        weights = self._ranker.initial_weights()
        if weights.new:
            raise UserError(
                f"{self._ranker.pretrained.name} has no head that gives one score. Give --model a cross-encoder, or "
                "the folder of a ranking run."
            )
        return weights

    def open(self, options: EvaluateOptions) -> Input:
        if _names_a_run(options):
            return self._open_run(options)
        settings = self._ranker.pretrained.settings
        if _names_plain_pairs(options) or ("candidates" in settings and not isinstance(options, PredictOptions)):
            pair_set = read_pairs(options.input, Reading.of_model(options, settings), None)
            if not pair_set.is_scored:
                depth = settings.get("candidates", Options.model_fields["candidates"].default)
                data = first_stage.with_candidates({"test": pair_set}, first_stage.bm25_search, depth)
                return self._reranking(data.candidates["test"], data.qrels, (data.queries, data.documents))
        return self._open_table(options)

    def onnx_config(self) -> dict[str, Any]:
        return self._ranker.modules.as_config() if self._ranker.modules else {}

    def _open_run(self, options: EvaluateOptions) -> Input:
        evaluates = not isinstance(options, PredictOptions)
        if not options.datafiles or len(options.input) != 1 or (evaluates and not options.qrels):
            raise UserError(
                "Re-ranking needs one first-stage run as --input, and its texts as --datafiles"
                + (", and scoring it needs --qrels." if evaluates else ".")
            )
        if "keep_columns" in options.model_fields_set:
            raise UserError("--keep-columns is for a table of pairs, and not for a TREC run. Leave it out.")
        reading = Reading.of_model(options, self._ranker.pretrained.settings)
        candidates = read_candidates(options.input[0], reading)
        qrels = read_qrels(str(options.qrels), reading) if evaluates else {}
        if evaluates and not any(query in qrels for query, _ in candidates.pairs):
            raise UserError(f"{options.qrels} judges no query of {options.input[0]}. Check that both use the same ids.")
        return self._reranking(candidates, qrels, read_texts(options.datafiles, [candidates], reading))

    def _reranking(self, candidates: Candidates, qrels: Qrels, both: Sequence[Mapping[str, str]]) -> Input:
        """`both` has the texts of the queries and of the documents, by id."""
        ranker = self._ranker
        queries, documents = (encode(ranker.pretrained, texts) for texts in both)
        warn_of_empty_texts(queries, documents)

        def rerank(engine: InferenceEngine, on_progress: OnProgress) -> tuple[Scores, set[tuple[str, str]]]:
            """Returns the scores, and the candidates that were cut."""
            scores: list[float] = []
            cut: set[tuple[str, str]] = set()
            for start in range(0, len(candidates), _CANDIDATES_PER_STEP):
                pairs = candidates.pairs[start : start + _CANDIDATES_PER_STEP]
                parts = ranker.parts(pairs, queries, documents)
                scores += ranker.scores(parts, engine).tolist()
                cut.update(pair for pair, is_cut in zip(pairs, parts.is_cut) if is_cut)
                on_progress(len(pairs))
            ranker.warn_of_cuts(len(cut), "candidate")
            return candidates.scored(scores), cut

        def predictions(engine: InferenceEngine, on_progress: OnProgress) -> Iterator[dict[str, Any]]:
            scores, cut = rerank(engine, on_progress)
            for row in runs.ranked(scores):
                yield {**row, TRUNCATED: (row["query"], row["document"]) in cut} if cut else row

        def scores(engine: InferenceEngine, on_progress: OnProgress) -> dict[str, Any]:
            scores, _ = rerank(engine, on_progress)
            means, details = metrics.score(qrels, candidates, scores)
            leading = next(iter(means))
            to_beat = details.get("first_stage", means)[leading]
            if means[leading] < to_beat:
                log.warning(
                    "The model loses to the first stage: %s %.4f against %.4f", leading, means[leading], to_beat
                )
            return {"rows": len(candidates), **means, **details}

        return Input(len(candidates), predictions, scores)

    def _open_table(self, options: EvaluateOptions) -> Input:
        for path in options.input:
            if is_trec_run(path):
                raise UserError(f"{path} is a TREC run, which holds ids and no texts. Name those with --datafiles.")
        labels = None if isinstance(options, PredictOptions) else _RELEVANCE
        kept = options.keep_columns if isinstance(options, PredictOptions) else []
        stream = stream_split(options.input, Reading(options), text_count=2, labels=labels, keep_columns=kept)
        tables = chain([next(stream)], stream)
        return Input(
            expected_rows(options.input), partial(self._table_rows, tables), partial(self._table_scores, tables)
        )

    def answers(self, texts: Split, engine: InferenceEngine) -> Answers:
        """Returns the score of each pair of a query and a document."""
        ranker = self._ranker
        names = [str(row) for row in range(len(texts))]  # a table's own ids may repeat
        queries, documents = (encode(ranker.pretrained, dict(zip(names, each)), texts.source) for each in texts.texts)
        parts = ranker.parts(zip(names, names), queries, documents)
        scores = ranker.scores(parts, engine)
        rows = [
            {"id": name, "prediction": float(f"{score:.7g}"), TRUNCATED: is_cut}
            for name, score, is_cut in zip(texts.ids, scores, parts.is_cut.tolist())
        ]
        return Answers(rows, int(parts.is_cut.sum()), scores[:, None])

    def warn_of_cut_rows(self, count: int) -> None:
        self._ranker.warn_of_cuts(count, "row")

    def _table_answers(
        self, tables: Iterator[Split], engine: InferenceEngine, on_progress: OnProgress
    ) -> Iterator[tuple[Split, Answers]]:
        cut = 0
        for table in tables:
            answers = self.answers(table, engine)
            cut += answers.cut
            yield table, answers
            on_progress(len(table))
        self.warn_of_cut_rows(cut)

    def _table_rows(
        self, tables: Iterator[Split], engine: InferenceEngine, on_progress: OnProgress
    ) -> Iterator[dict[str, Any]]:
        answered = self._table_answers(tables, engine, on_progress)
        rows = chain.from_iterable(with_kept_columns(answers.rows, table) for table, answers in answered)
        return stream_dropping_if_unused(rows)

    def _table_scores(
        self, tables: Iterator[Split], engine: InferenceEngine, on_progress: OnProgress
    ) -> dict[str, Any]:
        parts = [(table.targets, answers.logits) for table, answers in self._table_answers(tables, engine, on_progress)]
        labels, scores = (np.concatenate(column).ravel() for column in zip(*parts))
        return {"rows": len(labels), **metrics.against_labels(labels, scores)}

    def write(self, stream: TextIO, rows: Iterable[Mapping[str, Any]], suffix: str) -> int:
        return runs.write_run(stream, rows) if self._writes_run else write_rows(stream, rows, suffix)
