"""Which columns hold the texts or words and their spans or tags, and how those are written."""

from __future__ import annotations

import re
from typing import Any, Collection

from pipetune.data_utils.readers.cells import cell_text
from pipetune.data_utils.readers.lists import parsed_cell
from pipetune.data_utils.readers.spec import ReadSpec
from pipetune.data_utils.readers.table import Table
from pipetune.data_utils.schemas.binding import Columns
from pipetune.data_utils.schemas.offsets import cuts_a_word
from pipetune.data_utils.schemas.schema import Request
from pipetune.data_utils.schemas.spans import are_spans, stated_spans
from pipetune.data_utils.schemas.tagging import MARK_NAMES, TEXT_NAMES, WORD_NAMES, counts_words, marks_in, words_in
from pipetune.data_utils.schemas.tally import Tally
from pipetune.data_utils.schemas.usual_names import first_named
from pipetune.data_utils.sniffing.columns import known_columns, with_columns
from pipetune.data_utils.sniffing.empty_rows import check_empty_rows
from pipetune.data_utils.sniffing.exporters import sniff_annotations
from pipetune.data_utils.sniffing.offsets import Evidence, MarkedText, sniff_counting
from pipetune.data_utils.sniffing.other_columns import announce_unused, is_prose
from pipetune.data_utils.sniffing.tags import sniff_tag_spelling, sniff_word_spelling
from pipetune.data_utils.sniffing.word_rows import has_a_word_a_row, sniff_word_columns
from pipetune.utilities.errors import UserError

_JUDGED_ROWS = 200
_HAS_OFFSETS = re.compile(r"""(\{.entities.: ?)?\[\s*([\[(]\d+, ?\d+, ?["']|\{.*["'](start\w*|begin)["']:)""")
# Beside a text there may be its title, or a mark for each of its words, as in `pos_tags`.
_NO_PROSE = re.compile(r"(?i)(?:^|[\W_])(?:title|tag|label|token|word|[ux]?pos|lemma|chunk)s?$")


def lacks(table: Table, what: str, flag: str) -> UserError:
    return UserError(f"{table.origin.name} has no {what}. {table.overview()} Name them with {flag}.")


def sample_of(table: Table, rows: int) -> Table:
    """Returns a table of the first rows, which can be bound without using up the whole one."""
    sample = Table(table.origin, table.spec, table.names, iter(table.sample[:rows]))
    sample.answers = table.answers
    return sample


def announce_other_prose(table: Table, used: Collection[int | None]) -> None:
    unused = [column for column in table.columns if column not in used and not _NO_PROSE.search(table.names[column])]
    announce_unused(table, unused, "--data.text-columns")


def values_in(table: Table, column: int | None) -> list[Any]:
    """Returns what the first rows have in a column, where they have anything."""
    values = [] if column is None else [parsed_cell(cells[column]) for _, cells in table.sample[:_JUDGED_ROWS]]
    return [value for value in values if cell_text(value).strip() not in ("", "[]")]


def holds_spans(table: Table, column: int) -> bool:
    """Returns True for lists of spans. Label Studio's taxonomies and doccano's relations have no offsets."""
    return any(map(_HAS_OFFSETS.match, table.profile(column).values))


def _mark_columns(table: Table, texts: Collection[int]) -> list[int]:
    """Label Studio has a column for each set of labels, under a name that its user chose."""
    with_spans = [column for column in table.columns if column not in texts and holds_spans(table, column)]
    if with_spans and str(table.spec.exporter).startswith("label_studio"):
        return with_spans
    named = first_named(table, MARK_NAMES, but=texts)
    has_lists = any(isinstance(value, (list, dict)) for value in values_in(table, named))
    if with_spans and named not in with_spans and not has_lists:
        named = first_named(table, MARK_NAMES, but=set(table.columns) - set(with_spans))
        return with_spans[:1] if named is None else [named]
    return [] if named is None else [named]


def _text_column(table: Table, labels: Collection[int], *, has_tags: bool, has_spans: bool) -> int:
    words = first_named(table, WORD_NAMES, but=labels)
    text = first_named(table, TEXT_NAMES, but=labels)
    has_lists = any(isinstance(value, list) and not are_spans(value) for value in values_in(table, words))
    is_spaced = has_tags and any(isinstance(value, str) and " " in value for value in values_in(table, words))
    if words is not None and (text is None or is_spaced or (has_lists and not has_spans)):
        return words
    others = [column for column in table.columns if column not in labels and not table.profile(column).is_numeric]
    prose = [column for column in others if is_prose(table, column)]
    if text is None and len(prose or others) != 1:
        raise lacks(table, "text or words", "--data.text-columns")
    return (prose or others)[0] if text is None else text


