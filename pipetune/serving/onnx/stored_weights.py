"""The index that says where each weight lies in an ONNX folder's files, so that the kernels can read it from there.

It also has a checksum of all else in the graph's file. If another tool has changed the graph, the index is not used.
"""

from __future__ import annotations

import contextlib
import json
import math
import zlib
from pathlib import Path
from typing import Any, Iterator, Mapping, NamedTuple, Sequence

import numpy as np

from pipetune.model.blocks import Block, Parameter, parameters_of
from pipetune.model.quantised import Quantised
from pipetune.utilities.writing import FORMAT_VERSION, write_json

INDEX = "weights_index.json"
SCALES = ".scales"  # after the name of a weight in int8


class Place(NamedTuple):
    """Where one of the graph's tensors is."""

    file: str
    offset: int
    dtype: str
    shape: Sequence[int]

    @property
    def end(self) -> int:
        return self.offset + math.prod(self.shape) * np.dtype(self.dtype).itemsize


def _checksum_of_the_rest(graph: Path, places: Mapping[str, Place]) -> int:
    checksum = 0
    with open(graph, "rb") as stream:
        for place in sorted(place for place in places.values() if place.file == graph.name):
            checksum = zlib.crc32(stream.read(place.offset - stream.tell()), checksum)
            stream.seek(place.end)
        return zlib.crc32(stream.read(), checksum)


def write_index(graph: Path, places: Mapping[str, Place]) -> None:
    checksum = _checksum_of_the_rest(graph, places)
    write_json(
        graph.with_name(INDEX), {"format_version": FORMAT_VERSION, "checksum": checksum, "tensors": dict(places)}
    )


def is_transposed(parameter: Parameter, dtype: str) -> bool:
    """ONNX's integer matmul wants its matrix as [inputs, outputs]."""
    return parameter.kind == "matrix" and dtype == "int8"


class StoredWeights:
    """`Tensors`, of which some may be `Quantised`."""

    def __init__(self, folder: Path, places: Mapping[str, Place], parameters: Sequence[Parameter]) -> None:
        self._folder, self._places, self._parameters = folder, places, parameters
        self.has_int8 = any(place.dtype == "int8" for place in places.values())

    def fit_the_config(self) -> bool:
        sizes = {name: (self._folder / name).stat().st_size for name in {place.file for place in self._places.values()}}
        shapes = {}
        for parameter in self._parameters:
            shape = parameter.shape[:: -1 if is_transposed(parameter, self._places[parameter.name].dtype) else 1]
            shapes[parameter.name] = shape
        stored = {name: tuple(place.shape) for name, place in self._places.items() if not name.endswith(SCALES)}
        return stored == shapes and all(place.end <= sizes[place.file] for place in self._places.values())

    def _read(self, name: str) -> np.ndarray:
        file, offset, dtype, shape = self._places[name]
        return np.fromfile(self._folder / file, dtype, math.prod(shape), offset=offset).reshape(shape)

    def __iter__(self) -> Iterator[tuple[str, Any]]:
        for parameter in self._parameters:
            values = self._read(parameter.name)
            if values.dtype == np.int8:
                values = values.T if is_transposed(parameter, "int8") else values
                yield parameter.name, Quantised(values, self._read(parameter.name + SCALES))
            else:
                yield parameter.name, values


def find(graph: Path, blocks: Sequence[Block]) -> StoredWeights | None:
    """Returns the graph's weights, or None unless it is just as `pipetune export` wrote it for these blocks."""
    with contextlib.suppress(OSError, ValueError, LookupError, TypeError, AttributeError):
        index = json.loads(graph.with_name(INDEX).read_text(encoding="utf-8"))
        places = {name: Place(Path(file).name, *rest) for name, (file, *rest) in index["tensors"].items()}
        weights = StoredWeights(graph.parent, places, [p for p in parameters_of(blocks) if p.has_effect])
        is_known = index["format_version"] <= FORMAT_VERSION
        if is_known and weights.fit_the_config() and index["checksum"] == _checksum_of_the_rest(graph, places):
            return weights
    return None
