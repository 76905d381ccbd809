"""Joins a run's processes through `jax.distributed`. JAX looks for the others only under Slurm or on a pod."""

from __future__ import annotations

import contextlib
import functools
import logging
import os
from typing import Any, Iterator

from pipetune.backends.addresses import joined_address, listening_address
from pipetune.backends.cluster import SILENCE_OF_THE_DEAD, Cluster, exit_waits_for_workers, this_cluster
from pipetune.backends.xla import runtime
from pipetune.keras_extensions.tensorflow_start import native_noise_hidden
from pipetune.utilities.errors import TrainingError, UserError, WorkerLost

log = logging.getLogger(__name__)

_BIND_ADDRESS = "JAX_COORDINATOR_BIND_ADDRESS"


def _from_slurm() -> dict[str, Any] | None:
    """`srun` sets a step's variables. A batch script alone is one process, however many tasks it has asked for."""
    tasks = int(os.environ.get("SLURM_NTASKS", 1))
    if "SLURM_STEP_NODELIST" not in os.environ or tasks < 2:
        return None
    tasks_per_node = tasks // int(os.environ.get("SLURM_STEP_NUM_NODES", 1))
    return {"cluster_detection_method": "slurm", "local_device_ids": _own_cards(tasks_per_node)}


def _own_cards(tasks_per_node: int) -> list[int] | None:
    """Which of the visible cards a task uses. To JAX, [] means all, and None the one of its rank on the node."""
    if tasks_per_node == 1:
        return []
    if "CUDA_VISIBLE_DEVICES" not in os.environ:
        return None
    visible = len(os.environ["CUDA_VISIBLE_DEVICES"].split(","))
    if visible < max(tasks_per_node, int(os.environ.get("SLURM_GPUS_ON_NODE", 0))):  # as under --gpus-per-task
        return []
    share, rank = visible // tasks_per_node, int(os.environ["SLURM_LOCALID"])
    return list(range(rank * share, (rank + 1) * share))


def meeting(platform: str) -> dict[str, Any] | None:
    """The arguments of `jax.distributed.initialize`, if this process has others to meet."""
    if os.environ.get("TF_CONFIG", "").strip():  # `{}` says that it is alone
        listed = this_cluster()
        if listed.size == 1 or not listed.addresses:
            return None
        place = {"coordinator_address": listed.addresses[0], "num_processes": listed.size, "process_id": listed.index}
        return {**place, "cluster_detection_method": "deactivate"}
    if platform == "tpu" and "," in os.environ.get("TPU_WORKER_HOSTNAMES", ""):
        return {}  # a pod under Kubernetes. On TPU VMs, libtpu joins the hosts by itself
    return _from_slurm()


def own_address(arguments: dict[str, Any]) -> tuple[str, int] | None:
    """Returns where the cluster says that this process listens. Slurm names an address for its first task alone."""
    if "coordinator_address" in arguments:
        listed = this_cluster()
        return listening_address(listed.addresses[listed.index], listed.addresses)
    is_first_task = arguments.get("cluster_detection_method") == "slurm" and os.environ.get("SLURM_PROCID") == "0"
    if not is_first_task or _BIND_ADDRESS in os.environ:
        return None
    from jax._src.clusters import SlurmCluster

    named = os.environ.get("JAX_COORDINATOR_ADDRESS")
    named = named or SlurmCluster.get_coordinator_address(None, os.environ.get("JAX_COORDINATOR_PORT"))
    fix = f"Set {_BIND_ADDRESS} to the IP address at which the other nodes reach it, with that port"
    return listening_address(named, [], fix, has_other_machines=int(os.environ.get("SLURM_STEP_NUM_NODES", 1)) > 1)


def _cpu_client_on(host: str) -> Any:
    from jax._src import distributed, xla_bridge
    from jaxlib._jax import make_gloo_tcp_collectives

    return xla_bridge.make_cpu_client(make_gloo_tcp_collectives(distributed.global_state.client, hostname=host))


def _listen_on(jax: Any, host: str, port: int) -> dict[str, str]:
    """Returns the argument that keeps JAX's coordinator off the other interfaces, and keeps Gloo's ports off them."""
    from jax.extend.backend import register_backend_factory

    if jax.config.jax_cpu_collectives_implementation == "gloo":
        register_backend_factory("cpu", functools.partial(_cpu_client_on, host), fail_quietly=False)
    return {"coordinator_bind_address": os.environ.get(_BIND_ADDRESS) or joined_address(host, port)}


def join(platform: str) -> Cluster:
    arguments = meeting(platform)
    if arguments is None and platform != "tpu":
        return this_cluster()
    jax = runtime.import_jax(platform)
    if arguments is not None and not jax.distributed.is_initialized():
        log.info("Waiting for all workers")
        jax.config.update("jax_enable_preemption_service", False)  # it would take SIGTERM, at which we save
        address = own_address(arguments)
        try:
            if address:
                arguments.update(_listen_on(jax, *address))
            with native_noise_hidden(show_on_failure=False):
                jax.distributed.initialize(**arguments, heartbeat_timeout_seconds=SILENCE_OF_THE_DEAD)
            exit_waits_for_workers.set()
        except jax.errors.JaxRuntimeError as error:
            raise TrainingError(
                f"The workers could not meet ({str(error).splitlines()[0]}). Check that the first worker's address is "
                "reachable and its port is free, and that every worker has been started."
            ) from None
        except RuntimeError:
            raise UserError(
                "With several workers, pipetune must be the first to use JAX. Start a new process."
            ) from None
    runtime.local_devices(platform)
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
