"""Weights that do not change, packed once as the matmul reads them."""

from __future__ import annotations

from typing import Any, Iterator, Sequence

import numpy as np

from pipetune.backends.cpu.arrays import FLOAT_BYTES, Memory, address
from pipetune.backends.cpu.kernels.compiling import Kernel
from pipetune.backends.cpu.kernels.packing import SPARE_ROWS, pack_panels
from pipetune.backends.cpu.kernels.steps import Team, step_words
from pipetune.backends.cpu.kernels.target import Target
from pipetune.backends.cpu.kernels.tiles import FLOAT32, INT8, Format
from pipetune.model.blocks import Block
from pipetune.model.quantised import Quantised
from pipetune.model.weights import Tensors
from pipetune.utilities.arithmetic import ceil_div, round_up


class PackedMatrix:
    """A dense layer's matrix [outputs, inputs], as panels [words, tile columns] at the start of `room`.

    In int8, a panel ends with two more rows: the scale of each column, and the sum of its weights.
    """

    def __init__(self, matrix: np.ndarray | Quantised, form: Format, room: np.ndarray, target: Target) -> None:
        self.shape = outputs, inputs = matrix.shape
        self.is_int8 = isinstance(matrix, Quantised)
        self.form = INT8 if self.is_int8 else form
        width = target.tile_columns
        stride = self.panel_words(self.form, inputs, target)
        panels = ceil_div(outputs, width)
        self.words = room[: panels * stride]
        self.address = address(room)

        source = _in_fours(matrix.values).T if isinstance(matrix, Quantised) else np.asarray(matrix, np.float32)
        from_rows = not source.flags.f_contiguous  # ONNX stores some transposed
        source = np.ascontiguousarray(source if from_rows else source.T)
        kernel = Kernel.of(pack_panels, form=FLOAT32 if self.is_int8 else form, from_rows=from_rows)
        arguments = [outputs, source.shape[from_rows], address(source), source.shape[1], self.address, stride]
        table = np.array(step_words(kernel, target, panels, arguments), np.int64)
        Team(target).run(table, address(table), 1, 0)
        if isinstance(matrix, Quantised):
            per_column = np.zeros((2, panels * width), np.float32)
            per_column[:, :outputs] = matrix.scales, matrix.values.sum(1, dtype=np.int32)
            ends = self.words.reshape(panels, -1, width)[:, INT8.words(inputs) :]
            ends[:, :2] = per_column.reshape(2, panels, width).swapaxes(0, 1)

    @staticmethod
    def panel_words(form: Format, inputs: Any, target: Target) -> int:
        """Packing writes whole squares of vectors."""
        return round_up(form.words(inputs) + (2 if form == INT8 else 0), target.lanes) * target.tile_columns


def _in_fours(values: np.ndarray) -> np.ndarray:
    """Turns int8 [outputs, inputs] into words [inputs / 4, outputs]. It is quickest on a transposed array."""
    outputs, inputs = values.shape
    fours = np.zeros((INT8.words(inputs), outputs, INT8.per_word), np.int8)
    for place in range(INT8.per_word):
        part = values.T[place :: INT8.per_word]
        fours[: len(part), :, place] = part
    return fours.view(np.float32)[..., 0]


def packed(blocks: Sequence[Block], weights: Tensors, form: Format, target: Target) -> Iterator[tuple[str, Any]]:
    """Packs the dense layers' matrices one at a time, so that the model is never in memory twice.

    They follow each other in memory in the order of their use, so that a matmul can fetch the next one's first panel.
    `form` is for those of the transformer's layers.
    """
    matrices = [(p, b) for b in blocks for p in b.parameters.values() if p.kind == "matrix" and len(p.shape) == 2]
    forms = {parameter.name: form if block.is_layer else FLOAT32 for parameter, block in matrices}
    shapes = [parameter.shape for parameter, _ in matrices]
    # Enough for any format, of which only what is written takes memory.
    most = sum(ceil_div(n, target.tile_columns) * (k + 2 * SPARE_ROWS) * target.tile_columns for n, k in shapes)
    room = Memory(FLOAT_BYTES * most, np.zeros).floats([most])
    for name, value in weights:
        matrix = PackedMatrix(value, forms[name], room, target) if name in forms else None
        room = room[len(matrix.words) :] if matrix else room
        yield name, matrix or value
