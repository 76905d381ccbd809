"""PopDist: the launch that environment variables describe, and collectives through a shared folder."""

import itertools
import os
import pathlib
import time

import numpy as np
import tensorflow as tf

from . import NotModelled, device

_PATIENCE_SECONDS = 120
_round = itertools.count()


def init():
    if getNumTotalReplicas() % getNumInstances():
        raise NotModelled("poprun starts only launches whose instances have equally many replicas.")


def isPopdistEnvSet():
    return "POPLAR_STANDIN_REPLICAS" in os.environ


def getNumInstances():
    return int(os.environ.get("POPLAR_STANDIN_INSTANCES", "1"))


def getInstanceIndex():
    return int(os.environ.get("POPLAR_STANDIN_INSTANCE", "0"))


def getNumTotalReplicas():
    return int(os.environ.get("POPLAR_STANDIN_REPLICAS", "1"))


def getNumLocalReplicas():
    return getNumTotalReplicas() // getNumInstances()


def set_ipu_config(config, ipus_per_replica, configure_device=True):
    if not isPopdistEnvSet():
        raise NotModelled("popdist.tensorflow.set_ipu_config outside a launch by poprun.")
    if configure_device:
        ipus = ipus_per_replica * getNumTotalReplicas()
        if ipus not in device.device_sizes():
            raise ValueError(f"The system offers no device of {ipus} IPUs.")
        config.select_ipus = [device.device_sizes().index(ipus)]
    config.experimental.multi_replica_distribution.process_count = getNumInstances()
    config.experimental.multi_replica_distribution.process_index = getInstanceIndex()
    return config


def exchange(value):
    """Every instance's value, stacked. Calls are matched by their order, so all instances must make the same ones."""
    value = np.asarray(value)
    if getNumInstances() == 1:
        return value[None]
    folder, number = pathlib.Path(os.environ["POPLAR_STANDIN_EXCHANGE"]), next(_round)
    paths = [folder / f"{number}-{index}.npy" for index in range(getNumInstances())]
    draft = folder / f"draft-{getInstanceIndex()}.npy"
    np.save(draft, value)
    draft.rename(paths[getInstanceIndex()])  # A reader never sees half a file.

    deadline = time.monotonic() + _PATIENCE_SECONDS
    while not all(path.exists() for path in paths):
        if time.monotonic() > deadline:
            raise device.status("DeadlineExceeded", f"Another instance never joined collective {number}.")
        time.sleep(0.001)
    values = [np.load(path) for path in paths]
    if any((other.shape, other.dtype) != (value.shape, value.dtype) for other in values):
        raise device.status("Unknown", f"The instances brought different shapes or types to collective {number}.")
    return np.stack(values)


def _collective(value, combine):
    if not tf.executing_eagerly():
        raise NotModelled("A host collective inside a traced function.")
    value = tf.convert_to_tensor(value)
    if not (value.dtype.is_floating or value.dtype.is_integer):
        raise NotModelled(f"A host collective on {value.dtype.name}.")
    return tf.constant(np.asarray(combine(exchange(value))).astype(value.dtype.as_numpy_dtype))


def allgather(value, tensor_name=None):
    return _collective(value, lambda values: values)


def allreduce(value, reduce_op, tensor_name=None):
    combine = {"SUM": np.sum, "MEAN": np.mean}[reduce_op.value]
    return _collective(value, lambda values: combine(values, axis=0))


def broadcast(value, root_rank=0, tensor_name=None):
    # The SDK accepts root_rank and does not pass it on.
    return _collective(value, lambda values: values[0])
