"""Training a ranker on pairs, and scoring it on the candidates of a first stage."""

from __future__ import annotations

import logging
import os
from dataclasses import replace
from pathlib import Path

import numpy as np

from pipetune.backends.engine import Engine
from pipetune.data_utils.history import History, SplitRecord
from pipetune.data_utils.row_keys import RowKeys, text_keys
from pipetune.data_utils.sniffing.reading import Reading
from pipetune.data_utils.splits.pairs import PairData, load_pairs
from pipetune.data_utils.splits.ranking import read_candidates, read_qrels, read_texts
from pipetune.model.pretrained import Pretrained
from pipetune.model.weights import InitialWeights, Tensors
from pipetune.options.fields import flag
from pipetune.options.training import DEFAULT_CROSS_ENCODER, DEFAULT_MODEL, Options
from pipetune.tasks.checks import digest, lacks_own_data, suit_the_language
from pipetune.tasks.ranking import analysis, first_stage, metrics, runs
from pipetune.tasks.ranking.first_stage import RankingData
from pipetune.tasks.ranking.loss import pairwise_loss
from pipetune.tasks.ranking.pairs import PairSampler
from pipetune.tasks.ranking.ranker import VANILLA, Ranker, encode, warn_of_empty_texts
from pipetune.tasks.ranking.scorer import RankingScorer, outcomes_of
from pipetune.tasks.retrieval.starting_model import UNTRAINED, with_starting_weights
from pipetune.tasks.scorer import ScoredRows
from pipetune.tasks.task import DataAccess, Evaluation, HostEngine, OpenEngine, Task
from pipetune.tasks.unknown_tokens import warn_of_unknown_inputs
from pipetune.utilities import wording
from pipetune.utilities.analysis import ErrorAnalysis, Findings
from pipetune.utilities.errors import UserError
from pipetune.utilities.writing import whole_file

log = logging.getLogger(__name__)

_LIMITS = ("max_seq_length", "max_query_length", "max_document_length", "long_texts")
_EPOCHS_ON_A_TABLE = 2
_ADVICE = (
    "Keep the first stage's order until a ranker beats it. Try a trained cross-encoder as --model, such as "
    "cross-encoder/ms-marco-MiniLM-L6-v2, more judged queries, or more --pairs-per-epoch"
)
_ADVICE_FOR_A_RANKER = "Serve whichever scores best. To train a better one, try more judged queries or a lower --lr"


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
            f"Ranking needs {', '.join(missing)} (docs/ranking.md), or else a table of pairs as --data.train-file. "
            "To leave a part out, pass --do-training false or --do-validation false."
        )
    files = {
        "train": options.do_training and options.train_pairs,
        "validation": options.do_validation and options.valid_run,
        "test": options.do_test is not False and options.test_run,
    }
    return {split: path for split, path in files.items() if path}


def _read_trec_files(options: Options, reading: Reading, access: DataAccess) -> RankingData:
    files = _candidate_files(options)
    if access in ("shapes", "lengths") and not all(map(os.path.exists, options.datafiles)):
        files = {}
    candidates = {split: read_candidates(path, reading) for split, path in files.items()}
    qrels = read_qrels(options.qrels, reading) if options.qrels and files else {}
    texts = read_texts(options.datafiles if files else [], list(candidates.values()), reading)
    if "validation" in files and not any(query in qrels for query, _ in candidates["validation"].pairs):
        raise UserError(f"{options.qrels} judges no query of {files['validation']}. Check that both use the same ids.")
    return RankingData(candidates, qrels, *texts)


