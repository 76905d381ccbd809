"""Estimates the memory of a layout before anything is compiled. `--compile-only` gives the compiler's own figure."""

from __future__ import annotations

from typing import NamedTuple, Sequence

from pipetune.backends import schedules
from pipetune.backends.xla.plan import XlaPlan
from pipetune.data_utils.batching.even import UpdateShape
from pipetune.model.attention import queries_at_once
from pipetune.model.blocks import Block, parameter_count, parameters_of
from pipetune.options.training import Options

_ATTENTION_COPIES = 3  # the weights, their dropout mask and their product


class Need(NamedTuple):
    """Bytes on a device, as a function of the tokens in a micro-batch."""

    fixed: float
    per_token: float

    def at(self, tokens: float) -> float:
        return self.fixed + self.per_token * tokens


def _saved(block: Block, shape: UpdateShape) -> float:
    """The values that a block keeps for the backward pass, for each of `shape.tokens`."""
    ratio = (shape.target_percent or 0) / 100
    # (tokens that the block sees, keys that each attends to). See `Block.side` for the 2.
    tokens, keys = {
        None: (1 + ratio, queries_at_once(shape.length) if block.attends_in_chunks else shape.length),
        "source": (2, shape.length),
        "target": (2 * ratio, (1 + ratio) * shape.length),
    }[block.side]
    return tokens * (block.saved_per_token + _ATTENTION_COPIES * block.attention_heads * keys)


def stage_need(plan: XlaPlan, options: Options, stage: int, blocks: Sequence[Block], shape: UpdateShape) -> Need:
    """With any number of rows like those of `shape`."""
    is_mixed, shards = plan.precision != "float32", plan.local_replicas
    largest_block = max(parameter_count([block]) for block in blocks)
    weights = 4 * parameter_count(blocks) / (shards if plan.sharding == "all" else 1)
    if plan.sharding == "all":  # a block's gathered weights and their whole gradient
        weights += 8 * largest_block
    if is_mixed and not (plan.sharding == "all" and plan.recomputation):  # copies in half precision
        weights += 2 * sum(parameter.size for parameter in parameters_of(blocks) if parameter.kind == "matrix")

    saved = [_saved(block, shape) for block in blocks]
    value_bytes = 2.5 if is_mixed else 4  # norms and softmax stay float32
    if not options.do_training:
        return Need(weights, value_bytes * max(saved))

    trained = 4 * sum(parameter.size for parameter in parameters_of(blocks) if parameter.trainable)
    moments = len(options.optimizer_opts.moment_names) * trained / (1 if plan.sharding == "none" else shards)
    # The sum over micro-batches, and a block's part before it is added.
    gradients = trained / shards if plan.sharding == "all" else trained + 4 * largest_block
    ratio = (shape.target_percent or 0) / 100
    handed_on = sum(block.width * (ratio if block.side == "target" else 1) for block in blocks)
    held = handed_on if plan.recomputation else sum(saved)
    in_flight = 1
    if len(plan.stages) > 1:
        in_flight = schedules.in_flight(plan.schedule, stage, len(plan.stages), plan.batching.micro_batches)
    working = (2 if plan.recomputation else 1) * max(saved)
    return Need(weights + moments + gradients, value_bytes * (in_flight * held + working))


def device_needs(plan: XlaPlan, options: Options, shape: UpdateShape) -> list[Need]:
    """For each device of a replica."""
    needs = [Need(0, 0)] * plan.devices_per_replica
    for stage, (device, blocks) in enumerate(zip(plan.device_mapping, plan.stages)):
        need = stage_need(plan, options, stage, blocks, shape)
        needs[device] = Need(needs[device].fixed + need.fixed, needs[device].per_token + need.per_token)
    return needs


def bytes_per_stage(plan: XlaPlan, options: Options) -> list[float]:
    return [
        max(stage_need(plan, options, stage, blocks, shape).at(shape.tokens) for shape in plan.batching.shapes)
        for stage, blocks in enumerate(plan.stages)
    ]


def peak_bytes(plan: XlaPlan, options: Options) -> float:
    """On the fullest device."""
    return max(need.at(shape.tokens) for shape in plan.batching.shapes for need in device_needs(plan, options, shape))
