"""Estimates the memory of a layout before anything is compiled. `--compile-only` gives the compiler's own figure."""

from __future__ import annotations

from typing import NamedTuple, Sequence

from pipetune.backends import schedules
from pipetune.backends.xla.plan import XlaPlan
from pipetune.data_utils.batching.even import UpdateShape
from pipetune.model.attention import queries_at_once
from pipetune.model.blocks import Block, parameter_count, parameters_of
from pipetune.options.training import Options

# These are fitted to the buffers of XLA's GPU compiler, so as to stay above its figure: see benchmarks/gpu_memory.py.
_BYTES_PER_VALUE = {"half": 2.0, "float32": 3.2}  # of `Block.saved_per_token`, some of which XLA computes again
_BYTES_PER_SCORE = {"half": 7.0, "float32": 9.0}  # the float32 score, its probability and its dropout mask
_WORKING_BYTES_PER_SCORE = 10.0  # in the one block whose pass is under way


class Need(NamedTuple):
    """Bytes on a device, as a function of the tokens in a micro-batch."""

    fixed: float
    per_token: float

    def at(self, tokens: float) -> float:
        return self.fixed + self.per_token * tokens


class _Activations(NamedTuple):
    """A block's bytes for each of a micro-batch's tokens."""

    saved: float  # for the backward pass
    working: float  # beside those, while one of its passes runs


def _activations(block: Block, shape: UpdateShape, arithmetic: str) -> _Activations:
    ratio = (shape.target_percent or 0) / 100
    # (tokens that the block sees, keys that each attends to). See `Block.side` for the 2.
    tokens, keys = {
        None: (1 + ratio, queries_at_once(shape.length) if block.attends_in_chunks else shape.length),
        "source": (2, shape.length),
        "target": (2 * ratio, (1 + ratio) * shape.length),
    }[block.side]
    values = tokens * block.saved_per_token * _BYTES_PER_VALUE[arithmetic]
    scores = tokens * block.attention_heads * keys
    keeps_scores = not block.attends_in_chunks or keys == shape.length
    saved = values + (scores * _BYTES_PER_SCORE[arithmetic] if keeps_scores else 0)
    terms_per_bucket, buckets = block.relative_terms  # DeBERTa scores each token against every bucket of offsets
    working_scores = scores + tokens * terms_per_bucket * buckets
    return _Activations(saved, working=values + working_scores * _WORKING_BYTES_PER_SCORE)


def _trained_bytes(blocks: Sequence[Block]) -> int:
    return 4 * sum(parameter.size for parameter in parameters_of(blocks) if parameter.trainable)


def stage_need(plan: XlaPlan, options: Options, stage: int, blocks: Sequence[Block], shape: UpdateShape) -> Need:
    """With any number of rows like those of `shape`, and any number of micro-batches."""
    arithmetic = "float32" if plan.precision == "float32" else "half"
    shards = plan.local_replicas
    largest_block = max(parameter_count([block]) for block in blocks)
    weights = 4 * parameter_count(blocks) / (shards if plan.sharding == "all" else 1)
    if plan.sharding == "all":  # a block's gathered weights and their whole gradient
        weights += 8 * largest_block
    if arithmetic == "half" and not plan.recomputation:  # copies in half precision, for the backward pass
        weights += 2 * sum(parameter.size for parameter in parameters_of(blocks) if parameter.kind == "matrix")

    activations = [_activations(block, shape, arithmetic) for block in blocks]
    working = max(each.working for each in activations)
    if not options.do_training:
        return Need(weights, working)

    trained = _trained_bytes(blocks)
    moments = len(options.optimizer_opts.moment_names) * trained / (1 if plan.sharding == "none" else shards)
    # The sum over micro-batches, and a block's part before it is added.
    gradients = trained / shards if plan.sharding == "all" else trained + 4 * largest_block
    held = sum(each.saved for each in activations)
    if plan.recomputation:
        ratio = (shape.target_percent or 0) / 100
        handed_on = sum(block.width * (ratio if block.side == "target" else 1) for block in blocks)
        held = handed_on * (4 if arithmetic == "float32" or plan.has_float32_residuals else 2)
    in_flight = 1
    if len(plan.stages) > 1:
        in_flight = schedules.in_flight(plan.schedule, stage, len(plan.stages), plan.batching.micro_batches)
    return Need(weights + moments + gradients, in_flight * held + working)


def device_needs(plan: XlaPlan, options: Options, shape: UpdateShape) -> list[Need]:
    """For each device of a replica."""
    needs = [Need(0, 0)] * plan.devices_per_replica
    for stage, (device, blocks) in enumerate(zip(plan.device_mapping, plan.stages)):
        need = stage_need(plan, options, stage, blocks, shape)
        needs[device] = Need(needs[device].fixed + need.fixed, needs[device].per_token + need.per_token)
    return needs


def _bytes_in_update(need: Need, plan: XlaPlan, options: Options, shape: UpdateShape) -> float:
    """An update of one micro-batch has no sums to keep, so its gradients take the room that its activations leave.

    The largest block's gradient may be there from the start.
    """
    is_one_pass = options.do_training and shape.depth == 1 and len(plan.stages) == 1 and plan.sharding != "all"
    if not is_one_pass or plan.recomputation:
        return need.at(shape.tokens)
    largest_gradient = max(_trained_bytes([block]) for block in plan.blocks)
    return need.at(shape.tokens) - min(_trained_bytes(plan.blocks), need.per_token * shape.tokens + largest_gradient)


def bytes_per_stage(plan: XlaPlan, options: Options) -> list[float]:
    return [
        max(
            _bytes_in_update(stage_need(plan, options, stage, blocks, shape), plan, options, shape)
            for shape in plan.batching.shapes
        )
        for stage, blocks in enumerate(plan.stages)
    ]


def peak_bytes(plan: XlaPlan, options: Options) -> float:
    """On the fullest device."""
    return max(
        _bytes_in_update(need, plan, options, shape)
        for shape in plan.batching.shapes
        for need in device_needs(plan, options, shape)
    )