class RankingTask(Task):
    """Learns to put a query's relevant candidates before its others."""

    name = "ranking"

    def __init__(
        self, options: Options, pretrained: Pretrained, access: DataAccess, history: History, open_engine: OpenEngine
    ) -> None:
        self._options = options
        self.reading = Reading.of_run(options, history)
        self.resolved_options = {}
        self._has_table = options.uses_own_data and not options.has_trec_files
        if self._has_table:
            data = self._read_table(self.reading, access, history, open_engine)
        else:
            data = _read_trec_files(options, self.reading, access)
        self._candidates = data.candidates
        self._qrels = data.qrels
        self._texts = (data.queries, data.documents)
        suit_the_language(pretrained, *self._columns())
        if self._has_table and pretrained.is_default and pretrained.name == DEFAULT_MODEL and options.ranker == VANILLA:
            pretrained.replace_default(DEFAULT_CROSS_ENCODER)

        queries, documents = (encode(pretrained, texts) for texts in self._texts)
        self._tokens = (queries, documents)
        # Without training, a cross-encoder reads a pair as it does in `predict`.
        has_head = "ranker" in pretrained.settings or pretrained.has_head_for("ForSequenceClassification")
        has_head = has_head or pretrained.is_modular_cross_encoder
        stored = pretrained.settings if has_head and not options.do_training else {"long_texts": "windows"}
        ranker = Ranker.of(pretrained, options.ranker, options, stored, queries.values())
        self._parts = {
            split: ranker.parts(candidates.pairs, queries, documents) for split, candidates in self._candidates.items()
        }
        if self._parts:  # so that fixed shapes have no more room than the data needs
            ranker = ranker.with_chunks_per_part(max(max(map(len, each.parts)) for each in self._parts.values()))
        self._ranker = ranker

        training = self._candidates.get("train")
        self._sampler = None
        if training:
            epoch_size = options.pairs_per_epoch
            if self._has_table and "pairs_per_epoch" not in options.model_fields_set:
                epoch_size = max(epoch_size, len(self._queries("train")))
                self.resolved_options["pairs_per_epoch"] = epoch_size
            self._sampler = PairSampler.of(training, self._parts["train"].starts, self._qrels, epoch_size)
            if self._has_table and not (options.num_epochs or options.total_num_train_samples):
                self.resolved_options["num_epochs"] = _EPOCHS_ON_A_TABLE
        self.samplers = [self._sampler] if self._sampler else []
        training_parts = self._parts["train"].parts if training else []
        self.collator = ranker.collator(training_parts, paired=bool(training))
        self.loss = pairwise_loss
        self.initial_weights = ranker.initial_weights
        self.splits = [split for split in self._candidates if split != "train"]
        self.workload = ranker.workload(paired=options.do_training, training_parts=training_parts)
        pairs = training.pairs if training else []
        lengths = [len(queries[query]) + len(documents[document]) for query, document in pairs]
        chunking = ranker.chunking
        self.token_lengths = chunking.special_tokens + np.array(lengths, int)
        if not self._has_table:
            trained = [self._keys(sorted(self._queries("train")))]
            self.split_record = SplitRecord.of(history, trained, [self._keys(sorted(self._queries("validation")))])
        self._untrained: dict[str, dict[str, float]] = {}
        self.metric_names = list(metrics.MEASURES)
        self.resolved_options.update({name: ranker.settings[name] for name in _LIMITS})
        if options.do_training and "validation" in self.splits and options.validation.every != "end":
            self.why_last_weights = self._blindness(options)

    def _read_table(
        self, reading: Reading, access: DataAccess, history: History, open_engine: OpenEngine
    ) -> RankingData:
        options = self._options
        pairs = PairData() if lacks_own_data(options, access) else load_pairs(options, reading, history)
        find = first_stage.search_for(options, history, open_engine if access == "all" else None)
        data = first_stage.with_candidates(pairs.splits, find, options.candidates)
        self.name = pairs.name
        self.split_record = replace(pairs.split_record, computed=getattr(find, "computed", {}))
        self.resolved_options.update(pairs.resolved_options)
        return data

    def _blindness(self, options: Options) -> str:
        """Returns the reason, if the metric that would choose the weights is the same for every order."""
        metric = options.validation.metric or self.metric_names[0]
        candidates = self._candidates["validation"]
        if metric not in metrics.MEASURES or metrics.sees_order(metric, self._qrels, candidates):
            return ""
        reason = f"no order of the validation candidates changes {metric}"
        if options.validation.patience and not options.resume:
            raise UserError(
                f"--validation.patience would stop the run whatever it learns, since {reason}. Leave it out, or use a "
                "--validation.metric that sees the order, on queries with both relevant and other candidates."
            )
        return reason

    def _columns(self) -> list[list[str]]:
        """The texts of the queries, and those of the documents."""
        return [list(by_id.values()) for by_id in self._texts]

    def _keys(self, queries: list[str]) -> RowKeys:
        query_texts, _ = self._texts
        return RowKeys.of(text_keys([query_texts[query] for query in queries]))

    def _judged_queries(self, split: str) -> list[str]:
        in_order = dict.fromkeys(query for query, _ in self._candidates[split].pairs)
        return [query for query in in_order if query in self._qrels]

    def _queries(self, split: str) -> set[str]:
        return {query for query, _ in self._candidates[split].pairs} if split in self._candidates else set()

    def describe(self) -> None:
        rows = []
        for split, candidates in self._candidates.items():
            queries = self._queries(split)
            rows.append([split, f"{len(queries):,}", f"{len(queries & set(self._qrels)):,}", f"{len(candidates):,}"])
        log.info("Ranker: %s\n%s", self._ranker.name, wording.table(["split", "queries", "judged", "candidates"], rows))
        for split, parts in self._parts.items():
            self._ranker.warn_of_cuts(int(parts.is_cut.sum()), f"{split} candidate")
        warn_of_empty_texts(*self._tokens)
        if self.why_last_weights:
            log.warning("Validation cannot choose the weights, since %s; the last are saved", self.why_last_weights)
        pretrained = self._ranker.pretrained
        warn_of_unknown_inputs(pretrained.tokenizer, self._columns(), pretrained.name)
        sampler = self._sampler
        if sampler and sampler.without_relevant + sampler.without_other:
            message = "%d queries are trained on; %d have no relevant candidate and %d no other, and are left out"
            log.warning(message, len(sampler.queries), sampler.without_relevant, sampler.without_other)
        for split in self.splits:
            keys = self._keys(sorted(self._queries(split)))
            shared = int(keys.is_among(self.split_record.learnt).sum())
            if shared:
                log.warning("%d %s queries are also trained on, which flatters the score", shared, split)
            before = metrics.means(metrics.first_stage(self._qrels, self._candidates[split]))
            if before and split == "validation":
                log.info("First stage on validation: %s", ", ".join(f"{n} {v:.4f}" for n, v in before.items()))

    def fingerprint(self) -> dict[str, str]:
        digests = {}
        queries, documents = self._tokens
        chunking = self._ranker.chunking
        for split in [split for split in self._candidates if split != "test"]:
            tokens = []
            for query, document in self._candidates[split].pairs:
                tokens += [queries[query][: chunking.query_length], documents[document][: chunking.document_length]]
            judged = {query: sorted(self._qrels.get(query, {}).items()) for query in sorted(self._queries(split))}
            digests[f"{split} candidates"] = digest(np.array(list(map(len, tokens))), *tokens)
            digests[f"{split} judgements"] = digest(repr((self._candidates[split].pairs, judged)))
        return digests

    def evaluate(self, split: str, engine: Engine) -> Evaluation:
        candidates = self._candidates[split]
        scores = candidates.scored(self._ranker.scores(self._parts[split], engine))
        means, details = metrics.score(self._qrels, candidates, scores)
        outcomes = outcomes_of(self._qrels, scores, self._judged_queries(split)) if means else None
        return Evaluation(len(candidates), means, scores, details, outcomes)

    def scorer(self, split: str) -> RankingScorer:
        queries = self._judged_queries(split)
        query_texts, _ = self._texts
        contents = [(query_texts[query], sorted(self._qrels[query].items())) for query in queries]
        rows = ScoredRows.of(contents, self._keys(queries), self.split_record.learnt)
        return RankingScorer(rows, self._qrels, self._candidates[split], queries)

    def input_texts(self, split: str) -> list[list[str]]:
        pairs = self._candidates[split].pairs
        return [[by_id[pair[side]] for pair in pairs] for side, by_id in enumerate(self._texts)]

    def _starting_weights(self) -> InitialWeights | None:
        """A resumed run has all that it needs in its checkpoint, so the starting weights may be gone."""
        try:
            return self.initial_weights()
        except UserError as error:
            log.warning("The untrained model is not scored, since its weights cannot be read: %s", error)
            return None

    def after_training(
        self, engine: Engine, validation: Evaluation | None, on_host: HostEngine
    ) -> tuple[Evaluation | None, Findings]:
        """Scores the starting model too, if that was a ranker already."""
        judged = [split for split in self.splits if self._judged_queries(split)]
        start = self._starting_weights() if self._options.do_training and judged else None
        if start is None or start.new:
            return validation, Findings(advice=_ADVICE)
        with with_starting_weights(engine, start):
            self._untrained = {split: self.evaluate(split, engine).metrics for split in judged}
        return validation, Findings(recorded={"untrained": self._untrained}, advice=_ADVICE_FOR_A_RANKER)

    def analyse(self, split: str, evaluation: Evaluation) -> ErrorAnalysis:
        found = analysis.analyse(self._qrels, self._candidates[split], evaluation.outputs, *self._texts)
        if split in self._untrained:
            found.baselines[UNTRAINED] = self._untrained[split]
        return found

    def write_predictions(self, split: str, evaluation: Evaluation, run_folder: Path) -> None:
        with whole_file(run_folder / "predictions" / f"{split}.run") as stream:
            runs.write_run(stream, runs.ranked(evaluation.outputs))

    def export(self, folder: Path, tensors: Tensors) -> None:
        ranker = self._ranker
        settings = {"task": "ranking", **ranker.settings, "text_count": 2, **(self.reading or Reading()).as_settings()}
        if self._has_table:
            settings["candidates"] = self._options.candidates
        if ranker.modules:
            modules = replace(ranker.modules, max_length=ranker.chunking.max_length)
            ranker.pretrained.export_with_modules(folder, tensors, modules, settings)
            return
        # A saved CEDR model loads in transformers as a bare encoder, which passes over the head's tensors.
        head = "ForSequenceClassification" if ranker.name == VANILLA else "Model"
        config = {
            "architectures": [ranker.config.family.architecture.replace("ForSequenceClassification", head)],
            "id2label": {"0": "relevance"},
            "label2id": {"relevance": 0},
            "problem_type": "regression",
            **ranker.config.pooling_entries(ranker.config.pooling),
        }
        ranker.pretrained.export(folder, tensors, config, settings, ranker.chunking.max_length)
