"""Chooses the IPU's layout. Every shape and the depth are compiled in, so they are fitted to the data."""

from __future__ import annotations

from dataclasses import replace
from typing import Iterator, Sequence

from pipetune.backends.cluster import Cluster
from pipetune.backends.ipu import rules
from pipetune.backends.plan import Plan, Workload, WrittenLayout, check_precision, check_rows, written_layout
from pipetune.data_utils.batches import Batching
from pipetune.data_utils.packing import Shape
from pipetune.model import stages as staging
from pipetune.model.blocks import Block, parameter_count, parameters_of
from pipetune.options.training import Options
from pipetune.utilities import wording
from pipetune.utilities.arithmetic import ceil_div, round_up
from pipetune.utilities.errors import UserError

CHIP_BYTES = 900 * 2**20
_SHORTEST_PACKED_ROW = 128
_LENGTH_STEP = 16
_TOKENS_PER_SLOT = 6
_COMFORTABLE_SHARE = 0.45  # of a chip, for the lower bound: about what Graphcore's own BERT layouts come to
_TRAINING_BYTES_PER_PARAMETER = 6


class IpuPlan(Plan):
    """A layout whose every update has the same depth: `batching.micro_batches` on each replica."""

    @property
    def features(self) -> list[str]:
        return [f"depth {self.batching.micro_batches}"]


def least_bytes_per_ipu(plan: Plan, options: Options) -> list[int]:
    """A lower bound. Code and temporaries come on top, so only compiling shows that a model fits."""
    shape = plan.batching.shape
    assert shape is not None
    needs = []
    for device in range(plan.devices_per_replica):
        blocks = [block for stage, ipu in zip(plan.stages, plan.device_mapping) if ipu == device for block in stage]
        need = parameter_count(blocks) * (2 if plan.precision == "float16" else 4)
        if options.do_training:
            moments = 0 if options.optimizer_state_offchip else len(options.optimizer_opts.moment_names)
            need += 4 * (1 + moments) * sum(p.size for p in parameters_of(blocks) if p.trainable)  # 1: the accumulator
            saved = [block.saved_per_token + block.attention_heads * shape.length for block in blocks]
            values = max(saved) if plan.recomputation else sum(saved)  # of one micro-batch
            need += int(values * shape.rows * shape.length * (4 if plan.precision == "float32" else 2))
        needs.append(need)
    return needs


def _replicas(options: Options, cluster: Cluster) -> int:
    asked = options.global_batch.replicas
    if cluster.poprun_replicas is None:
        if cluster.size > 1:
            raise UserError("On IPUs, several hosts are launched with poprun. Unset TF_CONFIG.")
        return asked or 1
    if options.ipu_config.use_ipu_model:
        raise UserError("The emulator cannot run under poprun. Drop --ipu-config.use-ipu-model, or start one process.")
    if asked and asked != cluster.poprun_replicas:
        raise UserError(
            f"poprun started {cluster.poprun_replicas} replicas, but global_batch.replicas is {asked}. Pass "
            f"--global-batch.replicas {cluster.poprun_replicas}, and --global-batch.size to keep the recipe."
        )
    return cluster.poprun_replicas


