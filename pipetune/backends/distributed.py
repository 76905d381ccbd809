"""Joins a run's processes through `jax.distributed`, for the cpu and the xla back ends alike."""

from __future__ import annotations

import contextlib
import functools
import logging
import os
import socket
import threading
import time
from typing import Any

from pipetune.backends import machine
from pipetune.backends.addresses import joined_address, listening_address, split_address
from pipetune.backends.cluster import SILENCE_OF_THE_DEAD, exit_waits_for_workers, this_cluster
from pipetune.backends.jax_start import import_jax
from pipetune.utilities.errors import TrainingError, UserError
from pipetune.utilities.native import native_noise_hidden

log = logging.getLogger(__name__)

_BIND_ADDRESS = "JAX_COORDINATOR_BIND_ADDRESS"
_MEETING_SECONDS = 3600  # for all workers to start
_NO_TIME_LIMIT = 20 * 24 * 3600  # in seconds, and within 32 bits as milliseconds
_ATTEMPT_SECONDS = 5
_PAUSE_SECONDS = 0.1

_coordinator_has_closed = threading.Event()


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


def _slurm_nodes() -> int:
    return int(os.environ.get("SLURM_STEP_NUM_NODES", 1))


def _is_pod_of_tpu_vms() -> bool:
    """Only Google Cloud's metadata server lists such a pod's hosts. It is asked only where libtpu would ask it too."""
    if not machine.has_tpu() or {"TPU_SKIP_MDS_QUERY", "TPU_WORKER_HOSTNAMES"} & set(os.environ):
        return False
    import_jax("tpu")
    from jax._src.clusters import GceTpuCluster

    return GceTpuCluster.is_env_present() and GceTpuCluster.get_process_count() > 1


