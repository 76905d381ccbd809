"""The `ipu` back end. It plans without the Poplar SDK, which only its engine imports."""

from __future__ import annotations

from typing import Any, Mapping

from pipetune.backends.backend import Backend, Capabilities
from pipetune.backends.cluster import Cluster
from pipetune.backends.engine import Engine, Job
from pipetune.backends.ipu import layout, memory
from pipetune.backends.ipu.plan import IpuPlan
from pipetune.backends.ipu.sdk import HOW_TO_ENABLE, sdk_is_installed, set_flags, uses_emulator
from pipetune.backends.plan import Plan, Workload
from pipetune.keras_extensions.tensorflow_start import import_tensorflow, prepare_environment
from pipetune.options.training import Options
from pipetune.utilities import wording
from pipetune.utilities.errors import UserError

_PRECISIONS = "float16", "mixed_float16", "float32"


class IpuBackend(Backend):
    """A Keras functional model under the SDK's `IPUStrategy`, with the depth and the learning rates compiled in."""

    name = "ipu"
    capabilities = Capabilities(_PRECISIONS, compiles_without_data=False, varies_depth=False)

    def is_available(self, options: Options) -> bool:
        return sdk_is_installed()

    def prepare(self, options: Options) -> Mapping[str, Any]:
        if not options.dry_run:
            if not sdk_is_installed():
                raise UserError(
                    f"--backend ipu needs Graphcore's Poplar SDK, which this Python cannot find. {HOW_TO_ENABLE} "
                    "Without it, --dry-run checks the layout and --backend cpu runs the same recipe."
                )
            prepare_environment()
            set_flags(options)
        return {"ipu_config.use_ipu_model": True} if uses_emulator() else {}

    def plan(self, options: Options, workload: Workload, cluster: Cluster) -> Plan:
        # The same options and data give the same plan on any machine, so none needs restoring.
        return layout.plan_layout(options, workload, cluster)

    def estimates(self, plan: Plan, options: Options, workload: Workload) -> tuple[dict[str, list[str]], str]:
        assert isinstance(plan, IpuPlan)
        needs, chip = memory.least_bytes_per_ipu(plan, options), wording.size(memory.CHIP_BYTES)
        rows = [[device, f"{wording.size(need)} of {chip}"] for device, need in enumerate(needs)]
        return {}, wording.table(["IPU", "memory, at least (code and temporaries come on top)"], rows)

    def start(self, plan: Plan, job: Job, cluster: Cluster) -> Engine:
        assert isinstance(plan, IpuPlan)
        import_tensorflow()
        from pipetune.backends.ipu.engine import IpuEngine

        return IpuEngine(plan, job, cluster)
