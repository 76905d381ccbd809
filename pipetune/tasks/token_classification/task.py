"""Fine-tuning an encoder to tag words."""

from __future__ import annotations

import logging
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Sequence

import numpy as np

from pipetune.backends.engine import WEIGHTS, Engine
from pipetune.data_utils.batching.order import ShuffleSampler
from pipetune.data_utils.history import History
from pipetune.data_utils.row_keys import RowKeys, text_keys
from pipetune.data_utils.schemas.tagging import Document
from pipetune.data_utils.schemas.tally import Tally
from pipetune.data_utils.splits.span_files import read_documents, with_merged_types
from pipetune.data_utils.splits.spans import Splits, load_splits
from pipetune.data_utils.tokens.examples import Examples
from pipetune.model.blocks import model_width
from pipetune.model.pretrained import Pretrained
from pipetune.model.weights import InitialWeights, Tensors
from pipetune.options.training import Options
from pipetune.tasks import checks, small_sets
from pipetune.tasks.scorer import ScoredRows
from pipetune.tasks.task import DataAccess, Evaluation, HostEngine, Task
from pipetune.tasks.token_classification import analysis, metrics, outputs
from pipetune.tasks.token_classification.collator import TaggingCollator, tagging_loss
from pipetune.tasks.token_classification.scorer import TaggingScorer
from pipetune.tasks.token_classification.tag_set import TagSet
from pipetune.tasks.token_classification.tagger import PURPOSE, USUAL_LENGTH, Tagger, Text, type_counts
from pipetune.tasks.token_classification.type_names import check_type_names, warn_of_unknown_types
from pipetune.tasks.windowed import WindowedEncoder
from pipetune.utilities.analysis import ErrorAnalysis
from pipetune.utilities.errors import UserError
from pipetune.utilities.wording import counted
from pipetune.utilities.writing import whole_file

log = logging.getLogger(__name__)

_PLACEHOLDER = TagSet(("O", "B-entity", "I-entity"))


def _texts(documents: Sequence[Document]) -> list[str]:
    return [document.text for document in documents]


def _keys(documents: Sequence[Document]) -> RowKeys:
    return RowKeys.of(text_keys(_texts(documents)), [document.group or "" for document in documents])


def _read(options: Options, access: DataAccess, history: History) -> Splits[Document]:
    if not options.uses_own_data:
        raise UserError("token_classification needs your texts. Pass --data.train-file (docs/token_classification.md).")
    if checks.lacks_own_data(options, access):
        log.warning("The data is not on this machine, so the head is taken to have one type of entity")
        return Splits()
    splits = load_splits(options, read_documents, _keys, _texts, history)
    return replace(splits, train=with_merged_types(splits.train, splits.reading))


def _choose_tags(options: Options, pretrained: Pretrained, train: list[Document]) -> tuple[TagSet, bool]:
    """The tags, and whether they are those of the pretrained model's head."""
    model_tags = TagSet.of_model(pretrained.head_config) if pretrained.has_head_for(PURPOSE) else None
    if not train:
        if model_tags is None and not options.do_training:
            raise UserError(f"{pretrained.name} has no head for tags. Train it, or give --model a fine-tuned tagger.")
        return model_tags or _PLACEHOLDER, model_tags is not None
    wanted = TagSet.of_documents(train)
    if len(wanted.names) < 2:
        raise UserError(
            f"{', '.join(options.data.train_file) or 'The data'} has no entity to learn, or one tag for every word. "
            "Check the labels, or name their column with --data.label-column."
        )
    return (model_tags, True) if model_tags and model_tags.can_learn(wanted) else (wanted, False)


def _labelled_rows(texts: Sequence[Text]) -> list[int]:
    """Returns the numbers of the texts to score. A text without words needs no label."""
    if not any(text.document.is_labelled for text in texts):
        return []
    return [row for row, text in enumerate(texts) if text.document.is_labelled or not len(text.words)]


