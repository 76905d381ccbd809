"""Joins the processes of a run on JAX's devices, and says what a failure among them means."""

from __future__ import annotations

import contextlib
import logging
from typing import Iterator

from pipetune.backends import distributed
from pipetune.backends.cluster import Cluster, this_cluster
from pipetune.backends.jax_start import import_jax
from pipetune.backends.xla import runtime
from pipetune.utilities.errors import WorkerLost

log = logging.getLogger(__name__)


def join(platform: str) -> Cluster:
    """Meets the other processes, if there are any, and returns this one's place among them."""
    if distributed.meeting(platform) is None and platform != "tpu":
        return this_cluster()
    distributed.meet(platform)
    runtime.local_devices(platform)
    jax = import_jax(platform)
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
