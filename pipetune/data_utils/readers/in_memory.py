"""A table in memory as the records of a JSON file. Its library is known by its methods, and is never imported."""

from __future__ import annotations

import math
from collections import Counter
from typing import Any, Iterable, Iterator, Mapping

import numpy as np

from pipetune.data_utils.readers import limits
from pipetune.data_utils.readers.cells import cell_text
from pipetune.data_utils.readers.table import Origin
from pipetune.options.memory_tables import MemoryTable
from pipetune.utilities.errors import UserError
from pipetune.utilities.wording import quoted

_BATCH_ROWS = 2048


def _column_name(name: Any) -> str:
    """The levels of a pandas `MultiIndex` are joined as nested keys are."""
    return ".".join(filter(None, map(_column_name, name))) if isinstance(name, tuple) else cell_text(_plain(name))


def _plain(value: Any) -> Any:
    """Returns a value as JSON holds it, with null for each library's missing value."""
    if value is None or isinstance(value, (str, int)):
        return value
    if isinstance(value, float):
        return None if math.isnan(value) else float(value)
    if isinstance(value, Mapping):
        return {key if isinstance(key, str) else _column_name(key): _plain(item) for key, item in value.items()}
    if hasattr(value, "_asdict"):  # a named tuple
        return _plain(value._asdict())
    if isinstance(value, (list, tuple)):
        return list(map(_plain, value))
    if isinstance(value, (set, frozenset)):
        return sorted(map(_plain, value), key=str)
    if type(value).__name__ in ("NAType", "NaTType"):
        return None
    if isinstance(value, (np.datetime64, np.timedelta64)):
        return None if np.isnat(value) else str(value)
    return _plain(value.tolist()) if hasattr(value, "tolist") else cell_text(value)


def _pandas_records(frame: Any, name: str) -> Iterator[dict[str, Any]]:
    """An index that has a name is a column. One without only numbers the rows, and is left out."""
    levels = [level for level in frame.index.names if level is not None and level not in frame.columns]
    frame = frame.reset_index(levels) if levels else frame
    names = list(map(_column_name, frame.columns))
    for column, count in Counter(names).items():
        if count > 1:
            raise UserError(f"{name} has several columns named {quoted(column)}. Rename them, or keep one.")
    return (dict(zip(names, row)) for row in frame.itertuples(index=False, name=None))


def _with_class_names(value: Any, feature: Any) -> Any:
    """`feature` is the type that `datasets` has for `value`. A `ClassLabel` below 0 means no label."""
    if isinstance(value, list):
        inner = feature[0] if isinstance(feature, list) else getattr(feature, "feature", feature)
        return [_with_class_names(item, inner) for item in value]
    if isinstance(value, dict) and isinstance(feature, Mapping):
        return {key: _with_class_names(item, feature.get(key)) for key, item in value.items()}
    if isinstance(value, int) and value < len(getattr(feature, "names", ())):
        return feature.names[value] if value >= 0 else None
    return value


def _datasets_records(dataset: Any) -> Iterator[dict[str, Any]]:
    features = dataset.features
    for batch in dataset.with_format("arrow").iter(_BATCH_ROWS):
        yield from (_with_class_names(record, features) for record in batch.to_pylist())


def _column_records(columns: Mapping[Any, Any], name: str) -> Iterator[dict[Any, Any]]:
    lengths = {key: len(column) if hasattr(column, "__len__") else 1 for key, column in columns.items()}
    if len(set(lengths.values())) > 1:
        raise UserError(f"{name} has columns of different lengths: {lengths}. Give each a value for every row.")
    return (dict(zip(columns, row)) for row in zip(*columns.values()))


def _records(content: Any, name: str) -> Iterable[Any]:
    kind = type(content)  # the object itself may answer for its columns' names too
    if hasattr(kind, "to_frame"):  # a series
        return _records(content.to_frame(), name)
    if hasattr(kind, "itertuples"):
        return _pandas_records(content, name)
    if hasattr(kind, "iter_rows"):  # Polars
        return content.iter_rows(named=True)
    if hasattr(kind, "with_format") and hasattr(kind, "__len__"):
        return _datasets_records(content)
    if hasattr(kind, "to_batches"):  # Arrow
        return (record for batch in content.to_batches(_BATCH_ROWS) for record in batch.to_pylist())
    if isinstance(content, Mapping):
        return _column_records(content, name)
    if isinstance(content, (list, tuple, np.ndarray)):
        return content
    if hasattr(kind, "to_numpy") and getattr(content, "ndim", None) == 1:  # a pandas column's `values` or `unique()`
        return list(content)
    fix = "Call its collect()" if hasattr(kind, "collect") else "Make it a list of records"
    raise UserError(
        f"{name} is of the type {kind.__name__}, which is no path and no table that can be read twice. {fix}, or give "
        "a pandas or Polars DataFrame, or a Dataset."
    )


def origin_of(table: MemoryTable) -> Origin:
    return Origin(str(table), "row")


def numbered_records(table: MemoryTable) -> Iterator[tuple[int, Any]]:
    """Yields the records, counted from 0, as Python and the default ids count them."""
    number = -1
    for number, record in enumerate(_records(table.content, table)):
        try:
            plain = _plain(record)
        except RecursionError:
            raise limits.nested_too_deeply(origin_of(table).at(number)) from None
        yield number, plain
    if number < 0:
        raise UserError(f"{table} has no rows. Check the step that made it.")
