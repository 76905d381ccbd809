"""The format of a file, and all else that its reader needs to know."""

from __future__ import annotations

import os
import re
from itertools import islice
from pathlib import Path
from typing import AbstractSet, Sequence

from pipetune.data_utils.readers.cells import filled_cells
from pipetune.data_utils.readers.class_folders import text_files
from pipetune.data_utils.readers.delimited import EXCEL_HINT, split_rows
from pipetune.data_utils.readers.json_files import parse_values
from pipetune.data_utils.readers.sources import open_bytes, read_lines, unpacked_name
from pipetune.data_utils.readers.spec import ReadSpec
from pipetune.data_utils.readers.table import Origin
from pipetune.data_utils.readers.text_lines import LEADING_LABEL
from pipetune.data_utils.schemas.schema import Request
from pipetune.data_utils.schemas.usual_names import count_names
from pipetune.data_utils.sniffing import dialects, pairs, parts, ranking, tagged_files
from pipetune.data_utils.sniffing.encodings import sniff_encoding
from pipetune.data_utils.sniffing.headers import sniff_header
from pipetune.options.memory_tables import MemoryTable
from pipetune.options.reading import named_character
from pipetune.utilities.encodings import guess_encoding
from pipetune.utilities.errors import UserError

_HEAD_LINES = 500
_HEAD_BYTES = 2**18
_REGULAR = 0.9  # So many lines of a .txt file must have the same tabs for it to be a table.

# A TFRecord begins with its length, in eight bytes.
_BINARY_FORMATS = {rb"(?s)(?!\0{3})...\0{5}": "tfrecord", rb"PAR1": "parquet", rb"PK\x03\x04": "workbook"}
_UNREAD_FORMATS = {
    rb"\xd0\xcf\x11\xe0": "an old or password-protected Excel file",
    rb"ARROW1|\xff\xff\xff\xff": "an Arrow file",
    rb"%PDF-": "a PDF",
    rb"SQLite format 3": "a database",
    rb"\x80[\x02-\x05]": "a pickle",
    rb"\x28\xb5\x2f\xfd": "compressed with Zstandard",
    rb"(?i:\s*<(!doctype html|html|\?xml))": "a web page or XML",
    rb"version https://git-lfs": "a Git LFS pointer to data that was not fetched",
}
_JSON_SUFFIXES = (".json", ".jsonl", ".ndjson")
_TABLE_SUFFIXES = (".csv", ".tsv", ".tab", *_JSON_SUFFIXES, ".parquet", ".xlsx", ".arrow", ".tf_record", ".tfrecord")
_JSON_START = re.compile(r'\s*(\[\s*)?\{\s*"[^"\n]*"\s*:')
_TREC_RUN = re.compile(r"\s*[^\s,;]+[\s,;]+Q0(?:[ \t,;]+[^\s,;]+){4}")
_ARFF_START = re.compile(r"(?i)(?:\s|%.*\n)*@relation\s")
_RASA_INTENTS = re.compile(r"(?m)^nlu:\s*(?:#.*\s*)*- +(?:intent|synonym|regex|lookup):")
# Not before a comma, nor before several tabs: that is a table whose class names have the prefix.
_FASTTEXT_LINE = re.compile(r'(?i)(?:^"?| )__label__[^\s,;|]+(?: |$|(?:\t__label__\S+)*\t[^\t]*$)')
_FASTTEXT_BEFORE_TAB = re.compile(r"(?i)(?:__label__\S+ )*__label__\S+\t")


def container_of(path: str) -> str:
    """Returns memory, folder, tfrecord, parquet, workbook or text. A file named .xls is often plain text."""
    if isinstance(path, MemoryTable):
        return "memory"
    if os.path.isdir(os.path.expanduser(path)):
        return "folder"
    with open_bytes(path) as stream:
        start = stream.read(64)
    for signature, description in _UNREAD_FORMATS.items():
        if re.match(signature, start):
            raise UserError(f"{path} is {description}. Save the data as CSV, JSON Lines, Parquet or .xlsx.")
    return next((name for signature, name in _BINARY_FORMATS.items() if re.match(signature, start)), "text")


