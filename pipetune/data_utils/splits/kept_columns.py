"""`keep_columns`: the input columns that are copied into predictions."""

from __future__ import annotations

import logging
from typing import Any, Collection, Iterable, Iterator, Mapping, Sequence

from pipetune.data_utils.readers.table import Table
from pipetune.data_utils.schemas.rows import Split
from pipetune.utilities.errors import UserError
from pipetune.utilities.wording import quoted

log = logging.getLogger(__name__)

_FLAG = "--keep-columns"


def _check_title(table: Table, title: str) -> None:
    if title in ("id", "prediction", "confidence", "truncated") or title.startswith("prob_"):
        raise UserError(
            f"{table.origin.name}: the column {quoted(title)} cannot be kept, as predictions have their own `id`, "
            f"`prediction`, `confidence`, `prob_...` and `truncated`. Leave it out of {_FLAG}, or rename it in "
            "the input."
        )


class KeptColumns:
    """Finds the columns in each table that is read. Their titles are those of the first table that has them."""

    def __init__(self, names: Sequence[str] = ()) -> None:
        self._names = list(names)
        self._titles: dict[str, str] = {}
        self._absences: dict[str, str] = {}  # what to say of the first table that lacks each

    def find(self, table: Table) -> dict[str, int]:
        """Returns the position of each that this table has, by its title."""
        if len(self._names) == 1 and not self._titles and not table.find(self._names[0]):
            self._names = self._names[0].split(",")
        found = {}
        for name in self._names:
            # A number follows its column's name into other tables.
            wanted = self._titles.get(name, name)
            try:
                [column] = table.find_all([wanted], _FLAG)
            except UserError as error:
                if table.find(wanted):  # several
                    raise
                self._absences.setdefault(name, str(error))
                continue
            title = self._titles.setdefault(name, table.title(column))
            _check_title(table, title)
            found[title] = column
        return found

    def check(self, predicted: Collection[Split]) -> None:
        """Each column must be in one of these splits. Another may lack it, as a test file lacks the labels."""
        for name in self._names:
            lacking = [split for split in predicted if self._titles.get(name) not in split.kept]
            if lacking and len(lacking) == len(predicted):
                no_table = f"{lacking[0].source} is not a table, so it has no column {quoted(name)}. Drop {_FLAG}."
                raise UserError(self._absences.get(name, no_table))
            for split in lacking:
                log.warning("%s has no column %s, so its predictions go without it.", split.source, quoted(name))


def with_kept_columns(predictions: Iterable[Mapping[str, Any]], split: Split) -> Iterator[dict[str, Any]]:
    """The rows that were predicted for `split`, with its kept cells after the id."""
    for index, row in enumerate(predictions):
        yield {"id": row["id"], **{title: cells[index] for title, cells in split.kept.items()}, **row}
