"""Sources and targets, from two columns of a table or from two files whose lines correspond.

A split's `texts` are [sources, targets], or [sources] where there are no targets.
"""

from __future__ import annotations

from dataclasses import replace
from itertools import count, islice, zip_longest
from typing import Iterator, Literal, Sequence

import numpy as np

from pipetune.data_utils.dataset import Dataset, LabelSpace, Split
from pipetune.data_utils.labels.columns import Request
from pipetune.data_utils.labels.rows import Rows
from pipetune.data_utils.labels.targets import Omissions
from pipetune.data_utils.loading import dataset_name, files_by_split, hold_out
from pipetune.data_utils.split_reader import SplitReader
from pipetune.data_utils.tables.cells import tidy
from pipetune.data_utils.tables.column_names import TARGET_TIERS
from pipetune.data_utils.tables.formats import format_of
from pipetune.data_utils.tables.sources import unpacked_name
from pipetune.data_utils.tables.table import Origin
from pipetune.data_utils.tables.text_files import detect_encoding, read_lines
from pipetune.options.training import FileFormatOptions, Options
from pipetune.utilities.errors import UserError

_TABLE_SUFFIXES = (".csv", ".tsv", ".tab", ".json", ".jsonl", ".ndjson")
_ONE_CLASS = LabelSpace("single_label", ("",))  # so that rows are held out as they are for classification
_CHUNK_ROWS = 2048

Targets = Literal["required", "optional", "ignored"]


def _aligned(source: str, target: str | None, encoding: str | None) -> Iterator[tuple[int, str, str]]:
    """Blank lines keep their place, but those at a file's end do not count."""
    files = [read_lines(path, detect_encoding(path, encoding)) for path in filter(None, (source, target))]
    blanks = []
    for number, lines in enumerate(zip_longest(*files), 1):
        texts = [tidy(line or "") for line in (*lines, "")[:2]]
        if not any(texts):
            blanks.append((number, "", ""))
            continue
        if None in lines:
            longer, shorter = (source, target) if lines[0] else (target, source)
            raise UserError(f"{longer} goes on at line {number}, but {shorter} has ended. Give both the same lines.")
        yield from (*blanks, (number, texts[0], texts[1]))
        blanks = []


def _line_chunks(paths: Sequence[str], targets: Sequence[str], encoding: str | None) -> Iterator[Rows]:
    ids = map(str, count())
    for source, target in zip_longest(paths, targets):
        lines, origin = _aligned(source, target, encoding), Origin(source)
        while chunk := list(islice(lines, _CHUNK_ROWS)):
            numbers, sources, written = map(list, zip(*chunk))
            labels: list[tuple[str, ...]] = [(text,) if target else () for text in written]
            yield Rows(list(islice(ids, len(chunk))), [sources], labels, ["target"] * bool(target), numbers, [origin])


class PairReader:
    def __init__(self, options: FileFormatOptions, trained_columns: Sequence[str] = ()) -> None:
        self._options, self._tables = (
            options,
            SplitReader(options, ("source", "src", "article", "prompt", *TARGET_TIERS[0], *TARGET_TIERS[1])),
        )
        self._request = Request(
            "required",
            options.text_columns,
            options.label_column,
            preferred_texts=trained_columns,
            text_count=1,
            label_tiers=TARGET_TIERS,
        )

    @property
    def source_columns(self) -> list[str]:
        return self._tables.text_columns

    def _chunks(self, paths: Sequence[str], target_files: Sequence[str], request: Request, flag: str) -> Iterator[Rows]:
        if target_files and len(target_files) != len(paths):
            raise UserError(f"{flag} needs one file for each of {', '.join(paths)}, in the same order.")
        is_table = format_of(paths[0]) != "text" or unpacked_name(paths[0]).suffix.lower() in _TABLE_SUFFIXES
        if target_files or not (is_table or request.given_texts or request.given_labels):
            if request.labels == "required" and not target_files:
                raise UserError(
                    f"{paths[0]} is read as one source a line. Name the file of its targets with {flag}; or, if it is "
                    "a table, name its columns with --data.source-column and --data.target-column."
                )
            return _line_chunks(paths, target_files, self._options.encoding)
        return self._tables.chunks(paths, request, _CHUNK_ROWS)

    def stream(
        self, paths: Sequence[str], target_files: Sequence[str], targets: Targets, flag: str, source: Sequence[str] = ()
    ) -> Iterator[Split]:
        """If targets are required, a row that lacks a side is left out. `flag` is that of `target_files`."""
        request = replace(self._request, labels=targets)
        if source:
            request = replace(request, given_texts=source, has_own_texts=True, text_flag="--data.test-text-columns")
        omissions, total = Omissions(), 0
        for rows in self._chunks(paths, target_files, request, flag):
            if rows.tokens is not None or len(rows.label_columns) > 1:
                raise UserError(f"{rows.source} must have one column of source texts and one of target texts.")
            written = [[cells[0] for cells in rows.labels]] if rows.label_columns else []
            split = Split(rows.source, rows.ids, [rows.texts[0], *written], np.zeros(len(rows), np.int32))
            whole = np.all([[bool(text) for text in column] for column in split.texts], 0)
            if targets == "required":
                omissions.note(rows, ~whole, "without a source or a target, left out")
                split = split.take(np.flatnonzero(whole))
            else:
                omissions.note(rows, rows.empty_texts()[0], "with an empty source, kept")
            total += len(split)
            yield from [split] * bool(len(split))
        omissions.report()
        if not total:
            raise UserError(
                f"{', '.join(paths)} has no row with {'a source and a target' if targets == 'required' else 'text'}."
            )


def _joined(chunks: Iterator[Split]) -> Split:
    """With targets only if every row has one."""
    parts = list(chunks)
    columns = [[text for own in column for text in own] for column in zip(*(part.texts for part in parts))]
    ids, source = [name for part in parts for name in part.ids], ", ".join(dict.fromkeys(p.source for p in parts))
    return Split(source, ids, columns if all(columns[-1]) else columns[:1], np.zeros(len(ids), np.int32))


def load_text_pairs(options: Options) -> Dataset:
    files, reader = files_by_split(options), PairReader(options.data)
    splits = {}
    for split, paths in files.items():
        kind = split.partition("_")[0]
        target_files, flag = getattr(options, f"{kind}_target_file"), f"--{kind}-target-file"
        if kind == "test":
            splits[split] = _joined(
                reader.stream(paths, target_files, "optional", flag, options.data.test_text_columns)
            )
        else:
            splits[split] = _joined(reader.stream(paths, target_files, "required", flag))
    phases = [splits.pop("train")] if "train" in splits else []
    for phase in options.later_phases if phases else ():
        phases.append(_joined(reader.stream(phase.train_file, (), "required", "a table for the phase")))
    hold_out(options, _ONE_CLASS, phases, splits)
    held_out = {split: splits[split] for split in sorted(splits, key=lambda split: split.startswith("test"))}
    name = dataset_name(options, next(iter(files.values()))[0])
    return Dataset(name, _ONE_CLASS, phases if options.do_training else [], held_out, (), reader.source_columns)
