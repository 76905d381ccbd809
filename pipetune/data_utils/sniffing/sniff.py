"""The steps from a file and the user's options to its `ReadSpec`."""

from __future__ import annotations

from itertools import islice
from typing import Callable

from pipetune.data_utils.readers.cells import cell_text, name_key
from pipetune.data_utils.readers.formats import read_wrapped, unwrapped
from pipetune.data_utils.readers.json_files import line_values, records_table
from pipetune.data_utils.readers.spec import ReadSpec
from pipetune.data_utils.readers.table import SAMPLE_ROWS, Origin, Table
from pipetune.data_utils.schemas.schema import CLASSIFICATION, Request
from pipetune.data_utils.schemas.usual_names import USUAL_NAMES, count_names
from pipetune.data_utils.sniffing import columns, exporters, pairs, questions, ranking, tagging
from pipetune.data_utils.sniffing.formats import sniff_format
from pipetune.options.fields import PAIR_TASKS
from pipetune.options.reading import as_list
from pipetune.utilities.errors import UserError

# By the task. Each returns the table's spec with the columns settled.
COLUMN_SNIFFERS: dict[str, Callable[[Table, Request], ReadSpec]] = {
    "classification": columns.sniff_columns,
    "text_to_text": columns.sniff_columns,
    "ranking": ranking.sniff_columns,
    "embedding": pairs.sniff_pairs,
    "token_classification": tagging.sniff_tagging,
    "question_answering": questions.sniff_questions,
}


def _expected_names(spec: ReadSpec, request: Request) -> frozenset[str]:
    """Returns the keys of the names by which a header is known."""
    named = list(request.output_names)
    for each in (spec, *request.earlier):
        named += [*each.text_columns, *each.label_column, *as_list(each.id_column)]
    keys = {*map(name_key, named), *request.earlier_names}
    return request.schema.usual_names | {key for key in keys if key and not key.isdigit()}


def preview(path: str, spec: ReadSpec, request: Request) -> Table:
    """Returns a table of the first records, with no columns chosen, to tell which task a file is for."""
    spec = sniff_format(path, spec, request, _expected_names(spec, request))
    if spec.format == "jsonl":  # which is otherwise read to its end, for keys that only late records have
        head = list(islice(line_values(path, spec.encoding), SAMPLE_ROWS))
        table = records_table(Origin(path), spec, lambda: head)
    else:
        table = read_wrapped(path, spec)
    table.spec = exporters.sniff_exporter(table)
    return unwrapped(table)


def sniff(path: str, spec: ReadSpec, request: Request) -> Table:
    """Fills in all that `spec` leaves unset. Returns the table, which was opened for that, with the whole spec."""
    expected = _expected_names(spec, request)
    spec = sniff_format(path, spec, request, expected)
    table = read_wrapped(path, spec)
    has_lists_as_rows = spec.format in (None, "json", "jsonl") and not table.has_header and spec.header is None
    if has_lists_as_rows and count_names(list(map(cell_text, table.sample[0][1])), expected) > 1:
        table = read_wrapped(path, spec.choose("the first list has usual column names", header=True))
    if not table.sample:
        what = "has column names but no rows" if table.has_header else "is empty"
        raise UserError(f"{table.origin.name} {what}. Export it again, or name another file.")

    if request.schema.task not in PAIR_TASKS:
        table.spec = exporters.sniff_exporter(table)
    table = unwrapped(table)
    exporters.refuse_addresses(table)
    table.spec = COLUMN_SNIFFERS[request.schema.task](table, request)
    table.spec = exporters.sniff_annotations(table, request)
    table.spec = table.spec.model_copy(update={"header_digest": columns.header_digest(table.names)})
    return table


def read_table(path: str) -> tuple[list[str], list[list[str]]]:
    """Returns the column titles and all the rows of a small file that holds no examples, as text."""
    table = read_wrapped(path, sniff_format(path, ReadSpec(file=path), Request(CLASSIFICATION), USUAL_NAMES))
    rows = [list(map(cell_text, values)) for _, values in table.rows]
    return table.titles(table.columns), list(filter(any, rows))
