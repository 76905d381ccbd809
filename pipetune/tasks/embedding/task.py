"""Training an embedder on pairs, triplets or scored pairs, and telling whether that has helped."""

from __future__ import annotations

import contextlib
import logging
from dataclasses import replace
from pathlib import Path
from typing import Any, Sequence

import numpy as np

from pipetune.backends.engine import Engine, UpdateLoss
from pipetune.backends.plan import Workload
from pipetune.data_utils.history import History
from pipetune.data_utils.schemas.collection import Collection
from pipetune.data_utils.schemas.pairs import PairSet
from pipetune.data_utils.sniffing.reading import Reading
from pipetune.data_utils.splits.pairs import PairData, load_pairs, row_keys
from pipetune.model.pretrained import Pretrained
from pipetune.model.weights import Tensors
from pipetune.options.training import Options
from pipetune.tasks.checks import digest, lacks_own_data, log_lengths, suit_the_language, warn_of_shared_count
from pipetune.tasks.embedding import judging, negatives, recipe, similarity
from pipetune.tasks.embedding.collator import PairCollator, TrainingPairs
from pipetune.tasks.embedding.judging import Judge
from pipetune.tasks.embedding.losses import CoSent, InBatchNegatives
from pipetune.tasks.embedding.retrieval import BM25, FUSED, MEASURES, RetrievalJudge
from pipetune.tasks.embedding.similarity import SimilarityJudge
from pipetune.tasks.retrieval.embedder import DOCUMENT, QUERY, Embedder
from pipetune.tasks.retrieval.starting_model import UNTRAINED, with_starting_weights
from pipetune.tasks.scorer import Scorer
from pipetune.tasks.task import DataAccess, Evaluation, HostEngine, OpenEngine, Task
from pipetune.tasks.unknown_tokens import warn_of_unknown_inputs
from pipetune.utilities.analysis import ErrorAnalysis, Findings
from pipetune.utilities.errors import UserError
from pipetune.utilities.wording import counted
from pipetune.utilities.writing import whole_file, write_rows

log = logging.getLogger(__name__)

_ADVICE = "Try more pairs, a lower --lr, or a larger --model"
_SEARCH_ADVICE = (
    f'Serve whichever scores best: "{BM25}" is keyword search, and "{FUSED}" is hybrid search by reciprocal rank '
    "fusion. A re-ranker over BM25 trains on the same file, with --task ranking. For a better embedder, try more "
    "pairs, --hard-negatives 1, a larger --batch-size, or a larger --model"
)


def judge_of(pair_set: PairSet) -> Judge:
    return SimilarityJudge(pair_set) if pair_set.is_scored else RetrievalJudge(Collection.of(pair_set))


def _check_training(options: Options, train: PairSet) -> None:
    if train.is_scored and options.hard_negatives:
        raise UserError(f"{train.source} has scored pairs, which have no negatives. Leave --hard-negatives out.")
    if train.is_scored and len({pair.score for pair in train.pairs}) == 1:
        raise UserError(f"All the pairs of {train.source} have one score, so there is no order to learn. Add others.")
    if not train.is_scored and len({pair.passage for pair in [*train.pairs, *train.other_passages]}) == 1:
        raise UserError(f"{train.source} has only one passage, so there is none to tell it from. Add other pairs.")
    has_negatives = not train.is_scored and (options.hard_negatives or any(pair.score <= 0 for pair in train.pairs))
    if options.global_batch.examples_per_update == 1 and not has_negatives:
        raise UserError(
            "An embedder learns by comparing the pairs of an update, which has only one. Raise --batch-size."
        )


