"""The `cpu` back end, and the `gpu` one, which runs the same engine on TensorFlow's GPU devices."""

from __future__ import annotations

import os
import sys
from dataclasses import replace
from typing import Any, Mapping, Sequence

from pipetune.backends.backend import Backend
from pipetune.backends.cluster import Cluster
from pipetune.backends.cpu import estimates
from pipetune.backends.cpu.layout import Planner
from pipetune.backends.cpu.machine import Gpu, this_machine
from pipetune.backends.cpu.plan import CpuPlan
from pipetune.backends.engine import Engine, Job
from pipetune.backends.plan import Plan, Workload
from pipetune.keras_extensions.tensorflow_start import import_tensorflow, native_noise_hidden
from pipetune.model.blocks import Block, model_width
from pipetune.options.training import Options
from pipetune.utilities import wording
from pipetune.utilities.errors import UserError

_NARROWEST_FOR_ONEDNN = 256
_ASSUMED_GPUS = (Gpu(16 * 2**30, has_bfloat16=True),) * 8
_CUDA_ADVICE = "Install TensorFlow's CUDA libraries with `pip install 'tensorflow[and-cuda]'`"


def _choose_matrix_library(plan: CpuPlan) -> None:
    """oneDNN doubles the speed of large products, but plans each new shape at a cost that small ones never repay.

    Its allocator also keeps all memory that it has ever had.
    """
    if not plan.on_gpu and "tensorflow" not in sys.modules:
        pays_off = not plan.fused and model_width(plan.blocks) >= _NARROWEST_FOR_ONEDNN
        os.environ.setdefault("TF_ENABLE_ONEDNN_OPTS", "1" if pays_off else "0")


def _usable_gpus(options: Options) -> tuple[Gpu, ...]:
    """TensorFlow may lack the CUDA libraries for a GPU that the driver lists. A dry run does not ask it."""
    gpus = this_machine().gpus
    if options.dry_run or not gpus:
        return gpus
    tf = import_tensorflow()
    with native_noise_hidden():
        return gpus[: len(tf.config.list_physical_devices("GPU"))]


class CpuBackend(Backend):
    """Stages and replicas as threads, which run TensorFlow's graphs or fused kernels."""

    name = "cpu"

    def is_available(self, options: Options) -> bool:
        return True

    def plan(self, options: Options, workload: Workload, cluster: Cluster) -> Plan:
        machine = this_machine()
        plan = Planner(options, workload, replace(machine, gpus=()), cluster).plan()
        if not options.resume:  # which may go back to a stored plan. Reading the first weights can load TensorFlow
            _choose_matrix_library(plan)
        if options.backend == "auto" and machine.gpus:
            return plan.with_note(f"TensorFlow cannot use the GPU. {_CUDA_ADVICE}.")
        return plan

    def restore_plan(self, record: Mapping[str, Any], blocks: Sequence[Block]) -> Plan | None:
        return CpuPlan.from_record(record, blocks) if record["backend"] == self.name else None

    def estimates(self, plan: Plan, options: Options, workload: Workload) -> tuple[dict[str, list[str]], str]:
        assert isinstance(plan, CpuPlan)
        if not options.dry_run:
            return {}, ""
        columns = {
            "memory": [wording.size(need) for need in estimates.bytes_per_stage(plan, options, workload)],
            "idle": [f"{share:.0%}" for share in estimates.idle_per_stage(plan, options, workload)],
        }
        peak = wording.size(estimates.fullest_device_bytes(plan, options, workload))
        return columns, f"Estimated peak memory {'per GPU ' if plan.on_gpu else ''}with the runtime: {peak}"

    def start(self, plan: Plan, job: Job, cluster: Cluster) -> Engine:
        assert isinstance(plan, CpuPlan)
        _choose_matrix_library(plan)
        tf = import_tensorflow()
        if sys.version_info < (3, 10):
            raise UserError(
                f"--backend {self.name} needs a current TensorFlow, and this is {tf.__version__}. "
                "Install pipetune in another environment, with Python 3.10 or later."
            )
        from pipetune.backends.cpu.engine import CpuEngine

        return CpuEngine(plan, job, cluster)


class GpuBackend(CpuBackend):
    """Stages and replicas on GPUs, with static shapes and XLA."""

    name = "gpu"

    def is_available(self, options: Options) -> bool:
        return bool(_usable_gpus(options))

    def plan(self, options: Options, workload: Workload, cluster: Cluster) -> Plan:
        machine, gpus = this_machine(), _usable_gpus(options)
        if gpus or options.dry_run:
            plan = Planner(options, workload, replace(machine, gpus=gpus or _ASSUMED_GPUS), cluster).plan()
            return plan if gpus else plan.with_note("This machine has no GPU; the plan assumes 8 of 16 GB.")
        if machine.gpus:
            problem = f"TensorFlow cannot use this machine's GPU. {_CUDA_ADVICE}, or use --backend cpu."
        else:
            problem = "nvidia-smi lists no GPU here. Use --backend cpu; with --xla it runs the GPU's programs."
        raise UserError(f"--backend gpu: {problem}")

    def restore_plan(self, record: Mapping[str, Any], blocks: Sequence[Block]) -> Plan | None:
        return None  # the devices may no longer be there
