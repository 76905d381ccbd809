"""Chooses the layout and the precision."""

from __future__ import annotations

from dataclasses import replace
from typing import Iterator

from pipetune.backends.cluster import Cluster
from pipetune.backends.cpu import estimates
from pipetune.backends.cpu.operations import can_compile_kernels, has_fast_bfloat16
from pipetune.backends.cpu.plan import CpuPlan
from pipetune.backends.machine import Machine
from pipetune.backends.plan import Workload, noting_departures, written_layout, written_replicas
from pipetune.backends.schedules import MICRO_BATCHES_PER_STAGE
from pipetune.data_utils.batching.batches import Batching
from pipetune.model import stages as staging
from pipetune.model.blocks import model_width
from pipetune.options.training import Options
from pipetune.utilities.arithmetic import ceil_div

_MOST_REPLICAS = 4  # each costs a copy of the gradients, and makes every micro-batch smaller
_TOKENS = 2048, 1024, 512, 256  # per micro-batch: the most that memory allows
# An update whose loss couples its examples holds the activations of about so many, and computes the others twice.
# Memory then hardly grows with the update.
_HELD_EXAMPLES = 40
_USABLE_MEMORY = 0.85
_NARROWEST_FOR_BFLOAT16 = 256  # a narrower model spends too little of its time in matmuls


class Planner:
    """Finds the fastest layout that fits a machine's cores and memory."""

    def __init__(self, options: Options, workload: Workload, machine: Machine, cluster: Cluster) -> None:
        self.options = options
        self.workload = workload
        self.machine = machine
        self.hosts = cluster.size
        self.written_replicas = written_replicas(options, cluster)
        self.written = written_layout(options, workload.blocks)
        self.exact = options.layout == "exact"
        self.size = options.global_batch.examples_per_update
        self.fused = options.fused_kernels and can_compile_kernels()
        self.precision = self._fastest_precision() if options.precision == "auto" else options.precision

    def _fastest_precision(self) -> str:
        may_gain = self.fused and self.options.do_training
        is_wide = model_width(self.workload.blocks) >= _NARROWEST_FOR_BFLOAT16
        return "mixed_bfloat16" if may_gain and is_wide and has_fast_bfloat16() else "float32"

    def plan(self) -> CpuPlan:
        """The first of the layouts worth trying that fits in memory, or else the smallest."""
        tried, memory = [], self.machine.memory
        for plan in self._candidates():
            need = estimates.peak_bytes(plan, self.options, self.workload)
            if need <= _USABLE_MEMORY * memory:
                return self._with_notes(plan)
            tried.append((need, plan))
        need, plan = min(tried, key=lambda entry: entry[0])
        return self._with_notes(plan).with_note(
            f"This layout needs about {need / 2**30:.1f} GB on a device that has {memory / 2**30:.1f} GB, so it "
            "may run out of memory."
        )

    def _candidates(self) -> Iterator[CpuPlan]:
        """Yields the possible plans, from the fastest to the one that needs least memory."""
        chosen = self.options.enable_recomputation
        for recomputation in (False, True) if chosen is None else (chosen,):
            for mapping, replicas in self._arrangements():
                for tokens in _TOKENS:
                    plan = self._candidate(mapping, replicas * self.hosts, tokens, recomputation)
                    yield from (replace(plan, held_tokens=held) for held in self._held_tokens(plan))

    def _held_tokens(self, plan: CpuPlan) -> list[int | None]:
        """Returns the values of `CpuPlan.held_tokens` that are worth trying, from the highest."""
        workload = self.workload
        if not workload.couples_examples:
            return [None]
        if self.options.enable_recomputation is False:
            most = 2 * self.size * workload.most_segments * workload.max_length  # with room for padding
        elif plan.batching.most_tokens is None:  # accumulation was written down in order to save memory
            most = 0
        else:
            example = workload.tokens_per_example or workload.max_length
            most = int(_HELD_EXAMPLES * example / plan.batching.replicas)
        return [most, most // 2, most // 4, 0]

    def _arrangements(self) -> list[tuple[list[int], int]]:
        """Returns the possible pairs of a device mapping and a number of replicas on this host."""
        if self.exact:
            return [(self.written.device_mapping or [0], self.written_replicas)]
        # A block that has work but no weights, as a ranker's similarities have, leaves that work to NumPy.
        needs_numpy = any(block.flops_per_token and not block.parameters for block in self.workload.blocks)
        if self.fused and not needs_numpy:  # all cores share each kernel, and so one copy of the gradients
            return [([0], 1)]
        # Most of NumPy uses one core. Replicas on threads never wait for each other, which beats stages.
        most = max(1, min(self.machine.cores, _MOST_REPLICAS, self.size // self.hosts))
        return [([0], replicas) for replicas in range(most, 0, -1)]

    def _batching(self, stages: int, replicas: int, tokens: int) -> Batching:
        batch = self.options.global_batch
        rows, depth = (batch.micro_batch_size, batch.grad_acc_steps_per_replica) if self.exact else (None, None)
        as_written = bool(rows or depth)
        usual_depth = 1 if stages == 1 else MICRO_BATCHES_PER_STAGE * stages
        depth = depth or (ceil_div(ceil_div(self.size, replicas), rows) if rows else usual_depth)
        scale = 2 * model_width(self.workload.blocks) + 150  # measured on BERT-Tiny and BERT-base
        if self.fused and not as_written:
            rows = 1  # fused attention costs the same in any row, and a single row needs no padding
        return Batching(replicas, self.options.packing, None, depth, rows, None if as_written else tokens, scale)

    def _candidate(self, mapping: list[int], replicas: int, tokens: int, recomputation: bool) -> CpuPlan:
        listed = self.written.stages if mapping == self.written.device_mapping else None
        return CpuPlan(
            backend="cpu",
            stages=listed or staging.balance(self.workload.blocks, len(mapping)),
            device_mapping=mapping,
            schedule=self.options.pipeline.schedule or "1f1b",
            precision=self.precision,
            recomputation=recomputation,
            batching=self._batching(len(mapping), replicas, tokens),
            fused=self.fused,
        )

    def _with_notes(self, plan: CpuPlan) -> CpuPlan:
        tokens = estimates.update_tokens(self.options, self.workload) / plan.batching.replicas
        is_divided = estimates.micro_batches(plan, self.options, self.workload) > 1
        if plan.held_tokens is not None and plan.held_tokens < tokens and is_divided:
            plan = plan.with_note(
                "To save memory, an update makes its forward pass twice. With --enable-recomputation false it makes "
                "one, if that fits."
            )
        if self.options.fused_kernels and not self.fused:
            plan = plan.with_note(
                "A CPU is faster with fused kernels, which need Python 3.10 and: pip install llvmlite"
            )
        return noting_departures(plan, self.options, f"{self.machine.cores} CPU cores")
