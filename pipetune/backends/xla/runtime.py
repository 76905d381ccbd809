"""Finds the devices of one platform. JAX is imported only when one of these is called."""

from __future__ import annotations

import contextlib
import importlib.util
import logging
import os
from typing import Any, Iterator

from pipetune.backends import machine
from pipetune.backends.jax_start import cpu_devices_asked_for, import_jax
from pipetune.backends.xla import cuda
from pipetune.backends.xla.hardware import GPU_MEMORY_FRACTION, SLICES, Hardware, gpus
from pipetune.backends.xla.plan import XlaPlan
from pipetune.utilities.errors import UserError
from pipetune.utilities.native import native_noise_hidden

_POOL_SIZE = "PJRT_NPROC"  # XLA reads this variable as it starts
_MEMORY_FRACTION = "XLA_CLIENT_MEM_FRACTION"
_OLDER_MEMORY_FRACTION = "XLA_PYTHON_CLIENT_MEM_FRACTION"  # JAX refuses to start if both are set


def start_cpu(threads: int) -> None:
    """Starts JAX with pools of this size, unless it is running already."""
    jax = import_jax("cpu")
    if not cpu_devices_asked_for():
        with contextlib.suppress(RuntimeError):
            jax.config.update("jax_num_cpu_devices", 1)  # a pool has at least a thread for each device
    users_own = os.environ.get(_POOL_SIZE)
    os.environ[_POOL_SIZE] = str(threads)
    try:
        with native_noise_hidden(show_on_failure=False):
            jax.local_devices(backend="cpu")
    finally:
        del os.environ[_POOL_SIZE]
        if users_own is not None:
            os.environ[_POOL_SIZE] = users_own


@contextlib.contextmanager
def _plug_in_failures() -> Iterator[list[str]]:
    """Collects why plug-ins fail to load. JAX only logs that, and then raises that it knows no such platform."""
    reasons: list[str] = []

    def note(record: logging.LogRecord) -> bool:
        if record.exc_info:
            reasons.append(str(record.exc_info[1]))
        return True

    logger = logging.getLogger("jax._src.xla_bridge")
    logger.addFilter(note)
    try:
        yield reasons
    finally:
        logger.removeFilter(note)


def local_devices(platform: str, cpu_devices: int = 1) -> list[Any]:
    if platform == "gpu" and not os.environ.get(_OLDER_MEMORY_FRACTION):
        os.environ.setdefault(_MEMORY_FRACTION, str(GPU_MEMORY_FRACTION))  # JAX's own share is 75%
    jax = import_jax(platform, cpu_devices)
    try:
        with native_noise_hidden(show_on_failure=False), _plug_in_failures() as reasons:
            return jax.local_devices(backend=platform)
    except (RuntimeError, AssertionError) as error:
        if platform == "cpu":
            raise
        advice = cuda.advice() if platform == "gpu" else machine.TPU_ADVICE
        raise UserError(
            f"JAX cannot use this machine's {platform.upper()} ({'; '.join([*reasons, str(error)])}). {advice}. If JAX "
            "has already run on the CPU in this process, start a new one. --backend cpu does without."
        ) from None


def accelerators(platform: str) -> Hardware:
    devices = local_devices(platform)
    # Allocators that take memory on demand tell no limit.
    limits = [(device.memory_stats() or {}).get("bytes_limit", 0) for device in devices]
    if not all(limits):
        raise UserError("JAX does not tell how much memory the devices have. Unset XLA_PYTHON_CLIENT_ALLOCATOR.")
    if platform == "tpu":
        return Hardware(platform, len(devices), min(limits))
    major, minor = min(tuple(map(int, device.compute_capability.split("."))) for device in devices)
    return gpus(len(devices), min(limits), (major, minor))


def _absent_tpu_devices(topology: str) -> list[Any]:
    if importlib.util.find_spec("libtpu") is None:
        raise UserError(f"Compiling for a TPU needs its compiler, libtpu. {machine.TPU_ADVICE}")
    # Without these, libtpu asks a cloud's metadata server which machine this is.
    os.environ.update(TPU_SKIP_MDS_QUERY="1", TPU_ACCELERATOR_TYPE=topology, TPU_WORKER_HOSTNAMES="localhost")
    os.environ.update(ENABLE_RUNTIME_UPTIME_TELEMETRY="0", JAX_PLATFORMS="cpu")
    os.environ.setdefault("TPU_LOG_DIR", "disabled")
    import_jax("cpu")
    from jax.experimental import topologies

    chosen = SLICES[topology]
    settings = {"chip_config_name": chosen.chip_config, "chips_per_host_bounds": chosen.chips_per_host}
    with native_noise_hidden():
        return list(topologies.get_topology_desc(chosen.chips, "tpu", **settings).devices)


def devices_for(plan: XlaPlan) -> list[list[Any]]:
    """The devices that the plan uses, for each process. CPU devices stand in for GPUs of no named kind."""
    hardware, each = plan.hardware, plan.local_replicas * plan.devices_per_replica
    if hardware.topology:
        absent_devices = _absent_tpu_devices if hardware.platform == "tpu" else cuda.absent_devices
        return [absent_devices(hardware.topology)[:each]]
    platform = "cpu" if hardware.is_absent else hardware.platform
    found = local_devices(platform, each)
    if len(found) < each:
        raise UserError(
            f"This layout needs {each} CPU devices, but JAX has started with {len(found)}. Set "
            f"JAX_NUM_CPU_DEVICES={each} for a new process."
        )
    if plan.hosts == 1:
        return [found[:each]]
    jax = import_jax(platform)
    return [jax.local_devices(process, platform)[:each] for process in range(plan.hosts)]
