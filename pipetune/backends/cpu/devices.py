"""Sets up TensorFlow's devices and thread pools, which it fixes for the life of the process."""

from __future__ import annotations

import contextlib
import logging

import tensorflow as tf

from pipetune.backends.cpu.machine import this_machine
from pipetune.backends.plan import Plan
from pipetune.keras_extensions.tensorflow_start import native_noise_hidden

log = logging.getLogger(__name__)

_LOGICAL_CPUS = 8  # enough for whatever layout a later run in this process has; they cost nothing


def _configure(plan: Plan, local_replicas: int) -> None:
    cores = this_machine().cores
    busy_threads = local_replicas * len(plan.stages)
    # With a stage or replica for every core, splitting single operations across cores only adds waiting.
    tf.config.threading.set_intra_op_parallelism_threads(
        1 if plan.backend == "cpu" and busy_threads >= cores else cores
    )
    tf.config.threading.set_inter_op_parallelism_threads(max(2, cores))
    count = max(_LOGICAL_CPUS, plan.devices_per_replica)
    cpu = tf.config.list_physical_devices("CPU")[0]
    tf.config.set_logical_device_configuration(cpu, [tf.config.LogicalDeviceConfiguration()] * count)
    if plan.backend == "gpu":
        for gpu in tf.config.list_physical_devices("GPU"):
            tf.config.experimental.set_memory_growth(gpu, True)


def configure(plan: Plan, local_replicas: int) -> None:
    """Does nothing if TensorFlow is already running; stages are then threads on the devices that it has."""
    with native_noise_hidden(), contextlib.suppress(RuntimeError):
        _configure(plan, local_replicas)


def stage_devices(plan: Plan, local_replicas: int) -> list[list[str]]:
    """[replica][stage]. A CPU's replicas share devices, and so the weights."""
    with native_noise_hidden():
        count = len(tf.config.list_logical_devices(plan.backend.upper()))
    names = [f"/device:{plan.backend.upper()}:{index}" for index in range(count)]  # of this process, in a cluster too
    stride = plan.devices_per_replica if plan.backend == "gpu" else 0
    return [
        [names[(replica * stride + device) % len(names)] for device in plan.device_mapping]
        for replica in range(local_replicas)
    ]


def on_device(tensor: tf.Tensor, device: str) -> tf.Tensor:
    if tensor.device.endswith(device):
        return tensor
    with tf.device(device):
        return tf.identity(tensor)
