"""Sources and targets, from two columns of a table or from two files whose lines correspond.

A split's `texts` are [sources, targets], or [sources] where there are no targets.
"""

from __future__ import annotations

import logging
from dataclasses import replace
from functools import partial
from itertools import chain, count, islice, zip_longest
from typing import Callable, Iterator, Literal, Optional, Sequence

import numpy as np

from pipetune.data_utils.chunking import bounded_chunks
from pipetune.data_utils.dataset import (
    Dataset,
    LabelCells,
    LabelSpace,
    Rows,
    Split,
    concatenate_groups,
    concatenate_kept,
)
from pipetune.data_utils.folds import hold_out_fold
from pipetune.data_utils.formats.opening import source_format
from pipetune.data_utils.history import NO_HISTORY, History
from pipetune.data_utils.holdout import hold_out
from pipetune.data_utils.labels.columns import ColumnSpec
from pipetune.data_utils.labels.lists import as_list
from pipetune.data_utils.labels.targets import RowWarnings
from pipetune.data_utils.labels.usual_names import LABEL_TIERS, TARGET_TIERS
from pipetune.data_utils.loading import dataset_name, files_by_split, tests_last
from pipetune.data_utils.reading import Reading
from pipetune.data_utils.streaming import SplitReader
from pipetune.data_utils.tables.sources import encoding_of, read_lines, unpacked_name
from pipetune.data_utils.tables.table import SAMPLE_ROWS, Origin, normalize_cell
from pipetune.options.training import FileFormatOptions, Options
from pipetune.utilities.errors import UserError
from pipetune.utilities.wording import quoted

log = logging.getLogger(__name__)

_TABLE_SUFFIXES = (".csv", ".tsv", ".tab", ".json", ".jsonl", ".ndjson")
_ONE_CLASS = LabelSpace("single_label", ("",))  # so that rows are held out as they are for classification
_USUAL_NAMES = ("source", "src", "article", "prompt", *chain.from_iterable(TARGET_TIERS))
_CHUNK_ROWS = 2048

Targets = Literal["required", "optional", "ignored"]
_EncodingOf = Callable[[str], Optional[str]]  # a path -> its encoding, unless that is to be detected


def _aligned_lines(source: str, target: str | None, encoding: _EncodingOf) -> Iterator[tuple[int, str, str]]:
    """Blank lines keep their place, but those at a file's end do not count."""
    files = [read_lines(path, encoding_of(path, encoding(path))) for path in filter(None, (source, target))]
    blanks = []
    for number, lines in enumerate(zip_longest(*files), 1):
        source_text = normalize_cell(lines[0] or "")
        target_text = normalize_cell(lines[1] or "") if len(lines) > 1 else ""
        if not (source_text or target_text):
            blanks.append((number, "", ""))
            continue
        if None in lines:
            longer, shorter = (source, target) if lines[0] else (target, source)
            raise UserError(f"{longer} goes on at line {number}, but {shorter} has ended. Give both the same lines.")
        yield from blanks
        yield number, source_text, target_text
        blanks = []


def _line_chunks(paths: Sequence[str], targets: Sequence[str], encoding: _EncodingOf) -> Iterator[Rows]:
    ids = map(str, count())
    for source, target in zip_longest(paths, targets):
        lines = _aligned_lines(source, target, encoding)
        label_columns = ["target"] if target else []
        for chunk in bounded_chunks(lines, _CHUNK_ROWS, lambda line: len(line[1]) + len(line[2])):
            numbers, sources, target_texts = map(list, zip(*chunk))
            labels: list[LabelCells] = [(text,) if target else () for text in target_texts]
            yield Rows(list(islice(ids, len(chunk))), [sources], labels, label_columns, numbers, [Origin(source)])


