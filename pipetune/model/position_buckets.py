"""Which row of a table of relative positions each offset has. An offset is the key's position less the query's."""

from __future__ import annotations

import numpy as np


def position_buckets(offsets: np.ndarray, buckets: int, max_distance: int, *, bidirectional: bool) -> np.ndarray:
    """T5's and MPNet's."""
    count = buckets // 2 if bidirectional else buckets
    distances = np.abs(offsets) if bidirectional else np.maximum(-offsets, 0)
    exact = count // 2
    # In float32, as the weights were trained: some distances lie on a bucket's very border.
    logarithms = np.log(np.maximum(distances, 1).astype(np.float32) / exact) / np.float32(np.log(max_distance / exact))
    far = np.minimum(exact + (logarithms * (count - exact)).astype(np.int32), count - 1)
    first_bucket = np.where(bidirectional & (offsets > 0), count, 0)
    return (first_bucket + np.where(distances < exact, distances, far)).astype(np.int32)
