"""Which rows are kept out of training, so that a validation score is one on rows never trained on."""

from __future__ import annotations

import logging
from typing import Callable

import numpy as np

from pipetune.data_utils.history import NO_HISTORY, History
from pipetune.data_utils.row_keys import RowKeys, all_keys, hashed
from pipetune.data_utils.schemas.rows import LabelSpace, Split
from pipetune.options.training import Options
from pipetune.utilities.errors import UserError
from pipetune.utilities.wording import counted

log = logging.getLogger(__name__)

_REGRESSION_STRATA = 10
_EARLIER_MODEL = "The starting model or teacher"

# (whether each row may be held out, about how many to hold out) -> whether each row is held out
DrawRows = Callable[[np.ndarray, float], np.ndarray]


def split_seed(options: Options) -> int:
    return options.seed if options.data.split_seed is None else options.data.split_seed


def strata_of(targets: np.ndarray, labels: LabelSpace, held_count: int) -> np.ndarray:
    """int [rows]: the class, the rarest of a row's labels, or the range that its regression target lies in."""
    if labels.problem == "single_label":
        return targets
    if labels.problem == "regression":
        ranks = np.argsort(np.argsort(targets.astype(np.float32), kind="stable"), kind="stable")
        return ranks * min(_REGRESSION_STRATA, held_count) // len(targets)
    rarest_first = np.argsort(targets.sum(axis=0), kind="stable")
    applies = (targets > 0)[:, rarest_first]
    return np.where(applies.any(axis=1), applies.argmax(axis=1), len(rarest_first))


def _rarest_stratum_of_groups(strata: np.ndarray, groups: np.ndarray) -> np.ndarray:
    """Returns the rarest stratum among each group's rows."""
    rarest_first = np.argsort(np.bincount(strata)[strata], kind="stable")
    _, positions = np.unique(groups[rarest_first], return_index=True)
    return strata[rarest_first[positions]]


def _must_stay(targets: np.ndarray, labels: LabelSpace, strata: np.ndarray, groups: np.ndarray) -> np.ndarray:
    """bool [groups]: the largest group that has each stratum or label, so that training loses none of them."""
    smallest_first = np.argsort(np.bincount(groups), kind="stable")
    ranks = np.argsort(smallest_first)[groups]
    highest_ranks = np.zeros(strata.max() + 1, np.int64)
    np.maximum.at(highest_ranks, strata, ranks)
    must_stay = np.zeros(len(smallest_first), bool)
    must_stay[smallest_first[highest_ranks[np.unique(strata)]]] = True
    if labels.problem == "multi_label":
        for applies in (targets > 0).T:
            if applies.any():
                must_stay[smallest_first[ranks[applies].max()]] = True
    return must_stay


def _stratified_rows(
    split: Split, labels: LabelSpace, groups: np.ndarray, seed: int, is_eligible: np.ndarray, wanted: float
) -> np.ndarray:
    """bool [rows], true for about `wanted` rows in whole groups, with each class in proportion."""
    assert split.targets is not None
    count = max(round(wanted), 1)
    # From here on the groups are numbered in a random order, and the rows are sorted by group.
    random_numbers = np.argsort(np.random.RandomState(seed).permutation(groups.max() + 1))
    shuffled = np.argsort(random_numbers[groups], kind="stable")
    groups = random_numbers[groups[shuffled]]
    targets = split.targets[shuffled]
    row_strata = strata_of(targets, labels, count)
    is_barred = _must_stay(targets, labels, row_strata, groups)
    is_barred[groups[~is_eligible[shuffled]]] = True

    strata = _rarest_stratum_of_groups(row_strata, groups)
    sizes = np.bincount(strata)
    ranks = np.empty(len(strata), np.int64)
    ranks[np.argsort(strata, kind="stable")] = np.arange(len(strata)) - np.repeat(np.cumsum(sizes) - sizes, sizes)
    # Taking groups in this order keeps every stratum as near to its share as whole groups allow.
    order = np.argsort((ranks + 0.5) / sizes[strata], kind="stable")
    held = np.zeros(len(split), bool)
    held[shuffled] = whole_groups(order[~is_barred[order]], groups, count)
    return held


def whole_groups(order: np.ndarray, groups: np.ndarray, wanted: float) -> np.ndarray:
    """bool [rows]: takes groups in this order, passing over any that would lead further from `wanted` rows.

    If all are too large for that it takes the smallest, unless that has most of the rows.
    """
    sizes = np.bincount(groups).tolist()
    taken = []
    rows = 0
    for group in order.tolist():
        if rows + sizes[group] / 2 <= wanted:
            taken.append(group)
            rows += sizes[group]
        elif rows >= wanted:
            break
    if not taken and len(order):
        smallest = min(order.tolist(), key=sizes.__getitem__)
        if 2 * sizes[smallest] <= len(groups):
            taken.append(smallest)
    return np.isin(groups, taken)


def _stored_rows(keys: RowKeys, history: History) -> np.ndarray | None:
    """bool [rows]: those that a resumed run held out, unless the file has changed so that they would part a group."""
    if history.validation_rows is None:
        return None
    held = np.isin(np.arange(len(keys.texts)), history.validation_rows)
    parts_a_group = not history.is_format_1 and np.isin(keys.groups[held], keys.groups[~held]).any()
    return None if parts_a_group or held.all() else held


