"""Puts arrays on devices, and compiles and launches programs. `AheadOfTimeLauncher` does the same without devices."""

from __future__ import annotations

import os
import threading
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from typing import Any, Callable, Hashable, Mapping, NamedTuple, Sequence

import jax
import numpy as np
from jax.sharding import Mesh, NamedSharding, PartitionSpec

from pipetune.model.ops import Array

# Threads that trace at once race for JAX's caches. A program's text then varies, and it misses the cache on disk.
TRACING = threading.Lock()


def compiler_options(platform: str) -> dict[str, Any]:
    if platform == "cpu":
        # XLA would drop the barriers that delay each recomputation, and then keep all activations at once.
        return {"xla_disable_hlo_passes": "cse_barrier_expander"}
    options = {}
    if platform == "gpu" and "xla_gpu_enable_triton_gemm" not in os.environ.get("XLA_FLAGS", ""):
        # XLA tunes a Triton kernel for each distinct matmul before the first update, which its guide to persisted
        # autotuning says can take long. The kernels of cuBLAS are compiled already.
        options["xla_gpu_enable_triton_gemm"] = False
    if platform == "gpu" and jax.distributed.is_initialized():
        # Each process would autotune a share of the kernels, and wait for the others'. But they compile on several
        # threads, and so not in the same order.
        options["xla_gpu_shard_autotuning"] = False
    return options


class Launcher:
    """All that an engine does to its devices goes through here. Nothing in it waits for them."""

    def __init__(self) -> None:
        self.launches: Counter[str] = Counter()  # by the program's name
        self.compilations: Counter[str] = Counter()

    def put(self, value: np.ndarray, sharding: NamedSharding) -> Array:
        """Every process has the whole value. Its parts are copied, since a CPU device would share their memory."""
        return jax.make_array_from_callback(value.shape, sharding, lambda index: np.array(value[index]))

    def put_parts(self, own_parts: Mapping[str, np.ndarray], sharding: NamedSharding) -> dict[str, Array]:
        """Each process has the entries of its own replicas along the first axis."""
        if sharding.is_fully_addressable:
            return jax.device_put(dict(own_parts), sharding)
        return {name: jax.make_array_from_process_local_data(sharding, part) for name, part in own_parts.items()}

    def move(self, array: Array, mesh: Mesh) -> Array:
        """To the same places of another mesh, from device to device within each process."""
        source = array.sharding.mesh
        if source == mesh:
            return array
        places = dict(zip(source.local_devices, mesh.local_devices))
        parts = [jax.device_put(shard.data, places[shard.device]) for shard in array.addressable_shards]
        return jax.make_array_from_single_device_arrays(array.shape, NamedSharding(mesh, array.sharding.spec), parts)

    def reshard(self, array: Array, sharding: NamedSharding) -> Array:
        """Among the devices of this process."""
        return jax.device_put(array, sharding)

    def compile(self, program: Program, arguments: Sequence[Any]) -> Callable[..., Any]:
        with TRACING:
            lowered = program.jitted.lower(*arguments)
        return lowered.compile(compiler_options(program.platform))

    def start_fetching(self, arrays: Any) -> None:
        """Then `np.asarray` finds them on the host, once they are computed."""
        for array in jax.tree.leaves(arrays):
            array.copy_to_host_async()


class Program:
    """A function that is compiled once for each key. The caller knows what its shapes depend on, and says so."""

    def __init__(
        self, launcher: Launcher, name: str, function: Callable[..., Any], mesh: Mesh, outputs: Any, donated: int = -1
    ) -> None:
        """`outputs` has a `PartitionSpec` for each result, or part of one. Results may overwrite argument `donated`."""
        self._launcher, self.name, self.mesh, self.donated = launcher, name, mesh, donated
        self.platform: str = mesh.devices.flat[0].platform
        self.shardings = jax.tree.map(
            lambda spec: NamedSharding(mesh, spec), outputs, is_leaf=lambda node: isinstance(node, PartitionSpec)
        )
        self.jitted = jax.jit(function, out_shardings=self.shardings, donate_argnums=[donated] if donated >= 0 else [])
        self.compiled: dict[Hashable, Callable[..., Any]] = {}
        self._lock = threading.Lock()

    def compile(self, key: Hashable, arguments: Sequence[Any]) -> None:
        if key not in self.compiled:
            self.compiled[key] = self._launcher.compile(self, arguments)
            with self._lock:
                self._launcher.compilations[self.name] += 1

    def __call__(self, key: Hashable, *arguments: Any) -> Any:
        self.compile(key, arguments)
        self._launcher.launches[self.name] += 1
        return self.compiled[key](*arguments)


class Compilation(NamedTuple):
    """A program, with a key and arguments that it is yet to be compiled for."""

    program: Program
    key: Hashable
    arguments: Sequence[Any]


def compile_together(compilations: Sequence[Compilation], threads: int) -> None:
    with ThreadPoolExecutor(threads, thread_name_prefix="pipetune-compiler") as pool:
        pending = [pool.submit(program.compile, key, arguments) for program, key, arguments in compilations]
    for compilation in pending:
        compilation.result()
