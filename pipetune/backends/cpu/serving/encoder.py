"""`encoder_layer` as steps of kernels, on a stream of tokens without padding. Tests hold it to that function."""

from __future__ import annotations

from typing import Any, Mapping, Sequence

import numpy as np

from pipetune.backends.cpu.serving import attention, products, rowwise
from pipetune.backends.cpu.serving.packed import Buffer, PackedMatrix, zeros
from pipetune.backends.cpu.serving.products import ADD_RESIDUAL, PLAIN, activation_number
from pipetune.backends.cpu.serving.steps import Step, real
from pipetune.backends.cpu.serving.target import TILE_ROWS, Target
from pipetune.backends.cpu.spans import spans_of
from pipetune.model.blocks import Block
from pipetune.model.families.base import EncoderConfig
from pipetune.utilities.arithmetic import ceil_div, round_up

_MOST_ROWS_PER_TASK = 32 * TILE_ROWS  # they stay in the second-level cache while the panels pass


class Layer:
    """A block's weights. The biases move in with their matrices."""

    def __init__(self, block: Block, by_name: Mapping[str, Any], target: Target) -> None:
        self.config, weights = block.config, block.weights_from(by_name)
        self.matrices: dict[str, PackedMatrix] = {}
        for role in ("query", "key", "value", "projection", "expand", "contract"):
            self.matrices[role] = weights[f"{role}_weight"]
            self.matrices[role].bias[:] = weights.get(f"{role}_bias", 0)
        self.norms = {role: Buffer(2, block.config.width, target) for role in ("attention_norm", "output_norm")}
        for role, norm in self.norms.items():
            norm.array[:] = weights[f"{role}_weight"], weights[f"{role}_bias"]
        self.picks = "slots" in block.inputs  # it computes only the tokens that the head reads


