"""A lower bound on each IPU's memory. Code and temporaries come on top, so only compiling shows that a model fits."""

from __future__ import annotations

from typing import Sequence

from pipetune.backends.ipu.plan import IpuPlan
from pipetune.model.blocks import DTYPES, Block, Parameter, parameters_of
from pipetune.model.split_table import Piece
from pipetune.options.training import Options

CHIP_BYTES = 900 * 2**20
_BYTES = {"float16": 2, "float32": 4}


def _moment_bytes(trained: Sequence[Parameter], plan: IpuPlan, options: Options) -> int:
    """Moments are float32. One that is off chip is still loaded whole, for as long as its weight is being updated."""
    shards = plan.batching.replicas if options.ipu_config.replicated_tensor_sharding else 1
    resident, largest_loaded = 0, 0
    for parameter in trained:
        size = 4 * parameter.size
        if options.optimizer_state_offchip and size >= options.min_remote_tensor_size * shards:
            largest_loaded = max(largest_loaded, size // shards)
        else:
            resident += size
    return len(options.optimizer_opts.moment_names) * (resident + largest_loaded)


def least_bytes(blocks: Sequence[Block], plan: IpuPlan, options: Options) -> int:
    """Returns a lower bound on the memory of an IPU that runs these blocks."""
    weight_dtype, arithmetic_dtype = DTYPES[plan.precision]
    parameters, shape = parameters_of(blocks), plan.batching.shape
    need = _BYTES[weight_dtype] * sum(parameter.size for parameter in parameters)
    if not options.do_training:
        return need
    trained = [parameter for parameter in parameters if parameter.trainable]
    need += _BYTES[plan.sum_dtype] * sum(parameter.size for parameter in trained)
    need += _moment_bytes(trained, plan, options)
    if options.optimizer_opts.name == "LAMB":  # each piece's direction waits for the norm of the whole table's
        need += 4 * sum(parameter.size for parameter in trained if isinstance(parameter, Piece))
    assert shape is not None
    saved = [block.saved_per_token + block.attention_heads * shape.length for block in blocks]
    values = max(saved) if plan.recomputation else sum(saved)  # of one micro-batch
    return need + int(_BYTES[arithmetic_dtype] * values * shape.rows * shape.length)


def least_bytes_per_ipu(plan: IpuPlan, options: Options) -> list[int]:
    blocks: list[list[Block]] = [[] for _ in range(plan.devices_per_replica)]
    for stage, ipu in zip(plan.stages, plan.device_mapping):
        blocks[ipu] += stage
    return [least_bytes(stage_blocks, plan, options) for stage_blocks in blocks]