def text_start(path: str, encoding: str | None) -> str:
    """Returns the start of a text file, whose first line may be all of it."""
    with open_bytes(path) as stream:
        start = stream.read(_HEAD_BYTES)
    text = start.decode(encoding or guess_encoding(start)[0], "replace")
    return re.sub("\r+\n?", "\n", text.lstrip("\ufeff"))


def _json_format(path: str, start: str) -> str | None:
    """Returns jsonl if each of the first lines is JSON by itself, json for other JSON, and None otherwise."""
    if not (_JSON_START.match(start) or unpacked_name(path).suffix.lower() in _JSON_SUFFIXES):
        return None
    try:
        values = [value for line in start.split("\n")[:-1][:3] for value in parse_values(line, path)]
    except UserError:
        return "json"
    return "jsonl" if len(values) > 1 else "json"


def _is_json_object(start: str) -> bool:
    return not start.lstrip().startswith("[")


def splits_in(path: str, encoding: str | None) -> list[str]:
    """Returns which of train, validation and test a file or folder holds side by side."""
    container = container_of(path)
    if container == "folder":
        return list(pairs.beir_splits(path) or parts.split_folders(path))
    if container != "text":
        return []
    try:
        start = text_start(path, encoding)
        if _json_format(path, start) == "json" and _is_json_object(start):
            return list(parts.json_parts(path, encoding or sniff_encoding([path], ReadSpec(file=path)).encoding)[1])
    except (UserError, LookupError, UnicodeError):
        pass  # reading the file will say what is wrong with it
    return []


def expected_rows(paths: Sequence[str]) -> int | None:
    """Estimates the rows from the lines in the files' first bytes, for a progress bar."""
    total = 0.0
    for path in paths:
        if container_of(path) != "text":
            return None
        with open_bytes(path) as stream:
            start = stream.read(_HEAD_BYTES)
            if not stream.seekable() or re.match(rb"\W{,3}\s*(\[|\{\s*\n)", start):
                return None
            total += len(start.splitlines()) * stream.seek(0, os.SEEK_END) / max(len(start), 1)
    return round(total) or None


def is_trec_run(path: str) -> bool:
    """Returns whether a file begins with a line of a TREC run."""
    return container_of(path) == "text" and bool(_TREC_RUN.match(text_start(path, None)))


def _is_fasttext(lines: list[str]) -> bool:
    """doccano begins the line of a text that has no label with a space."""
    labelled = sum(bool(_FASTTEXT_LINE.search(line.strip())) for line in lines)
    others = [line for line in lines if not (_FASTTEXT_LINE.search(line.strip()) or line.startswith((" ", '" ')))]
    return labelled > len(others)


def _with_fasttext_dialect(path: str, spec: ReadSpec, lines: list[str]) -> ReadSpec:
    if 2 * sum(bool(_FASTTEXT_BEFORE_TAB.match(line)) for line in lines) > len(lines):
        spec = spec.choose("a tab follows the labels", delimiter="tab")
        spec = spec.choose("it is how the whole file uses quotes", quoting=dialects.quotes_enclose_tabs(path, spec))
        has_header = "\t" in lines[0] and "__label__" not in lines[0]
        first_number = next(number for number, cells in split_rows(path, spec) if cells)
        return spec.choose("it holds column names", omit_rows=[first_number] if has_header else None)
    is_quoted = any(line.startswith(('"__label__', '" ')) for line in lines) and not spec.is_format_1
    return spec.choose("whole lines are in quotes, as doccano writes them", quoting=is_quoted or None)