class Workspace:
    """The activations of up to so many tokens."""

    def __init__(self, config: EncoderConfig, tokens: int, threads: int, target: Target) -> None:
        self.hidden, self.spare, self.queries, self.keys, self.values = (
            Buffer(tokens, config.width, target) for _ in range(5)
        )
        self.inner = Buffer(tokens, config.inner_width, target)
        self.levels = Buffer(tokens, ceil_div(max(config.width, config.inner_width), 4), target)  # bytes
        self.ranges = zeros(tokens, 2)
        self.scratch = zeros(threads, attention.scratch_floats(tokens, config.width // config.heads, target.lanes))


def product_step(
    rows: int, threads: int, x: Buffer, ranges: int, matrix: PackedMatrix, out: Buffer, residual: Buffer, ending: int
) -> Step:
    blocks = ceil_div(rows, _MOST_ROWS_PER_TASK)
    rows_per_task = round_up(ceil_div(rows, blocks), TILE_ROWS)
    kernel = products.int8_product if matrix.is_int8 else products.float_product
    inputs, outputs = (x.address, x.stride, ranges), (out.address, out.stride, residual.address, ending)
    tasks = ceil_div(rows, rows_per_task) * matrix.panels.panel_count
    return kernel, tasks, (rows, rows_per_task, threads, *inputs, *matrix.panels, *outputs)


def quantising_step(rows: int, x: Buffer, levels: Buffer, ranges: int) -> Step:
    """Fills `levels` and `ranges`, which a product with an int8 matrix reads in place of `x`."""
    arguments = rows, x.width, x.address, x.stride, levels.address, 4 * levels.stride, ranges
    return rowwise.quantise, ceil_div(rows, rowwise.ROWS_PER_TASK), arguments


class EncoderPass:
    """The `steps` that take one micro-batch through some layers, from `workspace.hidden` to `result`.

    They point into this object's arrays, so it must outlive their run.
    """

    def __init__(
        self,
        layers: Sequence[Layer],
        config: EncoderConfig,
        inputs: Mapping[str, np.ndarray],
        workspace: Workspace,
        threads: int,
    ) -> None:
        self.steps: list[Step] = []
        self._config, self._workspace, self._threads = config, workspace, threads
        self._ranges, self._scratch = workspace.ranges.ctypes.data, workspace.scratch.ctypes.data
        segments = inputs["segments"]
        rows, length = segments.shape
        self._tokens, self._spans = segments.size, spans_of(segments, None)[0]
        hidden, spare, count = workspace.hidden, workspace.spare, segments.size
        for layer in layers:
            if layer.picks:
                self._picked = (inputs["slots"] + length * np.arange(rows)[:, None]).ravel().astype(np.int64)
                self._picked_spans = spans_of(segments, self._picked)[0]
                self._add_picking_layer(layer)
                hidden, count = spare, len(self._picked)
            else:
                outputs = {"query": workspace.queries, "key": workspace.keys, "value": workspace.values}
                self._add_dense(layer, hidden, count, outputs)
                self._add_rest(layer, self._spans, hidden, spare, count)
        self.result = hidden.array[:count].reshape(rows, -1, config.width)

    def _add_picking_layer(self, layer: Layer) -> None:
        space, count = self._workspace, len(self._picked)
        hidden, spare = space.hidden, space.spare
        self._add_dense(layer, hidden, self._tokens, {"key": space.keys, "value": space.values})
        picked = self._picked.ctypes.data
        self._add_rowwise(rowwise.take_rows, count, hidden.width, picked, hidden.address, spare.address, hidden.stride)
        self._add_dense(layer, spare, count, {"query": space.queries})
        self._add_rest(layer, self._picked_spans, spare, hidden, count)

    def _add_rest(self, layer: Layer, spans: np.ndarray, x: Buffer, spare: Buffer, count: int) -> None:
        """From the queries, keys and values to the layer's output, which takes the place of its input `x`."""
        config, space = self._config, self._workspace
        tensors = space.queries.address, space.keys.address, space.values.address, space.keys.stride
        sizes, scratch = (config.heads, config.width // config.heads), (self._scratch, space.scratch.shape[1])
        self.steps.append(
            (attention.attend, len(spans) * config.heads, (spans.ctypes.data, *sizes, *tensors, *scratch))
        )
        self._add_dense(layer, space.queries, count, {"projection": spare}, residual=x)
        self._add_norm(layer.norms["attention_norm"], spare, count)
        self._add_dense(layer, spare, count, {"expand": space.inner}, activation=config.activation)
        self._add_dense(layer, space.inner, count, {"contract": x}, residual=spare)
        self._add_norm(layer.norms["output_norm"], x, count)

    def _add_rowwise(self, kernel: Any, rows: int, *arguments: int) -> None:
        self.steps.append((kernel, ceil_div(rows, rowwise.ROWS_PER_TASK), (rows, *arguments)))

    def _add_norm(self, norm: Buffer, x: Buffer, rows: int) -> None:
        weights = norm.address, norm.address + 4 * norm.stride, real(self._config.epsilon)
        self._add_rowwise(rowwise.layer_norm, rows, x.width, x.address, x.stride, *weights)

    def _add_dense(
        self,
        layer: Layer,
        x: Buffer,
        rows: int,
        outputs: Mapping[str, Buffer],
        *,
        residual: Buffer | None = None,
        activation: str | None = None,
    ) -> None:
        """`outputs` are by the role of their matrix."""
        levels = self._workspace.levels
        ending = ADD_RESIDUAL if residual else activation_number(activation) if activation else PLAIN
        if any(layer.matrices[role].is_int8 for role in outputs):
            self.steps.append(quantising_step(rows, x, levels, self._ranges))
        for role, out in outputs.items():
            matrix = layer.matrices[role]
            source = levels if matrix.is_int8 else x
            self.steps.append(
                product_step(rows, self._threads, source, self._ranges, matrix, out, residual or out, ending)
            )
