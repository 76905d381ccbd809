"""Chooses the layout. Shapes never depend on the data, so `--compile-only` compiles the real graphs."""

from __future__ import annotations

import importlib.util
import os
from dataclasses import replace
from typing import Iterator, Sequence

from pipetune.backends.cluster import Cluster
from pipetune.backends.cpu import estimates
from pipetune.backends.cpu.machine import Machine
from pipetune.backends.cpu.plan import CpuPlan, has_fused_kernels
from pipetune.backends.plan import Workload, check_precision, check_rows, written_layout
from pipetune.data_utils.batches import Batching
from pipetune.data_utils.packing import Shape
from pipetune.model import stages as staging
from pipetune.model.blocks import Block, model_width
from pipetune.options.training import Options
from pipetune.utilities.arithmetic import ceil_div
from pipetune.utilities.errors import UserError

_MOST_CPU_REPLICAS = 4  # each costs a copy of the gradients, and makes every micro-batch smaller
_FEWEST_EXAMPLES_PER_GPU = 8
_MICRO_BATCHES_PER_STAGE = 4  # keeps a pipeline's idle share near a fifth
_FREE_TOKENS, _STATIC_TOKENS = 1024, 2048  # per micro-batch, where memory allows
_USABLE_MEMORY = 0.85
_TOKENS_PER_SLOT = 8


def _remedy_for_kernels() -> str | None:
    """What keeps them from being compiled, as far as that shows without loading Numba."""
    if importlib.util.find_spec("numba") is None:
        return "pip install numba"
    return "unset NUMBA_DISABLE_JIT" if os.environ.get("NUMBA_DISABLE_JIT", "0") not in ("", "0") else None


