"""A tagged sentence in each line: spaCy's .iob files, and a file of sentences beside a file of their tags."""

from __future__ import annotations

import os
import re
from itertools import zip_longest
from pathlib import Path
from typing import Iterator

from pipetune.data_utils.readers.delimited import split_rows
from pipetune.data_utils.readers.spec import ReadSpec
from pipetune.data_utils.readers.table import Origin, Row, Table
from pipetune.data_utils.readers.tags import TaggedFileError

# What stands in the name of a file of sentences, and what stands for that in the name of the file of their tags.
_NAME_PAIRS = [("in", "out"), ("src", "tgt")]
_NAME_PAIRS += [(words, tags) for words in ("words", "tokens", "sentences", "text") for tags in ("tags", "labels")]


def spaced_lines(path: str, spec: ReadSpec) -> Iterator[Row]:
    return split_rows(path, spec.model_copy(update={"delimiter": "space", "quoting": False}))


def _iob_rows(path: str, spec: ReadSpec) -> Iterator[Row]:
    for number, items in spaced_lines(path, spec):
        words = [item.partition("|")[0] or "|" for item in items]
        tags = [item.rpartition("|")[2] if "|" in item else "" for item in items]
        if items:
            yield number, [words, tags]


def read_iob(path: str, spec: ReadSpec) -> Table:
    """Reads lines such as `Ada|NNP|B-PER sings|VBZ|O`."""
    return Table(Origin(path), spec, ["tokens", "tags"], _iob_rows(path, spec))


def file_pairs(path: str) -> list[tuple[Path, Path]]:
    """Returns the files of sentences and of tags, such as seq.in and seq.out, of a folder or of one of these files."""
    named = Path(os.path.expanduser(path))
    pairs = []
    for file in sorted(named.iterdir()) if named.is_dir() else [named]:
        for words_part, tags_part in _NAME_PAIRS:
            words = file.with_name(re.sub(f"(?<![a-z]){tags_part}(?![a-z])", words_part, file.name))
            tags = file.with_name(re.sub(f"(?<![a-z]){words_part}(?![a-z])", tags_part, file.name))
            if words != tags and words.is_file() and tags.is_file():
                pairs.append((words, tags))
    return list(dict.fromkeys(pairs))


def _paired_rows(words_file: str, tags_file: str, spec: ReadSpec) -> Iterator[Row]:
    lines = zip_longest(spaced_lines(words_file, spec), spaced_lines(tags_file, spec), fillvalue=(0, []))
    for number, ((_, words), (_, tags)) in enumerate(lines, 1):
        if bool(words) != bool(tags):
            raise TaggedFileError(f"Only one of {words_file} and {tags_file} has a line {number}. Align them.")
        if words:
            yield number, [words, tags]


def read_two_files(path: str, spec: ReadSpec) -> Table:
    pairs = file_pairs(path)
    if len(pairs) != 1:
        raise TaggedFileError(f"{path} is not one pair such as seq.in and seq.out. Name the file of sentences.")
    words_file, tags_file = map(str, pairs[0])
    return Table(Origin(words_file), spec, ["tokens", "tags"], _paired_rows(words_file, tags_file, spec))