def _has_leading_labels(path: str, spec: ReadSpec, request: Request, lines: list[str]) -> bool:
    leading = [match[1] for match in map(LEADING_LABEL.fullmatch, lines) if match]
    if unpacked_name(path).suffix.lower() == ".csv" and all(re.search("[,;|]", line) for line in lines):
        return False  # a table whose texts begin alike
    if 2 * sum(":" in label for label in leading) > len(lines):
        return True
    has_numbers = len(lines) == len(leading) >= 2 * len(set(leading)) > 0 and not all(map(_TREC_RUN.match, lines))
    was_trained_on_such = any(earlier.format == "labelled_lines" for earlier in request.earlier)
    if has_numbers and request.labels != "required" and not was_trained_on_such:
        spec.doubt(
            f"{path}: every line begins with one of a few numbers",
            {"If they are labels": {"format": "labelled_lines"}, "If they belong to the texts": {"format": "lines"}},
        )
    return has_numbers


def _delimiter_fit(lines: list[str], spec: ReadSpec, request: Request, expected: AbstractSet[str]) -> dialects.Fit:
    """Returns the delimiter that fits best, which is `none` for a single column."""
    if spec.delimiter:
        return dialects.best_fit(lines, [spec.delimiter], expected)
    fit = dialects.best_fit(lines, dialects.DELIMITERS, expected)
    first = "".join(filled_cells(lines)[:1])
    is_single_name = (
        not fit.names and str(named_character(fit.delimiter)) not in first and count_names([first], expected)
    )
    # Where no labels are needed, lines whose commas all come before a space are sentences.
    has_bare_comma = re.search(r',(?! )|[\d"],', "".join(lines))
    is_prose = fit.delimiter == "," and not (request.labels == "required" or fit.names > 1 or has_bare_comma)
    return dialects.Fit("none") if is_single_name or is_prose or not fit.width else fit


def _text_format(path: str, spec: ReadSpec, request: Request, lines: list[str], expected: AbstractSet[str]) -> ReadSpec:
    """Chooses among the formats that are read a line at a time. `lines` are the first that are not blank."""
    suffix = unpacked_name(path).suffix.lower()
    if request.schema.task == "ranking":
        return ranking.sniff_format(path, spec, request, lines)
    if spec.delimiter or spec.header or spec.header_row:
        return spec.choose("an option describes a table", format="delimited")
    is_named_a_table = suffix in _TABLE_SUFFIXES or spec.text_columns or spec.label_column
    if request.schema.task == "text_to_text" and not is_named_a_table:
        return spec.choose("neither its name nor an option says that it is a table", format="lines")
    if _is_fasttext(lines):
        return spec.choose("its lines have __label__", format="fasttext")
    if _has_leading_labels(path, spec, request, filled_cells(lines)):
        return spec.choose("each line begins with one of a few labels", format="labelled_lines")
    if suffix in (".txt", ".text") and not (lines and EXCEL_HINT.fullmatch(lines[0])):
        fit = _delimiter_fit(lines, spec, request, expected)
        has_regular_tabs = fit.delimiter == "tab" and fit.regularity > _REGULAR
        if not (fit.width and (request.labels == "required" or fit.names > 1 or has_regular_tabs)):
            return spec.choose("it is a text file that shows no columns", format="lines")
    return spec.choose("it is text, and in no other format", format="delimited")


def _with_dialect(
    path: str, spec: ReadSpec, request: Request, lines: list[str], expected: AbstractSet[str]
) -> ReadSpec:
    hint = EXCEL_HINT.fullmatch(lines[0]) if lines else None
    if hint:
        spec = spec.choose("the first line names it", delimiter=hint[1])
        lines = lines[1:]
    delimiter = named_character(spec.delimiter)
    if delimiter and (len(delimiter) != 1 or delimiter in "\"'\r\n"):
        raise UserError(f"--data.delimiter must be one character, such as ';', or 'tab', not {delimiter!r}.")
    fit = _delimiter_fit(lines, spec, request, expected)
    if not spec.delimiter:
        reason = f"it gives rows of {fit.width} cells" if fit.width else "no sign divides the lines evenly"
        spec = spec.choose(reason, delimiter=fit.delimiter)
    spec = dialects.sniff_quotes(path, spec, filled_cells(lines), fit.width or 1)
    return sniff_header(Origin(path), split_rows(path, spec), spec, expected)


