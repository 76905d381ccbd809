"""Sets up TensorFlow's devices and thread pools, which it fixes for the life of the process."""

from __future__ import annotations

import contextlib

import tensorflow as tf

from pipetune.backends.cpu.plan import CpuPlan
from pipetune.backends.machine import this_machine
from pipetune.keras_extensions.tensorflow_start import hide_gpus, native_noise_hidden

_LOGICAL_CPUS = 8  # enough for whatever layout a later run in this process has; they cost nothing


def configure(plan: CpuPlan, local_replicas: int, threads: int | None = None) -> None:
    """Does nothing if TensorFlow is already running; stages are then threads on the devices that it has."""
    cores = threads or this_machine().cores
    # With a stage or replica for every core, splitting single operations across cores only adds waiting.
    cores_are_busy = local_replicas * len(plan.stages) >= cores
    logical_cpus = [tf.config.LogicalDeviceConfiguration()] * max(_LOGICAL_CPUS, plan.devices_per_replica)
    hide_gpus()
    with native_noise_hidden(), contextlib.suppress(RuntimeError):
        tf.config.threading.set_intra_op_parallelism_threads(1 if cores_are_busy else cores)
        tf.config.threading.set_inter_op_parallelism_threads(threads or max(2, cores))
        tf.config.set_logical_device_configuration(tf.config.list_physical_devices("CPU")[0], logical_cpus)


def stage_devices(plan: CpuPlan) -> list[str]:
    """Of this process, in a cluster too. Replicas share them, and so the weights."""
    with native_noise_hidden():
        count = len(tf.config.list_logical_devices("CPU"))
    return [f"/device:CPU:{device % count}" for device in plan.device_mapping]


def on_device(tensor: tf.Tensor, device: str) -> tf.Tensor:
    if tensor.device.endswith(device):
        return tensor
    with tf.device(device):
        return tf.identity(tensor)
