"""The `cpu` back end."""

from __future__ import annotations

import importlib.util
import os
import sys
from dataclasses import replace
from typing import Any, Mapping, Sequence

from pipetune.backends import machine
from pipetune.backends.backend import Backend, InferenceJob
from pipetune.backends.cluster import Cluster
from pipetune.backends.cpu import estimates
from pipetune.backends.cpu.layout import Planner
from pipetune.backends.cpu.numpy_engine import NumpyEngine
from pipetune.backends.cpu.plan import CpuPlan
from pipetune.backends.engine import Engine, InferenceEngine, Job
from pipetune.backends.forks import claim_framework
from pipetune.backends.plan import Plan, Workload
from pipetune.keras_extensions.tensorflow_start import import_tensorflow
from pipetune.model.blocks import Block, model_width
from pipetune.options.training import Options
from pipetune.utilities import wording
from pipetune.utilities.errors import UserError

_NARROWEST_FOR_ONEDNN = 256


def _choose_matrix_library(plan: CpuPlan) -> None:
    """oneDNN doubles the speed of large products, but plans each new shape at a cost that small ones never repay.

    Its allocator also keeps all memory that it has ever had.
    """
    if "tensorflow" not in sys.modules:
        pays_off = not plan.fused and model_width(plan.blocks) >= _NARROWEST_FOR_ONEDNN
        os.environ.setdefault("TF_ENABLE_ONEDNN_OPTS", "1" if pays_off else "0")


def _can_compile_kernels() -> bool:
    return sys.version_info >= (3, 10) and importlib.util.find_spec("llvmlite") is not None


class CpuBackend(Backend):
    """Stages and replicas as threads, which run TensorFlow's graphs or fused kernels."""

    name = "cpu"

    def is_available(self, options: Options) -> bool:
        return True

    def plan(self, options: Options, workload: Workload, cluster: Cluster) -> Plan:
        plan = Planner(options, workload, machine.this_machine(), cluster).plan()
        if not options.resume:  # which may go back to a stored plan. Reading the first weights can load TensorFlow
            _choose_matrix_library(plan)
        note = machine.unused_accelerator() if options.backend == "auto" else ""
        return plan.with_note(note) if note else plan

    def restore_plan(self, record: Mapping[str, Any], blocks: Sequence[Block]) -> Plan | None:
        if record["backend"] != self.name or record["batching"]["shape"]:  # fixed shapes are those of `--xla`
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
        claim_framework("TensorFlow")
        _choose_matrix_library(plan)
        tf = import_tensorflow()
        if sys.version_info < (3, 10):
            raise UserError(
                f"--backend {self.name} needs a current TensorFlow, and this is {tf.__version__}. "
                "Install pipetune in another environment, with Python 3.10 or later."
            )
        from pipetune.backends.cpu.engine import CpuEngine

        return CpuEngine(plan, job, cluster)

    def plan_inference(self, job: InferenceJob) -> Plan:
        if not job.threads:
            return super().plan_inference(job)
        whole = machine.this_machine()
        share = replace(whole, cores=min(whole.cores, job.threads))
        return Planner(job.options, job.workload, share, Cluster()).plan()

    def start_inference(self, job: InferenceJob) -> tuple[InferenceEngine, str]:
        blocks, options = job.workload.blocks, job.options
        if options.precision not in ("auto", "float32") or not any(block.kind == "hid" for block in blocks):
            return super().start_inference(job)
        threads = job.threads or machine.this_machine().cores
        if options.fused_kernels and _can_compile_kernels():
            from pipetune.backends.cpu.serving.engine import KernelEngine

            kernels = KernelEngine(blocks, job.weights, threads)
            return kernels, f"cpu, {kernels.precision}, fused kernels, {wording.counted(threads, 'thread')}"
        return NumpyEngine(blocks, job.weights, threads), "cpu, float32, NumPy"

    def runs_int8(self) -> bool:
        if not _can_compile_kernels():
            return False
        from pipetune.backends.cpu.serving.target import this_cpu

        return this_cpu().multiplies_bytes