class PairReader:
    """Streams sources with their targets, from tables that share the first one's columns or from aligned files."""

    def __init__(
        self,
        options: FileFormatOptions,
        trained: Reading | None = None,
        keep_columns: Sequence[str] = (),
        group_column: str | None = None,
    ) -> None:
        self._options = options
        self.tables = SplitReader(options, _USUAL_NAMES, trained, keep_columns)
        self._spec = ColumnSpec(
            "required",
            options.text_columns,
            options.label_column,
            given_group=group_column,
            text_count=1,
            label_tiers=TARGET_TIERS + LABEL_TIERS,
        )

    def _chunks(self, paths: Sequence[str], target_files: Sequence[str], spec: ColumnSpec, flag: str) -> Iterator[Rows]:
        if target_files and len(target_files) != len(paths):
            raise UserError(f"{flag} needs one file for each of {', '.join(paths)}, in the same order.")
        if target_files and source_format(paths[0]) == "memory":
            raise UserError(f"{flag} is for a file of one source a line. Put the targets in a column of {paths[0]}.")
        is_table = source_format(paths[0]) != "text" or unpacked_name(paths[0]).suffix.lower() in _TABLE_SUFFIXES
        is_table = is_table or bool(spec.given_texts or spec.given_labels)
        if target_files or not (is_table or self.tables.is_like_training_table(paths[0], spec)):
            if spec.labels == "required" and not target_files:
                raise UserError(
                    f"{paths[0]} is read as one source a line. Name the file of its targets with {flag}; or, if it is "
                    "a table, name its columns with --data.source-column and --data.target-column."
                )
            if spec.given_group and spec.split == "train":
                raise UserError(f"{paths[0]} has one source a line, and no columns. Leave --data.group-column out.")
            return _line_chunks(
                paths, target_files, partial(self.tables.trained.encoding_for, given=self._options.encoding)
            )
        return self.tables.chunks(paths, spec, _CHUNK_ROWS)

    def stream(
        self,
        paths: Sequence[str],
        target_files: Sequence[str],
        targets: Targets,
        flag: str,
        source: Sequence[str] = (),
        split_name: str | None = None,
    ) -> Iterator[Split]:
        """If targets are required, a row that lacks a side is left out. `flag` is that of `target_files`."""
        spec = replace(self._spec, labels=targets, split=split_name)
        if source:
            spec = replace(spec, given_texts=source, overrides_texts=True, text_flag="--data.test-text-columns")
        warnings, total = RowWarnings(), 0
        for rows in self._chunks(paths, target_files, spec, flag):
            if rows.tokens is not None or len(rows.label_columns) > 1:
                raise UserError(f"{rows.source} must have one column of source texts and one of target texts.")
            target_column = [[cells[0] for cells in rows.labels]] if rows.label_columns else []
            split = replace(rows.as_split(np.zeros(len(rows), np.int32)), texts=[rows.texts[0], *target_column])
            is_complete = np.all([[bool(text) for text in column] for column in split.texts], 0)
            if targets == "required":
                warnings.add(rows, ~is_complete, "without a source or a target, left out")
                split = split.take(np.flatnonzero(is_complete))
            else:
                warnings.add(rows, rows.empty_texts()[0], "with an empty source, kept")
            if targets == "ignored":  # as in `predict`, whose rows must all have the same columns
                self.tables.kept.check([split])
            total += len(split)
            if len(split):
                yield split
        warnings.report()
        if not total:
            needed = "a source and a target" if targets == "required" else "text"
            raise UserError(f"{', '.join(paths)} has no row with {needed}.")


def _concatenate(chunks: Iterator[Split]) -> Split:
    """The split has a column of targets if any row has one."""
    parts = list(chunks)
    ids = [name for part in parts for name in part.ids]
    sources = [text for part in parts for text in part.texts[0]]
    targets = [text for part in parts for text in (part.texts[1] if len(part.texts) > 1 else [""] * len(part))]
    has_target = np.array(list(map(bool, targets)))
    return Split(
        source=", ".join(dict.fromkeys(part.source for part in parts)),
        ids=ids,
        texts=[sources, targets] if has_target.any() else [sources],
        targets=np.zeros(len(ids), np.int32),
        kept=concatenate_kept(parts),
        groups=concatenate_groups(parts),
        has_label=has_target if has_target.any() and not has_target.all() else None,
        input_columns=1,
    )


def _warn_of_listed_targets(train: Split) -> None:
    targets = train.texts[1][:SAMPLE_ROWS]
    lists = [target for target in targets if as_list(target, bare_words=False)]
    if 2 * len(lists) > len(targets):
        reading = f"{train.source}: a target such as {quoted(lists[0])} is learnt as it stands, brackets and all"
        log.warning("%s. If each item is a target, give each a row.", reading)


def load_text_pairs(options: Options, history: History = NO_HISTORY) -> Dataset:
    files, hub_name = files_by_split(options)
    reader = PairReader(options.data, keep_columns=options.keep_columns, group_column=options.data.group_column)
    splits = {}
    for split, paths in files.items():
        kind = split.partition("_")[0]
        target_files, flag = getattr(options, f"{kind}_target_file"), f"--{kind}-target-file"
        if kind == "test":
            chunks = reader.stream(paths, target_files, "optional", flag, options.data.test_text_columns, kind)
        else:
            chunks = reader.stream(paths, target_files, "required", flag, split_name=kind)
        splits[split] = _concatenate(chunks)
    phases = [splits.pop("train")] if "train" in splits else []
    if phases:
        _warn_of_listed_targets(phases[0])
    for phase in options.later_phases if phases else ():
        phases.append(_concatenate(reader.stream(phase.train_file, (), "required", "a table for the phase")))
    folds = hold_out_fold(options, _ONE_CLASS, phases, splits, history)
    split_off = hold_out(options, _ONE_CLASS, phases, splits, history)
    held_out = tests_last(splits)
    if not options.fold:
        reader.tables.kept.check([*held_out.values(), *(phases[:1] if folds is not None else [])])
    name = dataset_name(options, next(iter(files.values()))[0])
    phases = phases if options.do_training else []
    reading = reader.tables.reading
    return Dataset(name, _ONE_CLASS, phases, held_out, (), reading, split_off, hub_name, folds)
