"""Which columns hold the labels, when no option and no earlier file says."""

from __future__ import annotations

import logging
import re
from typing import Sequence

from pipetune.data_utils.readers.cells import as_number, filled_cells, name_key
from pipetune.data_utils.readers.lists import as_probability
from pipetune.data_utils.readers.table import SAMPLE_ROWS, Table
from pipetune.data_utils.schemas.label_names import BINARY_VALUES, spelling_key
from pipetune.data_utils.schemas.schema import CLASSIFICATION, Request
from pipetune.data_utils.schemas.usual_names import (
    AMOUNT_NAMES,
    LABEL_TIERS,
    SUGGESTION,
    TEXT_TIERS,
    best_named,
    last_key,
    names,
)
from pipetune.data_utils.sniffing.other_columns import is_prose
from pipetune.utilities.errors import UserError

log = logging.getLogger(__name__)

ID_SUFFIX = re.compile(r".*([ _.-](?i:id)|[a-z](Id|ID))")
# What labelling tools note of their own work.
_BOOKKEEPING = names("annotator leadtime agreement user annotationapprover inputhash taskhash timestamp")
# Beside a rating, a column of such a name may be what is learnt. Any other, such as a city, is merely noted.
_NAMES_CLASSES = re.compile(
    r".*(?:label|class|categor|sentiment|topic|intent|emotion|department|team|queue|type|tag).*"
)
_FEW_ROWS = 20  # In fewer rows than these, even a class need not occur twice.
_MOSTLY = 0.8


def varies(table: Table, column: int) -> bool:
    """A file that is sorted by class may begin with only one, so this reads on until it sees another."""
    first = table.sample[0][1][column]
    return any(values[column] != first for _, values in table.look_ahead())


def _is_zero_or_one(cell: str) -> bool:
    return cell.casefold() in BINARY_VALUES or as_number(cell) in (0, 1)


def _is_binary(table: Table, column: int) -> bool:
    return all(map(_is_zero_or_one, table.profile(column).values))


def holds_probabilities(table: Table, column: int, *, fractions: bool = True) -> bool:
    """Returns whether a column says how far one label applies. A stray cell is refused later, with its line."""
    cells = filled_cells(table.cells(column))
    fitting = [cell for cell in cells if _is_zero_or_one(cell) or (fractions and as_probability(cell) is not None)]
    return len(fitting) >= _MOSTLY * len(cells)


def _has_fractions(table: Table, column: int) -> bool:
    profile = table.profile(column)
    return profile.is_numeric and any((as_number(value) or 0) % 1 for value in profile.values)


def _has_values_of_labels(table: Table, column: int) -> bool:
    profile = table.profile(column)
    if profile.is_date or ID_SUFFIX.fullmatch(table.names[column]):
        return False
    if len(profile.values) < 2:  # a rare label may have no mark in the first rows
        return (_is_binary(table, column) or len(table.sample) >= SAMPLE_ROWS) and varies(table, column)
    recurs = profile.repeats or len(profile.values) < profile.filled < _FEW_ROWS
    return recurs or _has_fractions(table, column) or _is_binary(table, column)


def could_be_labels(table: Table, column: int) -> bool:
    return name_key(table.names[column]) not in _BOOKKEEPING and _has_values_of_labels(table, column)


def declared_labels(table: Table, request: Request) -> list[int]:
    """Returns the columns in which a labelling tool has put its annotators' answers about whole texts."""
    if table.spec.exporter == "prodigy":
        chosen = table.find("accept")
        suggested = table.find("label")
        # With one label for all, the question was whether it applies, and the verdict is the answer.
        is_one_question = suggested and not chosen and not varies(table, suggested[0])
        return table.find("answer")[:1] if is_one_question else chosen or suggested
    answers = [column for column in table.answers if not any('"start":' in cell for cell in table.cells(column))]
    if request.schema is not CLASSIFICATION:
        return answers
    not_comments = [column for column in answers if table.profile(column).repeats or not is_prose(table, column)]
    return not_comments or answers