def _shape(options: Options, workload: Workload) -> Shape:
    rows, length = options.global_batch.micro_batch_size, workload.max_length
    if options.layout == "exact":
        check_rows(rows, workload)
    shortest, longest = workload.segment_lengths or (1, length)
    if options.layout == "auto":
        length = min(length, max(round_up(longest, _LENGTH_STEP), _SHORTEST_PACKED_ROW if options.packing else 0))
    segments = min(options.global_batch.examples_per_update * workload.most_segments, workload.most_slots or length)
    slots = max(1, min(segments, length // max(shortest, _TOKENS_PER_SLOT))) if options.packing else 1
    return Shape(max(rows or 1, workload.most_segments), length, slots)


def _depth(options: Options, workload: Workload, batching: Batching, multiple: int) -> int:
    """Micro-batches per replica per update. What an update leaves empty is filler of weight zero."""
    assert batching.shape is not None
    written = options.global_batch.grad_acc_steps_per_replica
    if workload.feed is None:
        rows = options.global_batch.examples_per_update * workload.most_segments
        return round_up(written or ceil_div(rows, batching.shape.rows * batching.replicas), multiple)
    feed = workload.feed(batching)
    fullest = max(len(feed.rows(update)) for update in range(len(feed.order)))
    needed = round_up(ceil_div(fullest, batching.replicas), multiple)
    if options.layout == "auto" or not written:
        return needed
    if written < needed:
        raise UserError(
            f"The fullest update needs {needed} micro-batches per replica, but global_batch.grad_acc_steps_per_replica "
            f"is {written}. Raise it to {needed}, or use --layout auto."
        )
    return written


def _balanced(blocks: Sequence[Block], count: int) -> staging.Stages:
    def excess(index: int, stage: Sequence[Block]) -> float:
        return max(0, _TRAINING_BYTES_PER_PARAMETER * parameter_count(stage) - _COMFORTABLE_SHARE * CHIP_BYTES)

    return staging.balance(blocks, count, excess)


def _arrangements(
    options: Options, blocks: Sequence[Block], written: WrittenLayout
) -> Iterator[tuple[staging.Stages, list[int]]]:
    """(stages, device mapping), from the fewest IPUs to the most"""
    # A head that reuses the word table must come back to the first IPU.
    comes_back = bool(set(parameters_of(blocks[:1])) & set(parameters_of(blocks[-1:])))
    if written.device_mapping:
        mapping = written.device_mapping
        stages = written.stages or _balanced(blocks, len(mapping))
        yield stages, [*mapping[:-1], 0] if comes_back and not options.pipeline.device_mapping else mapping
        return
    yield [list(blocks)], [0]
    for count in (2, 4, 8, 16):
        if comes_back and count < staging.most_stages(blocks):
            yield [*_balanced(blocks[:-1], count), [blocks[-1]]], [*range(count), 0]
        elif not comes_back and count <= staging.most_stages(blocks):
            yield _balanced(blocks, count), list(range(count))


def plan_layout(options: Options, workload: Workload, cluster: Cluster) -> Plan:
    written = written_layout(options, workload.blocks)
    schedule = options.pipeline.schedule or "fill_drain"
    if written.device_mapping:
        rules.check_written_depth(options, schedule, len(written.device_mapping))
    fastest = "float32" if workload.float16_objection else "float16"
    precision = check_precision(fastest if options.precision == "auto" else options.precision, workload)
    batching = Batching(_replicas(options, cluster), options.packing, _shape(options, workload))
    for stages, mapping in _arrangements(options, workload.blocks, written):
        plan = IpuPlan("ipu", stages, mapping, schedule, precision, options.enable_recomputation is not False, batching)
        if max(least_bytes_per_ipu(plan, options)) <= 1.1 * _COMFORTABLE_SHARE * CHIP_BYTES:
            break
    if options.layout == "exact":
        rules.check_written_depth(options, schedule, len(plan.stages))
    rules.check(plan, options)
    _check_memory(plan, options)
    depth = _depth(options, workload, batching, rules.depth_multiple(schedule, len(plan.stages)))
    return replace(plan, batching=replace(batching, micro_batches=depth), notes=tuple(_notes(options, plan, depth)))


def _check_memory(plan: Plan, options: Options) -> None:
    for device, need in enumerate(least_bytes_per_ipu(plan, options)):
        if need > CHIP_BYTES:
            raise UserError(
                f"IPU {device} needs at least {wording.size(need)}, and has {wording.size(CHIP_BYTES)}. "
                "Spread --pipeline.stages over more IPUs, lower --global-batch.micro-batch-size or --max-seq-length, "
                "or use --precision float16 with --optimizer-state-offchip and --enable-recomputation."
            )


def _notes(options: Options, plan: Plan, depth: int) -> Iterator[str]:
    written = options.global_batch.grad_acc_steps_per_replica
    if written and written != depth:
        yield (
            f"The fullest update takes {depth} micro-batches per replica, where the config has {written}; "
            "--layout exact runs it as written."
        )
    if options.ipu_config.use_ipu_model and options.optimizer_state_offchip:
        yield "The emulator has no streaming memory, so the optimizer's state stays on chip."
