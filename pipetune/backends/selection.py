"""Picks the back end, plans for it and starts it. A back end that was asked for is never swapped for another."""

from __future__ import annotations

import sys
from dataclasses import replace

from pipetune.backends.cluster import Cluster
from pipetune.backends.cpu.layout import plan_host
from pipetune.backends.cpu.machine import Gpu, Machine, this_machine
from pipetune.backends.engine import Engine, Job
from pipetune.backends.ipu import sdk
from pipetune.backends.ipu.layout import plan_ipu
from pipetune.backends.plan import Plan, Workload
from pipetune.keras_extensions.tensorflow_start import (
    choose_matrix_library,
    import_tensorflow,
    native_noise_hidden,
    prepare_environment,
)
from pipetune.model.blueprint import model_width
from pipetune.options.training import Options
from pipetune.utilities.errors import UserError

_IMAGINED_GPUS = (Gpu(16 * 2**30, has_bfloat16=True),) * 8


def _usable_gpus(machine: Machine) -> tuple[Gpu, ...]:
    """TensorFlow may lack the CUDA libraries for a GPU that the driver lists."""
    if not machine.gpus:
        return ()
    tf = import_tensorflow()
    with native_noise_hidden():
        return machine.gpus[: len(tf.config.list_physical_devices("GPU"))]


def runs_on_ipu(options: Options) -> bool:
    """Also sets the SDK's flags, so call it before anything loads TensorFlow."""
    if options.backend in ("cpu", "gpu") or (options.backend == "auto" and not sdk.is_installed()):
        return False
    if not options.dry_run:
        if not sdk.is_installed():
            raise UserError(
                f"--backend ipu needs Graphcore's Poplar SDK, which this Python cannot find. {sdk.HOW_TO_ENABLE} "
                "Without it, --dry-run checks the layout and --backend cpu runs the same recipe."
            )
        prepare_environment()
        sdk.set_flags(options)
    return True


def make_plan(options: Options, workload: Workload, cluster: Cluster) -> Plan:
    if runs_on_ipu(options):
        return plan_ipu(options, workload, cluster)
    if cluster.poprun_replicas:
        raise UserError(f"poprun is for IPUs, but the back end is {options.backend}. Use TF_CONFIG for several hosts.")
    plan = _plan_on_host(options, workload, cluster.size)
    if not options.resume:  # which may go back to a stored plan. Reading the first weights can load TensorFlow
        _choose_matrix_library(plan)
    return plan


def _choose_matrix_library(plan: Plan) -> None:
    if plan.backend == "cpu":
        choose_matrix_library(0 if plan.fused else model_width(plan.blocks))


def _plan_on_host(options: Options, workload: Workload, hosts: int) -> Plan:
    machine = this_machine()
    if options.backend == "cpu":
        return plan_host(options, workload, machine, "cpu", hosts)
    gpus = machine.gpus if options.dry_run else _usable_gpus(machine)
    if gpus:
        return plan_host(options, workload, replace(machine, gpus=gpus), "gpu", hosts)
    advice = "Install TensorFlow's CUDA libraries with `pip install 'tensorflow[and-cuda]'`"
    if options.backend == "auto":
        plan = plan_host(options, workload, machine, "cpu", hosts)
        return replace(plan, notes=(*plan.notes, f"TensorFlow cannot use the GPU. {advice}.")) if machine.gpus else plan
    if options.dry_run:
        plan = plan_host(options, workload, replace(machine, gpus=_IMAGINED_GPUS), "gpu", hosts)
        return replace(plan, notes=(*plan.notes, "This machine has no GPU; the plan assumes 8 of 16 GB."))
    raise UserError(
        f"--backend gpu: TensorFlow cannot use this machine's GPU. {advice}, or use --backend cpu."
        if machine.gpus
        else "--backend gpu: nvidia-smi lists no GPU here. Use --backend cpu; with --xla it runs the GPU's programs."
    )


def start_engine(plan: Plan, job: Job, cluster: Cluster) -> Engine:
    _choose_matrix_library(plan)
    tf = import_tensorflow()
    if plan.backend == "ipu":
        from pipetune.backends.ipu.engine import IpuEngine

        return IpuEngine(plan, job, cluster)
    if sys.version_info < (3, 10):
        raise UserError(
            f"--backend {plan.backend} needs a current TensorFlow, and this is {tf.__version__}. "
            "Install pipetune in another environment, with Python 3.10 or later."
        )
    from pipetune.backends.cpu.engine import HostEngine

    return HostEngine(plan, job, cluster)
