"""Micro-batches for a compiled update: one of a few fixed shapes, with an even share of the tokens on each replica."""

from __future__ import annotations

from dataclasses import dataclass, field, replace

from pipetune.data_utils.batching.batches import Batching, SizesIn
from pipetune.data_utils.batching.packing import Row, Shape, Sizes, pack_evenly, pack_fixed
from pipetune.utilities import wording
from pipetune.utilities.arithmetic import ceil_div


@dataclass(frozen=True)
class UpdateShape(Shape):
    """The shape of all the micro-batches of an update, and how many of them each replica gets."""

    depth: int = 1
    target_percent: int | None = None  # for pairs of texts: the length of a row's target side, against its source side

    @property
    def tokens(self) -> int:
        """Counts the tokens of a micro-batch, or of its source side."""
        return self.rows * self.length


def _described(shapes: list[UpdateShape]) -> str:
    """Describes shapes that differ only in length."""
    *shorter, longest = (str(shape.length) for shape in shapes)
    lengths = f"{', '.join(shorter)} or {longest}" if shorter else longest
    first = shapes[0]
    targets = f" and {first.target_percent}% as many of targets" if first.target_percent else ""
    return f"{wording.counted(first.depth, 'micro-batch', 'micro-batches')} of {first.rows} x {lengths} tokens{targets}"


def longest_row(micro_batches: list[list[Row]]) -> int:
    return max(sum(piece.size for piece in row) for rows in micro_batches for row in rows)


@dataclass(frozen=True)
class EvenBatching(Batching):
    """An update takes the first of the `usual` shapes that holds it. They differ only in length, and ascend.

    `shape` holds any example. It serves prediction, and the rare update that is too large for the usual shapes.
    """

    usual: list[UpdateShape] = field(default_factory=list)

    @property
    def roomiest(self) -> UpdateShape:
        assert isinstance(self.shape, UpdateShape)
        return self.shape

    @property
    def shapes(self) -> list[UpdateShape]:
        return list(dict.fromkeys([self.roomiest, *self.usual]))

    @property
    def description(self) -> str:
        roomiest = _described([self.roomiest])
        if not self.usual:
            return roomiest
        if self.roomiest in self.usual:
            return _described(self.usual)
        return f"{_described(self.usual)} (rarely {roomiest})"

    def _packed(self, sizes: Sizes, shape: UpdateShape) -> list[list[Row]] | None:
        return pack_evenly(sizes, self.replicas * shape.depth, shape.rows, shape.slots)

    def shaped(self, sizes_in: SizesIn) -> tuple[UpdateShape, list[list[Row]]]:
        planned = self._packed(sizes_in(self.usual[0]), self.usual[0]) if self.usual else None
        if planned:
            length = longest_row(planned)
            for shape in self.usual:
                if length <= shape.length:
                    return shape, planned
        shape, sizes = self.roomiest, sizes_in(self.roomiest)
        while True:
            planned = self._packed(sizes, shape)
            if planned and longest_row(planned) <= shape.length:
                return shape, planned
            if self.replicas * shape.depth >= len(sizes):
                raise ValueError(f"an example does not fit in {shape.rows} rows of {shape.length} tokens")
            shape = replace(shape, depth=2 * shape.depth)  # doubled, so that few depths are ever compiled


@dataclass(frozen=True)
class FilledBatching(EvenBatching):
    """An update fills as many micro-batches of one shape as it needs. That suits long texts of unlike lengths.

    `shape` holds any example. A `usual` shape has fewer rows, and serves the updates whose examples have no more
    segments than that. Their depth is the number that a program has room for. It runs only those that the update has.
    """

    @property
    def description(self) -> str:
        rows = " or ".join(str(shape.rows) for shape in [*self.usual, self.roomiest])
        return f"as many micro-batches of {rows} x {self.roomiest.length} tokens as an update fills"

    def room_for(self, depth: int) -> int:
        """Returns the depth of the program that runs so many micro-batches on each replica."""
        room = self.roomiest.depth
        while room < depth:
            room *= 2
        return room

    def shaped(self, sizes_in: SizesIn) -> tuple[UpdateShape, list[list[Row]]]:
        sizes = sizes_in(self.roomiest)
        segments = max(map(len, sizes.values()))
        shape = next((shape for shape in self.usual if segments <= shape.rows), self.roomiest)
        planned = pack_fixed(sizes, shape)
        depth = ceil_div(len(planned), self.replicas)
        fillers: list[list[Row]] = [[] for _ in range(depth * self.replicas - len(planned))]
        return replace(shape, depth=depth), planned + fillers
