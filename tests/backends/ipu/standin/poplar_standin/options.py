"""Pipelining and accumulation options, and the rules that the SDK applies to them when it first compiles."""

import enum

from . import NotModelled, device
from .config import check_strings


class PipelineSchedule(enum.IntEnum):
    Grouped = 0
    Interleaved = 1
    Sequential = 2


class RecomputationMode(enum.Enum):
    Auto = 0
    RecomputeThenBackpropagate = 1
    RecomputeAndBackpropagateInterleaved = 2


class _Named(enum.Enum):
    @classmethod
    def parse(cls, value):
        member = cls.__members__.get(value.upper()) if isinstance(value, str) else value
        if not isinstance(member, cls):
            raise ValueError(f"{value!r} is none of {', '.join(cls.__members__)}.")
        return member


class GradientAccumulationReductionMethod(_Named):
    SUM = 0
    MEAN = 1
    RUNNING_MEAN = 2


class ReplicatedMetricReductionMethod(_Named):
    NONE = 1
    LIST = 2
    SUM = 3
    MEAN = 4


class PipelineStageOptions:
    def __init__(self, convolution_options=None, matmul_options=None, slice_options=None):
        given = {
            "convolution_options": convolution_options,
            "matmul_options": matmul_options,
            "slice_options": slice_options,
        }
        self.described = {}
        for name, options in given.items():
            if not isinstance(options or {}, dict):
                raise TypeError(f"{name} is a dict, not {options!r}.")
            check_strings(options or {}, name)
            self.described[name] = dict(options or {})


REFUSED_FOR_PIPELINE = {
    "batch_serialization_iterations",
    "computational_stages",
    "experimental_normalize_gradients",
    "gradient_accumulation_count",
    "infeed_queue",
    "inputs",
    "optimizer_function",
    "outfeed_loss",
    "outfeed_mask",
    "outfeed_queue",
    "repeat_count",
}
REFUSED_FOR_ACCUMULATION = {"experimental_normalize_gradients", "num_mini_batches", "opt"}

_UPDATE_KEYWORDS = {"offload_weight_update_variables", "replicated_optimizer_state_sharding", "name"}
_OFFLOADS = {"offload_activations", "offload_gradient_accumulation_buffers", "offload_weights"}
_FORWARD, _BACKWARD = "forward_propagation_stages_poplar_options", "backward_propagation_stages_poplar_options"
_PIPELINE_KEYWORDS = {
    *_UPDATE_KEYWORDS,
    *_OFFLOADS,
    _FORWARD,
    _BACKWARD,
    "accumulate_outfeed_dtype",
    "continuous_weight_updates",
    "gradient_accumulation_dtype",
    "gradient_accumulation_for_captured_grads",
    "pipeline_schedule",
    "recomputation_mode",
    "replicated_weight_sharding",
    "weight_update_poplar_options",
}
_BAD_PAIRINGS = {
    (PipelineSchedule.Sequential, RecomputationMode.RecomputeThenBackpropagate),
    (PipelineSchedule.Interleaved, RecomputationMode.RecomputeAndBackpropagateInterleaved),
}


def check_setter(count, keywords, refused):
    if count is not None and not (isinstance(count, int) and count > 0):
        raise ValueError(f"gradient_accumulation_steps_per_replica is a positive Python int, not {count!r}.")
    for name in refused.intersection(keywords):
        raise ValueError(f"{name} cannot be given through Keras.")


def _check_known(keywords, known):
    for name in set(keywords) - known:
        raise TypeError(f"There is no option {name!r}.")


def _check_update(keywords):
    offload = keywords.get("offload_weight_update_variables")
    if offload is not None and not offload and keywords.get("replicated_optimizer_state_sharding"):
        raise ValueError("replicated_optimizer_state_sharding splits offloaded state, and offloading is off.")
    if offload:
        _need_remote_buffers("offload_weight_update_variables")


def _need_remote_buffers(name):
    if not device.has_remote_buffers():
        message = f"{name} needs remote buffers: an attached IPU, or device_connection.enable_remote_buffers."
        raise device.status("FailedPrecondition", message)


def check_accumulation(keywords):
    _check_known(keywords, _UPDATE_KEYWORDS | {"dtype"})
    _check_update(keywords)


def _member(keywords, name, default):
    value = keywords.get(name)
    if value is not None and not isinstance(value, type(default)):
        raise TypeError(f"{name} is a member of {type(default).__name__}, not {value!r}.")
    return default if value is None else value


def _check_per_stage(name, options, stages):
    if options is None:
        return
    if not isinstance(options, (list, tuple)):
        raise TypeError(f"{name} is a list or a tuple.")
    if len(options) != stages:
        raise ValueError(f"{name} has {len(options)} entries for {stages} stages.")
    if not all(isinstance(each, PipelineStageOptions) for each in options):
        raise TypeError(f"{name} holds only PipelineStageOptions.")


def _in_flight(schedule, mapping, training):
    """How many micro batches the schedule overlaps; the depth is a multiple of that."""
    ipus = mapping + mapping[::-1] if training else mapping
    if schedule is not PipelineSchedule.Interleaved:
        return len(ipus) if schedule is PipelineSchedule.Grouped else 1
    # A further micro batch fits at an offset at which it never needs an IPU that an earlier one is using.
    taken = []
    for offset in range(len(ipus)):
        shifted = ipus[offset:] + ipus[:offset]
        if all(mine != theirs for other in taken for mine, theirs in zip(shifted, other)):
            taken.append(shifted)
    return len(taken)


def check_pipeline(keywords, stages, mapping, depth, training):
    """The rules of the SDK's Python side, then those of its compiler."""
    _check_known(keywords, _PIPELINE_KEYWORDS)
    if keywords.get("continuous_weight_updates"):
        raise NotImplementedError("The SDK has no continuous weight updates.")
    schedule = _member(keywords, "pipeline_schedule", PipelineSchedule.Grouped)
    mode = _member(keywords, "recomputation_mode", RecomputationMode.Auto)
    if stages < 2:
        raise ValueError("A pipeline has at least two stages.")
    if len(mapping) != stages:
        raise ValueError(f"device_mapping has {len(mapping)} entries for {stages} stages.")
    if min(mapping) < 0:
        raise NotModelled("A stage that is spread over all IPUs.")
    _check_per_stage(_FORWARD, keywords.get(_FORWARD), stages)
    if training:
        if schedule is PipelineSchedule.Interleaved and len(set(mapping)) < stages:
            raise NotImplementedError("Interleaved cannot train with two stages on one IPU.")
        _check_per_stage(_BACKWARD, keywords.get(_BACKWARD), stages)
        if not isinstance(keywords.get("weight_update_poplar_options"), (PipelineStageOptions, type(None))):
            raise TypeError("weight_update_poplar_options is a single PipelineStageOptions.")
        _check_update(keywords)

    if (schedule, mode) in _BAD_PAIRINGS:
        raise device.status("Unimplemented", f"{schedule.name} does not go with {mode.name}.")
    for name in _OFFLOADS:
        if keywords.get(name):
            _need_remote_buffers(name)
    overlap = _in_flight(schedule, mapping, training)
    if schedule is PipelineSchedule.Grouped and device.setting("io_tiles.num_io_tiles"):
        if depth < overlap + 2:
            raise device.status("FailedPrecondition", f"With I/O tiles the depth is at least {overlap + 2}.")
    elif depth % overlap:
        raise device.status("FailedPrecondition", f"The pipeline's depth is {depth}, not a multiple of {overlap}.")
