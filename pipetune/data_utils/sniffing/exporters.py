"""Which tool wrote a table's records."""

from __future__ import annotations

import re
from typing import Any

from pipetune.data_utils.readers.cells import name_key
from pipetune.data_utils.readers.exporters import ANNOTATION_LISTS, MESSAGE_LISTS, objects_in
from pipetune.data_utils.readers.spec import ReadSpec
from pipetune.data_utils.readers.squad import PART_NAMES
from pipetune.data_utils.readers.table import Table
from pipetune.data_utils.schemas.schema import Request
from pipetune.data_utils.schemas.usual_names import TEXT_TIERS, best_named
from pipetune.data_utils.sniffing.other_columns import is_prose
from pipetune.options.fields import SPAN_TASKS
from pipetune.utilities.errors import UserError
from pipetune.utilities.wording import quoted

_VERDICTS = {"accept", "reject", "ignore"}
_ADDRESS = re.compile(
    r"/data/(?:upload|local-files|uploads?)/.*|(?:https?|s3|gs|azure-blob|upload)://\S+|upload/\d+/.*"
)


def _lists(table: Table, names: tuple[str, ...]) -> list[Any]:
    """Returns the lists that the first rows have in columns of these names."""
    columns = [column for name in names for column in table.find(name)]
    return [values[column] for _, values in table.sample for column in columns if isinstance(values[column], list)]


def _objects(table: Table, names: tuple[str, ...]) -> list[dict[str, Any]]:
    return [item for items in _lists(table, names) for item in objects_in(items)]


def _has_verdicts(table: Table) -> bool:
    values = [value for column in table.find("answer")[:1] for value in table.profile(column).values]
    return bool(values) and set(map(name_key, values)) <= _VERDICTS


def sniff_exporter(table: Table) -> ReadSpec:
    spec = table.spec
    if _lists(table, ANNOTATION_LISTS) and any(name.startswith("data.") for name in table.names):
        return spec.choose("records have `data` and `annotations`", exporter="label_studio")
    if table.find("id") and table.find("annotation_id"):
        return spec.choose("rows have an `id` and an `annotation_id`", exporter="label_studio_short")
    annotations = _objects(table, ANNOTATION_LISTS)
    are_classes = all("label" in each and not {"start_offset", "start", "points"} & each.keys() for each in annotations)
    if annotations and are_classes and not table.find("label"):
        return spec.choose("each of its `annotations` has a `label`", exporter="doccano")
    if any(map(table.find, PART_NAMES)) and (table.find("qas") or _objects(table, PART_NAMES)):
        return spec.choose("records hold paragraphs or questions, as SQuAD's do", exporter="squad")
    messages = _objects(table, MESSAGE_LISTS)
    if messages and all("role" in each or "from" in each for each in messages) and not table.find("text"):
        return spec.choose("records are lists of messages with roles", exporter="chat")
    if _has_verdicts(table):
        return spec.choose("its `answer` is accept, reject or ignore", exporter="prodigy")
    return spec


def refuse_addresses(table: Table) -> None:
    """Label Studio keeps the address of a text that was imported as a file, and exports only that."""
    spec = table.spec
    if not str(spec.exporter).startswith("label_studio") or spec.is_given("text_columns") or spec.is_format_1:
        return
    imported = [column for column in table.columns if table.names[column].startswith("data.")] or table.columns
    named = best_named(table, imported, TEXT_TIERS)
    # Beside a text of an unusual name, an address says only where the text is from.
    has_prose = any(is_prose(table, column) for column in imported)
    for column in named or ([] if has_prose else imported):
        values = table.profile(column).values
        addresses = sorted(filter(_ADDRESS.fullmatch, values))
        if 2 * len(addresses) > len(values):
            raise UserError(
                f"{table.origin.name}: the texts are not in this export of Label Studio, only their addresses, such as "
                f"{quoted(addresses[0])}. Put each file's text in the place of its address. If the addresses "
                f"themselves are to be learnt, pass {spec.flags({'text_columns': [table.title(column)]})}."
            )


def sniff_annotations(table: Table, request: Request) -> ReadSpec:
    """Settles which rows of a labelling tool count, once the columns are known."""
    spec = table.spec
    if spec.exporter == "prodigy" and list(map(name_key, spec.label_column)) == ["answer"]:
        is_from_prodigy = any(map(table.find, ("label", "accept", "spans", "_input_hash")))
        return spec if is_from_prodigy else spec.choose("the answers are people's own classes", exporter="none")
    if spec.exporter not in ("label_studio", "label_studio_short"):
        return spec
    if request.schema.task in SPAN_TASKS:
        return spec.choose("a later annotation of spans corrects the earlier ones", annotations="latest")
    if spec.exporter == "label_studio" or (spec.label_column and request.schema.task == "classification"):
        return spec.choose("several annotators' answers are put to a vote", annotations="commonest")
    return spec.choose("each row is an example", annotations="all")
