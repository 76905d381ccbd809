"""The layout and the columns of a ranking file."""

from __future__ import annotations

import logging
import re
from pathlib import Path

from pipetune.data_utils.readers.cells import as_number, cell_text, name_key
from pipetune.data_utils.readers.delimited import filled_rows
from pipetune.data_utils.readers.sources import unpacked_name
from pipetune.data_utils.readers.spec import ReadSpec
from pipetune.data_utils.readers.table import Table
from pipetune.data_utils.schemas import ranking
from pipetune.data_utils.schemas.schema import Request
from pipetune.data_utils.schemas.usual_names import best_named, count_names
from pipetune.data_utils.sniffing import dialects
from pipetune.data_utils.sniffing.other_columns import is_prose
from pipetune.utilities.errors import UserError

log = logging.getLogger(__name__)

_COMMA_SEPARATED = re.compile(r"[^\s,;]+(?:[,;] *[^\s,;]+)+")
# The places of the query, the document and the value, by the fields in a line. BEIR's judgements leave out the 0.
_PLACES = {
    "candidates": {2: [0, 1], 3: [0, 1, 2], ranking.RUN_FIELDS: [0, 2, 4]},
    "judgements": {3: [0, 1, 2], 4: [0, 2, 3]},
}


def sniff_format(path: str, spec: ReadSpec, request: Request, lines: list[str]) -> ReadSpec:
    """A file with a header or with commas is a table like any other. Otherwise its lines may differ in length."""
    has_texts = request.schema is ranking.TEXTS
    first = lines[0].strip() if lines else ""
    expected = request.schema.usual_names | set(map(name_key, re.findall(r"\w+_id\b", first)))
    delimiters = dialects.DELIMITERS if has_texts else [*dialects.DELIMITERS, "space"]
    fit = dialects.best_fit(lines, [spec.delimiter] if spec.delimiter else delimiters, expected)
    names_every_field = fit.delimiter != "space" or len(first.split()) == fit.width
    if spec.header or (fit.names > 1 and names_every_field and spec.header is None):
        return spec.choose("a row has usual column names", format="delimited", delimiter=fit.delimiter, header=True)
    is_named_csv = unpacked_name(path).suffix.lower() == ".csv" and "\t" not in first
    is_csv = is_named_csv or (fit.width and not any("\t" in line for line in lines))
    if is_csv if has_texts else _COMMA_SEPARATED.fullmatch(first):
        return spec.choose("it has commas or semicolons, and no column names", format="delimited", header=False)
    return spec.choose("it has no column names", format="trec")


def sniff_lines(path: str, spec: ReadSpec, request: Request, lines: list[str]) -> ReadSpec:
    """Settles how the lines of the format `trec` are cut, and how many fields they have."""
    first = "".join(lines[:1])
    if request.schema is ranking.TEXTS:
        # A text may well begin and end with a quote of its own. It does not if its id has them, or if it doubles some.
        is_written_by_csv = any(line.startswith('"') or '""' in line for line in lines)
        is_quoted = is_written_by_csv and dialects.quotes_enclose_tabs(path, spec)
        spec = spec.choose("texts follow their ids after a tab", delimiter="tab", quoting=is_quoted)
        widest = max((line.rstrip().count("\t") + 1 for line in lines), default=0)
        named = [int(title) for title in spec.text_columns if title.isdigit()]
        return spec.choose("the longest of the first lines has so many", column_count=max(2, widest, *named))
    delimiter = "tab" if '"' in first and "\t" in first else "space"
    spec = spec.choose("the first line is written so", delimiter=delimiter, quoting='"' in first)
    rows = filled_rows(path, spec)
    number, cells = next(rows, (0, []))
    if count_names(cells[:1], request.schema.usual_names) and not spec.is_given("omit_rows"):
        spec = spec.choose("it holds column names", omit_rows=[number])
        _, cells = next(rows, (0, []))
    return spec.choose("the first line has so many", column_count=len(cells) or None)