def suggestion_column(table: Table) -> int | None:
    """Returns the column that holds a model's guesses, if the table may be a to_label.csv."""
    found = table.find(SUGGESTION) if table.has_header and len(table.names) > 2 else []
    if len(found) != 1:
        return None
    suggestions = found[0]
    profile = table.profile(suggestions)
    others = [column for column in table.columns if column != suggestions]
    has_column_for_labels = any(
        not table.profile(column).values or _holds_suggested_classes(table, column, suggestions) for column in others
    )
    if profile.repeats and has_column_for_labels:
        return suggestions
    # In a table of people's suggestions, that column is the text.
    rivals = [column for column in others if table.profile(column).words > profile.words]
    return suggestions if rivals or best_named(table, table.columns, TEXT_TIERS) else None


def _holds_suggested_classes(table: Table, column: int, suggestions: int) -> bool:
    """At least half of its different cells must be, since a text may happen to be the name of a class."""
    values = set(map(spelling_key, table.profile(column).values))
    suggested = set(map(spelling_key, table.profile(suggestions).values))
    return bool(values) and 2 * len(values & suggested) >= len(values)


def confirmed_labels(table: Table, suggestions: int | None, free: Sequence[int]) -> list[int]:
    """Returns the column before the suggestions, if it is as to_label.csv leaves it, or holds the same classes.

    An empty column there may also be one that a person has added for notes, beside the labels.
    """
    if suggestions is None or suggestions - 1 not in free:
        return []
    before = suggestions - 1
    with_classes = [column for column in free if _holds_suggested_classes(table, column, suggestions)]
    if before in with_classes:
        return [before]
    if table.profile(before).values:
        return []
    if not with_classes or best_named(table, [before], LABEL_TIERS):
        return [before]
    named = best_named(table, with_classes, LABEL_TIERS)
    if len(named) != 1:
        raise UserError(
            f"{table.origin.name}: the labels could be in {table.shown([*with_classes, before])}. "
            "Set --data.label-column to the column that people fill in."
        )
    return named


def holding_classes(table: Table, free: Sequence[int], request: Request) -> list[int]:
    """Returns the one column of known labels. Numbers could be anything, so they need a usual name too."""
    known = set(map(spelling_key, request.class_names))
    found = []
    for column in free:
        values = set(map(spelling_key, table.profile(column).values))
        is_new = name_key(table.names[column]) not in request.earlier_names
        are_numbers = table.profile(column).is_numeric or _is_binary(table, column)
        is_telling = not are_numbers or best_named(table, [column], LABEL_TIERS)
        if is_new and is_telling and 2 * len(values & known) > len(values):
            found.append(column)
    found = best_named(table, found, LABEL_TIERS) or found
    if len(found) == 1:
        log.info("%s: %s holds the classes' names, so it is the label.", table.origin.name, table.shown(found))
        return found
    if found and request.labels == "optional":
        problem = f"{table.origin.name} is not scored, though its labels could be in {table.shown(found)}"
        log.warning("%s. Name the column as in the training file.", problem)
    return []


def _says_the_same(table: Table, one: int, other: int) -> bool:
    """Returns whether two columns divide the rows alike, as the numbers of classes and their names do."""
    pairs = set(zip(table.cells(one), table.cells(other)))
    return len(pairs) == len(set(table.cells(one))) == len(set(table.cells(other)))


def _rivals(table: Table, chosen: int, free: Sequence[int]) -> list[int]:
    """Returns the columns that a user may well mean in place of the one with a usual name."""
    if best_named(table, [chosen], LABEL_TIERS[:1]):
        return []
    likely = [column for column in free if could_be_labels(table, column) and not _says_the_same(table, chosen, column)]
    if best_named(table, [chosen], LABEL_TIERS[1:2]):
        # Where a stance is learnt, `target` is the phrase that it is about.
        return likely if is_prose(table, chosen) else best_named(table, likely, LABEL_TIERS[2:])
    # A rating may merely be noted beside the classes, but a score with fractions has been worked out to be learnt.
    if last_key(table.names[chosen]) not in AMOUNT_NAMES or _has_fractions(table, chosen):
        return []
    of_words = [column for column in likely if not (table.profile(column).is_numeric or _is_binary(table, column))]
    return [column for column in of_words if _NAMES_CLASSES.fullmatch(last_key(table.names[column]))]


