"""The `tpu` and `gpu` back ends, and the `cpu` one under `--xla`."""

from __future__ import annotations

import importlib.util
import logging
from dataclasses import replace
from typing import Any, Mapping

from pipetune.backends import machine
from pipetune.backends.backend import Backend, Capabilities
from pipetune.backends.cluster import Cluster, this_cluster
from pipetune.backends.engine import Engine, Job
from pipetune.backends.plan import Plan, Workload, written_layout, written_replicas
from pipetune.backends.xla import cuda, memory, runtime, workers
from pipetune.backends.xla.hardware import ASSUMED_GPUS, ASSUMED_TOPOLOGY, SLICES, Hardware, absent_gpus, absent_tpu
from pipetune.backends.xla.layout import Planner
from pipetune.backends.xla.plan import XlaPlan
from pipetune.options.training import Options
from pipetune.utilities import wording
from pipetune.utilities.errors import UserError

log = logging.getLogger(__name__)


def _needs_no_device(options: Options) -> bool:
    return options.compile_only or options.dry_run


def _absent_topology(options: Options, platform: str) -> str | None:
    """Returns the machine of this platform that a dry run or --compile-only is for, if the options name one."""
    if not (options.topology and _needs_no_device(options)):
        return None
    named_platform = "tpu" if options.topology in SLICES else "gpu"
    return options.topology if named_platform == platform else None


def _is_installed(*modules: str) -> bool:
    return any(importlib.util.find_spec(module) for module in modules)


class XlaBackend(Backend):
    """Compiles each update for a mesh of devices. A subclass says which devices those are."""

    capabilities = Capabilities(shapes_follow_data=True)

    def hardware(self, options: Options, workload: Workload, cluster: Cluster) -> Hardware:
        raise NotImplementedError

    def cluster(self, options: Options) -> Cluster:
        return this_cluster() if _needs_no_device(options) else workers.join(self.name)

    def plan(self, options: Options, workload: Workload, cluster: Cluster) -> Plan:
        hardware = self.hardware(options, workload, cluster)
        plan = Planner(options, workload, hardware, cluster).plan()
        if self.name == "cpu" and options.backend == "auto" and machine.unused_accelerator():
            return plan.with_note(machine.unused_accelerator())
        if not hardware.is_absent or _absent_topology(options, self.name):
            return plan
        assumed = f"a {hardware.topology}" if hardware.topology else "8 of 16 GB"
        note = f"This machine has no {self.name.upper()}; the plan assumes {assumed}; --topology names another."
        return plan.with_note(note)

    def estimates(self, plan: Plan, options: Options, workload: Workload) -> tuple[dict[str, list[str]], str]:
        assert isinstance(plan, XlaPlan)
        if not options.dry_run:
            return {}, ""
        columns = {"memory": [wording.size(need) for need in memory.bytes_per_stage(plan, options)]}
        peak, capacity = wording.size(memory.peak_bytes(plan, options)), wording.size(plan.hardware.memory)
        return columns, f"Estimated peak memory of a {plan.hardware.unit}: {peak} of {capacity}"

    def start(self, plan: Plan, job: Job, cluster: Cluster) -> Engine:
        assert isinstance(plan, XlaPlan)
        if job.options.compile_only and plan.hosts > 1:
            log.info("Compiling one worker's share, without the sum over workers")
            batching = replace(plan.batching, replicas=plan.local_replicas)
            plan, cluster = replace(plan, hosts=1, batching=batching), Cluster()
        if job.threads and plan.hardware.platform == "cpu":
            runtime.start_cpu(job.threads)
        devices = runtime.devices_for(plan)
        from pipetune.backends.xla.engine import XlaEngine

        return XlaEngine(plan, job, cluster, devices)


class TpuBackend(XlaBackend):
    """The TPU of this machine, or an absent one to compile for."""

    name = "tpu"

    def is_available(self, options: Options) -> bool:
        return bool(_absent_topology(options, self.name)) or (machine.has_tpu() and _is_installed("libtpu"))

    def prepare(self, options: Options) -> Mapping[str, Any]:
        if not (machine.has_tpu() or _needs_no_device(options)):
            raise UserError(
                "--backend tpu: this machine has no TPU, or JAX_PLATFORMS hides it. Use --backend cpu, where --xla "
                "runs the same programs, or compile for a TPU with --compile-only --topology v5e-8."
            )
        return {}

    def hardware(self, options: Options, workload: Workload, cluster: Cluster) -> Hardware:
        topology = _absent_topology(options, self.name)
        if topology or not machine.has_tpu():
            return absent_tpu(topology or ASSUMED_TOPOLOGY)
        return runtime.accelerators(self.name)


class GpuBackend(XlaBackend):
    """The NVIDIA cards that this process can see."""

    name = "gpu"

    def is_available(self, options: Options) -> bool:
        if _absent_topology(options, self.name):
            return True
        return machine.has_gpu() and _is_installed(*cuda.PLUG_INS.values())

    def prepare(self, options: Options) -> Mapping[str, Any]:
        if not (machine.has_gpu() or _needs_no_device(options)):
            raise UserError(
                "--backend gpu: this machine has no NVIDIA driver, or CUDA_VISIBLE_DEVICES or JAX_PLATFORMS hides "
                "every card. Use --backend cpu, where --xla runs the same programs, or compile for a GPU with "
                "--compile-only --topology h100."
            )
        return {}

    def hardware(self, options: Options, workload: Workload, cluster: Cluster) -> Hardware:
        topology = _absent_topology(options, self.name)
        if topology:
            return absent_gpus(topology)
        return runtime.accelerators(self.name) if machine.has_gpu() else ASSUMED_GPUS


class XlaCpuBackend(XlaBackend):
    """One CPU device uses all cores. There are more if the layout is exact, or if JAX is told to make them."""

    name = "cpu"

    def is_available(self, options: Options) -> bool:
        return True

    def hardware(self, options: Options, workload: Workload, cluster: Cluster) -> Hardware:
        count = runtime.cpu_devices_asked_for() or 1
        if options.layout == "exact":
            mapping = written_layout(options, workload.blocks).device_mapping or [0]
            count = (max(mapping) + 1) * written_replicas(options, cluster)
        return Hardware("cpu", count, machine.this_machine().memory // count)
