"""IPUStrategy and PopDistStrategy.

Both are real tf.distribute strategies of one local replica, as in the SDK, so stock Keras takes the same paths
through them: IPU replicas are copies of the compiled program, of which TensorFlow knows nothing.
"""

import tensorflow as tf
from tensorflow.python.distribute import device_util, distribute_lib, mirrored_strategy, values
from tensorflow.python.eager import def_function

from . import NotModelled, device, model, ops, popdist, tracing
from .executable import Executable

_CPU = "/device:CPU:0"

model.extend_keras()


def _reduce_on_ipu(reduce_op, value):
    return {"SUM": ops.cross_replica_sum, "MEAN": ops.cross_replica_mean}[reduce_op.value](value)


def _refuse_float64(tensors):
    if any(tensor.dtype == tf.float64 for tensor in tensors):
        raise TypeError("A function on the IPU can neither take nor return float64.")


class _OnIpu:
    """What the two extended strategies share."""

    def _experimental_distribute_dataset(self, dataset, options):
        # Stock fit, evaluate and predict come this way, and would otherwise run on the host unnoticed.
        raise NotModelled("Only a Functional model that was constructed inside the scope runs on the stand-in.")

    def _call_for_each_replica(self, fn, args, kwargs):
        if not isinstance(fn, def_function.Function):
            raise ValueError("strategy.run takes a tf.function; an IPU executes nothing eagerly.")
        given = tf.nest.flatten((args, kwargs))
        tensors = [item for item in given if isinstance(item, tf.Tensor)]
        _refuse_float64(tensors)

        def body(*placeholders):
            rest = iter(placeholders)
            filled = [next(rest) if isinstance(item, tf.Tensor) else item for item in given]
            positional, named = tf.nest.pack_sequence_as((args, kwargs), filled)
            result = fn.python_function(*positional, **named)
            _refuse_float64(item for item in tf.nest.flatten(result) if tf.is_tensor(item))
            return tf.nest.map_structure(lambda item: None if isinstance(item, tf.Operation) else item, result)

        replicas = device.get_num_of_ipus_in_device(self.ipu_device) // popdist.getNumInstances()
        trace = tracing.Trace(self._container_strategy(), body, map(tf.TensorSpec.from_tensor, tensors))
        executable = Executable("run", [trace], replicas)
        with executable.execution():
            if device.pre_compiling():
                outputs = [tf.zeros(tensor.shape, tensor.dtype) for tensor in trace.graph.outputs]
            else:
                outputs = executable.step(trace, [tensors] * replicas)[0]
        rest = iter(outputs)
        return tf.nest.map_structure(lambda x: None if x is None else next(rest), trace.graph.structured_outputs)


class _IPUExtended(_OnIpu, distribute_lib.StrategyExtendedV1):
    _num_replicas_in_sync = 1
    _global_batch_size = True
    _support_per_replica_values = False
    worker_devices = parameter_devices = (_CPU,)

    def __init__(self, strategy, ipu_device):
        super().__init__(strategy)
        self.ipu_device = ipu_device

    def _create_variable(self, next_creator, **kwargs):
        kwargs.pop("colocate_with", None)
        return next_creator(**kwargs)

    def _reduce_to(self, reduce_op, value, destinations, options):
        return _reduce_on_ipu(reduce_op, value) if tracing.current() else value

    def _update(self, var, fn, args, kwargs, group):
        return self._update_non_slot(var, fn, (var, *args), kwargs, group)

    def _update_non_slot(self, colocate_with, fn, args, kwargs, group):
        with distribute_lib.UpdateContext(colocate_with):
            result = fn(*args, **kwargs)
        return result if group else tf.nest.map_structure(self._local_results, result)

    def _local_results(self, value):
        return (value,)

    def _get_local_replica_id(self, replica_id_in_sync_group):
        return replica_id_in_sync_group

    def value_container(self, value):
        return value

    def _in_multi_worker_mode(self):
        return False


class _PopDistExtended(_OnIpu, mirrored_strategy.MirroredExtended):
    """Its variables are MirroredVariables, as the SDK's are: an optimizer's update sees their components."""

    def __init__(self, strategy, ipu_device, reduce_on_ipu):
        super().__init__(strategy, devices=[_CPU], cross_device_ops=tf.distribute.ReductionToOneDevice())
        self.ipu_device, self._reduces_on_ipu = ipu_device, reduce_on_ipu

    @property
    def _num_replicas_in_sync(self):
        return popdist.getNumTotalReplicas()

    def _initialize_strategy(self, devices):
        # The stock method also starts a thread pool for collectives, which complains at exit and has no use here.
        self._initialize_single_worker(tuple(device_util.resolve(name) for name in devices))

    def _use_merge_call(self):
        return True

    def _get_variable_creator_initial_value(self, replica_id, device, primary_var, **kwargs):
        def first_instances_value():
            value = kwargs["initial_value"]
            with tf.init_scope():
                value = value() if callable(value) else value
                value = tf.convert_to_tensor(getattr(value, "wrapped_value", value), dtype=kwargs.get("dtype"))
                return tf.constant(popdist.exchange(value)[0], value.dtype)

        return first_instances_value

    def _reduce_to(self, reduce_op, value, destinations, options):
        if isinstance(value, values.DistributedValues):
            (value,) = value.values
        if tracing.current() is None:
            return popdist.allreduce(value, reduce_op)
        return _reduce_on_ipu(reduce_op, value) if self._reduces_on_ipu else value

    def _batch_reduce_to(self, reduce_op, value_destination_pairs, options):
        return [self._reduce_to(reduce_op, value, where, options) for value, where in value_destination_pairs]


class IPUStrategyV1(distribute_lib.StrategyV1):
    _allows_pipeline_stage = True

    def __init__(
        self,
        ipu_device="/device:IPU:0",
        cpu_device="/device:CPU:0",
        enable_dataset_iterators=True,
        enable_keras_extensions=True,
    ):
        super().__init__(_IPUExtended(self, ipu_device))
        self._extends_keras = enable_keras_extensions

    def run(self, fn, args=(), kwargs=None, options=None):
        with self.scope():
            return self.extended._call_for_each_replica(fn, tuple(args), kwargs or {})


IPUStrategy = IPUStrategyV1


class PopDistStrategy(distribute_lib.StrategyV1):
    _collective_key_base = 0

    def __init__(
        self,
        ipu_device="/device:IPU:0",
        add_ipu_cross_replica_reductions=True,
        enable_dataset_iterators=True,
        enable_keras_extensions=True,
    ):
        popdist.init()
        super().__init__(_PopDistExtended(self, ipu_device, add_ipu_cross_replica_reductions))
        self._extends_keras = enable_keras_extensions

    run = IPUStrategyV1.run

    def update_ipu_config(self, config):
        config.experimental.multi_replica_distribution.process_count = popdist.getNumInstances()
        config.experimental.multi_replica_distribution.process_index = popdist.getInstanceIndex()
