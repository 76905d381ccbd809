"""Picks the back end, plans for it and starts it. A back end that was asked for is never swapped for another."""

from __future__ import annotations

from dataclasses import replace

from pipetune.backends.engine import Engine, Job
from pipetune.backends.host.layout import plan_host
from pipetune.backends.host.machine import Gpu, Machine, this_machine
from pipetune.backends.plan import Plan, Workload
from pipetune.backends.tensorflow_start import import_tensorflow, native_noise_hidden
from pipetune.utilities.errors import UserError
from pipetune.utilities.options import Options

_IMAGINED_GPUS = (Gpu(16 * 2**30, has_bfloat16=True),) * 8


def _usable_gpus(machine: Machine) -> tuple[Gpu, ...]:
    """TensorFlow may lack the CUDA libraries for a GPU that the driver lists."""
    if not machine.gpus:
        return ()
    tf = import_tensorflow()
    with native_noise_hidden():
        return machine.gpus[: len(tf.config.list_physical_devices("GPU"))]


def make_plan(options: Options, workload: Workload) -> Plan:
    machine = this_machine()
    if options.backend == "cpu":
        return plan_host(options, workload, machine, "cpu")
    gpus = machine.gpus if options.dry_run else _usable_gpus(machine)
    if gpus:
        return plan_host(options, workload, replace(machine, gpus=gpus), "gpu")
    advice = "Install TensorFlow's CUDA libraries with `pip install 'tensorflow[and-cuda]'`"
    if options.backend == "auto":
        plan = plan_host(options, workload, machine, "cpu")
        return replace(plan, notes=(*plan.notes, f"TensorFlow cannot use the GPU. {advice}.")) if machine.gpus else plan
    if options.dry_run:
        plan = plan_host(options, workload, replace(machine, gpus=_IMAGINED_GPUS), "gpu")
        return replace(plan, notes=(*plan.notes, "This machine has no GPU; the plan assumes 8 of 16 GB."))
    raise UserError(
        f"--backend gpu: TensorFlow cannot use this machine's GPU. {advice}, or use --backend cpu."
        if machine.gpus
        else "--backend gpu: nvidia-smi lists no GPU here. Use --backend cpu; with --xla it runs the GPU's programs."
    )


def start_engine(plan: Plan, job: Job) -> Engine:
    import_tensorflow()
    from pipetune.backends.host.engine import HostEngine

    return HostEngine(plan, job)
