"""Joins the processes of a run on JAX's devices, and says what a failure among them means."""

from __future__ import annotations

import contextlib
import logging
from typing import Any, Iterator

from pipetune.backends import distributed
from pipetune.backends.cluster import Cluster, this_cluster
from pipetune.backends.jax_start import import_jax
from pipetune.backends.xla import runtime
from pipetune.utilities.errors import WorkerLost

log = logging.getLogger(__name__)


def _stop_caching_programs(jax: Any) -> None:
    """Makes every process compile for itself, since only the first would write JAX's cache and find its programs there.

    On CPUs, a program from the cache deadlocks with one that was just compiled. On GPUs, the process that skips the
    compilation would also skip its share of autotuning, for which the others wait a day.
    """
    from jax.experimental.compilation_cache import compilation_cache

    jax.config.update("jax_enable_compilation_cache", False)
    compilation_cache.reset_cache()  # JAX reads that setting only once


def join(platform: str) -> Cluster:
    """Meets the other processes, if there are any, and returns this one's place among them."""
    if distributed.meeting(platform) is None and platform != "tpu":
        return this_cluster()
    distributed.meet(platform)
    runtime.local_devices(platform)
    jax = import_jax(platform)
    if jax.process_count(platform) > 1:
        _stop_caching_programs(jax)
    return Cluster(jax.process_index(platform), jax.process_count(platform))


@contextlib.contextmanager
def failures_explained(cluster: Cluster) -> Iterator[None]:
    """JAX has one kind of error for all that goes wrong on a device."""
    from jax.errors import JaxRuntimeError

    try:
        yield
    except (JaxRuntimeError, ValueError) as error:
        if "RESOURCE_EXHAUSTED" in str(error):
            raise MemoryError(str(error)) from error
        if cluster.size == 1 or not any(word in str(error).lower() for word in ("gloo", "nccl", "unavailable")):
            raise
        log.debug("%s", error)
        raise WorkerLost from None