class Planner:
    """Finds the fastest layout that fits a machine: on its GPUs if it is given with any, and otherwise on its cores."""

    def __init__(self, options: Options, workload: Workload, machine: Machine, cluster: Cluster) -> None:
        if cluster.poprun_replicas:
            raise UserError(
                f"poprun is for IPUs, but the back end is {options.backend}. Use TF_CONFIG for several hosts."
            )
        self.options, self.workload, self.machine, self.hosts = options, workload, machine, cluster.size
        self.written = written_layout(options, workload.blocks)
        self.on_gpu, self.exact = bool(machine.gpus), options.layout == "exact"
        self.size = options.global_batch.examples_per_update
        self.xla = self.on_gpu if options.xla is None else options.xla
        suits_kernels = not self.on_gpu and not self.xla and self._precision() == "float32"
        self.wants_fusing = options.fused_kernels and suits_kernels and any(map(has_fused_kernels, workload.blocks))
        self.fused = self.wants_fusing and not _remedy_for_kernels()
        self.memory = min((gpu.memory for gpu in machine.gpus), default=machine.memory)

    def plan(self) -> CpuPlan:
        """The first of the layouts worth trying that fits in memory, or else the smallest."""
        tried = []
        for plan in self._candidates():
            need = estimates.fullest_device_bytes(plan, self.options, self.workload)
            if need <= _USABLE_MEMORY * self.memory:
                return self._with_notes(plan)
            tried.append((need, plan))
        need, plan = min(tried, key=lambda entry: entry[0])
        return self._with_notes(plan).with_note(
            f"This layout needs about {need / 2**30:.1f} GB on a device that has {self.memory / 2**30:.1f} GB, so it "
            "may run out of memory."
        )

    def _candidates(self) -> Iterator[CpuPlan]:
        """From the fastest to the one that needs least memory."""
        chosen = self.options.enable_recomputation
        full = _STATIC_TOKENS if self.xla else _FREE_TOKENS
        for recomputation in (False, True) if chosen is None else (chosen,):
            for mapping, replicas in self._arrangements():
                for tokens in (full, full // 2, full // 4):
                    yield self._candidate(mapping, replicas * self.hosts, tokens, recomputation)

    def _arrangements(self) -> Iterator[tuple[list[int], int]]:
        """(device mapping, replicas on this host)"""
        asked = self.options.global_batch.replicas
        if self.exact and asked and asked % self.hosts:
            raise UserError(
                f"global_batch.replicas ({asked}) counts replicas over all {self.hosts} workers, so it must be a "
                f"multiple of {self.hosts}. Change it, or use --layout auto."
            )
        local = max(1, (asked or 1) // self.hosts)
        mapping = self.written.device_mapping
        if not self.on_gpu:
            if self.exact:
                yield mapping or [0], local
                return
            # Replicas on threads share the weights and never wait for each other, which beats stages on a CPU.
            most = max(1, min(self.machine.cores, _MOST_CPU_REPLICAS, self.size // self.hosts))
            yield from (([0], replicas) for replicas in range(most, 0, -1))
            return
        gpus = len(self.machine.gpus)
        needed = (max(mapping or [0]) + 1) * local
        if self.exact and needed > gpus:
            raise UserError(
                f"The layout needs {needed} GPUs (pipeline.device_mapping x global_batch.replicas), and this machine "
                f"has {gpus}. Use --layout auto, or write a smaller layout."
            )
        if mapping and needed <= gpus:
            yield mapping, local
            if self.exact:
                return
        most_stages = min(gpus // local if self.exact else gpus, staging.most_stages(self.workload.blocks))
        for count in range(1, most_stages + 1):
            useful = max(1, min(gpus // count, self.size // (_FEWEST_EXAMPLES_PER_GPU * self.hosts)))
            yield list(range(count)), local if self.exact else useful

    def _precision(self) -> str:
        if self.options.precision != "auto":
            return check_precision(self.options.precision, self.workload)
        if not self.on_gpu:
            return "float32"
        if all(gpu.has_bfloat16 for gpu in self.machine.gpus):
            return "mixed_bfloat16"
        return "float32" if self.workload.float16_objection else "mixed_float16"

    def _batching(self, stages: int, replicas: int, tokens: int) -> Batching:
        batch, workload, packing = self.options.global_batch, self.workload, self.options.packing
        rows, depth = (batch.micro_batch_size, batch.grad_acc_steps_per_replica) if self.exact else (None, None)
        share = ceil_div(self.size, replicas)
        as_written = bool(rows or depth)
        usual_depth = 1 if stages == 1 else _MICRO_BATCHES_PER_STAGE * stages
        depth = depth or (ceil_div(share, rows) if rows else usual_depth)
        if not self.xla:
            scale = 2 * model_width(workload.blocks) + 150  # measured on BERT-Tiny and BERT-base
            if self.fused and not as_written:
                rows = 1  # fused attention costs the same in any row, and a single row needs no padding
            return Batching(replicas, packing, None, depth, rows, None if as_written else tokens, scale)
        length = workload.max_length
        check_rows(rows, workload)
        by_count = ceil_div(share, depth)
        rows = rows or max(workload.most_segments, by_count if as_written else min(by_count, tokens // length))
        most = min(self.size * workload.most_segments, workload.most_slots or length, length // _TOKENS_PER_SLOT)
        slots = max(1, most) if packing else 1
        return Batching(replicas, packing, Shape(rows, length, slots), depth)

    def _candidate(self, mapping: list[int], replicas: int, tokens: int, recomputation: bool) -> CpuPlan:
        blocks = self.workload.blocks
        listed = self.written.stages if mapping == self.written.device_mapping else None
        plan = CpuPlan(
            backend="gpu" if self.on_gpu else "cpu",
            stages=listed or staging.balance(blocks, len(mapping)),
            device_mapping=mapping,
            schedule=self.options.pipeline.schedule or "1f1b",
            precision=self._precision(),
            recomputation=recomputation,
            xla=self.xla,
            batching=self._batching(len(mapping), replicas, tokens),
            fused=self.fused,
        )
        if listed or not self.on_gpu:
            return plan
        room = _USABLE_MEMORY * self.memory - estimates.RUNTIME_BYTES

        def excess(index: int, stage: Sequence[Block]) -> float:
            return max(0, estimates.stage_bytes(plan, self.options, self.workload, index, stage) - room)

        return replace(plan, stages=staging.balance(blocks, len(mapping), excess))

    def _with_notes(self, plan: CpuPlan) -> CpuPlan:
        """With a note, if the plan is not what the options spell out."""
        if self.wants_fusing and not self.fused:
            plan = plan.with_note(f"A CPU is faster with fused kernels: {_remedy_for_kernels()}")
        batch, written = self.options.global_batch, self.written
        asked = []
        if written.device_mapping and written.device_mapping != plan.device_mapping:
            stages = written.stages or staging.balance(self.workload.blocks, len(written.device_mapping))
            listing = " | ".join(staging.describe(stage) for stage in stages)
            asked.append(f"{len(stages)} stages ({listing}) on devices {', '.join(map(str, written.device_mapping))}")
        if batch.replicas and batch.replicas != plan.batching.replicas:
            asked.append(f"replicas {batch.replicas}")
        if batch.micro_batch_size:
            asked.append(f"micro batch {batch.micro_batch_size}")
        if batch.grad_acc_steps_per_replica:
            asked.append(f"accumulation {batch.grad_acc_steps_per_replica}")
        if self.exact or not asked:
            return plan
        here = f"{len(self.machine.gpus)} GPUs" if self.on_gpu else f"{self.machine.cores} CPU cores"
        return plan.with_note(
            f"The config asks for {'; '.join(asked)}. Folded onto {here}, with the same {self.size} examples per "
            "update; --layout exact runs it as written."
        )
