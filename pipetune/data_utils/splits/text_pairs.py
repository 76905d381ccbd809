"""Sources and targets, from two columns of a table or from two files whose lines correspond.

A split's `texts` are [sources, targets], or [sources] where there are no targets.
"""

from __future__ import annotations

import logging
from dataclasses import replace
from itertools import count, islice, zip_longest
from typing import Any, Iterator, Sequence

import numpy as np

from pipetune.data_utils.history import NO_HISTORY, History
from pipetune.data_utils.readers.cells import normalize_cell
from pipetune.data_utils.readers.lists import as_list
from pipetune.data_utils.readers.sources import read_lines
from pipetune.data_utils.readers.table import SAMPLE_ROWS, Origin
from pipetune.data_utils.schemas.rows import LabelCells, LabelSpace, Rows, Split, concatenate_groups, concatenate_kept
from pipetune.data_utils.schemas.schema import TARGET_LINES, TEXT_TO_TEXT, Labels, Request
from pipetune.data_utils.schemas.targets import RowWarnings
from pipetune.data_utils.sniffing.reading import Reading
from pipetune.data_utils.splits.dataset import Dataset
from pipetune.data_utils.splits.files import dataset_name, files_by_split, tests_last
from pipetune.data_utils.splits.folds import hold_out_fold
from pipetune.data_utils.splits.holdout import hold_out
from pipetune.data_utils.splits.kept_columns import KeptColumns
from pipetune.data_utils.splits.streaming import row_chunks
from pipetune.data_utils.tokens.chunking import bounded_chunks
from pipetune.options.memory_tables import MemoryTable
from pipetune.options.training import Options
from pipetune.utilities.errors import UserError
from pipetune.utilities.wording import quoted

log = logging.getLogger(__name__)

_ONE_CLASS = LabelSpace("single_label", ("",))  # so that rows are held out as they are for classification
_CHUNK_ROWS = 2048


def _aligned_lines(source: str, target: str, reading: Reading, split: str | None) -> Iterator[tuple[int, str, str]]:
    """Blank lines keep their place, but those at a file's end do not count."""
    request = Request(TARGET_LINES, "ignored", split)
    as_lines: dict[str, Any] = {"format": "lines", "text_columns": [], "label_column": [], "id_column": None}
    files = [read_lines(path, reading.open(path, request, **as_lines).spec.encoding) for path in (source, target)]
    blanks = []
    for number, lines in enumerate(zip_longest(*files), 1):
        source_text, target_text = (normalize_cell(line or "") for line in lines)
        if not (source_text or target_text):
            blanks.append((number, "", ""))
            continue
        if None in lines:
            longer = source if lines[0] else target
            shorter = target if lines[0] else source
            raise UserError(f"{longer} goes on at line {number}, but {shorter} has ended. Give both the same lines.")
        yield from blanks
        yield number, source_text, target_text
        blanks = []


class PairReader:
    """Streams sources with their targets, from tables that share the first one's columns or from aligned files."""

    def __init__(self, reading: Reading, keep_columns: Sequence[str] = (), group_column: str | None = None) -> None:
        self.kept = KeptColumns(keep_columns)
        self._reading = reading
        self._group_column = group_column

    def _line_chunks(self, paths: Sequence[str], targets: Sequence[str], request: Request) -> Iterator[Rows]:
        if len(targets) != len(paths):
            raise UserError(f"{request.target_flag} needs one file for each of {', '.join(paths)}, in the same order.")
        if isinstance(paths[0], MemoryTable):
            problem = f"{request.target_flag} is for a file of one source a line"
            raise UserError(f"{problem}. Put the targets in a column of {paths[0]}.")
        if request.group_column and request.split == "train":
            raise UserError(f"{paths[0]} has one source a line, and no columns. Leave --data.group-column out.")
        ids = map(str, count())
        for source, target in zip(paths, targets):
            lines = _aligned_lines(source, target, self._reading, request.split)
            for chunk in bounded_chunks(lines, _CHUNK_ROWS, lambda line: len(line[1]) + len(line[2])):
                numbers, sources, target_texts = map(list, zip(*chunk))
                labels: list[LabelCells] = [(text,) for text in target_texts]
                yield Rows(list(islice(ids, len(chunk))), [sources], labels, ["target"], numbers, [Origin(source)])

    def stream(
        self,
        paths: Sequence[str],
        target_files: Sequence[str],
        targets: Labels,
        flag: str,
        split_name: str | None = None,
        **options: Any,
    ) -> Iterator[Split]:
        """If targets are required, a row that lacks a side is left out. `flag` is that of `target_files`."""
        request = Request(TEXT_TO_TEXT, targets, split_name, 1, self._group_column, target_flag=flag)
        if target_files:
            chunks = self._line_chunks(paths, target_files, request)
        else:
            chunks = row_chunks(paths, self._reading, request, self.kept, _CHUNK_ROWS, **options)
        warnings = RowWarnings()
        total = 0
        for rows in chunks:
            if rows.tokens is not None or len(rows.label_columns) > 1:
                raise UserError(f"{rows.source} must have one column of source texts and one of target texts.")
            target_column = [["".join(cells) for cells in rows.labels]] if rows.label_columns else []
            split = replace(rows.as_split(np.zeros(len(rows), np.int32)), texts=[rows.texts[0], *target_column])
            is_complete = np.all([[bool(text) for text in column] for column in split.texts], 0)
            if targets == "required":
                warnings.add(rows, ~is_complete, "without a source or a target, left out")
                split = split.take(np.flatnonzero(is_complete))
            else:
                warnings.add(rows, rows.empty_texts()[0], "with an empty source, kept")
            if targets == "ignored":  # as in `predict`, whose rows must all have the same columns
                self.kept.check([split])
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


def load_text_pairs(options: Options, history: History = NO_HISTORY, reading: Reading | None = None) -> Dataset:
    files, hub_name = files_by_split(options)
    reading = reading or Reading.of_run(options, history)
    reader = PairReader(reading, options.keep_columns, options.data.group_column)
    splits = {}
    for split, paths in files.items():
        kind = split.partition("_")[0]
        target_files = getattr(options, f"{kind}_target_file")
        targets: Labels = "optional" if kind == "test" else "required"
        sources = options.data.test_text_columns if kind == "test" else []
        overrides = {"text_columns": sources} if sources else {}
        splits[split] = _concatenate(
            reader.stream(paths, target_files, targets, f"--{kind}-target-file", kind, **overrides)
        )
    phases = [splits.pop("train")] if "train" in splits else []
    if phases:
        _warn_of_listed_targets(phases[0])
    for phase in options.later_phases if phases else ():
        phases.append(_concatenate(reader.stream(phase.train_file, (), "required", "a table for the phase", "train")))
    folds = hold_out_fold(options, _ONE_CLASS, phases, splits, history)
    split_off = hold_out(options, _ONE_CLASS, phases, splits, history)
    held_out = tests_last(splits)
    if not options.fold:
        reader.kept.check([*held_out.values(), *(phases[:1] if folds is not None else [])])
    name = dataset_name(options, next(iter(files.values()))[0])
    phases = phases if options.do_training else []
    return Dataset(name, _ONE_CLASS, phases, held_out, (), reading, split_off, hub_name, folds)
