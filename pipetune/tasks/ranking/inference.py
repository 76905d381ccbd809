"""Re-ranks a run with a trained ranker, or with any Hugging Face cross-encoder of one output."""

from __future__ import annotations

from typing import Any, Iterable, Iterator, Mapping, TextIO

from pipetune.backends.engine import Engine
from pipetune.data_utils import trec
from pipetune.model.pretrained import Pretrained
from pipetune.options.inference import EvaluateOptions, PredictOptions
from pipetune.options.training import DOCUMENT_LENGTH
from pipetune.tasks.ranking import metrics
from pipetune.tasks.ranking.ranker import VANILLA, Ranker
from pipetune.tasks.task import Inference, OnProgress, predict_logits
from pipetune.utilities.errors import UserError

_CANDIDATES_PER_STEP = 512  # of the progress bar


class RankingInference(Inference):
    """Reads a TREC run, and writes one under any name."""

    output_suffixes = ()

    def __init__(self, options: EvaluateOptions, pretrained: Pretrained) -> None:
        settings, evaluates = pretrained.settings, not isinstance(options, PredictOptions)
        if not options.datafiles or len(options.input) != 1 or (evaluates and not options.qrels):
            raise UserError(
                "Re-ranking needs one first-stage run as --input, and its texts as --datafiles"
                + (", and scoring it needs --qrels." if evaluates else ".")
            )
        name = settings.get("ranker", VANILLA)
        if options.ranker not in (None, name):
            raise UserError(f"--ranker is {options.ranker}, but {pretrained.name} is a {name}. Leave --ranker out.")
        length = options.max_seq_length or settings.get("max_seq_length")
        limits = settings.get("max_query_length"), settings.get("max_document_length", DOCUMENT_LENGTH)
        ranker = Ranker.of(pretrained, name, length, *limits)
        self.weights = ranker.initial_weights()
        if self.weights.new:
            raise UserError(
                f"{pretrained.name} has no head that gives one score. Give --model a cross-encoder, or the folder of "
                "a ranking run."
            )

        self._candidates = trec.read_candidates(options.input[0])
        self._qrels = trec.read_qrels(str(options.qrels)) if evaluates else {}
        if evaluates and not any(query in self._qrels for query, _ in self._candidates.pairs):
            raise UserError(f"{options.qrels} judges no query of {options.input[0]}. Check that both use the same ids.")
        queries, documents = map(ranker.encode, trec.read_texts(options.datafiles, [self._candidates]))
        ranker.warn_of_losses(queries, documents)
        self.collator = ranker.collator(self._candidates.pairs, queries, documents)
        self.workload = ranker.workload(paired=False)
        self.expected_rows = len(self._candidates)

    @staticmethod
    def recognises(options: EvaluateOptions, pretrained: Pretrained) -> bool:
        """A cross-encoder ranks if it is given data files, and otherwise scores pairs as any regression does."""
        return bool(options.datafiles or options.qrels) or pretrained.settings.get("ranker", "").startswith("cedr")

    def _rerank(self, engine: Engine, on_progress: OnProgress) -> trec.Scores:
        scores: list[float] = []
        for start in range(0, len(self._candidates), _CANDIDATES_PER_STEP):
            rows = range(len(self._candidates))[start : start + _CANDIDATES_PER_STEP]
            scores += predict_logits(self.collator, rows, 1, engine)[:, 0].tolist()
            on_progress(len(rows))
        return self._candidates.scored(scores)

    def predictions(self, engine: Engine, on_progress: OnProgress) -> Iterator[dict[str, Any]]:
        return trec.ranked(self._rerank(engine, on_progress))

    def scores(self, engine: Engine, on_progress: OnProgress) -> dict[str, Any]:
        means, details = metrics.score(self._qrels, self._candidates, self._rerank(engine, on_progress))
        return {"rows": len(self._candidates), **means, **details}

    def write(self, stream: TextIO, rows: Iterable[Mapping[str, Any]], suffix: str) -> int:
        return trec.write_run(stream, rows)
