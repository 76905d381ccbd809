"""The state of the imagined IPU system: its configuration, its seed and its executable cache."""

import hashlib
import json
import os
import pathlib

import numpy as np
import tensorflow as tf

from . import NotModelled, events, flags
from .config import DeviceConnectionType

# The SDK leaves these out of an executable's name, which is what lets a cache be filled without a device.
_NOT_COMPILED_IN = ("device_connection.", "auto_select_ipus", "select_ipus", "experimental.multi_replica_distribution.")


class _State:
    config = None
    ipus = ()
    generation = 0  # Counts resets, each of which discards whatever was compiled.
    random = np.random.default_rng()


state = _State()


def status(name, message):
    """The tf.errors exception for a status of the SDK's driver."""
    return getattr(tf.errors, f"{name}Error")(None, None, message)


def device_sizes():
    """IPUs per device id: every single IPU, then every pair, every four and so on."""
    total = int(os.environ.get("POPLAR_STANDIN_IPUS", "64"))
    return [2**power for power in range(total.bit_length()) for _ in range(total >> power)]


def _select(config):
    sizes = device_sizes()
    offline = config["device_connection.type"] in (DeviceConnectionType.PRE_COMPILE, DeviceConnectionType.NEVER)
    if config["device_connection.version"] not in ("", "ipu1", "ipu2", "ipu21"):
        raise status("FailedPrecondition", f"There is no IPU version {config['device_connection.version']!r}.")
    if not (offline or flags.get("use_ipu_model")):
        if not sizes:
            raise status("InvalidArgument", "This machine has no IPU, and the IPU Model is off.")
        for count in config["auto_select_ipus"]:
            if count not in sizes:
                raise status("FailedPrecondition", f"The system offers no device of {count} IPUs.")
    if any(index not in range(len(sizes)) for index in config["select_ipus"]):
        raise status("InvalidArgument", f"The system lacks a device id of {config['select_ipus']}.")
    return config["auto_select_ipus"] or [sizes[index] for index in config["select_ipus"]]


def configure(config):
    ipus = _select(config)
    if config != state.config:
        reset_ipu_configuration()
    state.config, state.ipus = config, ipus
    events.record("configure", config=config, flags=flags.parsed(), ipus=ipus)


def reset_ipu_configuration():
    state.config, state.ipus = None, ()
    state.generation += 1


def get_num_of_ipus_in_device(ipu_device, device="cpu"):
    index = tf.DeviceSpec.from_string(ipu_device).device_index
    if index >= len(state.ipus):
        raise NotModelled(f"{ipu_device} is used before IPUConfig.configure_ipu_system() has set it up.")
    return state.ipus[index]


def setting(name):
    return state.config[name]


def pre_compiling():
    return state.config is not None and setting("device_connection.type") is DeviceConnectionType.PRE_COMPILE


def has_remote_buffers():
    if flags.get("use_ipu_model"):
        return False
    attached = setting("device_connection.type") is DeviceConnectionType.ALWAYS and not flags.get("use_on_demand")
    return attached or setting("device_connection.enable_remote_buffers")


def reset_ipu_seed(seed, device="/device:IPU:0", cpu_device="cpu", experimental_identical_replicas=False):
    if not isinstance(seed, (int, np.integer)):
        raise TypeError(f"The seed is an integer, not {seed!r}.")
    if experimental_identical_replicas:
        raise NotModelled("Replicas with identical random streams.")
    instance = int(os.environ.get("POPLAR_STANDIN_INSTANCE", "0"))
    state.random = np.random.default_rng([int(seed) % 2**64, instance])
    events.record("seed", seed=seed, identical_replicas=experimental_identical_replicas)


def draw_seed():
    return state.random.integers(2**31, size=2, dtype=np.int32)


def compile_graph(kind, identity, **details):
    """Name the executable after `identity` and the configuration, pass it through the cache, and return the name."""
    config = {name: value for name, value in state.config.items() if not name.startswith(_NOT_COMPILED_IN)}
    emulated = bool(flags.get("use_ipu_model"))
    target = [state.ipus, emulated, setting("device_connection.version") or "ipu2"]
    text = json.dumps(events.plain([identity, config, target]), sort_keys=True)
    name = hashlib.sha256(text.encode()).hexdigest()[:16]

    folder = flags.get("executable_cache_path")
    if pre_compiling() and not folder:
        raise status("FailedPrecondition", "PRE_COMPILE needs --executable_cache_path in TF_POPLAR_FLAGS.")
    cached = False
    if folder and not emulated:  # The emulator cannot serialise an executable.
        path = pathlib.Path(folder, f"{name}.poplar_exec")
        cached = path.exists()
        if not cached:
            path.parent.mkdir(parents=True, exist_ok=True)
            path.write_text(kind + "\n")
    events.record("compilation", kind=kind, hash=name, cached=cached, **details)
    return name


def check_can_execute():
    if setting("device_connection.type") is DeviceConnectionType.NEVER:
        raise status("InvalidArgument", "The device was configured for compilation only.")
    if flags.get("use_synthetic_data"):
        raise NotModelled("Execution on synthetic data.")