class EmbeddingTask(Task):
    """Learns vectors that put a query near its passages, or pairs as near to each other as their scores say."""

    def __init__(
        self, options: Options, pretrained: Pretrained, access: DataAccess, history: History, open_engine: OpenEngine
    ) -> None:
        if not options.uses_own_data:
            raise UserError("An embedder learns from a file of pairs (docs/embedding.md). Pass --data.train-file.")
        self._options = options
        self.reading = Reading.of_run(options, history)
        data = PairData() if lacks_own_data(options, access) else load_pairs(options, self.reading, history)
        self._pair_sets = data.splits
        self.name = data.name
        self.split_record = data.split_record
        train = data.splits.get("train")
        first = next(iter(data.splits.values()), None)
        self._columns = (
            [[pair.query for pair in first.pairs], [pair.passage for pair in first.pairs]] if first else [[], []]
        )
        if first:
            suit_the_language(pretrained, *self._columns)

        embedder = Embedder.of(pretrained, options)
        if options.do_training:
            embedder = recipe.for_training(embedder, options, self._columns[1])
        self._embedder = embedder
        self.initial_weights = embedder.initial_weights
        self.changed_by_export = [parameter.name for parameter in embedder.model.head.parameters.values()]
        self._judges = {split: judge_of(pair_set) for split, pair_set in data.splits.items() if split != "train"}
        self._texts = {split: judging.encoded(judge, embedder) for split, judge in self._judges.items()}
        self._untrained: dict[str, dict[str, float]] = {}
        self.splits = list(self._judges)
        is_scored = bool(first and first.is_scored)
        self.metric_names = list(similarity.METRICS if is_scored else MEASURES)

        widths = recipe.trained_widths(embedder, options)
        self._shorter_widths = judging.shorter_widths(embedder.width, options.dimensions)
        if train:
            _check_training(options, train)
            self._pairs = self._training_pairs(train, history, open_engine if access == "all" else None)
        else:
            no_texts = embedder.encode([], None)
            self._pairs = TrainingPairs(
                no_texts, no_texts, np.zeros((0, 2), int), negatives_per_pair=options.hard_negatives
            )
        size = options.global_batch.examples_per_update
        collator = PairCollator(self._pairs, size)
        self.collator = collator
        self.samplers = [self._pairs] if train else []
        loss = CoSent(size, widths) if is_scored else InBatchNegatives(size, collator.passages_per_update, widths)
        self.loss = UpdateLoss(loss)
        self.workload = self._workload()
        self.token_lengths = self._pairs.passages.examples.full_lengths
        self.resolved_options = {**data.resolved_options, **self._resolved_options()}

    def _training_pairs(self, train: PairSet, history: History, open_engine: OpenEngine | None) -> TrainingPairs:
        embedder = self._embedder
        if train.is_scored:
            first, second = map(embedder.encode, self._columns, similarity.kinds_of(train))
            pairs = np.repeat(np.arange(len(train))[:, None], 2, axis=1)
            _, ranks = np.unique([pair.score for pair in train.pairs], return_inverse=True)  # only their order counts
            return TrainingPairs(first, second, pairs, scores=ranks)
        collection = Collection.of(train)
        return negatives.training_pairs(embedder, collection, self._mined(collection, history, open_engine))

    def _mined(self, collection: Collection, history: History, open_engine: OpenEngine | None) -> np.ndarray:
        """A resumed run takes those that it began with, since another machine could settle a near tie otherwise."""
        count = self._options.hard_negatives
        if not count:
            return np.zeros((len(collection.queries), 0), int)
        if open_engine is None:
            return negatives.placeholders(collection, count)
        embedder = self._embedder
        name = f"negatives_{digest(collection.query_keys.texts, collection.passage_keys, str(count))}"
        mined = history.computed.get(name)
        if mined is None:
            engine = open_engine(embedder.workload, embedder.collator, embedder.initial_weights())
            with contextlib.closing(engine):
                mined = negatives.mine(embedder, collection, count, engine)
        self.split_record = replace(self.split_record, computed={name: mined})
        return mined

    def _workload(self) -> Workload:
        pairs = self._pairs
        workload = self._embedder.workload
        if self._options.do_training:
            workload = replace(workload, most_segments=2 + pairs.negatives_per_pair, couples_examples=True)
        held_out = [texts for both in self._texts.values() for texts in both]
        lengths = np.concatenate([texts.examples.lengths for texts in (pairs.queries, pairs.passages, *held_out)])
        if len(lengths):
            workload = replace(workload, segment_lengths=(int(lengths.min()), int(lengths.max())))
        if len(pairs):
            tokens = np.mean([sum(self.collator.sizes(example)) for example in range(len(pairs))])
            workload = replace(workload, tokens_per_example=float(tokens))
        return workload

    def _resolved_options(self) -> dict[str, Any]:
        options = self._options
        model = self._embedder.model
        resolved = {
            "max_seq_length": self._embedder.max_length,
            "query_prefix": model.prompt(QUERY),
            "document_prefix": model.prompt(DOCUMENT),
        }
        if options.do_training and not (options.num_epochs or options.total_num_train_samples):
            resolved["num_epochs"] = recipe.EPOCHS
        return resolved

    def describe(self) -> None:
        embedder = self._embedder
        pairs = self._pairs
        by_split = {"train": [pairs.queries, pairs.passages]} if len(pairs) else {}
        by_split.update(self._texts)
        nouns = ("first texts", "second texts") if "spearman" in self.metric_names else ("queries", "passages")
        encoded = {
            f"{split} {noun}": texts.examples for split, both in by_split.items() for noun, texts in zip(nouns, both)
        }
        if encoded:
            log_lengths(self.name, encoded, embedder.max_length)
            warn_of_unknown_inputs(embedder.pretrained.tokenizer, self._columns, embedder.pretrained.name)
        log.info(
            "Vectors: %d dimensions, by %s pooling", embedder.width, " and ".join(embedder.model.head.pooling_modes)
        )
        if len(pairs):
            loss = "in-batch negatives" if pairs.scores is None else "CoSENT"
            more = f", and up to {pairs.negatives_per_pair} more for each" if pairs.negatives_per_pair else ""
            log.info("Loss: %s over %s%s", loss, counted(len(pairs), "pair"), more)
        for split in self.splits:
            is_learnt = row_keys(self._pair_sets[split]).is_among(self.split_record.learnt)
            warn_of_shared_count(split, int(is_learnt.sum()), len(is_learnt))

    def fingerprint(self) -> dict[str, str]:
        pairs = self._pairs
        digests = {}
        if len(pairs):
            tokens = [
                part
                for each in (pairs.queries, pairs.passages)
                for part in (each.examples.token_ids, each.examples.segment_starts)
            ]
            lists = repr((pairs.given_negatives, pairs.mined_negatives, [sorted(answers) for answers in pairs.answers]))
            digests["training pairs"] = digest(*tokens, pairs.pairs, pairs.scores, lists)
        if "validation" in self.splits:
            validation = self._pair_sets["validation"]
            rows = [(pair.query, pair.passage, pair.score) for pair in [*validation.pairs, *validation.other_passages]]
            digests["validation pairs"] = digest(ascii(rows))
        return digests

    def evaluate(self, split: str, engine: Engine) -> Evaluation:
        return judging.evaluate(self._judges[split], self._embedder, self._texts[split], engine, self._shorter_widths)

    def scorer(self, split: str) -> Scorer:
        return self._judges[split].scorer(self.split_record.learnt)

    def input_texts(self, split: str) -> Sequence[Sequence[str]]:
        return [[text for pair in self._pair_sets[split].pairs for text in (pair.query, pair.passage)]]

    def after_training(
        self, engine: Engine, validation: Evaluation | None, on_host: HostEngine
    ) -> tuple[Evaluation | None, Findings]:
        """Scores the starting model, which reads no more of a text than it does when it is used as it is."""
        advice = _ADVICE if "spearman" in self.metric_names else _SEARCH_ADVICE
        if not (self._options.do_training and self.splits):
            return validation, Findings(advice=advice)
        embedder = self._embedder
        untrained = replace(
            embedder, max_length=min(embedder.max_length, embedder.model.max_length or embedder.max_length)
        )
        with with_starting_weights(engine, embedder.initial_weights()):
            for split, judge in self._judges.items():
                self._untrained[split] = judging.evaluate(
                    judge, untrained, judging.encoded(judge, untrained), engine
                ).metrics
        return validation, Findings(recorded={"untrained": self._untrained}, advice=advice)

    def analyse(self, split: str, evaluation: Evaluation) -> ErrorAnalysis:
        judge = self._judges[split]
        baselines = {UNTRAINED: self._untrained[split]} if split in self._untrained else {}
        analysis = ErrorAnalysis({**baselines, **judge.baselines(evaluation.outputs)})
        analysis.tables = [judging.dimensions_table(evaluation), judge.worst_rows(evaluation.outputs)]
        return analysis

    def write_predictions(self, split: str, evaluation: Evaluation, run_folder: Path) -> None:
        with whole_file(run_folder / "predictions" / f"{split}.csv") as stream:
            write_rows(stream, self._judges[split].predictions(evaluation.outputs))

    def export(self, folder: Path, tensors: Tensors) -> None:
        embedder = self._embedder
        model = embedder.model
        prompts = {**model.prompts, QUERY: model.prompt(QUERY), DOCUMENT: model.prompt(DOCUMENT)}
        settings = {"task": "embedding", "dimensions": self._options.dimensions}
        settings.update((self.reading or Reading()).as_settings())
        saved = replace(model, prompts=prompts, max_length=embedder.max_length)
        embedder.pretrained.export_with_modules(folder, tensors, saved, settings)
