"""Turns the options into the SDK's device configuration, strategy and pipelining options."""

from __future__ import annotations

from typing import Any

import keras
import tensorflow as tf
from tensorflow.python import ipu
from tensorflow.python.ipu.gradient_accumulation import GradientAccumulationReductionMethod

from pipetune.backends.cluster import Cluster
from pipetune.backends.ipu import rules
from pipetune.backends.ipu.plan import IpuPlan
from pipetune.backends.ipu.sdk import HOW_TO_ENABLE
from pipetune.options.training import Options
from pipetune.utilities.errors import UserError
from pipetune.utilities.native import native_noise_hidden

_CROSS_REPLICA_SUM_BUFFER_BYTES = 10 * 2**20


def _matmul_options(plan: IpuPlan, options: Options, device: int) -> dict[str, str]:
    partials = options.matmul_partials_type or ("float" if plan.precision == "float32" else "half")
    proportions = options.ipu_config.matmul_available_memory_proportion_per_pipeline_stage
    memory = {"availableMemoryProportion": str(proportions[device])} if proportions else {}
    return {"partialsType": partials, **memory}


def _configuration(plan: IpuPlan, options: Options) -> Any:
    config = ipu.config.IPUConfig()
    config.allow_recompute = plan.recomputation
    config.norms.use_stable_statistics = True  # pretrained BERT has channels far from zero
    config.optimizations.minimum_remote_tensor_size = options.min_remote_tensor_size
    config.optimizations.maximum_cross_replica_sum_buffer_size = _CROSS_REPLICA_SUM_BUFFER_BYTES
    if len(plan.stages) == 1:
        config.matmuls.poplar_options = _matmul_options(plan, options, 0)
    if ipu.config.running_on_ipu_model():
        config.ipu_model.version = options.ipu_config.version
        return config  # the emulator ignores the rest

    rounds_at_random = plan.precision == "float16" and options.enable_stochastic_rounding
    behaviour = config.floating_point_behaviour
    behaviour.esr = ipu.config.StochasticRoundingBehaviour.from_bool(rounds_at_random)
    behaviour.nanoo = True  # an overflow gives NaN, which skips the update; clipping it would train on in silence
    behaviour.inv = behaviour.div0 = behaviour.oflo = options.fp_exceptions
    config.experimental.enable_prng_stability = rounds_at_random and plan.batching.replicas > 1
    config.device_connection.enable_remote_buffers = True
    config.device_connection.type = ipu.config.DeviceConnectionType.ON_DEMAND  # others may use them while we compile
    if options.compile_only:
        config.device_connection.type = ipu.config.DeviceConnectionType.PRE_COMPILE
        config.device_connection.version = options.ipu_config.version
    return config


@native_noise_hidden(show_on_failure=False)
def start(plan: IpuPlan, options: Options, cluster: Cluster) -> Any:
    """Configures the IPUs, and returns the strategy in whose scope the model must be built."""
    if not hasattr(keras, "ipu"):
        raise UserError(f"This Keras is not Graphcore's. {HOW_TO_ENABLE}")
    config, per_replica = _configuration(plan, options), rules.ipus_per_replica(plan.device_mapping)
    try:
        if cluster.poprun_replicas:
            import popdist.tensorflow
            from tensorflow.python.ipu.distributed.popdist_strategy import PopDistStrategy

            popdist.tensorflow.set_ipu_config(config, ipus_per_replica=per_replica, configure_device=True)
            config.configure_ipu_system()
            strategy = PopDistStrategy()
        else:
            config.auto_select_ipus = per_replica * plan.batching.replicas  # the SDK infers the replicas from this
            config.configure_ipu_system()
            strategy = ipu.ipu_strategy.IPUStrategy()
    except (tf.errors.InvalidArgumentError, tf.errors.FailedPreconditionError) as error:
        raise UserError(
            f"The SDK cannot provide {per_replica * plan.batching.replicas} IPUs: {error.message.rstrip('.')}. Check "
            "`gc-info -l`; without IPUs, use --compile-only, --ipu-config.use-ipu-model or --backend cpu."
        ) from None
    ipu.utils.reset_ipu_seed(options.seed % 2**31)
    return strategy


def configure_model(model: Any, plan: IpuPlan, options: Options) -> None:
    """Gradients are summed, not averaged: the host has already weighted each example."""
    off_chip = options.optimizer_state_offchip and not ipu.config.running_on_ipu_model()
    shards = off_chip and options.ipu_config.replicated_tensor_sharding and plan.batching.replicas > 1
    accumulation = {
        "gradient_accumulation_steps_per_replica": int(plan.batching.micro_batches),
        "gradient_accumulation_reduction_method": GradientAccumulationReductionMethod.SUM,
        "offload_weight_update_variables": off_chip,
        "replicated_optimizer_state_sharding": shards,
    }
    if len(plan.stages) == 1:
        model.set_gradient_accumulation_options(dtype=tf.as_dtype(plan.sum_dtype), **accumulation)
        return

    assignments, stage_of = model.get_pipeline_stage_assignment(), plan.stage_of_block
    for assignment in assignments:
        assignment.pipeline_stage = stage_of.get(assignment.layer.name, len(plan.stages) - 1)  # or `JoinedOutputs`
    model.set_pipeline_stage_assignment(assignments)

    pipelining = ipu.pipelining_ops
    per_stage = [
        pipelining.PipelineStageOptions(matmul_options=_matmul_options(plan, options, device))
        for device in plan.device_mapping
    ]
    mode = rules.recomputation_mode(options, plan.schedule) if plan.recomputation else "Auto"
    model.set_pipelining_options(
        device_mapping=[int(device) for device in plan.device_mapping],
        pipeline_schedule=pipelining.PipelineSchedule[rules.SDK_SCHEDULES[plan.schedule]],
        recomputation_mode=pipelining.RecomputationMode[mode],
        forward_propagation_stages_poplar_options=per_stage,
        backward_propagation_stages_poplar_options=per_stage,
        gradient_accumulation_dtype=tf.as_dtype(plan.sum_dtype),
        **accumulation,
    )
