"""How much memory a layout needs, and how long its stages stand idle."""

from __future__ import annotations

import math
from typing import Sequence

from pipetune.backends import schedules
from pipetune.backends.cpu.plan import CpuPlan
from pipetune.backends.plan import Workload
from pipetune.model.blocks import Block, parameter_count, parameters_of, with_backward_pass
from pipetune.model.families.bert import encoder_layer
from pipetune.options.training import Options

RUNTIME_BYTES = 900 * 2**20  # TensorFlow, the other libraries and the traced programs
_ATTENTION_COPIES = 3  # the weights, their dropout mask and their product
_TYPICAL_FREE_ROW = 192
_KEPT_WHEN_FUSED = 8 / 11  # of a block's saved values


def _update_tokens(options: Options, workload: Workload) -> float:
    return options.global_batch.examples_per_update * (workload.tokens_per_example or workload.max_length)


def micro_batches(plan: CpuPlan, options: Options, workload: Workload) -> int:
    """Per replica, in a typical update."""
    batching = plan.batching
    tokens = _update_tokens(options, workload) / batching.replicas
    return max(batching.micro_batches, math.ceil(tokens / (batching.most_tokens or tokens)))


def stage_bytes(plan: CpuPlan, options: Options, workload: Workload, stage: int, blocks: Sequence[Block]) -> float:
    """Replicas share the weights, and are counted together."""
    batching, count = plan.batching, micro_batches(plan, options, workload)
    copies = batching.replicas
    tokens = _update_tokens(options, workload) / (batching.replicas * count)
    example = min(workload.tokens_per_example or workload.max_length, workload.max_length)
    row = min(tokens, max(example, _TYPICAL_FREE_ROW)) if batching.packing and not plan.fused else example
    if workload.sides and workload.tokens_per_example:  # T5's longest source is never divided over micro-batches
        tokens = max(tokens, workload.sides.longest_source)
        row = max(row, workload.sides.longest_source)

    weights = parameter_count(blocks) * (2 if plan.precision == "float16" else 4)
    kept, attention_copies = (_KEPT_WHEN_FUSED, 1) if plan.fused else (1, _ATTENTION_COPIES)
    # Layers that are composed of kernels keep no attention weights.
    heads = [0 if plan.fused and block.function is not encoder_layer else block.attention_heads for block in blocks]
    saved = [kept * block.saved_per_token + attention_copies * own * row for block, own in zip(blocks, heads)]
    value_bytes = tokens * (4 if plan.precision == "float32" else 2.5)  # norms and softmax stay float32
    if not options.do_training:
        return weights + copies * value_bytes * max(saved)
    trained = [p for p in parameters_of(blocks) if p.trainable]
    moments = 4 * len(options.optimizer_opts.moment_names) * sum(p.size for p in trained)
    tables = sum(p.size for p in trained if p.kind == "table")  # their gradients are sparse
    others = sum(p.size for p in trained) - tables
    gradients = 4 * (tables + copies * others)
    if plan.fused:  # one total, and a sum on each replica only if the products cannot wait for the update
        gradients = 4 * others * (1 + copies if count > 1 or plan.recomputation else 1)
    differentiated = {block.name for block in with_backward_pass(plan.blocks)}
    held = sum(
        block.width if plan.recomputation else own for block, own in zip(blocks, saved) if block.name in differentiated
    )
    in_flight = schedules.in_flight(plan.schedule, stage, len(plan.stages), count)
    activations = copies * value_bytes * (in_flight * held + (2 if plan.recomputation else 1) * max(saved))
    # With one micro-batch, a block's gradient takes the place of its activations as the backward pass goes.
    return weights + moments + (gradients + activations if count > 1 or plan.fused else max(gradients, activations))


def bytes_per_stage(plan: CpuPlan, options: Options, workload: Workload) -> list[float]:
    return [stage_bytes(plan, options, workload, stage, blocks) for stage, blocks in enumerate(plan.stages)]


def peak_bytes(plan: CpuPlan, options: Options, workload: Workload) -> float:
    return RUNTIME_BYTES + sum(bytes_per_stage(plan, options, workload))


def idle_per_stage(plan: CpuPlan, options: Options, workload: Workload) -> list[float]:
    costs = [sum(block.flops_per_token for block in stage) for stage in plan.stages]
    return schedules.idle_fractions(plan.schedule, costs, micro_batches(plan, options, workload))