def _by_name(table: Table, free: Sequence[int], named: list[int], request: Request) -> list[int]:
    """Narrows down the columns of a usual name. A constant one is no label, unless its name leaves no doubt."""
    learns_classes = request.schema is CLASSIFICATION
    sure_tiers = 1 if learns_classes and named and is_prose(table, named[0]) else 2
    is_sure = len(named) == 1 and best_named(table, named, request.schema.labels[:sure_tiers])
    if not is_sure:
        likely = [column for column in free if could_be_labels(table, column)]
        varied = [column for column in named if len(table.profile(column).values) > 1 or column in likely]
        named = varied if likely else named
    rivals = _rivals(table, named[0], free) if len(named) == 1 and learns_classes else []
    if rivals:
        table.spec.doubt(
            f"{table.origin.name}: the labels could be in {table.shown([*named, *rivals])}",
            {f"To learn {table.shown([one])}": {"label_column": [table.title(one)]} for one in [*named, *rivals]},
        )
    return named


def _by_values(table: Table, free: Sequence[int]) -> list[int]:
    filled = [column for column in free if table.profile(column).filled]
    likely = [column for column in free if could_be_labels(table, column)]
    bookkeeping = [column for column in free if name_key(table.names[column]) in _BOOKKEEPING]
    if len(bookkeeping) == 1 and not likely:  # a tool writes several, so `agreement` alone may well be what is learnt
        likely = [column for column in bookkeeping if _has_values_of_labels(table, column)]
    return likely or [column for column in filled if len(table.profile(column).values) > 1] or filled


def _label_group(table: Table, free: Sequence[int]) -> list[int]:
    """Returns the probabilities in an object such as spaCy's `cats`."""
    parents = {column: name_key(table.names[column].rpartition(".")[0]) for column in free}
    group = [column for column in free if parents[column] in ("cats", "label", "labels")]
    are_probabilities = all(
        as_probability(value) is not None for column in group for value in table.profile(column).values
    )
    return group if len(group) > 1 and are_probabilities else []


def _one_for_each_label(table: Table, candidates: list[int], free: Sequence[int]) -> list[int]:
    if not all(
        could_be_labels(table, each) and holds_probabilities(table, each, fractions=False) for each in candidates
    ):
        return []
    others = [column for column in free if column not in candidates]
    constant = [column for column in others if len(table.profile(column).values) == 1 and _is_binary(table, column)]
    if candidates and constant:
        problem = f"{table.origin.name}: left out {table.shown(constant)}, where every row has the same value"
        log.warning("%s. To keep such a label, name all the labels with --data.label-column.", problem)
    return candidates


def infer_labels(table: Table, free: Sequence[int], named: list[int], request: Request) -> list[int]:
    """Returns the label columns of a file that must have some. `named` are the declared ones, or the usually named."""
    if not declared_labels(table, request):
        named = _by_name(table, free, named, request)
    candidates = named or _by_values(table, free)
    if len(candidates) == 1:
        return candidates
    chosen = _label_group(table, free) or holding_classes(table, candidates, request)
    chosen = chosen or ([] if named else _one_for_each_label(table, candidates, free))
    if chosen:
        return chosen
    problem = f"the labels could be in {table.shown(candidates)}" if candidates else "no column holds labels"
    fix = "Set --data.label-column to the column to learn, or to several columns of labels."
    if len(table.names) == 1:
        fix = "Put a tab between each text and its label; or, if the columns are split wrongly, set --data.delimiter."
    elif not candidates and sum(table.profile(column).words >= 2 for column in table.columns) > 1:
        fix += " To learn to find one text by the other, pass --task embedding."
    if not candidates and request.schema is CLASSIFICATION and request.split == "train":
        fix += " Texts without labels belong in --data.unlabelled-file."
    raise UserError(f"{table.origin.name}: {problem}. {table.overview()} {fix}")