def validation_rows(keys: RowKeys, source: str, fraction: float, history: History, draw: DrawRows) -> np.ndarray:
    """Returns the numbers of the training rows to hold out, and logs the choice."""
    count = len(keys.texts)
    is_new = ~keys.is_among(history.learnt)
    stored = _stored_rows(keys, history)
    if stored is not None:
        held = stored
    elif not fraction:
        held = np.zeros(count, bool)
    else:
        held = draw(np.ones(count, bool), fraction * count)
        if not is_new[held].all():
            held = draw(is_new, min(fraction * count, is_new.sum() / 2))  # half of the new rows are still learnt
    if not is_new.all():
        log.info("%s has learnt %s of %s, so none of those is validated on.", _EARLIER_MODEL, *_of(~is_new, source))
    if held.any():
        log.info("Validating on %s of %s (--data.validation-fraction, --data.validation-file).", *_of(held, source))
    elif fraction:
        lack = "different texts or groups" if is_new.all() else "rows that are new to the starting model or teacher"
        log.warning("%s has too few %s to hold any out, so there is no validation.", source, lack)
    return np.flatnonzero(held)


def without_common_texts(keys: RowKeys, held_rows: np.ndarray, history: History) -> np.ndarray:
    """Returns the held-out rows to validate on: not those whose text is so common that other groups train on it."""
    if history.is_format_1 or keys.groups is keys.texts:  # without a group column, equal texts are one group
        return held_rows
    is_trained = np.isin(keys.texts[held_rows], np.delete(keys.texts, held_rows))
    if not is_trained.any():
        return held_rows
    log.info("%s of those have a text that other groups have too, and are left out.", f"{is_trained.sum():,}")
    return held_rows[~is_trained]


def _of(chosen: np.ndarray, source: str) -> tuple[str, str]:
    return f"{chosen.sum():,}", f"the {counted(len(chosen), 'row')} of {source}"


def new_rows(keys: RowKeys, source: str, history: History) -> np.ndarray:
    """Returns the numbers of a validation file's rows that the starting model has not learnt, or all if none is new."""
    is_learnt = keys.is_among(history.learnt)
    if is_learnt.all() or not is_learnt.any():
        return np.arange(len(is_learnt))
    log.info("%s has learnt %s of %s, so only the others are validated on.", _EARLIER_MODEL, *_of(is_learnt, source))
    return np.flatnonzero(~is_learnt)


class _HoldOut:
    """Divides the rows of one run."""

    def __init__(self, options: Options, labels: LabelSpace, history: History) -> None:
        self._labels = labels
        self._history = history
        self._fraction = options.data.validation_fraction
        self._seed = split_seed(options)

    def _draw(self, split: Split) -> DrawRows:
        groups = np.arange(len(split)) if self._history.is_format_1 else split.keys.group_numbers()
        return lambda is_eligible, wanted: _stratified_rows(
            split, self._labels, groups, self._seed, is_eligible, wanted
        )

    def _is_among(self, split: Split, others: list[Split]) -> np.ndarray:
        if self._history.is_format_1 and split.tokens is None:
            return np.isin(_exact_keys(split), np.concatenate(list(map(_exact_keys, others))))
        return split.keys.is_among(all_keys(other.keys for other in others))

    def validation_rows(self, train: Split) -> np.ndarray:
        return validation_rows(train.keys, train.source, self._fraction, self._history, self._draw(train))

    def separate_from_phases(self, validation: Split, later_phases: list[Split]) -> tuple[Split | None, list[Split]]:
        """Returns the validation rows and the later phases, without a text or a group in common."""
        trained = self._is_among(validation, later_phases)
        if not trained.any():
            return validation, later_phases
        overlap = f"A later phase trains on {trained.sum():,} of the {len(validation):,} rows of {validation.source}"
        held = ~trained
        if held.any() and held.sum() >= self._fraction * len(validation):
            log.info("%s, so only the other %s are validated on.", overlap, f"{held.sum():,}")
            return validation.take(np.flatnonzero(held)), later_phases
        if self._fraction:
            held = self._draw(validation)(np.ones(len(validation), bool), self._fraction * len(validation))
        if not held.any():
            log.warning("%s, so there is no validation; --data.validation-fraction holds some out.", overlap)
            return None, later_phases
        validation = validation.take(np.flatnonzero(held))
        phases = [phase.take(np.flatnonzero(~self._is_among(phase, [validation]))) for phase in later_phases]
        for phase in phases:
            if not len(phase):
                raise UserError(f"{phase.source}: all its texts are held out for validation. Add rows to this phase.")
        log.info("%s, so %s are held out of it and validated on alone.", overlap, f"{len(validation):,}")
        return validation, phases


def _exact_keys(split: Split) -> np.ndarray:
    return hashed(ascii(texts).encode() for texts in zip(*split.texts))


def hold_out(
    options: Options, labels: LabelSpace, phases: list[Split], held_out: dict[str, Split], history: History = NO_HISTORY
) -> np.ndarray | None:
    """Moves rows between `phases` and `held_out` until no later phase trains on a validation row.

    Returns the numbers of the first phase's rows that were split off for validation, unless a file was given for that.
    """
    holder = _HoldOut(options, labels, history)
    split_off = None
    given = [name for name in held_out if name.startswith("validation")]
    for name in given if options.do_training else ():
        held_out[name] = held_out[name].take(new_rows(held_out[name].keys, held_out[name].source, history))
    if phases and options.do_validation and "validation" not in held_out:
        train = phases[0]
        split_off = holder.validation_rows(train)
        validated = without_common_texts(train.keys, split_off, history)
        if len(validated):
            held_out["validation"] = train.take(validated)
            phases[0] = train.take(np.delete(np.arange(len(train)), split_off))
    for name in [name for name in held_out if name.startswith("validation") and len(phases) > 1]:
        validation, phases[1:] = holder.separate_from_phases(held_out.pop(name), phases[1:])
        if validation:
            held_out[name] = validation
    return split_off
