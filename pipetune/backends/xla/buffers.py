"""Keeps a stage's biases and norm weights end to end in a few flat buffers.

BERT-base trains 111 such vectors. Apart, each would cost a kernel for the gradient norm, a kernel for the optimizer and
a sum over replicas. The optimizer treats their elements alike, so it can take a buffer for one weight.
"""

from __future__ import annotations

from itertools import accumulate
from typing import Collection, Mapping, NamedTuple

from pipetune.model.blocks import Parameter
from pipetune.model.ops import Array, Function


class Place(NamedTuple):
    """Where a weight lies in a buffer."""

    buffer: str
    span: slice


class Buffers:
    """Says which arrays hold some weights. The same arrangement serves their gradients and their moments.

    Attributes:
        stored: The arrays by name, each described as a weight. A weight in no buffer is an array of its own.
        places: The place of each weight that is in a buffer.
    """

    def __init__(self, parameters: Mapping[str, Parameter], kept_apart: Collection[str], prefix: str) -> None:
        self.stored: dict[str, Parameter] = {}
        self.places: dict[str, Place] = {}
        self._members: dict[str, list[Parameter]] = {}
        for name, parameter in parameters.items():
            if parameter.trainable and not parameter.decays and name not in kept_apart:
                # The head has a learning rate of its own.
                buffer = f"{prefix}/{'head' if parameter.in_head else 'body'}"
                self._members.setdefault(buffer, []).append(parameter)
            else:
                self.stored[name] = parameter
        for buffer, members in self._members.items():
            ends = list(accumulate(member.size for member in members))
            self.stored[buffer] = Parameter(buffer, (ends[-1],), "bias", in_head=members[0].in_head)
            for member, end in zip(members, ends):
                self.places[member.name] = Place(buffer, slice(end - member.size, end))

    def is_buffer(self, name: str) -> bool:
        return name in self._members

    def by_weight(self, arrays: Mapping[str, Array], split: Function) -> dict[str, Array]:
        """Returns the weights that these stored arrays hold. `split` is NumPy's or JAX's function of that name."""
        weights = {}
        for name, array in arrays.items():
            if name not in self._members:
                weights[name] = array
                continue
            members = self._members[name]
            pieces = split(array, [self.places[member.name].span.start for member in members[1:]])
            for member, piece in zip(members, pieces):
                weights[member.name] = piece.reshape(member.shape)
        return weights
