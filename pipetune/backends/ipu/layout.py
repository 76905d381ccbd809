"""Chooses the IPU's layout. Every shape and the depth are compiled in, so they are fitted to the data."""

from __future__ import annotations

from dataclasses import replace
from functools import lru_cache, partial
from typing import Iterator, Sequence

from pipetune.backends.cluster import Cluster
from pipetune.backends.ipu import advice, memory, rules
from pipetune.backends.ipu.plan import IpuPlan
from pipetune.backends.plan import Plan, Workload, WrittenLayout, check_precision, check_rows, written_layout
from pipetune.data_utils.batching.batches import Batching
from pipetune.data_utils.batching.packing import Shape
from pipetune.model import stages as staging
from pipetune.model.blocks import Block, parameters_of
from pipetune.model.split_table import splittable_table, with_split_table
from pipetune.options.training import Options
from pipetune.utilities.arithmetic import ceil_div, round_up
from pipetune.utilities.errors import UserError

_SHORTEST_PACKED_ROW = 128
_LENGTH_STEP = 16
_TOKENS_PER_SLOT = 6
_COMFORTABLE_BYTES = 0.5 * memory.CHIP_BYTES  # for the lower bound: about what Graphcore's own BERT layouts come to
_LARGEST_PIECE = 2**23  # elements of a word table. Its two moments then take 64 MB while it is updated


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


def _with_whole_updates(plan: IpuPlan, options: Options, workload: Workload) -> IpuPlan:
    """A loss that couples an update's examples sees one micro-batch here, which must therefore hold them all."""
    batching = plan.batching
    assert batching.shape is not None
    size = options.global_batch.examples_per_update
    needed = size * workload.most_segments
    if workload.feed:
        feed = workload.feed(replace(batching, shape=replace(batching.shape, rows=needed)))
        needed = max(sum(map(bool, feed.rows(update)[0])) for update in range(len(feed.order)))
    written = options.global_batch.micro_batch_size
    if batching.replicas > 1 or (options.layout == "exact" and written and written < needed):
        raise UserError(
            f"This loss compares all {size} examples of an update, so on IPUs they must share one micro-batch of one "
            f"replica. Pass --global-batch.size {size} --global-batch.replicas 1 --global-batch.micro-batch-size "
            f"{needed}, or use a smaller --batch-size."
        )
    shape = replace(batching.shape, rows=max(needed, batching.shape.rows))
    note = "This loss compares all the examples of an update, so on IPUs they share one micro-batch."
    return replace(plan, batching=replace(batching, shape=shape)).with_note(note)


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


def _pieces(options: Options, blocks: Sequence[Block]) -> int:
    table = splittable_table(blocks)
    if table is None:
        return 1
    return min(table.shape[0], options.embedding_serialization_factor or ceil_div(table.size, _LARGEST_PIECE))


def _balanced(blocks: Sequence[Block], count: int, outline: IpuPlan, options: Options) -> staging.Stages:
    positions = {block.name: index for index, block in enumerate(blocks)}

    @lru_cache(maxsize=None)
    def excess(start: int, length: int) -> float:
        return max(0, memory.least_bytes(blocks[start : start + length], outline, options) - _COMFORTABLE_BYTES)

    return staging.balance(blocks, count, lambda _, stage: excess(positions[stage[0].name], len(stage)))


def _arranged(outline: IpuPlan, ipus: int, written: WrittenLayout, options: Options) -> IpuPlan:
    """The one stage of `outline`, as the options spell it out or else over so many IPUs."""
    blocks, mapping = outline.blocks, written.device_mapping
    # A head that reuses the word table must come back to the first IPU.
    comes_back = bool(set(parameters_of(blocks[:1])) & set(parameters_of(blocks[-1:])))
    if written.stages and mapping:
        first, *others = written.stages
        stages = [with_split_table(first, _pieces(options, first)), *others]
    elif mapping:
        stages = _balanced(blocks, len(mapping), outline, options)
    elif comes_back and ipus > 1:
        stages, mapping = [*_balanced(blocks[:-1], ipus, outline, options), [blocks[-1]]], [*range(ipus), 0]
    else:
        stages, mapping = _balanced(blocks, ipus, outline, options), list(range(ipus))
    if comes_back and not options.pipeline.device_mapping:
        mapping = [*mapping[:-1], 0]
    return replace(outline, stages=stages, device_mapping=mapping)


def _sum_dtypes(options: Options, precision: str) -> list[str]:
    asked = options.ipu_config.gradient_accumulation_dtype
    if asked != "auto":
        return [asked]
    return ["float32", "float16"] if precision == "float16" and options.do_training else ["float32"]


def _candidates(options: Options, workload: Workload, cluster: Cluster) -> Iterator[IpuPlan]:
    """Yields the possible plans, from the fewest IPUs to the most. They have no pipeline depth yet."""
    written = written_layout(options, workload.blocks)
    blocks = with_split_table(workload.blocks, _pieces(options, workload.blocks))
    fastest = "float32" if workload.float16_objection else "float16"
    outline = IpuPlan(
        backend="ipu",
        stages=[blocks],
        device_mapping=[0],
        schedule=options.pipeline.schedule or "fill_drain",
        precision=check_precision(fastest if options.precision == "auto" else options.precision, workload),
        recomputation=options.enable_recomputation is not False,
        batching=Batching(_replicas(options, cluster), options.packing, _shape(options, workload)),
    )
    if workload.couples_examples:
        outline = _with_whole_updates(outline, options, workload)
    counts = [1] if written.device_mapping else [n for n in (1, 2, 4, 8, 16) if n < staging.most_stages(blocks)]
    for ipus in counts:
        for dtype in _sum_dtypes(options, outline.precision):
            yield _arranged(replace(outline, sum_dtype=dtype), ipus, written, options)


def _choose(options: Options, workload: Workload, cluster: Cluster) -> IpuPlan:
    """The first layout that leaves ample room, or else the one that leaves most."""
    tried = []
    for plan in _candidates(options, workload, cluster):
        peak = max(memory.least_bytes_per_ipu(plan, options))
        if peak <= _COMFORTABLE_BYTES:
            return plan
        tried.append((peak, plan))
    return min(tried, key=lambda entry: entry[0])[1]


def _checked_choice(options: Options, workload: Workload, cluster: Cluster) -> IpuPlan:
    rules.check_serialization_factor(options, workload.blocks)
    plan = _choose(options, workload, cluster)
    if options.layout == "exact" or written_layout(options, workload.blocks).device_mapping:
        rules.check_written_depth(options, plan.schedule, len(plan.stages))
    rules.check(plan, options)
    return plan


def plan_layout(options: Options, workload: Workload, cluster: Cluster) -> Plan:
    plan = _checked_choice(options, workload, cluster)
    memory_notes = advice.check_memory(plan, options, workload, partial(_checked_choice, cluster=cluster))
    depth = _depth(options, workload, plan.batching, rules.depth_multiple(plan.schedule, len(plan.stages)))
    batching = replace(plan.batching, micro_batches=depth)
    return replace(plan, batching=batching, notes=(*plan.notes, *_notes(options, plan, depth), *memory_notes))


def _notes(options: Options, plan: Plan, depth: int) -> Iterator[str]:
    written = options.global_batch.grad_acc_steps_per_replica
    if written and written != depth:
        yield (
            f"The fullest update takes {depth} micro-batches per replica, where the config has {written}; "
            "--layout exact runs it as written."
        )
    if options.ipu_config.use_ipu_model and options.optimizer_state_offchip:
        yield "The emulator has no streaming memory, so the optimizer's state stays on chip."
