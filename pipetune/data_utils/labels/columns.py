"""Which columns hold the texts, the labels and the ids."""

from __future__ import annotations

import logging
import re
from dataclasses import dataclass
from itertools import chain
from typing import AbstractSet, Literal, Sequence

from pipetune.data_utils.labels import usual_names
from pipetune.data_utils.labels.lists import as_share
from pipetune.data_utils.labels.names import BINARY_VALUES
from pipetune.data_utils.labels.prose import announce_unused, holds_spills, is_prose
from pipetune.data_utils.labels.usual_names import ID_TIERS, LABEL_TIERS, TEXT_PAIRS, TEXT_TIERS
from pipetune.data_utils.tables.table import (
    SAMPLE_ROWS,
    Table,
    as_number,
    filled_cells,
    find_name,
    name_key,
)
from pipetune.utilities.errors import UserError, suggestion
from pipetune.utilities.wording import counted, listed, quoted

log = logging.getLogger(__name__)

_ID_SUFFIX = re.compile(r".*([ _.-](?i:id)|[a-z](Id|ID))")
_FEW_ROWS = 20  # In fewer rows than these, even a class need not occur twice.


@dataclass(frozen=True)
class Columns:
    """The positions, from 0, of the columns that are read."""

    texts: list[int]
    labels: list[int]
    id: int | None
    group: int | None = None


@dataclass(frozen=True)
class ColumnSpec:
    """What is known of a file's columns. Given ones must be there; preferred ones are used if they are."""

    labels: Literal["required", "optional", "ignored"]
    given_texts: Sequence[str] = ()
    given_labels: Sequence[str] = ()
    given_id: str | None = None
    given_group: str | None = None  # only a training file must have it
    preferred_texts: Sequence[str] = ()
    preferred_labels: Sequence[str] = ()
    text_count: int | None = None
    text_flag: str = "--data.text-columns"
    overrides_texts: bool = False  # `given_texts` are for this split alone, whatever other files have
    label_tiers: Sequence[AbstractSet[str]] = LABEL_TIERS
    split: str | None = None  # the part to take of a file that has several
    class_names: AbstractSet[str] = frozenset()  # the labels that are known already
    unused_names: AbstractSet[str] = frozenset()  # the keys of columns that were no labels in the training file


def matching_columns(table: Table, name: str) -> list[int]:
    return find_name(table.names, name)


def unique_title(table: Table, column: int) -> str:
    """Its name, or its number from 1 if it has no name of its own."""
    return table.title(column) if table.names.count(table.names[column]) == 1 else str(column + 1)


def _titles(table: Table, columns: Sequence[int]) -> str:
    return listed([table.title(column) for column in columns], 12)


def _list_columns(table: Table) -> str:
    if table.has_header:
        return f"The columns are {_titles(table, range(len(table.names)))}."
    _, first_row = table.sample[0]
    numbered = ", ".join(f"{number} {quoted(cell, 25)}" for number, cell in enumerate(first_row[:12], 1))
    return f"There is no header, so columns go by number: {numbered}."


def find_columns(table: Table, names: Sequence[str], flag: str, *, required: bool) -> list[int]:
    """The columns of all these names, or none."""
    if len(names) == 1 and "," in names[0] and not matching_columns(table, names[0]):
        names = names[0].split(",")
    found = []
    for name in names:
        matches = matching_columns(table, name)
        if len(matches) > 1:
            numbers = " or ".join(str(column + 1) for column in matches)
            raise UserError(f"{table.origin.name} has several columns named {quoted(name)}. Set {flag} to {numbers}.")
        if not matches and required:
            raise UserError(
                f"{table.origin.name} has no column {quoted(name)}.{suggestion(name, filter(None, table.names))} "
                f"{_list_columns(table)} Set {flag} to the one that you mean."
            )
        found += matches
    return found if len(found) == len(names) else []


def _best_named(table: Table, columns: Sequence[int], tiers: Sequence[AbstractSet[str]]) -> list[int]:
    """The columns whose names are in the first tier that has any. `data.text` counts as `text`."""
    for tier in tiers:
        for key_of in (name_key, lambda name: name_key(name.rpartition(".")[2])):
            named = [column for column in columns if key_of(table.names[column]) in tier]
            if named:
                return named
    return []


def _infer_id(table: Table, free: Sequence[int]) -> list[int]:
    filled = [column for column in free if table.profile(column).filled]
    named = _best_named(table, filled, ID_TIERS)
    if not named:
        # `ticket_id`, or the unnamed index of a data frame; but `user_id` recurs, and names no row.
        profiles = {column: table.profile(column) for column in filled}
        unique = [column for column in filled if len(profiles[column].values) == len(table.sample)]
        named = [column for column in unique if _ID_SUFFIX.fullmatch(table.names[column])]
        if not named and 0 in unique and table.has_header and not table.names[0] and profiles[0].is_numeric:
            named = [0]
    return named if len(named) == 1 else []


