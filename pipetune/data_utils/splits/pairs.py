"""The pairs of a run's splits. Validation rows are held out by passage, so that none has been trained on."""

from __future__ import annotations

import logging
from dataclasses import dataclass, field, replace
from itertools import groupby
from typing import Any, Iterator, Sequence

import numpy as np

from pipetune.data_utils.history import History, SplitRecord
from pipetune.data_utils.row_keys import RowKeys, group_numbers, text_keys
from pipetune.data_utils.schemas.pairs import PAIRS, Pair, PairSet, bind_pairs, names_a_search
from pipetune.data_utils.schemas.schema import Request
from pipetune.data_utils.schemas.tally import Tally
from pipetune.data_utils.sniffing.reading import Reading
from pipetune.data_utils.splits.files import dataset_name, files_by_split
from pipetune.data_utils.splits.holdout import split_seed, validation_rows, whole_groups
from pipetune.options.training import Options
from pipetune.utilities.errors import UserError
from pipetune.utilities.wording import counted, quoted

log = logging.getLogger(__name__)

_LARGEST_GROUP_SHARE = 0.5  # if so many pairs are tied through their texts, passages cannot be held out


@dataclass(frozen=True)
class PairData:
    """A run's pairs. It has no splits if its files were not read."""

    name: str = "pairs"
    splits: dict[str, PairSet] = field(default_factory=dict)  # train, validation and test
    split_record: SplitRecord = field(default_factory=SplitRecord)
    resolved_options: dict[str, Any] = field(default_factory=dict)


def _pair_keys(pairs: Sequence[Pair]) -> np.ndarray:
    return text_keys([pair.query for pair in pairs], [pair.passage for pair in pairs])


def _without_repeats(pairs: Sequence[Pair], source: str, is_scored: bool) -> list[Pair]:
    """Keeps the first of equal pairs, with their highest grade. Scored pairs all stay, since each is a judgement."""
    distinct: dict[int, Pair] = {}
    repeated = []
    for pair, key in zip(pairs, _pair_keys(pairs).tolist()):
        first = distinct.setdefault(key, pair)
        if first is not pair:
            repeated.append(pair)
            distinct[key] = first._replace(score=max(first.score, pair.score))
    if repeated:
        fate = "All are kept" if is_scored else "Each counts once"
        count = counted(len(repeated), "repeated pair")
        log.warning("%s has %s, such as that of %s. %s.", source, count, quoted(repeated[0].query), fate)
    return list(pairs if is_scored else distinct.values())


def _with_relevant_passages(pairs: Sequence[Pair], source: str) -> list[Pair]:
    """Empties the query of each pair whose query has only negatives, so that its passage is only searched."""
    keys = text_keys([pair.query for pair in pairs]).tolist()
    answered = {key for pair, key in zip(pairs, keys) if pair.score > 0}
    unanswered = {key: pair.query for pair, key in zip(pairs, keys) if key not in answered}
    if unanswered and answered:
        count = counted(len(unanswered), "query", "queries")
        example = quoted(next(iter(unanswered.values())))
        log.warning("%s has %s with no relevant passage, such as %s, left out.", source, count, example)
    return [pair if key in answered else pair._replace(query="") for pair, key in zip(pairs, keys)]


def read_pairs(paths: Sequence[str], reading: Reading, split: str | None, group_column: str | None = None) -> PairSet:
    request = Request(PAIRS, "required", split, group_column=group_column)
    source = ", ".join(paths)
    tally = Tally()
    rows: list[Pair] = []
    meanings = set()
    is_search = False
    for path in paths:
        table = reading.open(path, request)
        meanings.add(table.spec.score_means)
        is_search = is_search or names_a_search(table, table.find_all(table.spec.text_columns, "--data.text-columns"))
        rows += bind_pairs(table, request, tally, len(rows))
    tally.report()
    if len(meanings) > 1:
        raise UserError(f"{source}: only some of these files score their pairs. Use files of one kind.")
    is_scored = meanings == {"similarity"}
    pairs = _without_repeats([row for row in rows if row.query], source, is_scored)
    if not is_scored:
        pairs = _with_relevant_passages(pairs, source)
    if not any(pair.query for pair in pairs):
        raise UserError(f"{source} has no query with a passage for it. Check --data.text-columns and the scores.")
    other_passages = [pair for pair in [*pairs, *rows] if not pair.query]
    asked = [pair for pair in pairs if pair.query]
    return PairSet(source, asked, is_scored, other_passages, is_symmetric=is_scored and not is_search)


def row_keys(pair_set: PairSet) -> RowKeys:
    """Returns the keys of what a row teaches: a scored pair, or else its query."""
    pairs = pair_set.pairs
    texts = _pair_keys(pairs) if pair_set.is_scored else text_keys([pair.query for pair in pairs])
    return RowKeys.of(texts, [pair.group for pair in pairs])


