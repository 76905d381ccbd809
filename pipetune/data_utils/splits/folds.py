"""Divides the training rows into folds, and makes one of them a run's test split."""

from __future__ import annotations

import logging
from collections import defaultdict
from operator import attrgetter
from typing import Hashable, Sequence

import numpy as np

from pipetune.data_utils.history import History
from pipetune.data_utils.row_keys import RowKeys, all_keys, hashed
from pipetune.data_utils.schemas.rows import LabelSpace, Split
from pipetune.data_utils.splits.holdout import split_seed, strata_of
from pipetune.options.training import Options
from pipetune.utilities.errors import UserError
from pipetune.utilities.wording import counted, listed

log = logging.getLogger(__name__)


def _keys_of_format_1(split: Split) -> RowKeys:
    """A stored run of format 1 keeps its folds, for which only the case and the length of spaces did not count."""
    if split.tokens is not None:
        return split.keys
    rows = zip(*split.texts[: split.input_columns])
    return RowKeys.of(hashed(ascii([text.casefold().split() for text in texts]).encode() for texts in rows))


def assign_folds(inputs: Sequence[Hashable], strata: Sequence[Hashable], count: int, seed: int) -> np.ndarray:
    """int [rows], from 1. Rows with equal `inputs` go together, to the fold that has least of their stratum.

    scikit-learn's StratifiedGroupKFold does the like, but its folds change between its versions, and a run must repeat.
    """
    rows_by_input = defaultdict(list)
    for row in np.random.RandomState(seed).permutation(len(inputs)).tolist():
        rows_by_input[inputs[row]].append(row)
    groups_by_stratum = defaultdict(list)
    for rows in rows_by_input.values():
        groups_by_stratum[strata[rows[0]]].append(rows)
    # The largest first, so that single rows can even out the sizes, one stratum after another.
    groups = sorted((rows for alike in groups_by_stratum.values() for rows in alike), key=len, reverse=True)

    folds, sizes = np.zeros(len(inputs), np.int64), [0] * count
    sizes_by_stratum: dict[Hashable, list[int]] = defaultdict(lambda: [0] * count)
    for rows in groups:
        _, _, emptiest = min(zip(sizes_by_stratum[strata[rows[0]]], sizes, range(count)))
        for row in rows:
            folds[row] = emptiest + 1
            sizes[emptiest] += 1
            sizes_by_stratum[strata[row]][emptiest] += 1
    return folds


def _check_numbers(options: Options, source: str, different_texts: int) -> None:
    unit = "different group" if options.data.group_column else "different text"
    folds, fold = options.folds or 0, options.fold or 0
    if not folds:
        raise UserError(f"fold is {fold}, but folds is not set. Add --folds with their number, or leave --fold out.")
    if fold > folds:
        raise UserError(f"fold is {fold}, but there are only {folds} folds. Set --fold to one of 1 to {folds}.")
    if folds > different_texts:
        fix = f"Lower --folds to {different_texts} or less" if different_texts > 1 else "Add rows"
        raise UserError(
            f"folds is {folds}, but {source} has only {counted(different_texts, unit)}, and each fold "
            f"needs one of its own. {fix}."
        )


def _warn_of_rare_labels(labels: LabelSpace, targets: np.ndarray, count: int) -> None:
    if labels.problem == "regression":
        return
    rows = targets.sum(axis=0) if labels.problem == "multi_label" else np.bincount(targets)
    rare = [name for name, size in zip(labels.names, rows) if 0 < size < count]
    if rare:
        message = "These labels have fewer rows than the %d folds, so some folds are scored without them: %s."
        log.warning(message, count, listed(rare))


def _check_later_phases(phases: Sequence[Split], folds: np.ndarray) -> None:
    train, *later_phases = phases
    for number in np.unique(folds).tolist() if later_phases else ():
        held_keys = all_keys([train.keys.take(np.flatnonzero(folds == number))])
        for phase in later_phases:
            if phase.keys.is_among(held_keys).all():
                raise UserError(f"{phase.source}: all its texts are held out in fold {number}. Add rows to this phase.")


def hold_out_fold(
    options: Options, labels: LabelSpace, phases: list[Split], held_out: dict[str, Split], history: History
) -> np.ndarray | None:
    """The fold of each row of the first phase, or None in a run without folds.

    The rows of `options.fold` become the only test split, and their texts and groups leave all the other splits.
    """
    if not (options.do_training and (options.folds or options.fold)):
        return None
    train = phases[0]
    count = options.folds or 0
    assert train.targets is not None
    keys_of = _keys_of_format_1 if history.is_format_1 else attrgetter("keys")
    groups = keys_of(train).group_numbers()
    _check_numbers(options, train.source, int(groups.max()) + 1)
    has_target_texts = train.input_columns is not None
    strata = train.texts[-1] if has_target_texts else strata_of(train.targets, labels, len(train) // count).tolist()
    folds = assign_folds(groups.tolist(), strata, count, split_seed(options))
    _check_later_phases(phases, folds)
    if not options.fold:
        _warn_of_rare_labels(labels, train.targets, count)
        return folds

    test = train.take(np.flatnonzero(folds == options.fold))
    held_keys = all_keys([keys_of(test)])

    def outside_the_fold(split: Split) -> Split:
        return split.take(np.flatnonzero(~keys_of(split).is_among(held_keys)))

    phases[:] = map(outside_the_fold, phases)
    validation = {name: outside_the_fold(split) for name, split in held_out.items() if not name.startswith("test")}
    held_out.clear()
    held_out.update({name: split for name, split in validation.items() if len(split)})
    held_out["test"] = test
    return folds