def _prose_columns(table: Table, free: Sequence[int]) -> list[int]:
    profiles = {column: table.profile(column) for column in free if not _ID_SUFFIX.fullmatch(table.names[column])}
    wordy = [column for column, profile in profiles.items() if profile.words and not profile.is_date]
    sentences = [column for column in wordy if profiles[column].words >= 2]
    candidates = sentences or [column for column in wordy if not profiles[column].is_numeric]
    return [column for column in candidates if not profiles[column].repeats] or candidates


def _query_and_text(table: Table, free: Sequence[int], has_labels: bool) -> list[int]:
    """A query recurs with each of its candidates, as a class would. It is told by its name, or by being a question."""
    prose = [column for column in free if is_prose(table, column)]
    keys = {column: name_key(table.names[column].rpartition(".")[2]) for column in free}
    queries = [column for column in free if keys[column] in usual_names.QUERY_NAMES and table.profile(column).words]
    if not table.has_header:
        queries = [column for column in prose if table.profile(column).repeats and table.profile(column).words >= 4]
    if any(name_key(name) in usual_names.SUBJECT_NAMES for name in table.names):
        queries = [column for column in queries if len(table.profile(column).values) < table.profile(column).filled]
    others = [column for column in prose if column not in queries]
    varied = [column for column in others if not table.profile(column).repeats]
    tiers = (*TEXT_TIERS, {"answer", "passage"})
    others = _best_named(table, varied, tiers) or varied or _best_named(table, others, tiers)
    leaves_labels = has_labels or any(_could_be_labels(table, c) for c in free if c not in (*queries, *others))
    return [*queries, *others] if len(queries) == len(others) == 1 and leaves_labels else []


def _infer_texts(table: Table, free: Sequence[int], spec: ColumnSpec, has_labels: bool) -> list[int]:
    keys = {name_key(table.names[column]): column for column in free}
    pairs = [[keys[first], keys[second]] for first, second in TEXT_PAIRS if first in keys and second in keys]
    if len(pairs) == 1 and spec.text_count != 1:
        return pairs[0]
    pair = [] if pairs or spec.text_count == 1 else _query_and_text(table, free, has_labels or spec.text_count == 2)
    if pair:
        return pair
    prose = _prose_columns(table, free)
    named = _best_named(table, free, TEXT_TIERS)
    if len(named) > 1:
        named = [column for column in named if column in prose]
    if len(named) == 1 and spec.text_count != 2 and not pairs:
        return named
    if len(prose) == (spec.text_count or 1):
        return prose
    if len(table.names) == 1 and free and spec.text_count != 2:
        return [0]
    wanted = {None: "one column, or two for pairs", 1: "one column", 2: "two columns, as the model reads pairs"}
    doubt = f"the text could be in {_titles(table, prose)}" if prose else "no column looks like text"
    raise UserError(
        f"{table.origin.name}: {doubt}. {_list_columns(table)} Set {spec.text_flag} to {wanted[spec.text_count]}."
    )


def varies(table: Table, column: int) -> bool:
    """A file that is sorted by class may begin with only one, so this reads on until it sees another."""
    seen, first = [], table.sample[0][1][column]
    for row in table.rows:
        seen.append(row)
        if row[1][column] != first:
            break
    table.rows = chain(seen, table.rows)
    return seen[-1][1][column] != first


def _is_bookkeeping(table: Table, column: int) -> bool:
    return name_key(table.names[column]) in usual_names.BOOKKEEPING_NAMES


def _could_be_labels(table: Table, column: int) -> bool:
    return not _is_bookkeeping(table, column) and _has_values_of_labels(table, column)


def _has_values_of_labels(table: Table, column: int) -> bool:
    profile, name = table.profile(column), table.names[column]
    if profile.is_date or _ID_SUFFIX.fullmatch(name):
        return False
    if len(profile.values) < 2:  # a rare label may have no mark in the first rows
        return (_is_binary(table, column) or len(table.sample) >= SAMPLE_ROWS) and varies(table, column)
    if _is_binary(table, column):
        return True
    has_fractions = profile.is_numeric and any((as_number(value) or 0) % 1 for value in profile.values)
    return profile.repeats or has_fractions or (len(profile.values) < profile.filled < _FEW_ROWS)


def _is_zero_or_one(cell: str) -> bool:
    return cell.casefold() in BINARY_VALUES or as_number(cell) in (0, 1)


