"""Sums arrays over the workers of a run, with JAX's all-reduce. A run on one machine never imports JAX.

Only the main thread calls this, after the pipeline has drained and in the same order on every worker.
"""

from __future__ import annotations

import functools
import logging
from typing import Any, Sequence

import numpy as np

from pipetune.backends import distributed
from pipetune.backends.cluster import Cluster
from pipetune.backends.connections import Connections
from pipetune.backends.jax_start import import_jax
from pipetune.utilities.errors import WorkerLost
from pipetune.utilities.native import STANDARD_OUTPUT, native_noise_hidden

log = logging.getLogger(__name__)

_BUCKET_SIZE = 2**22  # values in one all-reduce, which bounds the memory of JAX's copies
_SLOWEST_WORKER_SECONDS = 7 * 24 * 3600


class Workers:
    """Meets the other workers, and then sums arrays over all of them. Each gets the same bits."""

    def __init__(self, cluster: Cluster) -> None:
        jax = import_jax("cpu")
        self._jax = jax
        has_opened_coordinator = distributed.meet("cpu")
        mesh = jax.sharding.Mesh([jax.local_devices(index)[0] for index in range(cluster.size)], ["workers"])
        self._sharding = jax.NamedSharding(mesh, jax.P("workers"))
        psum = functools.partial(jax.lax.psum, axis_name="workers")
        self._all_reduce = jax.jit(
            jax.shard_map(psum, mesh=mesh, in_specs=jax.P("workers"), out_specs=jax.P()),
            compiler_options={"xla_cpu_collective_timeout_seconds": _SLOWEST_WORKER_SECONDS},
        )
        self._connections = Connections()
        with self._connections.watching(), native_noise_hidden(descriptor=STANDARD_OUTPUT):
            self.sum([np.zeros(1)])  # the first sum connects the workers
        if has_opened_coordinator:
            distributed.close_coordinator()

    def _sum_in_place(self, bucket: np.ndarray) -> None:
        with self._jax.enable_x64():
            total = self._all_reduce(self._jax.make_array_from_process_local_data(self._sharding, bucket))
            bucket[:] = total.block_until_ready().addressable_data(0)

    def sum(self, tensors: Sequence[Any]) -> list[np.ndarray]:
        """Returns each tensor's sum over the workers. A slow worker is waited for."""
        arrays = [np.asarray(tensor) for tensor in tensors]
        values = np.concatenate([array.ravel() for array in arrays])
        try:
            for start in range(0, values.size, _BUCKET_SIZE):
                self._sum_in_place(values[start : start + _BUCKET_SIZE])
        except BaseException as error:
            join.cache_clear()
            self._connections.hang_up()
            if "gloo" not in str(error).lower():
                raise
            log.debug("%s", error)
            raise WorkerLost from None
        sums = np.split(values, np.cumsum([array.size for array in arrays[:-1]], dtype=int))
        return [total.reshape(array.shape).astype(array.dtype, copy=False) for total, array in zip(sums, arrays)]


@functools.lru_cache(maxsize=None)
def join(cluster: Cluster) -> Workers:
    """Returns this process's place among the workers, which its later runs, such as further folds, use too."""
    return Workers(cluster)
