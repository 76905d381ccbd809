"""The files of a ranking run."""

from __future__ import annotations

import logging
from typing import AbstractSet, Iterator, Mapping, Sequence

from pipetune.data_utils.readers.cells import normalize_cell
from pipetune.data_utils.schemas import ranking
from pipetune.data_utils.schemas.ranking import KINDS, Candidates, Qrels, Text
from pipetune.data_utils.schemas.schema import Request
from pipetune.data_utils.sniffing.reading import Reading
from pipetune.utilities.errors import UserError
from pipetune.utilities.wording import listed, quoted

log = logging.getLogger(__name__)


def read_candidates(path: str, reading: Reading) -> Candidates:
    """The options that name columns are for the data files, so here only `per_file` can set them."""
    table = reading.open(path, Request(ranking.CANDIDATES), text_columns=[], label_column=[], id_column=None)
    return ranking.candidates_of(table)


def read_qrels(path: str, reading: Reading) -> Qrels:
    return ranking.qrels_of(reading.open(path, Request(ranking.JUDGEMENTS), text_columns=[], id_column=None))


def stream_texts(path: str, reading: Reading) -> Iterator[Text]:
    return ranking.texts_of(reading.open(path, Request(ranking.TEXTS, "ignored"), label_column=[]))


def _wanted_texts(path: str, wanted: Mapping[str, AbstractSet[str]], reading: Reading) -> dict[str, dict[str, str]]:
    """Returns some of one file's texts, by their kind and id. The others may be more than fits in memory."""
    texts: dict[str, dict[str, str]] = {kind: {} for kind in KINDS}
    for number, kind, name, written in stream_texts(path, reading):
        if name in wanted[kind]:
            text = normalize_cell(written)
            if texts[kind].get(name, text) != text and not reading.is_format_1:
                problem = f"the {kind} {quoted(name)} has another text in an earlier line"
                raise UserError(f"{path}, line {number}: {problem}. Remove one of the two.")
            texts[kind][name] = text
    return texts


def read_texts(
    paths: Sequence[str], lists: Sequence[Candidates], reading: Reading
) -> tuple[dict[str, str], dict[str, str]]:
    """Returns the texts of the queries and documents in `lists`. A later file outranks an earlier one."""
    wanted = {kind: {pair[side] for each in lists for pair in each.pairs} for side, kind in enumerate(KINDS)}
    texts: dict[str, dict[str, str]] = {kind: {} for kind in KINDS}
    for path in paths:
        for kind, found in _wanted_texts(path, wanted, reading).items():
            replaced = [name for name, text in found.items() if texts[kind].get(name, text) != text]
            if replaced:
                log.warning("%s replaces an earlier file's text of the %s %s.", path, kind, listed(replaced, 3))
            texts[kind].update(found)
    fix = "A file of queries alone needs `queries` in its name, or `holds: queries` in --data.per-file."
    for candidates in lists:
        for pair, number in zip(candidates.pairs, candidates.lines):
            for kind, name in zip(KINDS, pair):
                if name not in texts[kind]:
                    raise UserError(
                        f"{candidates.path}, line {number}: no data file has the {kind} {quoted(name)}. Add a line for "
                        f"it to {', '.join(paths)}, or name its file in --datafiles. {fix}"
                    )
    return texts["query"], texts["doc"]
