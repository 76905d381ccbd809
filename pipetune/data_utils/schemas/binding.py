"""Binds a table to a task's fields: the columns that its spec names, and one row for each example."""

from __future__ import annotations

import logging
import re
from collections import Counter, defaultdict, deque
from itertools import islice
from typing import Any, Iterator, NamedTuple, Sequence

from pipetune.data_utils.readers.cells import as_number, cell_text, filled_cells, name_key
from pipetune.data_utils.readers.exporters import column_named
from pipetune.data_utils.readers.table import Row, Table
from pipetune.data_utils.schemas.schema import Request
from pipetune.utilities.errors import UserError
from pipetune.utilities.wording import counted, quoted

log = logging.getLogger(__name__)

# The label of a row that nobody has labelled. An empty label may instead mean that none applies.
NO_ANSWER = "\0"

_MOST_TOTALS = 3
_TOTAL = re.compile(
    r"(?i)(?:grand |sub-?|overall )?(?:totals?|sum|average|avg|mean|median|count|overall|summe|gesamt\w*|mittelwert"
    r"|durchschnitt|somme|moyenne|suma|promedio|m[eé]dia|totale|totaal|razem|toplam|итого?|всего|среднее|合计|总计|合計|平均)"
    r"(?: (?:score|rating|rows|général|general))?[\W\d]*(?:rows\W*)?"
)


class Columns(NamedTuple):
    """The positions, from 0, of the columns that are read."""

    texts: list[int]
    labels: list[int]
    id: int | None = None
    group: int | None = None


def group_column(table: Table, request: Request) -> int | None:
    names = [request.group_column] if request.group_column else []
    return next(iter(table.find_all(names, "--data.group-column", required=request.split == "train")), None)


def _with_labels(row: Row, labels: Sequence[int], label: Any) -> Row:
    number, values = row
    return number, [label if column in labels else value for column, value in enumerate(values)]


def _accepted_rows(table: Table, labels: Sequence[int], *, keeps_all: bool) -> Iterator[Row]:
    """Leaves out the rows that Prodigy's annotator skipped or rejected. If it `keeps_all`, they lose their label."""
    verdict = column_named(table, ("answer",))
    unwanted = ("ignore",) if verdict in labels else ("ignore", "reject")
    counts: Counter[str] = Counter()
    for row in table.rows:
        answer = name_key(cell_text(row[1][verdict]))
        counts[answer] += 1
        if answer not in unwanted:
            yield row
        elif keeps_all:
            yield _with_labels(row, labels, NO_ANSWER)
    if keeps_all:
        return
    if counts.keys() <= set(unwanted):
        raise UserError(f"{table.origin.name}: no row was accepted. To learn the answers, set --data.label-column.")
    for answer in filter(counts.get, unwanted):
        log.warning("%s: %s with the answer '%s', left out.", table.origin.name, counted(counts[answer], "row"), answer)


def _annotations_by_task(table: Table, columns: Columns, annotation_id: int) -> Iterator[list[Row]]:
    """Yields the rows of each of Label Studio's tasks, oldest first. Its short exports list the newest first."""
    spec = table.spec
    is_full = spec.exporter == "label_studio"
    identifying = [*table.find("id")[:1], *columns.texts]
    tasks = defaultdict(list)  # the rows of one task are apart once the file has been sorted or shuffled
    for number, values in table.rows:
        task = number if is_full else tuple(cell_text(values[column]) for column in identifying)
        tasks[task].append((number, values))
    keeps_file_order = spec.is_format_1 and (is_full or spec.annotations == "latest")
    for rows in tasks.values():
        if not keeps_file_order:
            rows.sort(key=lambda row: as_number(cell_text(row[1][annotation_id]).strip()) or 0)
        yield rows