def _is_binary(table: Table, column: int) -> bool:
    return all(map(_is_zero_or_one, table.profile(column).values))


def _label_group(table: Table, free: Sequence[int]) -> list[int]:
    """The shares in an object such as spaCy's `cats`."""
    group = [
        column for column in free if name_key(table.names[column].rpartition(".")[0]) in ("cats", "label", "labels")
    ]
    are_shares = all(as_share(value) is not None for column in group for value in table.profile(column).values)
    return group if len(group) > 1 and are_shares else []


def _holding_classes(table: Table, free: Sequence[int], spec: ColumnSpec) -> list[int]:
    """The one column of known labels. Numbers could be anything, so they need a usual name too."""
    found, class_names = [], {name.casefold() for name in spec.class_names}
    for column in free:
        profile = table.profile(column)
        values = {value.casefold() for value in profile.values}
        is_new = name_key(table.names[column]) not in spec.unused_names
        is_telling = not (profile.is_numeric or _is_binary(table, column)) or _best_named(table, [column], LABEL_TIERS)
        if is_new and is_telling and 2 * len(values & class_names) > len(values):
            found.append(column)
    found = _best_named(table, found, LABEL_TIERS) or found
    is_spelt_alike = all(table.profile(column).values & spec.class_names for column in found)
    # A test file's other spellings would become classes of the model.
    if len(found) == 1 and (is_spelt_alike or spec.labels != "optional"):
        log.info("%s: %s holds the classes' names, so it is the label.", table.origin.name, _titles(table, found))
        return found
    if found and spec.labels == "optional":
        problem = f"{table.origin.name} is not scored, though its labels could be in {_titles(table, found)}"
        log.warning("%s. Name the column, and spell its classes, as in the training file.", problem)
    return []


def _is_mostly_binary(table: Table, column: int) -> bool:
    """A stray cell among such columns is refused later, with its line."""
    cells = filled_cells([cells[column] for _, cells in table.sample])
    return sum(map(_is_zero_or_one, cells)) >= 0.8 * len(cells)


def _warn_of_other_labels(table: Table, chosen: list[int], others: Sequence[int]) -> None:
    if others:
        problem = f"the labels are taken from {_titles(table, chosen)}, but could be in {_titles(table, others)}"
        log.warning("%s: %s. If so, set --data.label-column.", table.origin.name, problem)


def _warn_of_unmarked_labels(table: Table, others: Sequence[int]) -> None:
    constant = [column for column in others if len(table.profile(column).values) == 1 and _is_binary(table, column)]
    if constant:
        problem = f"{table.origin.name}: left out {_titles(table, constant)}, where every row has the same value"
        log.warning("%s. To keep such a label, name all the labels with --data.label-column.", problem)


def _warn_of_numbered_labels(table: Table, chosen: list[int], free: Sequence[int]) -> None:
    """`label2` beside `label` or `label1` holds a row's second label, which only some rows have."""
    stems = {column: name_key(table.names[column]).rstrip("0123456789") for column in (*chosen, *free)}
    stem = stems[chosen[0]] if len(chosen) == 1 else ""
    alike = [column for column in free if stem and stems[column] == stem and column not in chosen]
    others = [column for column in alike if 0 < table.profile(column).filled < table.profile(chosen[0]).filled]
    if others:
        problem = f"{table.origin.name}: {_titles(table, chosen)} is learnt, and not {_titles(table, others)}"
        log.warning("%s. To learn them all, list a row's labels in one cell, as in `billing,login`.", problem)


def _infer_labels(table: Table, free: Sequence[int], named: list[int], spec: ColumnSpec) -> list[int]:
    learns_classes = spec.label_tiers == LABEL_TIERS
    if table.answers and learns_classes:  # not an annotator's comment
        named = [column for column in named if table.profile(column).repeats or not is_prose(table, column)] or named
    if len(named) == 1:
        # Where a stance is learnt, `target` is the phrase that it is about.
        sure_tiers = 1 if learns_classes and is_prose(table, named[0]) else 2
        if table.answers or _best_named(table, named, spec.label_tiers[:sure_tiers]):
            if learns_classes and not (table.answers or _best_named(table, named, LABEL_TIERS[:1])):
                rivals = _best_named(table, free, LABEL_TIERS[2:])
                _warn_of_other_labels(table, named, [column for column in rivals if _could_be_labels(table, column)])
            return named
    likely = [column for column in free if _could_be_labels(table, column)]
    if likely and not table.answers:  # a constant column is no label, whatever its name
        named = [column for column in named if len(table.profile(column).values) > 1 or column in likely]
    if len(named) == 1:
        _warn_of_other_labels(table, named, [column for column in likely if column != named[0]])
        return named
    filled = [column for column in free if table.profile(column).filled]
    bookkeeping = [column for column in free if _is_bookkeeping(table, column)]
    if len(bookkeeping) == 1 and not likely:  # a tool writes several, so `agreement` alone may well be what is learnt
        likely = [column for column in bookkeeping if _has_values_of_labels(table, column)]
        if likely and not named:
            _warn_of_other_labels(table, likely, [column for column in filled if column not in likely])
    candidates = named or likely or [column for column in filled if len(table.profile(column).values) > 1] or filled
    if len(candidates) == 1:
        return candidates
    group = _label_group(table, free) or _holding_classes(table, candidates, spec)
    if group:
        return group
    if likely and not named and all(_is_mostly_binary(table, column) for column in likely):
        _warn_of_unmarked_labels(table, [column for column in filled if column not in likely])
        return likely
    doubt = f"the labels could be in {_titles(table, candidates)}" if candidates else "no column holds labels"
    fix = "Set --data.label-column to the column to learn, or to several columns of numbers from 0 to 1."
    if len(table.names) == 1:
        fix = "Put a tab between each text and its label; or, if the columns are split wrongly, set --data.delimiter."
    raise UserError(f"{table.origin.name}: {doubt}. {_list_columns(table)} {fix}")