def meeting(platform: str) -> dict[str, Any] | None:
    """Returns the arguments of `jax.distributed.initialize`, if this process has others to meet.

    JAX is left to look for them only under Slurm or on a TPU pod.
    """
    cluster = this_cluster()
    if cluster.size > 1 and cluster.addresses:
        place = {"coordinator_address": cluster.addresses[0], "num_processes": cluster.size}
        return {**place, "process_id": cluster.index, "cluster_detection_method": "deactivate"}
    if os.environ.get("TF_CONFIG", "").strip() or cluster.poprun_replicas:
        return None
    if platform == "tpu" and "," in os.environ.get("TPU_WORKER_HOSTNAMES", ""):
        return {}  # a pod under Kubernetes
    if cluster.size == 1:
        return {} if platform == "tpu" and _is_pod_of_tpu_vms() else None
    return {"cluster_detection_method": "slurm", "local_device_ids": _own_cards(cluster.size // _slurm_nodes())}


def _coordinator_address() -> str:
    """Returns the host and port at which the first worker lets the others meet."""
    listed = this_cluster().addresses
    if listed:
        return listed[0]
    from jax._src.clusters import SlurmCluster

    named = os.environ.get("JAX_COORDINATOR_ADDRESS")
    return named or SlurmCluster.get_coordinator_address(None, os.environ.get("JAX_COORDINATOR_PORT"))


def own_address(platform: str) -> tuple[str, int] | None:
    """Returns where TF_CONFIG or Slurm says that this process listens, or None where that is left to JAX."""
    cluster = this_cluster()
    if cluster.addresses:
        return listening_address(cluster.addresses[cluster.index], cluster.addresses)
    if _BIND_ADDRESS in os.environ:
        return None
    if cluster.is_chief:
        named = _coordinator_address()
        fix = f"Set {_BIND_ADDRESS} to the IP address at which the other nodes reach it, with that port"
    elif platform == "cpu":
        named = joined_address(os.environ.get("SLURMD_NODENAME") or socket.gethostname(), 0)
        fix = "Give each task a TF_CONFIG that lists the nodes' IP addresses"
    else:
        return None
    return listening_address(named, [], fix, has_other_machines=_slurm_nodes() > 1)


def _cpu_client_on(host: str) -> Any:
    """Returns JAX's CPU back end, with the ports of its collectives (Gloo) kept off the other interfaces."""
    from jax._src import distributed, xla_bridge
    from jaxlib._jax import make_gloo_tcp_collectives

    client = distributed.global_state.client
    return xla_bridge.make_cpu_client(make_gloo_tcp_collectives(client, hostname=host) if client else None)


def _check_port_is_free(host: str, port: int) -> None:
    """JAX would crash on a port that is taken, or share it with another run's coordinator."""
    socket.create_server((host, port), family=socket.AF_INET6 if ":" in host else socket.AF_INET).close()


def _wait_for_port(address: str) -> None:
    """Returns once the coordinator listens. JAX would try ever more seldom, and in the end abort the process."""
    deadline = time.monotonic() + _MEETING_SECONDS
    while time.monotonic() < deadline:
        with contextlib.suppress(OSError), socket.create_connection(split_address(address), _ATTEMPT_SECONDS) as probe:
            if probe.getsockname() != probe.getpeername():  # TCP can connect a free local port to itself
                return
        time.sleep(_PAUSE_SECONDS)
    raise TimeoutError(f"{address} does not answer")


def _avoid_proxies(host: str) -> None:
    """gRPC would send the workers' messages to the proxy that `https_proxy` names for downloads."""
    exempt = os.environ.get("no_grpc_proxy") or os.environ.get("no_proxy")  # noqa: SIM112 - gRPC reads these spellings
    os.environ["no_grpc_proxy"] = f"{exempt},{host}" if exempt else host  # noqa: SIM112


def _prepare_ports(jax: Any, platform: str) -> dict[str, str]:
    """Settles where this process listens, and returns the argument that tells JAX's coordinator so."""
    from jax.extend.backend import register_backend_factory

    address = own_address(platform)
    coordinator = _coordinator_address()
    _avoid_proxies(split_address(coordinator)[0])
    if address and jax.config.jax_cpu_collectives_implementation == "gloo":
        register_backend_factory("cpu", functools.partial(_cpu_client_on, address[0]), fail_quietly=False)
    if not this_cluster().is_chief:
        _wait_for_port(coordinator)
    elif address and _BIND_ADDRESS not in os.environ:
        _check_port_is_free(*address)
        return {"coordinator_bind_address": joined_address(*address)}
    return {}


def _initialize(jax: Any, arguments: dict[str, Any]) -> None:
    """Waits for JAX on another thread, since JAX ignores Ctrl-C, and aborts the process when its own time is up."""
    limits = {"initialization_timeout": _NO_TIME_LIMIT, "heartbeat_timeout_seconds": SILENCE_OF_THE_DEAD}
    errors: list[Exception] = []

    def initialize() -> None:
        try:
            jax.distributed.initialize(**arguments, **limits)
        except Exception as error:
            errors.append(error)

    exit_waits_for_workers.set()
    thread = threading.Thread(target=initialize, name="pipetune-meeting", daemon=True)
    thread.start()
    thread.join(_MEETING_SECONDS)
    if thread.is_alive():
        raise TimeoutError("some have not come")
    if errors:
        raise errors[0]


def meet(platform: str) -> bool:
    """Waits for the other processes. Returns False if there are none, or if they have met already."""
    arguments = meeting(platform)
    jax = import_jax(platform)
    if arguments is None or jax.distributed.is_initialized():
        return False
    if _coordinator_has_closed.is_set():  # JAX meets others only before its back ends start
        from jax.extend.backend import clear_backends

        clear_backends()
    log.info("Waiting for all workers")
    jax.config.update("jax_enable_preemption_service", False)  # it would take SIGTERM, at which we save
    try:
        if arguments:
            arguments.update(_prepare_ports(jax, platform))
        with native_noise_hidden(show_on_failure=False):
            _initialize(jax, arguments)
    except (OSError, jax.errors.JaxRuntimeError) as error:
        raise TrainingError(
            f"The workers could not meet ({str(error).splitlines()[0]}). Check that the first worker's address is "
            "reachable and its port is free, and that every worker has been started."
        ) from None
    except RuntimeError:
        raise UserError("With several workers, pipetune must be the first to use JAX. Start a new process.") from None
    return True


def close_coordinator() -> None:
    """Ends the meeting on all workers. Their connections to each other stay open.

    While the coordinator runs, JAX aborts every process when the first worker dies or any other falls silent, so
    that none can save or say what happened.
    """
    import_jax("cpu").distributed.shutdown()
    exit_waits_for_workers.clear()
    _coordinator_has_closed.set()