def _sniff_text(path: str, spec: ReadSpec, request: Request, expected: AbstractSet[str]) -> ReadSpec:
    start = text_start(path, spec.encoding)
    if not spec.format:
        if _ARFF_START.match(start):
            raise UserError(
                f"{path} is in Weka's ARFF format. Save it as CSV from Weka's Explorer, or with "
                "`java weka.core.converters.CSVSaver -i DATA.arff -o DATA.csv`."
            )
        spec = spec.choose("its name or its first characters show it", format=_json_format(path, start))
    if not spec.format and _RASA_INTENTS.search(start):
        spec = spec.choose("it lists intents under `nlu`", format="rasa")
    if spec.format == "json" and pairs.is_llama_index(path, spec, start):
        spec = spec.choose("it has queries, a corpus and their relevant_docs", format="llama_index")
    if spec.format == "json":
        return parts.sniff_json_part(path, spec) if _is_json_object(start) else spec
    if spec.format in ("jsonl", "rasa", "llama_index"):
        return spec

    lines = [line for line in islice(read_lines(path, spec.encoding), _HEAD_LINES) if line.strip()]
    if lines and request.schema.task == "token_classification" and spec.format in (None, "conll"):
        spec = tagged_files.sniff_word_lines(path, spec, expected) or spec
    if not spec.format:
        spec = _text_format(path, spec, request, lines, expected)
    if spec.format == "delimited":
        return _with_dialect(path, spec, request, lines, expected)
    if spec.format == "fasttext":
        return _with_fasttext_dialect(path, spec, lines)
    return ranking.sniff_lines(path, spec, request, lines) if spec.format == "trec" else spec


def _folder_format(path: str, spec: ReadSpec, trained_encoding: str | None) -> ReadSpec:
    spec = parts.sniff_split_folder(path, spec.choose("it is a folder", format="class_folders"))
    files = list(map(str, text_files(Path(os.path.expanduser(path), spec.sheet or ""))))
    tables = [file for file in files if unpacked_name(file).suffix.lower() in _TABLE_SUFFIXES]
    if tables or not files:
        example = f", such as {tables[0]}" if tables else ""
        raise UserError(f"{path} is a folder, but not one of text files by class. Name the files in it{example}.")
    return sniff_encoding(files, spec, trained_encoding)


def sniff_format(path: str, spec: ReadSpec, request: Request, expected: AbstractSet[str]) -> ReadSpec:
    """Returns a spec with which the file can be read. `expected` holds the keys of likely column names."""
    container = container_of(path)
    trained_encoding = next((earlier.given.get("encoding") for earlier in request.earlier), None)
    if container == "memory":
        return spec
    may_be_several = request.schema.task == "token_classification" and container in ("folder", "text")
    if may_be_several and (several := tagged_files.sniff_several_files(path, spec, trained_encoding)):
        return several
    if container == "folder" and pairs.beir_judgements(path):
        return pairs.sniff_beir(path, spec)
    if spec.format == "beir":
        raise UserError(f"{path} is no folder with corpus.jsonl, queries.jsonl and qrels/. Leave --data.format out.")
    if container == "folder":
        return _folder_format(path, spec, trained_encoding)
    if container == "tfrecord":
        raise UserError(f"{path} holds TFRecords, where a table is needed. Name a CSV file or a workbook.")
    is_binary = container != "text" or spec.format in ("parquet", "workbook", "class_folders")
    if is_binary and spec.format not in (None, container):
        raise UserError(f"{path} is a {container} file, and not {spec.format}. Leave --data.format out.")
    if container == "text":
        return _sniff_text(path, sniff_encoding([path], spec, trained_encoding), request, expected)
    spec = spec.choose("its first bytes show it", format=container)
    return parts.sniff_sheet(path, spec, expected) if container == "workbook" else spec
