"""An encoder's word table in pieces, each a block of its own, for devices that cannot hold or update it whole.

It is layout: outside the engine the table is one tensor under its usual name.
"""

from __future__ import annotations

from dataclasses import dataclass, replace
from typing import Iterable, Iterator, Sequence

import numpy as np

from pipetune.model.blocks import Block, Parameter, parameters_of
from pipetune.model.families.embeddings import embeddings, embeddings_from_words
from pipetune.model.ops import Array
from pipetune.model.scope import Scope, flatten, unflatten
from pipetune.model.weights import Tensors


@dataclass(frozen=True)
class Piece(Parameter):
    """Consecutive rows of a table."""

    table: str = ""
    start: int = 0


def whole_name(parameter: Parameter) -> str:
    return parameter.table if isinstance(parameter, Piece) else parameter.name


def _look_up(scope: Scope[range], token_ids: Array, words: Array | None = None) -> Array:
    """Adds the rows of the ids in the range `scope.config` to the `words` [rows, length, width] found so far."""
    ops = scope.ops
    ids = scope.config
    is_in_piece = (token_ids >= ids.start) & (token_ids < ids.stop)
    rows = unflatten(ops, scope.embed("piece", ops.where(is_in_piece, token_ids - ids.start, 0)), token_ids)
    rows = rows * ops.astype(is_in_piece, rows.dtype)[:, :, None]
    return rows if words is None else words + rows


def _rest_of_embeddings(scope: Scope, words: Array, token_ids: Array, type_ids: Array, positions: Array) -> Array:
    return embeddings_from_words(scope, flatten(scope.ops, words), token_ids, type_ids, positions)


def splittable_table(blocks: Sequence[Block]) -> Parameter | None:
    """Returns the word table if it can be split. T5's cannot: both its sides read it, and so may its head."""
    return blocks[0].parameters["word"] if blocks[0].function is embeddings else None


def with_split_table(blocks: Sequence[Block], count: int) -> list[Block]:
    """Returns the blocks with the word table in `count` near-equal pieces. The dropout masks stay the same."""
    table = splittable_table(blocks)
    if table is None or count == 1:
        return list(blocks)
    rows, width = table.shape
    pieces = []
    for index in range(count):
        ids = range(rows * index // count, rows * (index + 1) // count)
        name = f"{table.name}#{index}"
        shape = (len(ids), width)
        piece = Piece(name, shape, "table", trainable=table.trainable, table=table.name, start=ids.start)
        inputs = ["token_ids", "words"] if index else ["token_ids"]
        block = Block(f"words_{index}", "word table piece", _look_up, ids, inputs, ["words"], {"piece": piece})
        pieces.append(replace(block, flops_per_token=2 * width, width=width, seeds=0))
    others = {role: parameter for role, parameter in blocks[0].parameters.items() if parameter is not table}
    rest = replace(blocks[0], function=_rest_of_embeddings, inputs=("words", *blocks[0].inputs), parameters=others)
    return [*pieces, rest, *blocks[1:]]


def _pieces(blocks: Iterable[Block]) -> list[Piece]:
    return [parameter for parameter in parameters_of(blocks) if isinstance(parameter, Piece)]


def in_pieces(blocks: Iterable[Block], tensors: Tensors) -> Iterator[tuple[str, np.ndarray]]:
    """Yields the tensors as `blocks` hold them, with a split table in its pieces."""
    pieces = _pieces(blocks)
    for name, value in tensors:
        parts = [(piece.name, value[piece.start :][: piece.shape[0]]) for piece in pieces if piece.table == name]
        yield from parts or [(name, value)]


def joined(blocks: Iterable[Block], tensors: Tensors) -> Iterator[tuple[str, np.ndarray]]:
    """Yields the tensors with the pieces of a split table joined, which undoes `in_pieces`."""
    pieces = {piece.name: piece for piece in _pieces(blocks)}
    found = {}
    for name, value in tensors:
        if name not in pieces:
            yield name, value
            continue
        found[name] = value
        if len(found) == len(pieces):
            yield pieces[name].table, np.concatenate([found.pop(piece) for piece in pieces])
