"""Chooses the layout: the fastest one that fits the devices' memory."""

from __future__ import annotations

from dataclasses import replace
from typing import Iterator, Sequence

from pipetune.backends.cluster import Cluster
from pipetune.backends.plan import (
    Workload,
    check_precision,
    check_rows,
    noting_departures,
    written_layout,
    written_replicas,
)
from pipetune.backends.schedules import MICRO_BATCHES_PER_STAGE
from pipetune.backends.xla import memory
from pipetune.backends.xla.hardware import Hardware
from pipetune.backends.xla.plan import Sharding, XlaPlan
from pipetune.backends.xla.shapes import ShapeFinder
from pipetune.data_utils.batching.even import EvenBatching, UpdateShape
from pipetune.model import stages as staging
from pipetune.model.blocks import Block
from pipetune.options.training import Options
from pipetune.utilities import wording
from pipetune.utilities.errors import UserError

_USABLE_MEMORY = {"gpu": 0.95, "tpu": 0.85, "cpu": 0.85}  # the estimate is fitted to the compiler for GPUs
_EFFICIENT_TOKENS = 1024  # smaller micro-batches would cost more than the next way of saving memory does
_PREDICTION_TOKENS = 4096
_CPU_TOKENS = 2048  # more would only fall out of the caches
# (option, a value that saves memory, the flag that sets it)
_REMEDIES = [
    ("shard_optimizer_state", True, "--shard-optimizer-state true"),
    ("enable_recomputation", True, "--enable-recomputation true"),
    ("layout", "auto", "--layout auto"),
]


