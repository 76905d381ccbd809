"""A run's data set, from GLUE or the user's files, matched to the model that it starts from."""

from __future__ import annotations

import logging
from dataclasses import replace

import numpy as np

from pipetune.data_utils.history import History
from pipetune.data_utils.schemas.rows import LabelSpace
from pipetune.data_utils.splits import glue
from pipetune.data_utils.splits.dataset import Dataset
from pipetune.data_utils.splits.declared_classes import Declared
from pipetune.data_utils.splits.loading import load_dataset
from pipetune.model.pretrained import Pretrained
from pipetune.options.training import Options
from pipetune.tasks import checks
from pipetune.tasks.classification import labels as labelling
from pipetune.tasks.classification.classifier import Classifier
from pipetune.tasks.task import DataAccess
from pipetune.utilities.model_source import SETTINGS_KEY

log = logging.getLogger(__name__)


def _read(
    options: Options, access: DataAccess, pretrained: Pretrained, history: History, declared: Declared | None
) -> Dataset:
    model_labels = labelling.labels_of_model(pretrained.head_config, options.data.problem)
    if not options.uses_own_data:
        wanted = {"train": options.do_training, "validation": options.do_validation, "test": options.do_test}
        is_here = options.generated_dataset or glue.task_folder(glue.TASKS[options.glue_task], options.dataset_dir)
        kinds = [kind for kind, on in wanted.items() if on and (access == "all" or (access != "shapes" and is_here))]
        dataset = glue.load_glue(options.glue_task, options.dataset_dir, kinds, generated=options.generated_dataset)
        return labelling.in_order_of(model_labels, dataset)
    if checks.lacks_own_data(options, access):
        log.warning("The data is not on this machine, so the head is taken to have two classes")
        return Dataset("data", LabelSpace("single_label", ("0", "1")), [], {})
    known = None if model_labels is None or labelling.is_unnamed(model_labels) else model_labels
    begun_labels = labelling.labels_of_model(pretrained.resumed_config)
    dataset = load_dataset(options, begun_labels or known, history, declared=declared)
    if pretrained.resumed_config or not dataset.phases:  # which keep the F1 that they had
        return dataset
    targets = np.concatenate([phase.targets for phase in dataset.phases])
    return replace(dataset, labels=labelling.with_rare_class(dataset.labels, targets))


def load_for_model(
    options: Options, access: DataAccess, pretrained: Pretrained, history: History, declared: Declared | None = None
) -> Dataset:
    """If the text is not English and the model was left to us, `pretrained` becomes a multilingual one."""
    dataset = _read(options, access, pretrained, history, declared)
    learnt = [*dataset.phases[:1], *([dataset.unlabelled.rows] if dataset.unlabelled else [])]
    if options.uses_own_data and learnt and learnt[0].texts:
        checks.suit_the_language(pretrained, *max(learnt, key=len).texts)
    if options.data.positive_class and not checks.lacks_own_data(options, access):
        return replace(dataset, labels=labelling.with_positive(dataset.labels, options.data.positive_class))
    return dataset


def classifier_for(options: Options, pretrained: Pretrained, dataset: Dataset) -> Classifier:
    """The user's own texts are read whole, unless a lower `max_seq_length` asks for them to be cut."""
    config = pretrained.encoder_config()
    # A saved model that is only scored reads as it does in `evaluate`.
    saved = {} if options.do_training else pretrained.head_config.get(SETTINGS_KEY) or {}
    wanted_length = options.max_seq_length or saved.get("max_seq_length")
    max_length = checks.sequence_limit(wanted_length, config, pretrained.name)
    reads_whole = options.do_training and options.uses_own_data and max_length == config.max_length
    long_texts = options.long_texts or saved.get("long_texts") or ("windows" if reads_whole else "head")
    max_windows = options.max_windows or saved.get("max_windows")
    pooling = options.pooling or pretrained.usual_pooling
    # Without the data, a run that asks for windows compiles for them.
    groups_windows = options.do_training and options.long_texts == "windows"
    return Classifier(pretrained, config, dataset.labels, max_length, long_texts, pooling, max_windows, groups_windows)