def sniff_tagging_columns(table: Table, request: Request) -> ReadSpec:
    """Settles the columns, and whether a row holds a raw text, a sentence's words or one word."""
    spec = table.spec
    if spec.format == "conll":  # whose reader needed them
        return spec
    if spec.row_holds == "word" or (spec.row_holds is None and has_a_word_a_row(table)):
        return sniff_word_columns(table)
    if table.find("annotation_id") and not spec.exporter:
        table.spec = spec.choose("rows have an `annotation_id`", exporter="label_studio_short")
    known = known_columns(table, request)
    labels = known.labels or _mark_columns(table, known.texts)
    marks = [value for column in labels for value in values_in(table, column)]
    has_spans = any(isinstance(value, dict) or are_spans(value) for value in marks)
    has_tags = bool(marks) and not has_spans
    texts = known.texts[:1] or [_text_column(table, labels, has_tags=has_tags, has_spans=has_spans)]
    id_column = first_named(table, request.schema.ids) if known.id is None else known.id
    spec = with_columns(table, request, Columns(texts, labels, id_column))
    values = values_in(table, texts[0])
    has_lists = 2 * sum(isinstance(value, list) for value in values) > len(values)
    if has_lists or (has_tags and request.labels != "ignored"):
        return spec.choose("it has lists of words, or a tag for each word", row_holds="words")
    return spec.choose("it has no lists of words, and no tags", row_holds="text")


def _sniff_words(table: Table, request: Request, text: int, labels: list[int]) -> ReadSpec:
    spec = table.spec
    if spec.row_holds == "word":
        rows = [cells for _, cells in table.sample if any(cells)]
        words = [cell_text(cells[text]).strip() for cells in rows]
        marks = [cells[column] for cells in rows for column in labels]
    else:
        head = table.sample[:_JUDGED_ROWS]
        words = [cell_text(word).strip() for _, cells in head for word in words_in(cells[text])]
        marks = [mark for at, cells in head for mark in marks_in(cells, labels, spec, table.origin.at(at)) or ()]
    spec = sniff_word_spelling(spec, words)
    tags = [tag for tag in (cell_text(mark).strip() for mark in marks) if tag]
    return sniff_tag_spelling(spec, table.origin.name, tags, request.earlier) if tags else spec


def _refuse_word_offsets(table: Table, marked: MarkedText, cells: list[Any]) -> None:
    column = first_named(table, WORD_NAMES)
    words = None if column is None else parsed_cell(cells[column])
    spans = [(span.start, span.end or 0) for span in marked.spans]
    could_count_words = isinstance(words, list) and len(spans) > 1 and max(end for _, end in spans) <= len(words)
    if could_count_words and all(cuts_a_word(marked.text, span) for span in spans):
        raise counts_words(marked.place)


def _sniff_spans(table: Table, text_column: int, labels: list[int]) -> ReadSpec:
    """Looks at the whole file, for how its offsets count and for rows that nobody has reached."""
    spec = table.spec
    evidence = Evidence()
    numbers = []
    is_empty = []
    for number, cells in table.look_ahead():
        text = cell_text(cells[text_column])
        place = table.origin.at(number)
        marks = marks_in(cells, labels, spec, place)
        if text.strip() and marks is not None:
            numbers.append(number)
            is_empty.append(not marks)
        if marks and are_spans(marks) and evidence.wants(text):
            evidence.add(MarkedText(place, text, list(stated_spans(marks, place, Tally()))))
            _refuse_word_offsets(table, evidence.texts[-1], cells)
    if spec.exporter in (None, "none"):  # Label Studio's and Prodigy's rows say whether they are annotated
        check_empty_rows(spec, table.origin, numbers, is_empty)
    is_from_doccano = spec.label_column in (["label"], ["labels"]) or bool(table.find("Comments"))
    return sniff_counting(spec, evidence.texts, may_be_from_browser=is_from_doccano)


def sniff_tagging(table: Table, request: Request) -> ReadSpec:
    table.spec = sniff_tagging_columns(table, request)
    spec = table.spec = sniff_annotations(table, request)  # which refuses addresses in the place of texts
    (text,) = table.find_all(spec.text_columns[:1], "--data.text-columns")
    labels = [] if request.labels == "ignored" else table.find_all(spec.label_column, "--data.label-column")
    if request.labels == "required" and not labels:
        if spec.row_holds != "word" and len(table.names) > 1:
            raise lacks(table, "tags or spans", "--data.label-column")
        raise UserError(
            f"{table.origin.name} has no tags. Write a word and its tag in each line, with a tab between them and an "
            "empty line after each sentence, or name what is between them with --data.delimiter "
            "(docs/token_classification.md)."
        )
    if request.labels == "required" and spec.row_holds != "word":
        same_text = first_named(table, TEXT_NAMES) if spec.row_holds == "words" else None
        announce_other_prose(table, [text, same_text, *labels, *table.find(request.group_column or "")])
    if spec.row_holds == "text":
        return _sniff_spans(table, text, labels) if labels else spec
    return spec if spec.is_format_1 else _sniff_words(table, request, text, labels)
