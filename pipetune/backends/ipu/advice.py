"""Words what to do about a layout that is short of memory. An option is named only if the planner finds it to help."""

from __future__ import annotations

from dataclasses import replace
from itertools import combinations
from typing import Any, Callable, Iterator, Mapping

from pipetune.backends.ipu.memory import CHIP_BYTES, least_bytes_per_ipu
from pipetune.backends.ipu.plan import IpuPlan
from pipetune.backends.plan import Workload
from pipetune.options.config_files import overlay
from pipetune.options.fields import flag
from pipetune.options.loading import validate
from pipetune.options.training import Options
from pipetune.utilities import nested, wording
from pipetune.utilities.errors import UserError

Planner = Callable[[Options, Workload], IpuPlan]
Changes = Mapping[str, Any]  # by dotted name

_TIGHT_BYTES = CHIP_BYTES * 2 // 3
_SHORT_LENGTH = 128
# Values that save memory, or free the planner to. The cheapest come first.
_SAVINGS: Changes = {
    "optimizer_state_offchip": True,
    "enable_recomputation": True,
    "embedding_serialization_factor": None,
    "ipu_config.gradient_accumulation_dtype": "auto",
    "precision": "auto",
    "global_batch.micro_batch_size": 1,
    "pipeline.stages": "auto",
    "pipeline.device_mapping": None,
    "pipeline.schedule": "fill_drain",
    "layout": "auto",
}


def _keeping_the_batch(options: Options) -> Changes:
    """What must go with micro-batches of one row, so that an update has as many examples as before."""
    batch = options.global_batch
    if batch.micro_batch_size and batch.grad_acc_steps_per_replica:
        return {"global_batch.grad_acc_steps_per_replica": batch.micro_batch_size * batch.grad_acc_steps_per_replica}
    return {"global_batch.size": batch.examples_per_update}


def _untried(options: Options, workload: Workload) -> Iterator[Changes]:
    """Yields the changes that would save memory. Only the last one changes the recipe."""
    values = options.model_dump()
    for name, saving in _SAVINGS.items():
        if nested.get(values, name) not in (None, saving):
            yield {name: saving, **(_keeping_the_batch(options) if name == "global_batch.micro_batch_size" else {})}
    if workload.max_length > _SHORT_LENGTH:
        yield {"max_seq_length": _SHORT_LENGTH}


def _fits(changes: Changes, limit: int, options: Options, workload: Workload, planner: Planner) -> bool:
    given: dict[str, Any] = {}
    for name, value in changes.items():
        given = nested.with_value(given, name, value)
    workload = replace(workload, max_length=changes.get("max_seq_length", workload.max_length))
    try:
        changed = validate(Options, overlay(options.model_dump(exclude_unset=True), given))
        return max(least_bytes_per_ipu(planner(changed, workload), changed)) <= limit
    except UserError:
        return False


def _remedy(limit: int, options: Options, workload: Workload, planner: Planner) -> str:
    """The fewest flags under which no IPU needs more than `limit`, if any do."""
    untried = list(_untried(options, workload))
    for count in range(1, len(untried) + 1):
        for savings in combinations(untried, count):
            changes = {name: value for saving in savings for name, value in saving.items()}
            if _fits(changes, limit, options, workload, planner):
                words = (f"{flag(name)} {'null' if value is None else value}" for name, value in changes.items())
                return " ".join(words).lower()
    return ""


def check_memory(plan: IpuPlan, options: Options, workload: Workload, planner: Planner) -> list[str]:
    """Refuses a layout that cannot fit, and returns a note on one that leaves little room."""
    needs = least_bytes_per_ipu(plan, options)
    need = max(needs)
    if need <= _TIGHT_BYTES:
        return []
    shortage = f"IPU {needs.index(need)} needs at least {wording.size(need)}, and has {wording.size(CHIP_BYTES)}."
    if need <= CHIP_BYTES:
        remedy = _remedy(_TIGHT_BYTES, options, workload, planner)
        note = f"{shortage} That leaves little for code and temporaries, so it may not compile."
        return [f"{note} For more room, use {remedy}." if remedy else note]
    remedy = _remedy(CHIP_BYTES, options, workload, planner)
    if not remedy:
        raise UserError(f"{shortage} No layout of this model fits. Use a smaller --model, or another --backend.")
    raise UserError(f"{shortage} Use {remedy}.")
