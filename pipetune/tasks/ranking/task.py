"""Training a ranker on pairs, and scoring it on first-stage runs."""

from __future__ import annotations

import logging
import os
from pathlib import Path
from typing import TYPE_CHECKING, Any, Iterable, Mapping, Sequence

import numpy as np

from pipetune.backends.engine import Engine
from pipetune.data_utils import trec
from pipetune.data_utils.batches import Batching, Collator
from pipetune.data_utils.order import Sampler
from pipetune.model.pretrained import Pretrained
from pipetune.model.weights import StartingWeights
from pipetune.options.fields import flag
from pipetune.options.training import DEFAULT_MODEL, Options
from pipetune.tasks.checks import digest, sequence_limit
from pipetune.tasks.encoder import encoder_spec
from pipetune.tasks.ranking import findings, metrics
from pipetune.tasks.ranking.pairs import PairSampler
from pipetune.tasks.ranking.ranker import VANILLA, Ranker
from pipetune.tasks.task import Findings, Reading, Scored, predict_filler
from pipetune.utilities import wording
from pipetune.utilities.errors import UserError
from pipetune.utilities.writing import whole_file

if TYPE_CHECKING:
    from pipetune.model.block import BlockFactory

log = logging.getLogger(__name__)


def _candidate_files(options: Options) -> dict[str, str]:
    """By split"""
    needed = {
        "datafiles": True,
        "qrels": options.do_training or options.do_validation,
        "train_pairs": options.do_training,
        "valid_run": options.do_validation,
        "test_run": options.do_test,
    }
    missing = [flag(name) for name, is_needed in needed.items() if is_needed and not getattr(options, name)]
    if missing:
        raise UserError(
            f"Ranking needs {', '.join(missing)} (docs/ranking.md). To leave a part out, pass --do-training false or "
            "--do-validation false."
        )
    files = {
        "train": options.do_training and options.train_pairs,
        "validation": options.do_validation and options.valid_run,
        "test": options.do_test is not False and options.test_run,
    }
    return {split: path for split, path in files.items() if path}


