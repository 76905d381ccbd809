"""Weights by name, one tensor at a time: read from safetensors files or drawn at random, and written again."""

from __future__ import annotations

import logging
import os
import re
import zlib
from dataclasses import dataclass, field
from pathlib import Path
from typing import Callable, Iterable, Iterator, Mapping, Protocol, Sequence, Tuple

import numpy as np
from safetensors import SafetensorError, safe_open
from safetensors.numpy import save_file

from pipetune.model.blocks import Parameter
from pipetune.model.families import ENCODERS
from pipetune.utilities.errors import UserError

log = logging.getLogger(__name__)

Tensors = Iterable[Tuple[str, np.ndarray]]  # by their Hugging Face names

_OLD_NORM_SUFFIXES = {".gamma": ".weight", ".beta": ".bias"}
_FLOATS = ("F64", "F32", "F16", "BF16")
_BLOCK_NUMBER = re.compile(r"(?<=\.)\d+(?=\.)")
_ENCODER_PREFIXES = [config.family.prefix for config in ENCODERS.values()]
_T5_WORD_TABLES = ("encoder.embed_tokens.weight", "decoder.embed_tokens.weight")  # a file may keep any one name


def comparable_name(name: str) -> str:
    """Bare encoders are saved without their family's prefix, and early files call norm weights gamma and beta."""
    if name in _T5_WORD_TABLES:
        return "shared.weight"
    for old, new in _OLD_NORM_SUFFIXES.items():
        if name.endswith(old):
            name = name[: -len(old)] + new
    return next((name[len(prefix) :] for prefix in _ENCODER_PREFIXES if name.startswith(prefix)), name)


class TensorStore(Protocol):
    """A checkpoint whose tensors are listed at once, and read as float32 when they are asked for."""

    name: str
    shapes: dict[str, tuple[int, ...]]  # by comparable name

    def read(self, name: str) -> np.ndarray: ...


class SafetensorsStore:
    """The `TensorStore` of one safetensors file, or of a model's shards."""

    def __init__(self, name: str, files: Sequence[Path]) -> None:
        self.name = name
        self.shapes: dict[str, tuple[int, ...]] = {}
        self._locations: dict[str, tuple[Path, str]] = {}
        for path in files:
            try:
                with safe_open(str(path), "numpy") as tensors:
                    for key in tensors.keys():  # noqa: SIM118 - not a dict
                        stored = tensors.get_slice(key)
                        if key.endswith("weight") and stored.get_dtype() not in _FLOATS:
                            raise UserError(
                                f"{name} is quantised: {key} has the type {stored.get_dtype()}. Use the model's "
                                "float32, float16 or bfloat16 weights."
                            )
                        self.shapes[comparable_name(key)] = tuple(stored.get_shape())
                        self._locations[comparable_name(key)] = path, key
            except (SafetensorError, OSError) as error:
                raise UserError(f"{path} is damaged ({error}). Download or copy it again.") from None

    def read(self, name: str) -> np.ndarray:
        path, key = self._locations[comparable_name(name)]
        # Opened anew each time, so that the pages of tensors already read do not stay mapped.
        with safe_open(str(path), "numpy") as tensors:
            if tensors.get_slice(key).get_dtype() == "BF16":
                import ml_dtypes  # noqa: F401 - teaches NumPy that type, which takes half a second
            return tensors.get_tensor(key).astype(np.float32, copy=False)


def initial_value(parameter: Parameter, seed: int, stddev: float) -> np.ndarray:
    """A function of the seed and the name alone, so every layout and back end starts from the same weights."""
    if parameter.initial_values is not None:
        return np.reshape(np.asarray(parameter.initial_values, np.float32), parameter.shape)
    if not parameter.decays:
        return np.full(parameter.shape, parameter.kind == "norm_weight", np.float32)
    random = np.random.RandomState([seed, zlib.crc32(parameter.name.encode())])
    return (random.standard_normal(parameter.shape) * (parameter.stddev or stddev)).astype(np.float32)


