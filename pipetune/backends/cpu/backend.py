"""The `cpu` back end."""

from __future__ import annotations

from typing import Any, Mapping, Sequence

from pipetune.backends import machine
from pipetune.backends.backend import Backend, Capabilities, InferenceJob
from pipetune.backends.cluster import Cluster
from pipetune.backends.cpu import estimates
from pipetune.backends.cpu.inference import CpuInference
from pipetune.backends.cpu.layout import Planner
from pipetune.backends.cpu.operations import can_compile_kernels, operations_for
from pipetune.backends.cpu.plan import CpuPlan
from pipetune.backends.engine import Engine, InferenceEngine, Job
from pipetune.backends.plan import Plan, Workload
from pipetune.data_utils.batching.batches import Batching
from pipetune.model.blocks import Block
from pipetune.options.training import Options
from pipetune.utilities import wording

_PREDICTION_TOKENS = 576  # their activations stay in the last-level cache


class CpuBackend(Backend):
    """Stages and replicas as threads, which run fused kernels or plain NumPy."""

    capabilities = Capabilities(precisions=("float32", "mixed_bfloat16"))
    name = "cpu"

    def is_available(self, options: Options) -> bool:
        return True

    def plan(self, options: Options, workload: Workload, cluster: Cluster) -> Plan:
        plan = Planner(options, workload, machine.this_machine(), cluster).plan()
        note = machine.unused_accelerator() if options.backend == "auto" else ""
        return plan.with_note(note) if note else plan

    def restore_plan(self, record: Mapping[str, Any], blocks: Sequence[Block]) -> Plan | None:
        if record["backend"] != self.name or record["batching"]["shape"]:  # fixed shapes are those of `--xla`
            return None
        if record["precision"] not in self.capabilities.precisions:
            return None
        return CpuPlan.from_record(record, blocks)

    def estimates(self, plan: Plan, options: Options, workload: Workload) -> tuple[dict[str, list[str]], str]:
        assert isinstance(plan, CpuPlan)
        if not options.dry_run:
            return {}, ""
        columns = {
            "memory": [wording.size(need) for need in estimates.bytes_per_stage(plan, options, workload)],
            "idle": [f"{share:.0%}" for share in estimates.idle_per_stage(plan, options, workload)],
        }
        peak = wording.size(estimates.peak_bytes(plan, options, workload))
        return columns, f"Estimated peak memory with the runtime: {peak}"

    def start(self, plan: Plan, job: Job, cluster: Cluster) -> Engine:
        assert isinstance(plan, CpuPlan)
        from pipetune.backends.cpu.engine import CpuEngine

        return CpuEngine(plan, job, cluster)

    def start_inference(self, job: InferenceJob) -> tuple[InferenceEngine, str]:
        blocks = job.workload.blocks
        precision = "float32" if job.options.precision == "auto" else job.options.precision
        fused = job.options.fused_kernels and can_compile_kernels()
        threads = job.threads or machine.this_machine().cores
        operations = operations_for(precision, fused=fused)
        weights = dict(operations.for_prediction(blocks, job.weights))
        # The kernels' attention costs the same in any row, and a single row needs no padding. NumPy's is quadratic.
        batching = Batching(threads, most_rows=1 if fused else None, prediction_tokens=_PREDICTION_TOKENS)
        engine = CpuInference(blocks, weights, operations, batching, threads)
        has_int8 = any(getattr(weight, "is_int8", False) for weight in weights.values())
        parts = ["cpu", "int8" if has_int8 else precision, "fused kernels" if fused else "NumPy"]
        return engine, ", ".join([*parts, wording.counted(threads, "thread")])

    def runs_int8(self) -> bool:
        if not can_compile_kernels():
            return False
        from pipetune.backends.cpu.kernels.target import this_cpu

        return this_cpu().multiplies_bytes