class RankingTask:
    name = "ranking"

    def __init__(self, options: Options, reading: Reading) -> None:
        files = _candidate_files(options)
        if reading == "shapes" and not all(map(os.path.exists, options.datafiles)):
            files = {}
        self.pretrained = Pretrained(options, DEFAULT_MODEL)
        spec = encoder_spec(options, self.pretrained)
        length = sequence_limit(options.max_seq_length, spec.max_length, self.pretrained.name)
        self._ranker = ranker = Ranker.of(
            self.pretrained, spec, options.ranker, length, options.max_query_length, options.max_document_length
        )

        self._lists = {split: trec.read_candidates(path) for split, path in files.items()}
        self._qrels = trec.read_qrels(options.qrels) if options.qrels and files else {}
        self._texts = trec.read_texts(options.datafiles if files else [], list(self._lists.values()))
        self._tokens = ranker.encode(self._texts[0]), ranker.encode(self._texts[1])
        self._collators = {
            split: ranker.collator(own, *self._tokens, paired=split == "train") for split, own in self._lists.items()
        }
        if "validation" in files and not self._queries("validation") & set(self._qrels):
            raise UserError(
                f"{options.qrels} judges no query of {options.valid_run}. Check that both use the same ids."
            )

        training = self._lists.get("train")
        self._sampler = PairSampler.of(training, self._qrels, options.pairs_per_epoch) if training else None
        self.samplers: Sequence[Sampler] = [self._sampler] if self._sampler else []
        collator = self._collators.get("train") or ranker.collator(None, {}, {})
        self.collator: Collator = collator
        self.splits = [split for split in self._lists if split != "train"]
        self.workload = ranker.workload(paired=options.do_training, candidates=collator.candidates)
        queries, documents = self._tokens
        self.token_lengths = ranker.chunking.special_tokens + np.array(
            [len(queries[query]) + len(documents[document]) for query, document in getattr(training, "pairs", ())], int
        )
        self.metric_names = list(metrics.MEASURES)
        self.resolved_options: dict[str, Any] = {
            "max_seq_length": length,
            "max_query_length": ranker.chunking.query_length,
        }

    def _queries(self, split: str) -> set[str]:
        return {query for query, _ in self._lists[split].pairs} if split in self._lists else set()

    def describe(self) -> None:
        rows = [
            [
                split,
                *(
                    f"{n:,}"
                    for n in (len(self._queries(split)), len(self._queries(split) & set(self._qrels)), len(own))
                ),
            ]
            for split, own in self._lists.items()
        ]
        log.info("Ranker: %s\n%s", self._ranker.name, wording.table(["split", "queries", "judged", "candidates"], rows))
        self._ranker.warn_of_losses(*self._tokens)
        if self._sampler and self._sampler.without_relevant + self._sampler.without_other:
            log.warning(
                "%d queries are trained on; %d have no relevant candidate and %d no other, and are left out",
                *(len(self._sampler.queries), self._sampler.without_relevant, self._sampler.without_other),
            )
        for split in self.splits:
            shared = self._queries(split) & self._queries("train")
            if shared:
                log.warning("%d %s queries are also trained on, which flatters the score", len(shared), split)
            before = metrics.means(metrics.first_stage(self._qrels, self._lists[split]))
            if before and split == "validation":
                log.info("First stage on validation: %s", ", ".join(f"{n} {v:.4f}" for n, v in before.items()))

    def fingerprint(self) -> dict[str, str]:
        digests = {}
        for split in [split for split in self._lists if split != "test"]:
            tokens = [ids for pair in self._collators[split].candidates for ids in pair]
            judged = {query: sorted(self._qrels.get(query, {}).items()) for query in sorted(self._queries(split))}
            digests[f"{split} candidates"] = digest(np.array(list(map(len, tokens))), *tokens)
            digests[f"{split} judgements"] = digest(
                np.frombuffer(repr((self._lists[split].pairs, judged)).encode(), "u1")
            )
        return digests

    def starting_weights(self) -> StartingWeights:
        return self._ranker.starting_weights()

    def build_model(self, factory: BlockFactory, input_shapes: Mapping[str, Sequence[int | None]]) -> Any:
        return self._ranker.build_model(factory, input_shapes)

    def objective(self, targets: Any, outputs: Any, weights: Any) -> Mapping[str, Any]:
        from pipetune.tasks.ranking.objective import ranking_objective

        return ranking_objective(targets, outputs, weights)

    def compile_scoring(self, engine: Engine, batching: Batching) -> None:
        predict_filler(self.collator, engine, batching)

    def score(self, split: str, engine: Engine, batching: Batching) -> Scored:
        candidates = self._lists[split]
        scores = candidates.scored(
            self._ranker.scores(self._collators[split], range(len(candidates)), engine, batching)
        )
        means, details = metrics.score(self._qrels, candidates, scores)
        return Scored(len(candidates), means, scores, details)

    def findings(self, split: str, scored: Scored) -> Findings:
        return findings.explain(self._qrels, self._lists[split], scored.outputs, *self._texts)

    def write_predictions(self, split: str, scored: Scored, run_folder: Path) -> None:
        with whole_file(run_folder / "predictions" / f"{split}.run") as stream:
            trec.write_run(stream, trec.ranked(scored.outputs))

    def export(self, folder: Path, tensors: Iterable[tuple[str, np.ndarray]]) -> None:
        ranker, chunking = self._ranker, self._ranker.chunking
        # A CEDR export loads in transformers as a bare encoder, which passes over the head's tensors.
        head = "ForSequenceClassification" if ranker.name == VANILLA else "Model"
        self.pretrained.export(
            folder,
            tensors,
            config={
                "architectures": [ranker.spec.family.architecture.replace("ForSequenceClassification", head)],
                "id2label": {"0": "relevance"},
                "label2id": {"relevance": 0},
                "problem_type": "regression",
            },
            settings={
                "task": "ranking",
                "ranker": ranker.name,
                "max_seq_length": chunking.max_length,
                "max_query_length": chunking.query_length,
                "max_document_length": chunking.document_length,
                "text_count": 2,
            },
            model_limit=ranker.spec.max_length,
        )
