"""The arrays that kernels need, as NumPy works them out from a micro-batch's integer arrays. All layers share them."""

from __future__ import annotations

import numpy as np

from pipetune.model.attention import rotary_angles
from pipetune.model.numpy_ops import NumpyOps


def _runs(segments: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Returns where each run of equal numbers starts, counting through all rows, and its length."""
    is_border = np.ones(segments.size + 1, bool)
    is_border[:-1].reshape(segments.shape)[:, 1:] = segments[:, 1:] != segments[:, :-1]
    borders = is_border.nonzero()[0]
    return borders[:-1], borders[1:] - borders[:-1]


def _paired_runs(segments: np.ndarray, key_segments: np.ndarray) -> np.ndarray:
    """Returns the first four fields of the spans. Every query is in one span and so is every key, perhaps alone."""

    def labelled(array: np.ndarray) -> list[tuple[tuple[int, int], tuple[int, int]]]:
        starts, lengths = _runs(array)
        labels = zip((starts // array.shape[1]).tolist(), array.ravel()[starts].tolist())
        return list(zip(labels, zip(starts.tolist(), lengths.tolist())))

    key_runs = labelled(key_segments)
    unused = dict(key_runs)
    spans = [(*run, *unused.pop(label, (0, 0))) for label, run in labelled(segments)]
    used = {span[2:] for span in spans}
    return np.array([*spans, *((0, 0, *run) for _, run in key_runs if run not in used)], np.int64).T


def spans(segments: np.ndarray, key_segments: np.ndarray, heads: int) -> np.ndarray:
    """Returns a row for each `SegmentRows` of the attention kernel."""
    runs = _runs(segments) * 2 if key_segments is segments else _paired_runs(segments, key_segments)
    length = segments.shape[1]
    key_length = key_segments.shape[1]
    fields = np.empty((7, len(runs[0])), np.int64)
    fields[:4] = runs
    row, query = np.divmod(runs[0], length)
    fields[4] = (row * (heads * length) + query) * key_length + runs[2] % key_length
    fields[5] = length * key_length
    fields[6] = key_length
    return fields.T.copy()


def slot_tokens(segments: np.ndarray, slots: np.ndarray) -> np.ndarray:
    """Returns each slot's token, counting through all rows."""
    return (slots + np.arange(0, segments.size, segments.shape[1], dtype=np.int64)[:, None]).ravel()


def slot_segments(segments: np.ndarray, slots: np.ndarray) -> np.ndarray:
    return segments[np.arange(len(segments))[:, None], slots]


def turns(positions: np.ndarray, head_width: int, base: float) -> np.ndarray:
    angles = rotary_angles(NumpyOps(), positions, head_width, base)
    return np.concatenate([np.cos(angles), np.sin(angles)], 1)


def ones(segments: np.ndarray) -> np.ndarray:
    return np.ones((segments.size, 1), np.float32)


def wide(integers: np.ndarray) -> np.ndarray:
    return integers.astype(np.int64)


def reached_buckets(buckets: np.ndarray, segments: np.ndarray) -> np.ndarray:
    """Returns the buckets of the offsets within the longest segment."""
    middle = len(buckets) // 2
    reach = min(middle, int(_runs(segments)[1].max()) - 1)
    return buckets[middle - reach : middle + reach + 1]


def rows_of(buckets: np.ndarray) -> np.ndarray:
    """Returns the rows of a table from the lowest of these buckets to the highest."""
    return np.arange(buckets.min(), buckets.max() + 1, dtype=np.int64)


def from_lowest(buckets: np.ndarray) -> np.ndarray:
    return buckets - buckets.min()
