"""`--compile-only`: the engine goes through a run's launches with arrays that have only a shape and a place."""

from __future__ import annotations

import contextlib
import logging
import math
import re
import weakref
from typing import Any, Callable, Iterator, Mapping, Sequence

import jax
import numpy as np
from jax._src import config as thread_config
from jax.sharding import Mesh, NamedSharding

from pipetune.backends.xla.kernels import count_kernels
from pipetune.backends.xla.launcher import TRACING, Launcher, Program, compiler_options
from pipetune.backends.xla.plan import XlaPlan
from pipetune.model.ops import Array
from pipetune.utilities import wording
from pipetune.utilities.errors import UserError

log = logging.getLogger(__name__)


class Placeholder:
    """An array that was never computed. The host reads it as zeros."""

    def __init__(self, shape: Sequence[int], dtype: Any, sharding: NamedSharding) -> None:
        self.shape, self.dtype, self.sharding = tuple(shape), np.dtype(dtype), sharding
        self.bytes_per_device = math.prod(sharding.shard_shape(self.shape)) * self.dtype.itemsize

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> np.ndarray:
        return np.zeros(self.shape, dtype or self.dtype)


class AheadOfTimeLauncher(Launcher):
    """Compiles each program and runs none. It follows how much memory the arrays and the programs would take."""

    def __init__(self, plan: XlaPlan) -> None:
        super().__init__()
        self._plan = plan
        self._lowers_only = plan.hardware.is_absent and not plan.hardware.topology
        self._alive: weakref.WeakSet[Placeholder] = weakref.WeakSet()  # they die when real arrays would be freed
        self.peak_bytes = 0  # on the fullest device
        self._kernels = 0  # launched so far, by one replica on GPUs
        self._kernels_per_update = 0

    @contextlib.contextmanager
    def counting_an_update(self) -> Iterator[None]:
        before = self._kernels
        yield
        self._kernels_per_update = max(self._kernels_per_update, self._kernels - before)

    def _placeholder(self, like: Any, sharding: NamedSharding) -> Placeholder:
        array = Placeholder(like.shape, like.dtype, sharding)
        self._alive.add(array)
        return array

    def put(self, value: np.ndarray, sharding: NamedSharding) -> Array:
        return self._placeholder(value, sharding)

    def put_parts(self, own_parts: Mapping[str, np.ndarray], sharding: NamedSharding) -> dict[str, Array]:
        return {name: self._placeholder(part, sharding) for name, part in own_parts.items()}

    def move(self, array: Array, mesh: Mesh) -> Array:
        return self.reshard(array, NamedSharding(mesh, array.sharding.spec))

    def reshard(self, array: Array, sharding: NamedSharding) -> Array:
        return array if array.sharding == sharding else self._placeholder(array, sharding)

    def start_fetching(self, arrays: Any) -> None:
        pass

    def compile(self, program: Program, arguments: Sequence[Any]) -> Callable[..., Any]:
        specs = jax.tree.map(lambda a: jax.ShapeDtypeStruct(a.shape, a.dtype, sharding=a.sharding), arguments)
        with TRACING:
            traced = program.jitted.trace(*specs)
        program_bytes = 0
        kernels = 0
        if self._lowers_only:
            traced.lower(lowering_platforms=("cuda",))
        else:
            compiled = self._compiled(traced, program)
            if self._plan.hardware.platform == "gpu":
                kernels = count_kernels(compiled.as_text(), open_trips=self._plan.batching.micro_batches)
            sizes = compiled.memory_analysis()
            written = sizes.output_size_in_bytes - sizes.alias_size_in_bytes
            program_bytes = sizes.argument_size_in_bytes + written + sizes.temp_size_in_bytes

        def placeholders(sharding: NamedSharding, results: Any) -> Any:
            return jax.tree.map(lambda result: self._placeholder(result, sharding), results)

        def launch(*arguments: Any) -> Any:
            device, read = program.mesh.devices.flat[0], set(jax.tree.leaves(arguments))
            others = [a for a in list(self._alive) if a not in read and device in a.sharding.device_set]
            self._reach(program_bytes + sum(array.bytes_per_device for array in others))
            self._kernels += kernels
            if program.donated >= 0:
                self._alive -= set(jax.tree.leaves(arguments[program.donated]))
            return jax.tree.map(placeholders, program.shardings, traced.out_info)

        return launch

    def _cache_writing(self) -> contextlib.AbstractContextManager[Any]:
        """Keeps an absent device's programs out of JAX's cache. JAX cannot load them again, and would warn of each."""
        if self._plan.hardware.is_absent:
            return thread_config.persistent_cache_min_compile_time_secs(math.inf)  # `jax.config` is for all threads
        return contextlib.nullcontext()

    def _compiled(self, traced: Any, program: Program) -> Any:
        try:
            with TRACING:
                lowered = traced.lower()
            with self._cache_writing():
                return lowered.compile(compiler_options(program.platform))
        except jax.errors.JaxRuntimeError as error:
            if "RESOURCE_EXHAUSTED" not in str(error):
                raise
            log.debug("%s", error)
            used = re.search(r"Used ([\d.]+)G of", str(error))
            raise self._too_large(f"{float(used[1]):.1f} GB" if used else "more") from None

    def _reach(self, byte_count: int) -> None:
        self.peak_bytes = max(self.peak_bytes, byte_count)
        if byte_count > self._plan.hardware.memory and not self._lowers_only:
            raise self._too_large(wording.size(byte_count))

    def _too_large(self, need: str) -> UserError:
        hardware = self._plan.hardware
        return UserError(
            f"The run does not fit in memory: a {hardware.unit} has {wording.size(hardware.memory)}, and would need "
            f"{need}. {self._plan.remedy}"
        )

    def summary(self) -> str:
        hardware = self._plan.hardware
        if self._lowers_only:
            log.info("Nothing was compiled for a GPU, and its memory was not checked. Name one with --topology h100")
            return "Only lowered every graph of the run for CUDA,"
        log.info(
            "Memory per %s: %s bytes (%s of %s)",
            hardware.unit,
            f"{self.peak_bytes:,}",
            wording.size(self.peak_bytes),
            wording.size(hardware.memory),
        )
        if self._kernels_per_update:
            log.info("Kernels per update: %s", f"{self._kernels_per_update:,}")
        log.info("Programs: %s", ", ".join(f"{count} {name}" for name, count in sorted(self.compilations.items())))
        return "Compiled every graph of the run" + (f" for {hardware.topology}" if hardware.topology else "")