class Planner:
    """Tries ever more frugal layouts, and takes the first that leaves room for micro-batches of a good size."""

    def __init__(self, options: Options, workload: Workload, hardware: Hardware, cluster: Cluster) -> None:
        self.options, self.workload, self.hardware, self.cluster = options, workload, hardware, cluster
        self.written_replicas = written_replicas(options, cluster)
        self.written = written_layout(options, workload.blocks)
        self.exact = options.layout == "exact"
        self.size = options.global_batch.examples_per_update
        self.shapes = ShapeFinder(workload, self.size, options.packing, hardware.flops_per_second)
        self.budget = _USABLE_MEMORY[hardware.platform] * hardware.memory

    def plan(self) -> XlaPlan:
        plan = self._choose()
        plan = noting_departures(replace(plan, remedy=self._remedy(plan)), self.options, self.hardware.description)
        if self.options.precision == "float16":
            plan = plan.with_note("With XLA, float16 keeps float32 master weights, as mixed_float16 does")
        need = memory.peak_bytes(plan, self.options)
        if need <= self.hardware.memory:
            return plan
        return plan.with_note(
            f"This layout needs about {wording.size(need)} on a device that has {wording.size(self.hardware.memory)}, "
            f"so it may run out of memory. {plan.remedy}"
        )

    def _choose(self) -> XlaPlan:
        """If nothing leaves enough room, the layout that leaves most."""
        tried = []
        for outline in self._outlines():
            if self._is_written_out:
                plan = self._with_shapes(outline)
                spare = self.budget - memory.peak_bytes(plan, self.options)
            else:
                spare = min(
                    self.budget - need.at(shape.tokens)
                    for shape in self._wanted_shapes(outline)
                    for need in memory.device_needs(outline, self.options, shape)
                )
            tried.append((spare, outline))
            if spare >= 0:
                break
        return self._with_shapes(max(tried, key=lambda entry: entry[0])[1])

    def _remedy(self, plan: XlaPlan) -> str:
        """What to do if `plan` does not fit, which the compiler may find though the estimate does not.

        First the options that hold the planner back, if it finds a layout that fits once they are changed.
        """
        options = self.options
        held_back = [remedy for remedy in _REMEDIES if getattr(options, remedy[0]) not in (None, remedy[1])]
        for chosen in [[remedy] for remedy in held_back] + [held_back] * (len(held_back) > 1):
            freer = options.model_copy(update={name: value for name, value, _ in chosen})
            planner = Planner(freer, self.workload, self.hardware, self.cluster)
            planner.shapes = self.shapes  # which has the sample already
            if memory.peak_bytes(planner._choose(), freer) <= self.budget:
                return f"Use {' '.join(flag for _, _, flag in chosen)}."
        unused = [] if plan.recomputation else ["--enable-recomputation true"]
        unused += ["--shard-optimizer-state true"] if plan.sharding == "none" and plan.local_replicas > 1 else []
        if unused and options.do_training and memory.peak_bytes(plan, options) <= self.budget:
            return f"Use {' '.join(unused)}."
        lengths = "--max-seq-length or --max-target-length" if self.workload.sides else "--max-seq-length"
        larger = "a --topology with more memory" if self.hardware.topology else "devices with more memory"
        return f"Use a lower {lengths}, --optimizer-opts.name SGD, a smaller --model, or {larger}."

    @property
    def _is_written_out(self) -> bool:
        batch = self.options.global_batch
        return self.exact and bool(batch.micro_batch_size or batch.grad_acc_steps_per_replica)

    def _precision(self) -> str:
        asked = self.options.precision
        if asked != "auto":
            return "mixed_float16" if check_precision(asked, self.workload) == "float16" else asked
        if self.hardware.platform != "cpu" and self.hardware.has_bfloat16:
            return "mixed_bfloat16"
        return "float32" if self.hardware.platform == "cpu" or self.workload.float16_objection else "mixed_float16"

    def _arrangements(self) -> list[tuple[list[int], int]]:
        """Returns the possible pairs of a device mapping and a number of replicas on this host."""
        hardware = self.hardware
        if self.exact:
            mapping = self.written.device_mapping or [0]
            needed = (max(mapping) + 1) * self.written_replicas
            if needed > hardware.devices:
                raise UserError(
                    f"--layout exact needs {wording.counted(needed, hardware.unit)} in each process, and has only "
                    f"{hardware.description}. Use --layout auto, or fewer stages or replicas."
                )
            return [(mapping, self.written_replicas)]
        most_replicas = max(1, self.size // self.cluster.size) if self.options.do_training else hardware.devices
        # A TPU's links gather weights fast enough, and sharding saves as much there as stages would.
        most_stages = 1 if hardware.platform == "tpu" else staging.most_stages(self.workload.blocks)
        counts = [count for count in range(1, most_stages + 1) if hardware.devices % count == 0]
        return [(list(range(count)), min(most_replicas, hardware.devices // count)) for count in counts]

    def _savings(self, replicas: int) -> list[tuple[Sharding, bool]]:
        """(sharding, recomputation), from the fastest on, as far as the options allow them"""
        shards, recomputes = self.options.shard_optimizer_state, self.options.enable_recomputation
        if replicas == 1:
            shards = False
        ladder: list[tuple[Sharding, bool]] = [("none", False), ("moments", False), ("moments", True), ("all", True)]
        allowed: list[tuple[Sharding, bool]] = []
        for sharding, recomputation in ladder:
            if shards is False or (shards and sharding == "none"):
                sharding = "moments" if shards else "none"
            allowed.append((sharding, recomputation if recomputes is None else recomputes))
        return list(dict.fromkeys(allowed))

    def _outlines(self) -> Iterator[XlaPlan]:
        """Layouts whose micro-batches have no shape yet."""
        hosts, blocks = self.cluster.size, self.workload.blocks
        for mapping, replicas in self._arrangements():
            depth = 1 if len(mapping) == 1 else MICRO_BATCHES_PER_STAGE * len(mapping)
            listed = self.written.stages if mapping == self.written.device_mapping else None
            for sharding, recomputation in self._savings(replicas):
                outline = XlaPlan(
                    backend=self.hardware.platform,
                    stages=listed or staging.balance(blocks, len(mapping)),
                    device_mapping=mapping,
                    schedule=self.options.pipeline.schedule or "1f1b",
                    precision=self._precision(),
                    recomputation=recomputation,
                    batching=EvenBatching(replicas * hosts, micro_batches=depth),
                    sharding=sharding,
                    hardware=self.hardware,
                    hosts=hosts,
                )
                yield outline if listed or len(mapping) == 1 else self._fitted_to_memory(outline)

    def _fitted_to_memory(self, outline: XlaPlan) -> XlaPlan:
        wanted = self._wanted_shapes(outline)

        def excess(stage: int, blocks: Sequence[Block]) -> float:
            needs = [
                memory.stage_need(outline, self.options, stage, blocks, shape).at(shape.tokens) for shape in wanted
            ]
            return max(0, max(needs) - self.budget)

        return replace(outline, stages=staging.balance(self.workload.blocks, len(outline.stages), excess))

    def _wanted_shapes(self, outline: XlaPlan) -> list[UpdateShape]:
        """A layout needs room for the largest example, and in training for micro-batches of a good size."""
        if not self.options.do_training:
            return [self.shapes.smallest]
        share = self.shapes.update_tokens / (outline.batching.replicas * outline.batching.micro_batches)
        return [self.shapes.smallest, self.shapes.typical(min(share, _EFFICIENT_TOKENS))]

    def _with_shapes(self, outline: XlaPlan) -> XlaPlan:
        batch, replicas = self.options.global_batch, outline.batching.replicas

        def most_tokens(shape: UpdateShape) -> float:
            needs = memory.device_needs(outline, self.options, shape)
            tokens = max(1, min((self.budget - need.fixed) / max(1, need.per_token) for need in needs))
            return min(tokens, _CPU_TOKENS) if self.hardware.platform == "cpu" else tokens

        if not self.options.do_training:
            batching = self.shapes.for_prediction(replicas, lambda shape: min(most_tokens(shape), _PREDICTION_TOKENS))
        elif self._is_written_out:
            check_rows(batch.micro_batch_size, self.workload)
            batching = self.shapes.as_written(replicas, batch.micro_batch_size, batch.grad_acc_steps_per_replica)
        else:
            batching = self.shapes.for_training(replicas, most_tokens, outline.batching.micro_batches)
        return replace(outline, batching=batching)
