"""The layout that a run really uses, and the layout that its options spell out. Neither needs a framework."""

from __future__ import annotations

from dataclasses import asdict, dataclass, fields, replace
from typing import Any, Callable, Mapping, NamedTuple, Sequence, TypeVar

from pipetune.backends.cluster import Cluster
from pipetune.data_utils.batching.batches import Batching, TrainingFeed
from pipetune.data_utils.batching.packing import Shape
from pipetune.model import stages as staging
from pipetune.model.blocks import Block
from pipetune.options.training import Options
from pipetune.utilities import wording
from pipetune.utilities.arithmetic import ceil_div
from pipetune.utilities.errors import UserError

_Plan = TypeVar("_Plan", bound="Plan")


class Sides(NamedTuple):
    """The lengths of sources and targets, for a task whose rows have a side for each."""

    longest_source: int
    longest_target: int
    target_percent: int  # of a row's source side, as suits most pairs


@dataclass(frozen=True)
class Workload:
    """What a back end needs to know of a task in order to plan."""

    blocks: Sequence[Block]
    max_length: int  # of a segment
    most_segments: int = 1  # of an example
    most_slots: int | None = None  # segments in a row of fixed shape, where each slot is dear
    float16_objection: str = ""  # why the model cannot run in float16, if it cannot
    couples_examples: bool = False  # whether its loss is an `UpdateLoss`
    # Known once the data is read:
    segment_lengths: tuple[int, int] | None = None  # the shortest and the longest
    tokens_per_example: float | None = None
    sides: Sides | None = None
    feed: Callable[[Batching], TrainingFeed] | None = None


@dataclass(frozen=True)
class Plan:
    """The layout that a run really uses. A back end adds what is its own in a subclass."""

    backend: str
    stages: staging.Stages
    device_mapping: list[int]
    schedule: str
    precision: str
    recomputation: bool
    batching: Batching
    notes: tuple[str, ...] = ()  # for the log

    @property
    def devices_per_replica(self) -> int:
        return max(self.device_mapping) + 1

    @property
    def blocks(self) -> list[Block]:
        return [block for stage in self.stages for block in stage]

    @property
    def stage_of_block(self) -> dict[str, int]:
        return {block.name: index for index, stage in enumerate(self.stages) for block in stage}

    @property
    def features(self) -> list[str]:
        """The back end's own words for the headline."""
        return []

    @property
    def headline(self) -> str:
        batching = self.batching
        parts = [f"{wording.counted(len(self.stages), 'stage')} x {wording.counted(batching.replicas, 'replica')}"]
        if len(self.stages) > 1:
            parts.append(self.schedule)
        parts += [self.precision, "packed" if batching.packing else "not packed"]
        if batching.shape:
            parts.append(batching.description)
        parts += self.features
        if self.recomputation:
            parts.append("recomputation")
        return ", ".join([self.backend, *parts])

    def with_note(self: _Plan, note: str) -> _Plan:
        return replace(self, notes=(*self.notes, note))

    def resuming(self, stored: Plan, *, keeps_layout: bool, keeps_precision: bool) -> Plan:
        """Returns the plan on which a run goes on that began on `stored`, and would now begin on this one."""
        return stored if keeps_layout else self

    def record(self) -> dict[str, Any]:
        """The plan as a checkpoint stores it."""
        values = {field.name: getattr(self, field.name) for field in fields(self) if field.name != "notes"}
        stages = [[block.name for block in stage] for stage in self.stages]
        return {**values, "stages": stages, "batching": asdict(self.batching)}

    @classmethod
    def from_record(cls, record: Mapping[str, Any], blocks: Sequence[Block]) -> Plan:
        by_name, shape = {block.name: block for block in blocks}, record["batching"]["shape"]
        batching = Batching(**{**record["batching"], "shape": shape and Shape(**shape)})
        stages = [[by_name[name] for name in stage] for stage in record["stages"]]
        known = {field.name: record[field.name] for field in fields(cls) if field.name in record}
        return cls(**{**known, "stages": stages, "batching": batching})


@dataclass(frozen=True)
class WrittenLayout:
    """The stages and devices that the options spell out."""

    stages: staging.Stages | None  # None unless the config lists them
    device_mapping: list[int] | None  # None under `pipeline.stages: auto` without a mapping