@dataclass
class InitialWeights:
    """Checks a checkpoint against a model at once, and yields the tensors later. `new` names those that are drawn."""

    parameters: Sequence[Parameter]
    store: TensorStore | None
    seed: int
    stddev: float
    reinitialise: Sequence[str] = ()  # tensors that are drawn although the store has them
    may_grow: Sequence[str] = ()  # tables that can have more rows than the stored ones
    changes: Mapping[str, Callable[[np.ndarray], np.ndarray]] = field(default_factory=dict)  # to stored tensors

    def __post_init__(self) -> None:
        store = self.store
        self.new = [p.name for p in self.parameters if store is None or p.name in self.reinitialise]
        if store is None:
            return
        missing = []
        for parameter in self.parameters:
            shape = store.shapes.get(comparable_name(parameter.name))
            if parameter.name in self.new or parameter.zeroed or parameter.is_adapter or shape == parameter.shape:
                continue
            if parameter.in_head:
                self.new.append(parameter.name)
            elif shape is None:
                missing.append(parameter.name)
            elif not (parameter.name in self.may_grow and shape[1:] == parameter.shape[1:] and shape < parameter.shape):
                raise UserError(
                    f"{parameter.name} has the shape {list(shape)} in {store.name}, but the model's config calls for "
                    f"{list(parameter.shape)}. Use the config that these weights were saved with."
                )
        if missing:
            others = f" and {len(missing) - 3} more" if len(missing) > 3 else ""
            raise UserError(
                f"{store.name} lacks the encoder tensors {', '.join(missing[:3])}{others}. "
                "Use a complete checkpoint of this model."
            )
        self._warn_of_unused_blocks(store)

    def _warn_of_unused_blocks(self, store: TensorStore) -> None:
        """Other unused tensors are usual: those of a pretraining head, say."""
        used = {comparable_name(parameter.name) for parameter in self.parameters if not parameter.in_head}
        in_any_block = {_BLOCK_NUMBER.sub("N", name, count=1) for name in used if "relative_attention" not in name}
        unused = sorted(n for n in store.shapes if n not in used and _BLOCK_NUMBER.sub("N", n, count=1) in in_any_block)
        if unused:
            log.warning(
                "%s has weights for more blocks than the config has: %s and %d other tensors are not used. Unless you "
                "mean to drop those blocks, use the config.json that these weights were saved with",
                *(store.name, unused[0], len(unused) - 1),
            )

    def log_origin(self) -> None:
        if self.store is None:
            log.info("Weights: all random")
        elif self.new:
            modules = sorted({name.rpartition(".")[0] for name in self.new})
            log.info("Weights: from %s; new and untrained: %s", self.store.name, ", ".join(modules))
        else:
            log.info("Weights: all from %s", self.store.name)

    def __iter__(self) -> Iterator[tuple[str, np.ndarray]]:
        for parameter in self.parameters:
            yield parameter.name, self._value(parameter)

    def _value(self, parameter: Parameter) -> np.ndarray:
        if parameter.zeroed:
            return np.zeros(parameter.shape, np.float32)
        if self.store is None or parameter.name in self.new or parameter.is_adapter:
            return initial_value(parameter, self.seed, self.stddev)
        stored = self.store.read(parameter.name)
        if parameter.name in self.changes:
            return self.changes[parameter.name](stored)
        if stored.shape == parameter.shape:
            return stored
        return np.concatenate([stored, initial_value(parameter, self.seed, self.stddev)[len(stored) :]])


def checksum_of(tensors: Tensors) -> int:
    value = 0
    for _, tensor in tensors:
        value = zlib.crc32(np.ascontiguousarray(tensor, np.float32).data, value)
    return value


def save_tensors(path: Path, tensors: Tensors) -> None:
    arrays = {name: np.ascontiguousarray(value, np.float32) for name, value in tensors}
    path.touch()
    usual_mode = path.stat().st_mode
    try:
        save_file(arrays, str(path), metadata={"format": "pt"})  # the layout of the matrices is PyTorch's
    except SafetensorError as error:
        number = re.search(r"os error (\d+)", str(error))  # so that a full disk is known for one
        if number is None:
            raise
        raise OSError(int(number[1]), os.strerror(int(number[1])), str(path)) from error
    path.chmod(usual_mode)  # the library's file is readable by its owner alone
