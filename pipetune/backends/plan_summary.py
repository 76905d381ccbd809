"""A plan as the terminal shows it, and as a checkpoint stores it."""

from __future__ import annotations

import logging
from dataclasses import asdict
from typing import Any, Mapping, Sequence

from pipetune.backends.cpu import estimates
from pipetune.backends.ipu import estimates as ipu_estimates
from pipetune.backends.plan import Plan, Workload
from pipetune.data_utils.batches import Batching
from pipetune.data_utils.packing import Shape
from pipetune.model import stages as staging
from pipetune.model.blueprint import BlockSpec, parameter_count
from pipetune.options.training import Options
from pipetune.utilities import wording

log = logging.getLogger(__name__)


def headline(plan: Plan) -> str:
    shape = plan.batching.shape
    parts = [
        f"{wording.counted(len(plan.stages), 'stage')} x {wording.counted(plan.batching.replicas, 'replica')}",
        *[plan.schedule] * (len(plan.stages) > 1),
        plan.precision,
        "packed" if plan.batching.packing else "not packed",
        *([f"micro-batches of {shape.rows} x {shape.length} tokens"] if shape else []),
        *[f"depth {plan.batching.micro_batches}"] * (plan.backend == "ipu"),
        *["XLA"] * (plan.xla and plan.backend != "ipu"),
        *["fused kernels"] * plan.fused,
        *["recomputation"] * plan.recomputation,
    ]
    return f"{plan.backend}, {', '.join(parts)}"


def log_plan(plan: Plan, options: Options, workload: Workload) -> None:
    for note in plan.notes:
        log.info("%s", note)
    columns: dict[str, Sequence[Any]] = {
        "stage": range(len(plan.stages)),
        "device": [f"{plan.backend}:{device}" for device in plan.device_mapping],
        "blocks": [staging.describe(stage) for stage in plan.stages],
        "parameters": [f"{parameter_count(stage):,}" for stage in plan.stages],
    }
    footer = ""
    if plan.backend == "ipu":
        needs = ipu_estimates.least_bytes_per_ipu(plan, options)
        chip = wording.size(ipu_estimates.CHIP_BYTES)
        rows = [[device, f"{wording.size(need)} of {chip}"] for device, need in enumerate(needs)]
        footer = "\n" + wording.table(["IPU", "memory, at least (code and temporaries come on top)"], rows)
    elif options.dry_run:
        columns["memory"] = [wording.size(need) for need in estimates.bytes_per_stage(plan, options, workload)]
        columns["idle"] = [f"{share:.0%}" for share in estimates.idle_per_stage(plan, options, workload)]
        peak = wording.size(estimates.fullest_device_bytes(plan, options, workload))
        footer = f"\nEstimated peak memory {'per GPU ' * (plan.backend == 'gpu')}with the runtime: {peak}"
    log.info("Layout: %s\n%s%s", headline(plan), wording.table(list(columns), list(zip(*columns.values()))), footer)


def plan_record(plan: Plan) -> dict[str, Any]:
    return {
        "backend": plan.backend,
        "stages": [[block.name for block in stage] for stage in plan.stages],
        "device_mapping": plan.device_mapping,
        "schedule": plan.schedule,
        "precision": plan.precision,
        "recomputation": plan.recomputation,
        "xla": plan.xla,
        "fused": plan.fused,
        "batching": asdict(plan.batching),
    }


def plan_from_record(record: Mapping[str, Any], blocks: Sequence[BlockSpec]) -> Plan:
    by_name = {block.name: block for block in blocks}
    shape = record["batching"]["shape"]
    batching = Batching(**{**record["batching"], "shape": shape and Shape(**shape)})
    stages = [[by_name[name] for name in stage] for stage in record["stages"]]
    return Plan(**{**record, "stages": stages, "batching": batching})