def _with_run_values(table: Table, spec: ReadSpec, query: int, document: int, value: int) -> ReadSpec:
    name = name_key(table.names[value])
    if name in ("rank", "score") or len(table.names) != 3 or spec.run_values:
        return spec.choose("the layout of the file says so", run_values="rank" if name == "rank" else "score")
    rows = [list(map(cell_text, values)) for _, values in table.look_ahead() if len(values) == 3]
    numbers = [as_number(cells[value].strip()) or 0 for cells in rows]
    are_whole = not any(number % 1 for number in numbers)
    places = {(cells[query], number) for cells, number in zip(rows, numbers)}
    if are_whole and len(places) == len(rows) and min(numbers) in (0, 1):
        return spec.choose("they count each query's documents", run_values="rank")
    if are_whole and all(cells[document].strip().isdigit() for cells in rows):
        spec.doubt(
            f"{table.origin.name}: the third field is a whole number, like the ids. {ranking.TRIPLES_FIX}",
            {"If it is a score": {"run_values": "score"}, "If it is a rank": {"run_values": "rank"}},
        )
    return spec.choose("they do not count each query's documents", run_values="score")


def _id_columns(table: Table, request: Request) -> ReadSpec:
    schema = request.schema
    spec = table.spec
    ids = table.find_all(spec.text_columns, "text_columns") or [
        *best_named(table, table.columns, ranking.QUERY_IDS)[:1],
        *best_named(table, table.columns, ranking.DOCUMENT_IDS)[:1],
    ]
    values = table.find_all(spec.label_column, "--data.label-column") or best_named(table, table.columns, schema.labels)
    places = _PLACES[schema.part].get(min(len(table.names), ranking.RUN_FIELDS))
    reason = "they have usual names"
    if len(ids) != 2 or not (values or schema is ranking.CANDIDATES):
        if not places:
            raise ranking.wrong_fields(table.origin.at(table.sample[0][0]), len(table.names), schema)
        ids = ids if len(ids) == 2 else places[:2]
        reason = f"they have these places in lines of {len(table.names)} fields"
    values = values[:1] or [place for place in (places or [])[2:] if place not in ids]
    spec = spec.choose(reason, text_columns=table.titles(ids), label_column=table.titles(values))
    return _with_run_values(table, spec, ids[0], ids[1], values[0]) if values and schema is ranking.CANDIDATES else spec


def _named_text_columns(table: Table, spec: ReadSpec) -> ReadSpec:
    filled = [column for column in table.columns if table.profile(column).filled]
    with_id = [column for column in table.columns if table.names[column].endswith("_id")]
    exact = [column for column in with_id if table.names[column] == "_id"]
    ids = (exact or best_named(table, table.columns, ranking.TEXTS.ids) or with_id)[:1]
    usual = ranking.QUERY_TEXTS if spec.holds == "queries" else ranking.DOCUMENT_TEXTS
    title = best_named(table, table.columns, [{"title"}])[:1]
    body = (best_named(table, filled, usual) or best_named(table, table.columns, usual))[:1]
    if not ((ids or spec.id_column) and (title or body or spec.text_columns)):
        fix = "Name them with --data.id-column and --data.text-columns"
        raise UserError(f"{table.origin.name} has no id with a text. {table.overview()} {fix}.")
    unused = [column for column in filled if column not in (*ids, *title, *body) and is_prose(table, column)]
    if unused and not spec.text_columns:
        problem = f"{table.origin.name}: the text in {table.shown(unused)} is not used"
        if not body and spec.holds != "queries":
            both = {"text_columns": table.titles([*title, unused[0]])}
            spec.doubt(problem, {"To use it": both, "To use the title alone": {"text_columns": table.titles(title)}})
        log.warning("%s. To use it, set --data.text-columns.", problem)
    spec = spec.choose("it has a usual name", id_column=table.title(ids[0]) if ids else None)
    return spec.choose("they have usual names", text_columns=table.titles([*title, *body]))


def sniff_columns(table: Table, request: Request) -> ReadSpec:
    if request.schema is not ranking.TEXTS:
        return _id_columns(table, request)
    spec = table.spec
    if not table.has_header and any(cell.casefold() in ranking.KINDS for cell in table.cells(0)):
        return spec.choose("lines begin with `query` or `doc`", holds="both", id_column="2")
    # Ids of queries and of documents often coincide, so a file must tell by its name which it holds.
    has_queries = re.search("quer|topic|question", Path(spec.file).name, re.IGNORECASE)
    spec = spec.choose("the file's name says so", holds="queries" if has_queries else "documents")
    return _named_text_columns(table, spec) if table.has_header else spec.choose("it comes first", id_column="1")