def choose_columns(table: Table, spec: ColumnSpec) -> Columns:
    if not table.sample:
        raise UserError(f"{table.origin.name} has column names but no rows. Export it again, or name another file.")
    needs_labels = spec.labels == "required"
    texts = find_columns(table, spec.given_texts, spec.text_flag, required=True)
    texts = texts or find_columns(table, spec.preferred_texts, spec.text_flag, required=False)
    labels = find_columns(table, spec.given_labels, "--data.label-column", required=needs_labels)
    labels = labels or find_columns(table, spec.preferred_labels, "--data.label-column", required=False)
    ids = find_columns(table, [spec.given_id] if spec.given_id else [], "--data.id-column", required=True)
    if len({*texts, *labels}) < len(texts) + len(labels):
        raise UserError(
            f"{table.origin.name}: a column is named twice in {spec.text_flag} and --data.label-column. "
            f"{_list_columns(table)} Give each its own."
        )
    group_names = [spec.given_group] if spec.given_group else []
    groups = find_columns(table, group_names, "--data.group-column", required=spec.split == "train")[:1]

    spills = [column for column in range(len(table.names)) if holds_spills(table, column)]

    def free(*also_taken: int) -> list[int]:
        taken = {*texts, *labels, *ids, *spills, *also_taken}
        return [column for column in range(len(table.names)) if column not in taken]

    # A group may also be a text, as a question is for its answers. It is never taken for the labels or the ids.
    only_groups = [column for column in groups if not is_prose(table, column)]
    ids = ids or _infer_id(table, free(*groups))
    named_labels = [] if labels else table.answers or _best_named(table, free(*groups), spec.label_tiers)
    is_told = bool(texts)
    texts = texts or _infer_texts(table, free(*named_labels, *only_groups), spec, bool(labels or named_labels))
    if len(texts) != (spec.text_count or min(len(texts), 2)):
        raise UserError(
            f"{table.origin.name}: {spec.text_flag} names {counted(len(texts), 'column')}, but the model reads "
            f"{'one text' if spec.text_count == 1 else 'pairs of texts'}. {_list_columns(table)}"
        )
    if spec.labels == "ignored":
        labels = []
    elif not labels and needs_labels:
        labels = _infer_labels(table, free(*groups), named_labels, spec)
        _warn_of_numbered_labels(table, labels, free())
    elif not labels and not spec.given_labels:
        labels = _best_named(table, named_labels, spec.label_tiers[:2])[:1] or table.answers[:1]
    if not labels and spec.labels == "optional":
        labels = _holding_classes(table, free(*groups), spec)
        if not labels and len(spec.given_labels) > 1 and named_labels:
            problem = f"{table.origin.name} is not scored, since {_titles(table, named_labels)} does not name"
            log.warning("%s the classes. Write them as %s.", problem, listed(spec.given_labels))
    if not spec.preferred_texts:
        unused = sorted({*free(), *spills} - {*texts, *labels, *ids, *groups})
        announce_unused(table, unused, spec.text_flag, is_told=is_told)
    return Columns(texts, labels, ids[0] if ids else None, groups[0] if groups else None)


def describe_columns(table: Table, columns: Columns) -> str:
    roles = {"text": columns.texts, "labels": columns.labels, "ids": [] if columns.id is None else [columns.id]}
    prefix = "" if table.has_header else "column "
    return "; ".join(f"{role} in {prefix}{_titles(table, chosen)}" for role, chosen in roles.items() if chosen)
