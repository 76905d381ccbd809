"""Which rows choose the threshold of `data.other_class`, once training is over."""

from __future__ import annotations

import logging
from typing import Callable, NamedTuple

import numpy as np

from pipetune.data_utils.schemas.rows import Split
from pipetune.data_utils.splits.dataset import Dataset
from pipetune.tasks.classification import other_class
from pipetune.tasks.classification.head import MOST_PROBED_ROWS
from pipetune.tasks.classification.other_class import OtherOutput
from pipetune.tasks.classification.probe import Head
from pipetune.utilities.errors import UserError
from pipetune.utilities.wording import counted

log = logging.getLogger(__name__)

_ROWS_FOR_THE_MEANS = 1000  # of the training rows, or three of each class if that is more


class Rejection(NamedTuple):
    """The fitted output, and what it needs to be applied to the validation rows' logits."""

    output: OtherOutput
    validation_features: np.ndarray | None
    is_fitted_on_validation: bool


def _rows_inside(dataset: Dataset) -> int:
    """Counts the validation rows that are in one of the classes."""
    validation = dataset.held_out.get("validation")
    return int(np.sum(validation.targets != other_class.index_of(dataset.labels))) if validation else 0


def check(dataset: Dataset) -> None:
    """Says before training if there are too few rows for a good threshold, or none."""
    name = dataset.labels.other
    count = _rows_inside(dataset)
    more = "Label more rows, raise --data.validation-fraction or add --data.validation-file"
    if count >= other_class.ENOUGH_ROWS:
        return
    if count >= other_class.FEWEST_ROWS:
        log.warning("The threshold of '%s' will be rough, with %s to fit it on. %s", name, counted(count, "row"), more)
    elif dataset.unlabelled and len(dataset.unlabelled.rows) >= other_class.FEWEST_ROWS:
        finding = "is fitted on the unlabelled rows, as if all were inside the classes, and may reject too few"
        log.warning("With too few validation rows, the threshold of '%s' %s. %s", name, finding, more)
    else:
        raise UserError(
            f"data.other_class needs at least {other_class.FEWEST_ROWS} held-out rows to fit its threshold on, and "
            f"this run has {count}. {more}; or add --data.unlabelled-file."
        )


def fit(
    dataset: Dataset, trained: Split, head: Head, features_of: Callable[[Split], np.ndarray], answer_rate: float
) -> Rejection:
    """`trained` are rows that the model has learnt, and `features_of` gives what its `head` reads of some rows."""
    assert trained.targets is not None
    labels = dataset.labels
    index = other_class.index_of(labels)
    count = max(_ROWS_FOR_THE_MEANS, 3 * len(labels.names))
    shuffled = np.random.RandomState(0).permutation(len(trained))
    sample = trained.take(shuffled[trained.targets[shuffled] != index][:count])
    assert sample.targets is not None
    examples = int((trained.targets == index).sum())
    output = OtherOutput.of(index, head, features_of(sample), sample.targets, examples, answer_rate)

    validation = dataset.held_out.get("validation")
    held_out = features_of(validation) if validation else None
    if validation and held_out is not None and _rows_inside(dataset) >= other_class.FEWEST_ROWS:
        is_other = np.asarray(validation.targets == index)
        return Rejection(output.fitted(head.logits(held_out), held_out, is_other), held_out, True)
    assert dataset.unlabelled
    pool = dataset.unlabelled.rows
    features = features_of(pool.take(np.arange(len(pool))[-MOST_PROBED_ROWS:]))  # the first ones may be trained on
    return Rejection(output.fitted(head.logits(features), features, np.zeros(len(features), bool)), held_out, False)
