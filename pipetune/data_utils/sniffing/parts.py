"""Which part to read of a file that has several: a workbook's sheet, a JSON object's list, or a split's folder."""

from __future__ import annotations

import logging
import os
import re
from pathlib import Path
from typing import AbstractSet, Any, Sequence

from pipetune.data_utils.readers.cells import filled_cells, find_name
from pipetune.data_utils.readers.json_files import load_document
from pipetune.data_utils.readers.sources import folder_entries
from pipetune.data_utils.readers.spec import ReadSpec
from pipetune.data_utils.schemas.usual_names import SPLIT_NAMES, count_names
from pipetune.data_utils.sniffing.headers import HEAD_ROWS, MAX_ROWS_ABOVE_HEADER, sniff_header
from pipetune.utilities.errors import UserError
from pipetune.utilities.wording import counted, listed, quoted

log = logging.getLogger(__name__)

_SPLIT_SUFFIX = re.compile(r"[-_ ]?(data|set|split|examples)$")
_TEXT_KEYS = ("text", "context", "content")
_LISTS_OF_A_RECORD = ("tokens", "paragraphs", "qas", "annotations", "completions", "messages", "conversations")


def _with_given_part(path: str, spec: ReadSpec, parts: Sequence[str], noun: str) -> ReadSpec:
    given = str(spec.sheet)
    found = find_name(parts, given) or find_name([part.rpartition(".")[2] for part in parts], given)
    if not found:
        raise UserError(f"{path} has no {noun} {quoted(given)}. Set --data.sheet to one of {listed(parts)}.")
    return spec.model_copy(update={"sheet": parts[found[0]]})


def sniff_sheet(path: str, spec: ReadSpec, expected: AbstractSet[str]) -> ReadSpec:
    """Settles the sheet of a workbook, and the header on it."""
    from pipetune.data_utils.readers.workbooks import sheet_origin, sheet_tops

    sheets = sheet_tops(path, HEAD_ROWS + (spec.header_row or 0) + len(spec.omit_rows or ()))
    if spec.sheet:
        spec = _with_given_part(path, spec, list(sheets), "sheet")
    else:
        tops = {
            title: rows[:MAX_ROWS_ABOVE_HEADER] for title, (is_visible, rows) in sheets.items() if is_visible and rows
        }
        tables = [title for title, top in tops.items() if sum(len(filled_cells(cells)) > 1 for _, cells in top) > 1]
        named = [title for title, top in tops.items() if any(count_names(cells, expected) for _, cells in top)]
        likely = [title for title in tables if title in named] or tables or named or list(tops)
        if len(likely) != 1:
            problem = f"has data on the sheets {listed(likely)}" if likely else "is empty, or its sheets are hidden"
            raise UserError(f"{path} {problem}. Choose one with --data.sheet.")
        spec = spec.choose("it is the only visible sheet with a table", sheet=likely[0])
    _, rows = sheets[str(spec.sheet)]
    return sniff_header(sheet_origin(path, spec), rows, spec, expected)


def _split_keys(document: dict[str, Any]) -> dict[str, str]:
    filled = [key for key, part in document.items() if isinstance(part, (list, dict)) and part]
    names = {key: _SPLIT_SUFFIX.sub("", key.casefold()) for key in filled}
    splits = {SPLIT_NAMES[name]: key for key, name in names.items() if name in SPLIT_NAMES}
    return splits if len(splits) > 1 else {}


def json_parts(path: str, encoding: str | None) -> tuple[dict[str, int], dict[str, str]]:
    """Returns the length of each list of records in a JSON object, by its key, and the key of each split."""
    document = load_document(path, encoding)
    if not isinstance(document, dict) or any(isinstance(document.get(key), str) for key in _TEXT_KEYS):
        return {}, {}
    prefix = ""
    wrapped = [key for key, part in document.items() if isinstance(part, dict) and _split_keys(part)]
    if len(wrapped) == 1 and not (_split_keys(document) or any(isinstance(part, list) for part in document.values())):
        prefix = f"{wrapped[0]}."
        document = document[wrapped[0]]
    has_columns = any(isinstance(document.get(key), list) for key in ("text", "columns"))
    kinds = dict if has_columns else (dict, list)
    lists = [key for key, part in document.items() if isinstance(part, list) and part and isinstance(part[0], kinds)]
    is_one_record = any(isinstance(document.get(key), list) for key in _LISTS_OF_A_RECORD) and (
        "title" in document or "tokens" in document or "id" in document or isinstance(document.get("data"), dict)
    )
    splits = _split_keys(document)
    keys = [] if is_one_record else [*lists, *splits.values()]
    return {prefix + key: len(document[key]) for key in keys}, {split: prefix + key for split, key in splits.items()}


def sniff_json_part(path: str, spec: ReadSpec) -> ReadSpec:
    """Settles which list of a JSON object holds the records."""
    lengths, splits = json_parts(path, spec.encoding)
    if len(lengths) < 2:  # whatever sheet is given is then for another of the run's files
        spec = spec.choose("it is the only list of records", sheet=None)
        return spec.model_copy(update={"sheet": next(iter(lengths), None)})
    if spec.sheet:
        return _with_given_part(path, spec, list(lengths), "list")
    if spec.split not in splits:
        raise UserError(
            f"{path} holds several lists of records: {listed(list(lengths))}. Choose one with --data.sheet."
        )
    others = [key for key in lengths if key not in splits.values()]
    if others and spec.split == "train":
        rows = counted(sum(map(lengths.__getitem__, others)), "row")
        problem = f"{listed(others)} are not the names of splits, so their {rows} are left out"
        log.warning("%s: %s. To use them, add them to the splits' lists.", path, problem)
    return spec.choose("it is named after the split", sheet=splits[str(spec.split)])


def split_folders(path: str) -> dict[str, str]:
    """Returns the names of folders such as `train` and `20news-bydate-test`, if there is one for training."""
    folders = [entry for entry in folder_entries(Path(os.path.expanduser(path))) if entry.is_dir()]
    splits = {SPLIT_NAMES.get(re.split("[-_]", folder.name.casefold())[-1], ""): folder for folder in folders}
    if "train" not in splits or not any(entry.is_dir() for entry in folder_entries(splits["train"])):
        return {}
    return {split: folder.name for split, folder in splits.items() if split}


def sniff_split_folder(path: str, spec: ReadSpec) -> ReadSpec:
    splits = split_folders(path)
    if not splits:
        return spec.model_copy(update={"sheet": None})
    if spec.sheet:
        return _with_given_part(path, spec, list(splits.values()), "folder")
    if spec.split not in splits:
        folders = [os.path.join(path, name) for name in splits.values()]
        raise UserError(f"{path} holds several splits. Name one of {', '.join(folders)}.")
    return spec.choose("it is named after the split", sheet=splits[str(spec.split)])
