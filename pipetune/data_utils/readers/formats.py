"""The one reader of each format."""

from __future__ import annotations

from functools import partial
from typing import Callable

from pipetune.data_utils.readers import class_folders, delimited, exporters, in_memory, json_files, rasa, text_lines
from pipetune.data_utils.readers.brat import read_brat
from pipetune.data_utils.readers.conll import read_conll
from pipetune.data_utils.readers.retrieval_sets import read_beir, read_llama_index
from pipetune.data_utils.readers.sentence_lines import read_iob, read_two_files
from pipetune.data_utils.readers.spec import ReadSpec
from pipetune.data_utils.readers.squad import unwrap_squad
from pipetune.data_utils.readers.table import Table
from pipetune.options.memory_tables import MemoryTable


def _read_parquet(path: str, spec: ReadSpec) -> Table:
    from pipetune.data_utils.readers.parquet import read_parquet  # most runs need not wait for its library

    return read_parquet(path, spec)


def _read_workbook(path: str, spec: ReadSpec) -> Table:
    from pipetune.data_utils.readers.workbooks import read_workbook  # nor for this one's

    return read_workbook(path, spec)


# By `ReadSpec.format`.
READERS: dict[str, Callable[[str, ReadSpec], Table]] = {
    "delimited": delimited.read_delimited,
    "json": json_files.read_json,
    "jsonl": json_files.read_json_lines,
    "parquet": _read_parquet,
    "workbook": _read_workbook,
    "lines": text_lines.read_plain_lines,
    "fasttext": text_lines.read_fasttext,
    "labelled_lines": text_lines.read_labelled_lines,
    "class_folders": class_folders.read_class_folders,
    "rasa": rasa.read_rasa,
    "trec": delimited.read_trec,
    "conll": read_conll,
    "iob": read_iob,
    "two_files": read_two_files,
    "brat": read_brat,
    "beir": read_beir,
    "llama_index": read_llama_index,
}

# By `ReadSpec.exporter`. The records of other exporters need no unwrapping.
UNWRAPPERS: dict[str, Callable[[Table], Table]] = {
    "label_studio": exporters.unwrap_label_studio,
    "doccano": exporters.unwrap_doccano,
    "chat": exporters.unwrap_chat,
    "squad": unwrap_squad,
}


def read_wrapped(path: str, spec: ReadSpec) -> Table:
    """Returns the records of a file or of a table in memory, as their exporter wrote them."""
    if isinstance(path, MemoryTable):
        return json_files.records_table(in_memory.origin_of(path), spec, partial(in_memory.numbered_records, path))
    return READERS[str(spec.format)](path, spec)


def unwrapped(table: Table) -> Table:
    unwrap = UNWRAPPERS.get(str(table.spec.exporter))
    return unwrap(table) if unwrap else table


def read(path: str, spec: ReadSpec) -> Table:
    """Returns the table in a file, read just as `spec` says."""
    return unwrapped(read_wrapped(path, spec))
