"""An encoder's blocks as a graph that takes what transformers' model takes: a padded row for each text."""

from __future__ import annotations

from dataclasses import replace
from pathlib import Path
from typing import Any, Collection, Sequence

import numpy as np

from pipetune.model.blocks import Block, forward, parameters_of
from pipetune.model.quantised import Quantised
from pipetune.model.sentence_head import PROMPT_LENGTHS
from pipetune.model.token_heads import shapes_per_token
from pipetune.model.weights import Tensors
from pipetune.serving.onnx.graph import Graph, Symbol
from pipetune.serving.onnx.ops import Int8Weight, OnnxOps
from pipetune.serving.onnx.stored_weights import SCALES, is_transposed

_ROWS, _LENGTH = "batch_size", "sequence_length"


def _weights(graph: Graph, blocks: Sequence[Block], tensors: Tensors, in_int8: Collection[str]) -> dict[str, Any]:
    used = {parameter.name: parameter for parameter in parameters_of(blocks) if parameter.has_effect}
    weights: dict[str, Any] = {}
    for name, value in tensors:
        if name in in_int8:
            quantised = Quantised.of(value)
            values = quantised.values.T if is_transposed(used[name], "int8") else quantised.values
            weights[name] = Int8Weight(graph.weight(name, values), graph.weight(name + SCALES, quantised.scales))
        elif name in used:
            weights[name] = graph.weight(name, value)
    return weights


def _inputs(graph: Graph, ops: Any, takes_types: bool) -> dict[str, Any]:
    """Each row is one segment, and its padding another."""
    ids, mask = (graph.input(name, [_ROWS, _LENGTH]) for name in ("input_ids", "attention_mask"))
    zeros = ids * 0
    positions = zeros + ops.arange(ops.shape(ids)[1])
    return {
        "token_ids": ids,
        "type_ids": graph.input("token_type_ids", [_ROWS, _LENGTH]) if takes_types else zeros,
        "positions": positions,
        "segments": mask,
        "slots": ops.sum(zeros, 1, keepdims=True),
        "seed": np.zeros((1, 2), np.int64),
    }


def write_graph(
    path: Path, blocks: Sequence[Block], tensors: Tensors, *, takes_types: bool, in_int8: Collection[str]
) -> None:
    """`takes_types` says whether the tokenizer gives `token_type_ids`. `in_int8` names matrices and tables."""
    *body, head = blocks
    if tuple(head.inputs) == ("pooled", "groups"):  # a caller averages the windows of a long text, as with transformers
        head = replace(head, inputs=head.inputs[:1])
    graph = Graph()
    ops = OnnxOps(graph)
    inputs = _inputs(graph, ops, takes_types)
    if "documents" in head.inputs:  # as model/cedr.py describes them
        widths = {"groups": 1, "queries": head.config.query_length, "documents": "document_length"}
        inputs.update({name: graph.input(name, [_ROWS, width]) for name, width in widths.items()})
    if PROMPT_LENGTHS in body[-1].inputs:
        inputs[PROMPT_LENGTHS] = graph.input(PROMPT_LENGTHS, [_ROWS, 1])
    arrays = forward(ops, [*body, head], _weights(graph, blocks, tensors, in_int8), inputs)
    outputs: dict[str, Symbol] = {name: arrays[name] for name in head.outputs}
    for name, logits in outputs.items():
        if shapes_per_token(head):
            logits.shape[:2] = _ROWS, _LENGTH
        else:
            outputs[name] = ops.reshape(logits, [-1, ops.shape(logits)[-1]])
            outputs[name].shape[0] = _ROWS
    graph.save(path, outputs)
