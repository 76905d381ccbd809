"""One example in each line: a bare text, fastText's `__label__spam text`, or TREC's `HUM:ind text`."""

from __future__ import annotations

import re
from typing import Iterator

from pipetune.data_utils.readers.delimited import filled_rows
from pipetune.data_utils.readers.sources import read_lines
from pipetune.data_utils.readers.spec import ReadSpec
from pipetune.data_utils.readers.table import Origin, Row, Table, empty_file

LEADING_LABEL = re.compile(r"([A-Z]+:[a-z]+|-?\d{1,2})[ \xa0]+([^\t]*[^\W\d][^\t]*)")
_FASTTEXT_LABEL = re.compile(r"(?i)(?<!\S)__label__(\S+)\s*(?:, )?")


def _fasttext_values(line: str, spec: ReadSpec) -> list[object]:
    if not spec.is_format_1:
        line = line.partition(" __comment__")[0]  # doccano appends its annotators' comments
    return [_FASTTEXT_LABEL.sub("", line), _FASTTEXT_LABEL.findall(line) or None]


def read_fasttext(path: str, spec: ReadSpec) -> Table:
    rows = ((number, _fasttext_values("\t".join(cells), spec)) for number, cells in filled_rows(path, spec))
    return Table(Origin(path), spec, ["text", "label"], rows)


def _text_and_label(line: str) -> list[str | None]:
    match = LEADING_LABEL.fullmatch(line)
    return [match[2], match[1]] if match else [line, None]


def read_labelled_lines(path: str, spec: ReadSpec) -> Table:
    rows = ((number, _text_and_label(cells[0].strip())) for number, cells in filled_rows(path, spec))
    return Table(Origin(path), spec, ["text", "label"], rows)


def _plain_rows(path: str, spec: ReadSpec) -> Iterator[Row]:
    last = 0
    for number, line in enumerate(read_lines(path, spec.encoding), 1):
        if line.strip():
            yield from ((blank, [""]) for blank in range(last + 1, number))
            last = number
            if number not in (spec.omit_rows or ()):
                yield number, [line.strip()]
    if not last:
        raise empty_file(path)


def read_plain_lines(path: str, spec: ReadSpec) -> Table:
    """Blank lines between texts are kept, so that the nth prediction belongs to the nth line."""
    return Table(Origin(path), spec, [""], _plain_rows(path, spec))