def written_layout(options: Options, blocks: Sequence[Block]) -> WrittenLayout:
    """Validates the layout as it is written, whether or not it will run that way."""
    wanted, mapping = options.pipeline.stages, options.pipeline.device_mapping
    if mapping == []:
        raise UserError("pipeline.device_mapping is empty. Give one device per stage, or leave it out.")
    stages = None
    if isinstance(wanted, list):
        # Graphcore's application takes a mapping of one entry to mean no pipeline, whatever the stages say.
        stages = staging.assign(blocks, wanted) if mapping is None or len(mapping) > 1 else [list(blocks)]
        count: int | None = len(stages)
    else:
        count = wanted if isinstance(wanted, int) else len(mapping) if mapping else None
        if count:
            staging.balance(blocks, count)
    if mapping and len(mapping) != count:
        raise UserError(
            f"pipeline.device_mapping has {len(mapping)} entries, but pipeline.stages has {count} stages. "
            "Give one device per stage."
        )
    if mapping and max(mapping) >= len(set(mapping)):
        unused = min(set(range(len(mapping))) - set(mapping))
        raise UserError(
            f"pipeline.device_mapping {mapping} leaves device {unused} unused. Number them from 0 with no gap."
        )
    _check_batch(options)
    return WrittenLayout(stages, mapping or (list(range(count)) if count else None))


def _check_batch(options: Options) -> None:
    batch = options.global_batch
    size, replicas = batch.examples_per_update, batch.replicas or 1
    if replicas > size:
        raise UserError(
            f"global_batch.replicas ({replicas}) exceeds the {size} examples of an update. Use fewer replicas, "
            "or raise --global-batch.size."
        )
    if batch.micro_batch_size and batch.grad_acc_steps_per_replica and not options.packing:
        room = batch.micro_batch_size * replicas * batch.grad_acc_steps_per_replica
        if room < size:
            raise UserError(
                f"global_batch.size is {size}, but without packing micro batch x replicas x accumulation holds only "
                f"{room} examples. Raise --global-batch.grad-acc-steps-per-replica to "
                f"{ceil_div(size, batch.micro_batch_size * replicas)}."
            )


def written_replicas(options: Options, cluster: Cluster) -> int:
    """Returns the number of replicas on each host, as `layout: exact` runs them on CPUs, GPUs and TPUs."""
    if cluster.poprun_replicas:
        raise UserError(f"poprun is for IPUs, but the back end is {options.backend}. Use TF_CONFIG for several hosts.")
    asked = options.global_batch.replicas
    if options.layout == "exact" and asked and asked % cluster.size:
        raise UserError(
            f"global_batch.replicas ({asked}) counts replicas over all {cluster.size} workers, so it must be a "
            f"multiple of {cluster.size}. Change it, or use --layout auto."
        )
    return max(1, (asked or 1) // cluster.size)


def noting_departures(plan: _Plan, options: Options, devices: str) -> _Plan:
    """Returns the plan, with a note if `layout: auto` has departed from what the options spell out."""
    batch, written = options.global_batch, written_layout(options, plan.blocks)
    asked = []
    if written.device_mapping and written.device_mapping != plan.device_mapping:
        stages = written.stages or staging.balance(plan.blocks, len(written.device_mapping))
        listing = " | ".join(staging.describe(stage) for stage in stages)
        asked.append(f"{len(stages)} stages ({listing}) on devices {', '.join(map(str, written.device_mapping))}")
    if batch.replicas and batch.replicas != plan.batching.replicas:
        asked.append(f"replicas {batch.replicas}")
    if batch.micro_batch_size:
        asked.append(f"micro batch {batch.micro_batch_size}")
    if batch.grad_acc_steps_per_replica:
        asked.append(f"accumulation {batch.grad_acc_steps_per_replica}")
    if options.layout == "exact" or not asked:
        return plan
    return plan.with_note(
        f"The config asks for {'; '.join(asked)}. Folded onto {devices}, with the same {batch.examples_per_update} "
        "examples per update; --layout exact runs it as written."
    )


def check_precision(precision: str, workload: Workload) -> str:
    if workload.float16_objection and precision in ("float16", "mixed_float16"):
        raise UserError(f"--precision {precision} cannot be used: {workload.float16_objection}")
    return precision


def check_rows(rows: int | None, workload: Workload) -> None:
    if rows and rows < workload.most_segments:
        raise UserError(
            f"An example can have {workload.most_segments} segments, which must share a micro-batch. "
            f"Raise --global-batch.micro-batch-size from {rows} to {workload.most_segments}."
        )
