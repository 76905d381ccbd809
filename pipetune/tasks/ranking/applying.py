"""Re-ranks a run with a trained ranker, or with any Hugging Face cross-encoder of one output."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any, Callable, Iterator, Mapping, Sequence

from pipetune.backends.engine import Engine
from pipetune.data_utils import trec
from pipetune.data_utils.batches import Batching, Collator
from pipetune.model.pretrained import Pretrained
from pipetune.options.inference import EvaluateOptions, PredictOptions
from pipetune.options.training import DOCUMENT_LENGTH
from pipetune.tasks.checks import sequence_limit
from pipetune.tasks.encoder import encoder_spec
from pipetune.tasks.ranking import metrics
from pipetune.tasks.ranking.ranker import VANILLA, Ranker
from pipetune.utilities.errors import UserError

if TYPE_CHECKING:
    from pipetune.model.block import BlockFactory

_CANDIDATES_PER_STEP = 512  # of the progress bar


class AppliedRanker:
    def __init__(self, options: EvaluateOptions, pretrained: Pretrained) -> None:
        settings, scores = pretrained.settings, not isinstance(options, PredictOptions)
        if not options.datafiles or len(options.input) != 1 or (scores and not options.qrels):
            raise UserError(
                "Re-ranking needs one first-stage run as --input, and its texts as --datafiles"
                + (", and scoring it needs --qrels." if scores else ".")
            )
        name = settings.get("ranker", VANILLA)
        if options.ranker not in (None, name):
            raise UserError(f"--ranker is {options.ranker}, but {pretrained.name} is a {name}. Leave --ranker out.")
        spec = encoder_spec(options.as_run_options(), pretrained)
        length = sequence_limit(
            options.max_seq_length or settings.get("max_seq_length"), spec.max_length, pretrained.name
        )
        limits = settings.get("max_query_length"), settings.get("max_document_length", DOCUMENT_LENGTH)
        self._ranker = ranker = Ranker.of(pretrained, spec, name, length, *limits)
        self.weights = ranker.starting_weights()
        if self.weights.new:
            raise UserError(
                f"{pretrained.name} has no head that gives one score. Give --model a cross-encoder, or the folder of "
                "a ranking run."
            )

        self._candidates = trec.read_candidates(options.input[0])
        self._qrels = trec.read_qrels(str(options.qrels)) if scores else {}
        if scores and not any(query in self._qrels for query, _ in self._candidates.pairs):
            raise UserError(f"{options.qrels} judges no query of {options.input[0]}. Check that both use the same ids.")
        queries, documents = map(ranker.encode, trec.read_texts(options.datafiles, [self._candidates]))
        ranker.warn_of_losses(queries, documents)
        self._collator = ranker.collator(self._candidates, queries, documents)
        self.collator: Collator = self._collator
        self.workload = ranker.workload(paired=False)
        self.expected_rows: int | None = len(self._candidates)

    def build_model(self, factory: BlockFactory, input_shapes: Mapping[str, Sequence[int | None]]) -> Any:
        return self._ranker.build_model(factory, input_shapes)

    def _rerank(self, engine: Engine, batching: Batching, advance: Callable[[int], None]) -> trec.Scores:
        scores: list[float] = []
        for start in range(0, len(self._candidates), _CANDIDATES_PER_STEP):
            rows = range(len(self._candidates))[start : start + _CANDIDATES_PER_STEP]
            scores += self._ranker.scores(self._collator, rows, engine, batching).tolist()
            advance(len(rows))
        return self._candidates.scored(scores)

    def predictions(
        self, engine: Engine, batching: Batching, advance: Callable[[int], None]
    ) -> Iterator[dict[str, Any]]:
        return trec.ranked(self._rerank(engine, batching, advance))

    def scores(self, engine: Engine, batching: Batching, advance: Callable[[int], None]) -> dict[str, Any]:
        means, details = metrics.score(self._qrels, self._candidates, self._rerank(engine, batching, advance))
        return {"rows": len(self._candidates), **means, **details}
