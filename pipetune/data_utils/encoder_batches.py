"""Lays packed rows out as the arrays that an encoder reads."""

from __future__ import annotations

from typing import Sequence

import numpy as np

from pipetune.data_utils.packing import Shape


def encoder_inputs(
    rows: Sequence[Sequence[tuple[np.ndarray, np.ndarray]]], shape: Shape | None
) -> dict[str, np.ndarray]:
    """`rows` holds (token ids, token types) for each segment of each row."""
    shape = shape or Shape(
        max(1, len(rows)),
        max((sum(len(ids) for ids, _ in row) for row in rows), default=1),
        max(map(len, rows), default=1),
    )
    token_ids, type_ids, positions, segments = np.zeros((4, shape.rows, shape.length), np.int32)
    slots = np.zeros((shape.rows, shape.slots), np.int32)
    counting = np.arange(shape.length)
    for index, row in enumerate(rows):
        start = 0
        for slot, (ids, types) in enumerate(row):
            span = index, slice(start, start + len(ids))
            token_ids[span], type_ids[span], positions[span], segments[span] = (
                ids,
                types,
                counting[: len(ids)],
                slot + 1,
            )
            slots[index, slot] = start
            start += len(ids)
    return {
        "token_ids": token_ids,
        "type_ids": type_ids,
        "positions": positions,
        "segments": segments,
        "slots": slots,
        "seed": np.zeros((1, 2), np.int32),
    }
