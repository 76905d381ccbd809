"""Starting weights, one tensor at a time and by name, from safetensors files or drawn at random."""

from __future__ import annotations

import contextlib
import logging
import zlib
from pathlib import Path
from typing import Iterator, Protocol, Sequence

import numpy as np
from safetensors import SafetensorError, safe_open

from pipetune.model.blueprint import Parameter
from pipetune.utilities.errors import UserError

log = logging.getLogger(__name__)

_OLD_NORM_SUFFIXES = {".gamma": ".weight", ".beta": ".bias"}
_ENCODER_PREFIXES = ("bert.", "roberta.", "distilbert.")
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
    name: str
    shapes: dict[str, tuple[int, ...]]  # by comparable name

    def read(self, name: str) -> np.ndarray: ...


class SafetensorsStore:
    def __init__(self, name: str, files: Sequence[Path]) -> None:
        self.name = name
        self.shapes: dict[str, tuple[int, ...]] = {}
        self._places: dict[str, tuple[Path, str]] = {}
        for path in files:
            try:
                with safe_open(str(path), "numpy") as tensors:
                    for key in tensors.keys():  # noqa: SIM118 - not a dict
                        self.shapes[comparable_name(key)] = tuple(tensors.get_slice(key).get_shape())
                        self._places[comparable_name(key)] = path, key
            except (SafetensorError, OSError) as error:
                raise UserError(f"{path} is damaged ({error}). Download or copy it again.") from None

    def read(self, name: str) -> np.ndarray:
        with contextlib.suppress(ImportError):
            import ml_dtypes  # noqa: F401 - teaches NumPy bfloat16

        path, key = self._places[comparable_name(name)]
        # Opened anew each time, so that the pages of tensors already read do not stay mapped.
        with safe_open(str(path), "numpy") as tensors:
            return tensors.get_tensor(key).astype(np.float32, copy=False)


def fresh_value(parameter: Parameter, seed: int, deviation: float) -> np.ndarray:
    """A function of the seed and the name alone, so every layout and back end starts from the same weights."""
    if parameter.start is not None:
        return np.reshape(np.asarray(parameter.start, np.float32), parameter.shape)
    if not parameter.decays:
        return np.full(parameter.shape, parameter.kind == "gain", np.float32)
    random = np.random.RandomState([seed, zlib.crc32(parameter.name.encode())])
    return (random.standard_normal(parameter.shape) * (parameter.deviation or deviation)).astype(np.float32)


class StartingWeights:
    """Checks a checkpoint against a model at once, and yields the tensors later."""

    def __init__(
        self,
        parameters: Sequence[Parameter],
        store: TensorStore | None,
        *,
        seed: int,
        deviation: float,
        renew: Sequence[str] = (),
        may_grow: Sequence[str] = (),
    ) -> None:
        """Tensors named in `renew` are not read. Tables in `may_grow` can have more rows than the stored ones."""
        self._parameters, self._store, self._seed, self._deviation = parameters, store, seed, deviation
        self.new = [p.name for p in parameters if store is None or p.name in renew]
        if store is None:
            return
        missing = []
        for parameter in parameters:
            shape = store.shapes.get(comparable_name(parameter.name))
            if parameter.name in renew or parameter.zeroed or shape == parameter.shape:
                continue
            if parameter.in_head:
                self.new.append(parameter.name)
            elif shape is None:
                missing.append(parameter.name)
            elif not (parameter.name in may_grow and shape[1:] == parameter.shape[1:] and shape < parameter.shape):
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

    def report(self) -> None:
        if self._store is None:
            log.info("Weights: all random")
        elif self.new:
            modules = sorted({name.rpartition(".")[0] for name in self.new})
            log.info("Weights: from %s; new and untrained: %s", self._store.name, ", ".join(modules))
        else:
            log.info("Weights: all from %s", self._store.name)

    def __iter__(self) -> Iterator[tuple[str, np.ndarray]]:
        for parameter in self._parameters:
            yield parameter.name, self._value(parameter)

    def _value(self, parameter: Parameter) -> np.ndarray:
        if parameter.zeroed:
            return np.zeros(parameter.shape, np.float32)
        if self._store is None or parameter.name in self.new:
            return fresh_value(parameter, self._seed, self._deviation)
        stored = self._store.read(parameter.name)
        if stored.shape == parameter.shape:
            return stored
        return np.concatenate([stored, fresh_value(parameter, self._seed, self._deviation)[len(stored) :]])