def _chains(queries: np.ndarray, passages: np.ndarray) -> np.ndarray:
    """Numbers the pairs so that those with a text in common are equal, on whichever side each has it."""
    rows = np.arange(len(queries))
    return group_numbers(np.concatenate([queries, passages]), np.concatenate([rows, rows]))[: len(rows)]


def _groups(pair_set: PairSet, keys: RowKeys) -> np.ndarray:
    """Numbers the pairs that must stay together: those of one query, of one relevant passage, or of one group."""
    passages = text_keys([pair.passage for pair in pair_set.pairs])
    queries = text_keys([pair.query for pair in pair_set.pairs])
    in_either_order = queries + passages  # a pair that is there again with its texts swapped has the same sum
    if pair_set.is_scored:
        by_passage = keys.group_numbers(in_either_order, passages)
    else:
        is_relevant = np.array([pair.score > 0 for pair in pair_set.pairs])
        by_passage = keys.group_numbers(_chains(queries, np.where(is_relevant, passages, queries)))
    if np.bincount(by_passage).max() < _LARGEST_GROUP_SHARE * len(by_passage):
        return by_passage
    log.info("Most pairs of %s are tied through shared passages, so it is split by query.", pair_set.source)
    return keys.group_numbers(in_either_order)


def _hold_out(train: PairSet, options: Options, history: History) -> tuple[PairSet, PairSet | None, np.ndarray]:
    """Returns the pairs to train on, those to validate on, and the numbers of the latter."""
    keys = row_keys(train)

    def draw(is_eligible: np.ndarray, wanted: float) -> np.ndarray:
        groups = _groups(train, keys)
        order = np.random.RandomState(split_seed(options)).permutation(groups.max() + 1)
        return whole_groups(order[~np.isin(order, groups[~is_eligible])], groups, max(wanted, 1))

    held = validation_rows(keys, train.source, options.data.validation_fraction, history, draw)
    if not len(held):
        return train, None, held
    kept = train.take(np.delete(np.arange(len(train)), held).tolist())
    validation = train.take(held.tolist())
    if train.is_scored:
        return kept, validation, held
    # A held-out query searches all the passages, as a user's would. Training never sees its own, even as negatives.
    validation = replace(validation, other_passages=[*kept.pairs, *kept.other_passages])
    unseen = {pair.passage for pair in validation.pairs if pair.score > 0}
    pairs = [pair for pair in kept.pairs if pair.score > 0 or pair.passage not in unseen]
    others = [pair for pair in kept.other_passages if pair.passage not in unseen]
    return replace(kept, pairs=pairs, other_passages=others), validation, held


def load_pairs(options: Options, reading: Reading, history: History) -> PairData:
    files, hub_name = files_by_split(options)
    if not options.do_training:
        files.pop("train", None)
    if not files:
        raise UserError("Without training, there is nothing to score. Pass --data.validation-file.")
    splits = {split: read_pairs(paths, reading, split, options.data.group_column) for split, paths in files.items()}
    first, *later = splits.values()
    for each in later:
        if each.is_scored != first.is_scored:
            scored, plain = (first, each) if first.is_scored else (each, first)
            raise UserError(
                f"{scored.source} scores its pairs, and {plain.source} does not. Use files of one kind, or name the "
                "scores with --data.label-column."
            )
    held = None
    if "train" in splits and options.do_validation and "validation" not in splits:
        train, validation, held = _hold_out(splits.pop("train"), options, history)
        splits = {"train": train, **({"validation": validation} if validation else {}), **splits}
    trained = [row_keys(splits["train"])] if "train" in splits else []
    validated = [row_keys(splits["validation"])] if "validation" in splits else []
    record = SplitRecord.of(history, trained, validated, held)
    name = dataset_name(options, next(iter(files.values()))[0])
    return PairData(name, splits, record, {"data.hub_dataset": hub_name} if hub_name else {})


def pair_examples(paths: Sequence[str], reading: Reading) -> Iterator[dict[str, Any]]:
    """Yields what `pipetune inspect` shows: each scored pair, or each relevant pair with its query's negatives."""
    pair_set = read_pairs(paths, reading, "train")
    if pair_set.is_scored:
        yield from ({"text": pair.query, "text_pair": pair.passage, "label": pair.score} for pair in pair_set.pairs)
        return
    for query, group in groupby(pair_set.pairs, lambda pair: pair.query):
        pairs = list(group)
        negatives = [pair.passage for pair in pairs if pair.score <= 0]
        for pair in pairs:
            if pair.score > 0:
                yield {"text": query, "text_pair": pair.passage, **({"negatives": negatives} if negatives else {})}
