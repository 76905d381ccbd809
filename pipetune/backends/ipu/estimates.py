"""A lower bound on each IPU's memory. Code and temporaries come on top, so only compiling shows that a model fits."""

from __future__ import annotations

from pipetune.backends.plan import Plan
from pipetune.model.blueprint import parameter_count, parameters_of
from pipetune.options.training import Options

CHIP_BYTES = 900 * 2**20


def least_bytes_per_ipu(plan: Plan, options: Options) -> list[int]:
    shape = plan.batching.shape
    assert shape is not None
    needs = []
    for device in range(plan.devices_per_replica):
        blocks = [block for stage, own in zip(plan.stages, plan.device_mapping) if own == device for block in stage]
        need = parameter_count(blocks) * (2 if plan.precision == "float16" else 4)
        if options.do_training:
            moments = 0 if options.optimizer_state_offchip else len(options.optimizer_opts.moment_names)
            need += 4 * (1 + moments) * sum(p.size for p in parameters_of(blocks) if p.trainable)  # 1: the accumulator
            saved = [block.saved_per_token + block.attention_heads * shape.length for block in blocks]
            values = max(saved) if plan.recomputation else sum(saved)  # of one micro-batch
            need += int(values * shape.rows * shape.length * (4 if plan.precision == "float32" else 2))
        needs.append(need)
    return needs
