"""IPUConfig: a tree of typed attributes, and the checks made when it is applied."""

import copy
import enum

from . import flags


class DeviceConnectionType(enum.Enum):
    ALWAYS = 0
    ON_DEMAND = 1
    PRE_COMPILE = 2
    NEVER = 3


class StochasticRoundingBehaviour(enum.Enum):
    OFF = 0
    ON = 1
    REPLICA_IDENTICAL_ONLY = 2

    @staticmethod
    def from_bool(value):
        return StochasticRoundingBehaviour["ON" if value else "OFF"]


class SchedulingAlgorithm(enum.Enum):
    CHOOSE_BEST = 0
    CLUSTERING = 1
    POST_ORDER = 2
    LOOK_AHEAD = 3
    SHORTEST_PATH = 4


DEFAULTS = {
    "allow_recompute": False,
    "auto_select_ipus": [],
    "select_ipus": [],
    "compilation_poplar_options": {},
    "gcl_poplar_options": {},
    "convolutions.poplar_options": {},
    "device_connection.type": DeviceConnectionType.ALWAYS,
    "device_connection.version": "",
    "device_connection.enable_remote_buffers": False,
    "experimental.always_rearrange_copies_on_the_host": False,
    "experimental.enable_prng_stability": False,
    "experimental.multi_replica_distribution.process_count": 0,
    "experimental.multi_replica_distribution.process_index": 0,
    "floating_point_behaviour.inv": False,
    "floating_point_behaviour.div0": False,
    "floating_point_behaviour.oflo": False,
    "floating_point_behaviour.esr": StochasticRoundingBehaviour.OFF,
    "floating_point_behaviour.nanoo": False,
    "floating_point_behaviour.set_all": False,
    "io_tiles.num_io_tiles": 0,
    "io_tiles.place_ops_on_io_tiles": False,
    "io_tiles.available_memory_proportion": 0.9,
    "ipu_model.compile_ipu_code": True,
    "ipu_model.tiles_per_ipu": 0,
    "ipu_model.version": "ipu2",
    "matmuls.clear_pass_type": False,
    "matmuls.poplar_options": {},
    "norms.use_stable_statistics": False,
    "optimizations.combine_embedding_lookups": False,
    "optimizations.combine_matmuls": False,
    "optimizations.enable_graph_outlining": True,
    "optimizations.maximum_cross_replica_sum_buffer_size": 0,
    "optimizations.maximum_reduce_scatter_buffer_size": 0,
    "optimizations.maximum_inter_ipu_copies_buffer_size": 0,
    "optimizations.merge_infeed_io_copies": True,
    "optimizations.minimum_remote_tensor_size": 128,
    "optimizations.prefetch_data_streams": True,
    "scheduling.algorithm": SchedulingAlgorithm.CHOOSE_BEST,
    "slices.poplar_options": {},
}
SELECTIONS = ("auto_select_ipus", "select_ipus")


def check_strings(options, owner):
    """Poplar options travel in string fields of a protocol buffer, which take nothing else."""
    for key, value in options.items():
        if not isinstance(key, str) or not isinstance(value, str):
            raise TypeError(f"Keys and values of {owner} are strings, unlike {key!r}: {value!r}.")


def _fits(name, value):
    # The SDK compares exact types, so True is no int, 1 is no float and a numpy integer is neither.
    if name in SELECTIONS:
        return all(type(item) is int for item in (value if isinstance(value, (list, tuple)) else [value]))
    return type(value) is type(DEFAULTS[name])


class _Category:
    def __init__(self, values, prefix):
        vars(self).update(_values=values, _prefix=prefix)

    def __getattr__(self, attribute):
        if attribute.startswith("__"):
            raise AttributeError(attribute)
        name = self._prefix + attribute
        if name in self._values:
            return self._values[name]
        if any(other.startswith(f"{name}.") for other in self._values):
            return _Category(self._values, f"{name}.")
        raise ValueError(f"IPUConfig has no attribute {name}.")

    def __setattr__(self, attribute, value):
        name = self._prefix + attribute
        if isinstance(self.__getattr__(attribute), _Category):
            raise Exception(f"{name} is a group of attributes; set them one by one.")
        if not _fits(name, value):
            raise TypeError(f"{value!r} is of the wrong type for {name}.")
        self._values[name] = value


class IPUConfig(_Category):
    def __init__(self):
        super().__init__(copy.deepcopy(DEFAULTS), "")

    def configure_ipu_system(self, device="cpu"):
        from .device import configure  # That module needs the enums of this one.

        configure(_checked(copy.deepcopy(self._values)))


def _checked(values):
    """Where the SDK raises a bare Exception, so does this."""
    emulated = flags.running_on_ipu_model()
    if values["auto_select_ipus"] and values["select_ipus"]:
        raise Exception("auto_select_ipus and select_ipus exclude each other.")
    for name in SELECTIONS:
        values[name] = [values[name]] if isinstance(values[name], int) else list(values[name])
    if len(set(values["select_ipus"])) < len(values["select_ipus"]):
        raise ValueError("select_ipus names a device twice.")
    if emulated and values["select_ipus"]:
        raise Exception("The IPU Model takes its devices from auto_select_ipus only.")

    count = values["experimental.multi_replica_distribution.process_count"]
    if emulated and count:
        raise Exception("The IPU Model cannot be spread over several processes.")
    if count and values["experimental.multi_replica_distribution.process_index"] not in range(count):
        raise ValueError("process_index lies outside process_count.")

    offline = values["device_connection.type"] in (DeviceConnectionType.PRE_COMPILE, DeviceConnectionType.NEVER)
    if offline and not values["device_connection.version"]:
        raise ValueError("Compiling without a device needs device_connection.version.")
    if emulated and not values["ipu_model.version"]:
        raise ValueError("The IPU Model needs ipu_model.version.")
    if values["io_tiles.place_ops_on_io_tiles"] and not values["io_tiles.num_io_tiles"]:
        raise ValueError("place_ops_on_io_tiles needs num_io_tiles above 0.")
    for name, value in values.items():
        if isinstance(value, dict):
            check_strings(value, name)
    return values
