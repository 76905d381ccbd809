"""How much memory a layout needs, and how long its stages stand idle."""

from __future__ import annotations

import math
from typing import Sequence

from pipetune.backends import schedules
from pipetune.backends.cpu.arrays import FLOAT_BYTES
from pipetune.backends.cpu.plan import CpuPlan
from pipetune.backends.plan import Workload
from pipetune.model.blocks import Block, parameter_count, parameters_of, with_backward_pass
from pipetune.options.training import Options

RUNTIME_BYTES = 200 * 2**20  # Python, the libraries and the kernels
_TYPICAL_FREE_ROW = 192
# Of a block's `saved_per_token`. NumPy's tape keeps every array, and with attention's scores so many of their size.
_KEPT_BY_KERNELS = {"float32": 0.85, "mixed_bfloat16": 0.68}
_KEPT_BY_NUMPY = 1.2
_SCORE_COPIES = 4


def update_tokens(options: Options, workload: Workload) -> float:
    return options.global_batch.examples_per_update * (workload.tokens_per_example or workload.max_length)


def micro_batches(plan: CpuPlan, options: Options, workload: Workload) -> int:
    """Per replica, in a typical update."""
    batching = plan.batching
    tokens = update_tokens(options, workload) / batching.replicas
    return max(batching.micro_batches, math.ceil(tokens / (batching.most_tokens or tokens)))


def stage_bytes(plan: CpuPlan, options: Options, workload: Workload, stage: int, blocks: Sequence[Block]) -> float:
    """Replicas share the weights, and are counted together."""
    batching = plan.batching
    count = micro_batches(plan, options, workload)
    tokens = update_tokens(options, workload) / (batching.replicas * count)
    example = min(workload.tokens_per_example or workload.max_length, workload.max_length)
    longest = workload.segment_lengths[1] if workload.segment_lengths else workload.max_length
    row = min(tokens, max(example, _TYPICAL_FREE_ROW)) if batching.packing else example
    if workload.sides and workload.tokens_per_example:  # T5's longest source is never divided over micro-batches
        tokens = max(tokens, workload.sides.longest_source)
        row = max(row, workload.sides.longest_source)

    def saved_bytes(block: Block) -> float:
        """The kernels keep no scores."""
        if plan.fused:
            kept = _KEPT_BY_KERNELS["float32" if block.has_outliers else plan.precision]
            per_bucket, buckets = block.relative_terms
            return FLOAT_BYTES * tokens * (kept * block.saved_per_token + per_bucket * min(buckets, 2 * longest))
        scores = _SCORE_COPIES * block.attention_heads * row
        return FLOAT_BYTES * tokens * (_KEPT_BY_NUMPY * block.saved_per_token + scores)

    weights = FLOAT_BYTES * parameter_count(blocks)
    at_work = max(map(saved_bytes, blocks))
    if not options.do_training:
        return weights + batching.replicas * at_work
    trained = [p for p in parameters_of(blocks) if p.trainable]
    moments = FLOAT_BYTES * len(options.optimizer_opts.moment_names) * sum(p.size for p in trained)
    # A table's gradient is sparse, unless it is also the output layer.
    dense = {
        p for b in blocks for p in b.parameters.values() if p.trainable and (p.kind != "table" or b.kind == "head")
    }
    gradients = FLOAT_BYTES * sum(p.size for p in dense)
    differentiated = {block.name for block in with_backward_pass(plan.blocks)}
    held = sum(
        FLOAT_BYTES * tokens * block.width if plan.recomputation else saved_bytes(block)
        for block in blocks
        if block.name in differentiated
    )
    in_flight = schedules.in_flight(plan.schedule, stage, len(plan.stages), count)
    in_flight = max(in_flight, min(count, int((plan.held_tokens or 0) / tokens)))
    activations = in_flight * held + (2 if plan.recomputation else 1) * at_work
    return weights + moments + batching.replicas * (gradients + activations)


def bytes_per_stage(plan: CpuPlan, options: Options, workload: Workload) -> list[float]:
    return [stage_bytes(plan, options, workload, stage, blocks) for stage, blocks in enumerate(plan.stages)]


def peak_bytes(plan: CpuPlan, options: Options, workload: Workload) -> float:
    return RUNTIME_BYTES + sum(bytes_per_stage(plan, options, workload))


def idle_per_stage(plan: CpuPlan, options: Options, workload: Workload) -> list[float]:
    costs = [sum(block.flops_per_token for block in stage) for stage in plan.stages]
    return schedules.idle_fractions(plan.schedule, costs, micro_batches(plan, options, workload))