def _one_row_a_task(table: Table, columns: Columns) -> Iterator[Row]:
    """Yields the annotation of each task that counts: the latest, or the commonest and of equals the latest."""
    annotation_id = column_named(table, ("annotation_id",))
    takes_latest = table.spec.annotations == "latest"
    disputed = []
    for rows in _annotations_by_task(table, columns, annotation_id):
        latest_first = rows[::-1]
        answers = [tuple(cell_text(values[column]) for column in columns.labels) for _, values in latest_first]
        votes = Counter(answers if takes_latest else filter(any, answers))
        disputed += [rows[0][0]] if len(votes) > 1 else []
        chosen = latest_first[0 if takes_latest or not votes else answers.index(votes.most_common(1)[0][0])]
        is_annotated = cell_text(chosen[1][annotation_id]).strip() or any(map(any, answers))
        yield chosen if is_annotated or table.spec.is_format_1 else _with_labels(chosen, columns.labels, NO_ANSWER)
    if disputed:
        rule = "The latest is taken" if takes_latest else "The commonest answer is taken, and of equals the latest"
        place = table.origin.at(min(disputed))
        log.warning("%s: the annotations differ (%s). %s.", place, counted(len(disputed), "task"), rule)


def _total_in(table: Table, row: Row, labels: Sequence[int]) -> str | None:
    """Returns the word that marks a row as a total, if its label holds a number and is no class."""
    number, values = row
    label = cell_text(values[labels[0]]).strip()
    others = {cell for (other, _), cell in zip(table.sample, table.cells(labels[0])) if other != number}
    is_a_class = label in others and table.profile(labels[0]).repeats
    if is_a_class or not any(map(str.isdigit, label)):
        return None
    return next(filter(_TOTAL.fullmatch, filled_cells(list(map(cell_text, values)))), None)


def _without_totals(table: Table, rows: Iterator[Row], labels: Sequence[int]) -> Iterator[Row]:
    last_rows = deque(islice(rows, _MOST_TOTALS), _MOST_TOTALS)
    for row in rows:
        yield last_rows[0]
        last_rows.append(row)
    while last_rows and (word := _total_in(table, last_rows[-1], labels)):
        place = table.origin.at(last_rows.pop()[0])
        log.warning("%s: the row %s is left out. If it is an example, pass --data.totals false.", place, quoted(word))
    yield from last_rows


def _with_listed_labels(rows: Sequence[Row], labels: Sequence[int]) -> Row:
    """Returns the first of the rows, with a list of all the names in their label columns as its label."""
    names = filled_cells([cell_text(values[column]) for _, values in rows for column in labels])
    return rows[0] if NO_ANSWER in names else _with_labels(rows[0], labels[:1], list(dict.fromkeys(names)) or None)


def _one_row_a_text(rows: Iterator[Row], columns: Columns) -> Iterator[Row]:
    by_text = defaultdict(list)
    for row in rows:
        by_text[tuple(cell_text(row[1][column]).strip() for column in columns.texts)].append(row)
    return (_with_listed_labels(same_text, columns.labels) for same_text in by_text.values())


def bind(table: Table, request: Request) -> tuple[Columns, Iterator[Row]]:
    """Returns the columns that the table's spec names, and a row for each example."""
    spec = table.spec
    texts = table.find_all(spec.text_columns, "--data.text-columns")
    labels = [] if request.labels == "ignored" else table.find_all(spec.label_column, "--data.label-column")
    ids = table.find_all([spec.id_column] if spec.id_column else [], "--data.id-column")
    columns = Columns(texts, labels, ids[0] if ids else None, group_column(table, request))

    rows = table.rows
    if spec.exporter == "prodigy" and labels:
        rows = _accepted_rows(table, labels, keeps_all=request.labels != "required")
    elif spec.annotations in ("commonest", "latest") and str(spec.exporter).startswith("label_studio"):
        rows = _one_row_a_task(table, columns)
    if spec.totals and labels and request.labels == "required":
        rows = _without_totals(table, rows, labels)
    if spec.repeated_texts == "merge" and labels:
        return columns._replace(labels=labels[:1]), _one_row_a_text(rows, columns)
    if spec.join_label_columns and labels:
        return columns._replace(labels=labels[:1]), (_with_listed_labels([row], labels) for row in rows)
    return columns, rows