class TaggingTask(Task):
    """Entities, or a tag for every word, from tagged words or from spans of characters."""

    def __init__(self, options: Options, pretrained: Pretrained, access: DataAccess, history: History) -> None:
        WindowedEncoder.of(pretrained, options, USUAL_LENGTH, with_question=False)  # mistakes here come before the data
        self._data = data = _read(options, access, history)
        self.split_record = data.record
        self.reading = data.reading
        checks.suit_the_language(pretrained, [document.text for document in data.train])
        encoder = WindowedEncoder.of(pretrained, options, USUAL_LENGTH, with_question=False)
        tags, keeps_head = _choose_tags(options, pretrained, data.train)
        self._tagger, self._tally = Tagger(encoder, tags), Tally()
        self._encoded = {name: self._tagger.encode(rows, self._tally) for name, rows in data.by_name.items()}
        train = self._encoded.get("train")

        self.name, self.splits, self.metric_names = data.name, list(data.held_out), metrics.NAMES
        self.workload = encoder.workload(self._tagger.blocks, [each.windows for each in self._encoded.values()])
        self.initial_weights = partial(encoder.initial_weights, self._tagger.blocks, keeps_head=keeps_head)
        self.loss, self.collator = tagging_loss, TaggingCollator(Examples.concatenate([]))
        self.samplers, self.token_lengths = [], np.zeros(0, np.int64)
        if train:
            self.collator = TaggingCollator(train.windows.examples, self._tagger.targets(train))
            self.samplers = [ShuffleSampler(np.arange(len(train.windows.examples)))]
            self.token_lengths = np.array(list(map(len, train.windows.tokens)))
        self.resolved_options = {**encoder.settings, **({"data.hub_dataset": data.hub_name} if data.hub_name else {})}
        self._starts_from_priors = False
        if train:
            self._choose_recipe(options, len(train.windows.examples), keeps_head=keeps_head)
        if not options.resume:  # its files were accepted when it began, and it cannot change them
            self._check_type_names()

    def _check_type_names(self) -> None:
        for name in self._data.held_out:
            if name in self._data.sources:
                check_type_names(self._tagger.tags, type_counts(self._encoded[name].texts), self._data.sources[name])

    def _choose_recipe(self, options: Options, windows: int, *, keeps_head: bool) -> None:
        if options.head_start == "probe":
            raise UserError("--head-start probe is for classifiers. For tags, use priors or random.")
        needs_own_recipe = small_sets.is_small(windows) and not keeps_head
        if needs_own_recipe:
            width = model_width(self.workload.blocks)
            self.resolved_options.update(small_sets.small_set_options(options, windows, width))
        head_start = options.head_start or ("priors" if needs_own_recipe else "random")
        self.resolved_options["head_start"] = head_start
        self._starts_from_priors = head_start == "priors"
        if "validation" in self._encoded:
            entities = sum(type_counts(self._encoded["validation"].texts).values())
            self.why_last_weights = small_sets.why_last_weights(windows, entities, "entity", "entities")

    def before_training(self, engine: Engine, start: InitialWeights, on_host: HostEngine) -> None:
        """Starts a new head from the tags' priors, or early updates would bend the encoder to the commonest tag."""
        bias = self.workload.blocks[-1].parameters["output_bias"]
        if self._starts_from_priors and bias.name in start.new:
            log.info("The head starts from how common each tag is")
            engine.assign(WEIGHTS, [(bias.name, self._tagger.prior_bias(self._encoded["train"]))])

    def describe(self) -> None:
        if not self._encoded:
            return
        data, tags = self._data, self._tagger.tags
        windows = {name: each.windows for name, each in self._encoded.items()}
        self._tagger.encoder.describe(self.name, windows, [document.text for document in data.train])
        if data.train:
            counts = type_counts(self._encoded["train"].texts)
            kinds = counted(len(counts), *(("tag",) if tags.per_word else ("type of entity", "types of entity")))
            shown = ", ".join(f"{name} {count:,}" for name, count in counts.most_common(12))
            log.info("%s%s: %s", kinds, ", one for every word" if tags.per_word else "", shown)
        self._tally.report()
        trained = {document.text for document in data.train}
        for name, documents in data.held_out.items():
            warn_of_unknown_types(tags, type_counts(self._encoded[name].texts), name)
            shared = sum(document.text in trained for document in documents)
            checks.warn_of_shared_count(name, shared, len(documents))

    def fingerprint(self) -> dict[str, str]:
        digests = {
            f"{name} rows": checks.digest(
                each.windows.examples.token_ids, ascii([text.entities for text in each.texts])
            )
            for name, each in self._encoded.items()
            if not name.startswith("test")
        }
        return {"tag names": checks.digest(ascii(self._tagger.tags.names)), **digests}

    def evaluate(self, split: str, engine: Engine) -> Evaluation:
        encoded = self._encoded[split]
        predictions = self._tagger.decode(encoded, self._tagger.logits(encoded, engine))
        rows = _labelled_rows(encoded.texts)
        if not rows:
            return Evaluation(len(predictions), {}, predictions)
        texts = [encoded.texts[row] for row in rows]
        compared = analysis.comparison(texts, [predictions[row].entities for row in rows])
        return Evaluation(len(rows), compared.score(), predictions, compared.details(), compared.counts_by_row())

    def scorer(self, split: str) -> TaggingScorer:
        all_texts = self._encoded[split].texts
        texts = [all_texts[row] for row in _labelled_rows(all_texts)]
        documents = [text.document for text in texts]
        contents = [(document.text, document.tags, document.spans) for document in documents]
        rows = ScoredRows.of(contents, _keys(documents), self.split_record.learnt)
        return TaggingScorer(rows, texts, per_word=self._tagger.tags.per_word)

    def input_texts(self, split: str) -> list[list[str]]:
        return [_texts(self._data.held_out[split])]

    def analyse(self, split: str, evaluation: Evaluation) -> ErrorAnalysis:
        texts = self._encoded[split].texts
        rows = _labelled_rows(texts) or range(len(texts))
        return analysis.analyse(
            [texts[row] for row in rows],
            [evaluation.outputs[row] for row in rows],
            self._encoded["train"].texts if self._data.train else [],
            per_word=self._tagger.tags.per_word,
            is_scored=bool(evaluation.metrics),
        )

    def write_predictions(self, split: str, evaluation: Evaluation, run_folder: Path) -> None:
        for suffix in (".csv", ".jsonl"):
            with whole_file(run_folder / "predictions" / f"{split}{suffix}") as stream:
                outputs.write(stream, outputs.prediction_rows(self._encoded[split].texts, evaluation.outputs), suffix)

    def export(self, folder: Path, tensors: Tensors) -> None:
        tags = self._tagger.tags
        settings = {"task": "token_classification", "per_word": tags.per_word, **self._data.reading.as_settings()}
        self._tagger.encoder.export(folder, tensors, PURPOSE, tags.names, settings)
