"""The IPU's own ops, in stock TensorFlow."""

import tensorflow as tf

from . import NotModelled, device, tracing

_FLOATS = (tf.float16, tf.float32)
_NUMBERS = (*_FLOATS, tf.int32)


def _operand(value, dtypes, role):
    # Conversion also makes IndexedSlices dense, as it does for any of the SDK's generated ops.
    tensor = tf.convert_to_tensor(value)
    if tensor.dtype not in dtypes:
        raise TypeError(f"{role} is {tensor.dtype.name}, not {' or '.join(dtype.name for dtype in dtypes)}.")
    return tensor


def collective(meaning, x):
    if tracing.current() is None:
        raise NotModelled("A cross-replica op outside a computation on the IPU.")
    result = tf.identity(_operand(x, _NUMBERS, "The input of a cross-replica op"))
    tracing.mark(result.op, meaning)
    return result


def cross_replica_sum(x, replica_group_size=None, name=None):
    if replica_group_size:
        raise NotModelled("Replica groups.")
    tracing.note("cross_replica_sum")

    @tf.custom_gradient
    def summed(value):
        return collective("sum", value), cross_replica_sum

    return summed(tf.convert_to_tensor(x))


def cross_replica_mean(x, replica_group_size=None, name=None):
    if replica_group_size:
        raise NotModelled("Replica groups.")
    tracing.note("cross_replica_mean")
    return _without_gradient(collective("mean", x), "cross_replica_mean")


def _without_gradient(tensor, name):
    return tf.raw_ops.PreventGradient(input=tensor, message=f"The SDK registers no gradient for {name}.")


def outlined_function(func=None, unique_sharding=False, keep_input_layouts=None, name=None):
    def decorate(body):
        def call(*args):
            if tf.executing_eagerly():
                raise NotModelled("An outlined function builds graph ops, and is called eagerly.")
            tracing.note("outlined_function", unique_sharding=unique_sharding, keep_input_layouts=keep_input_layouts)
            result = body(*[tf.convert_to_tensor(arg) for arg in args])
            if not any(tf.is_tensor(item) for item in tf.nest.flatten(result)):
                raise ValueError("An outlined function returns at least one tensor.")
            return result

        return call

    return decorate if func is None else decorate(func)


def recomputation_checkpoint(tensors, name=None):
    tracing.note("recomputation_checkpoint")
    return tf.nest.map_structure(lambda x: tf.identity(tf.convert_to_tensor(x)), tensors, expand_composites=True)


def gelu(x, approximate=True, name=None):
    tracing.note("gelu", approximate=approximate)
    return tf.nn.gelu(_operand(x, _FLOATS, "The input of gelu"), approximate=approximate)


def embedding_lookup(params, ids, serialization_factor=1, indices_are_sorted=False, name=None):
    factor, (rows, *row_shape) = int(serialization_factor), params.shape.as_list()
    if factor < 1 or rows % factor:
        raise ValueError(f"serialization_factor {factor} is not a positive divisor of the table's {rows} rows.")
    if not ids.shape.is_fully_defined():
        raise TypeError(f"The ids need a static shape, batch axis included, unlike {ids.shape}.")
    tracing.note("embedding_lookup", serialization_factor=factor, rows=rows)
    # Gathering from the reshaped table makes the variable's gradient dense, as the SDK's is.
    table = tf.reshape(_operand(params, _NUMBERS, "The table"), [rows, -1])
    return tf.reshape(tf.gather(table, _operand(ids, [tf.int32], "ids")), ids.shape.as_list() + row_shape)


def dropout(x, rate=0.5, noise_shape=None, seed=None, name=None, **kwargs):
    if not 0 <= rate < 1:
        raise ValueError(f"The dropout rate lies in [0, 1), unlike {rate}.")
    x = _operand(x, _FLOATS, "The input of dropout")
    sizes = zip(noise_shape or [], x.shape)
    if noise_shape and (len(noise_shape) != x.shape.rank or any(n not in (1, size) for n, size in sizes)):
        raise ValueError(f"noise_shape {noise_shape} does not broadcast axis by axis to {x.shape}.")
    tracing.note("dropout", rate=float(rate), seeded=seed is not None)
    if seed is None:
        seed = tf.numpy_function(device.draw_seed, [], tf.int32)
        if not tf.executing_eagerly():
            tracing.mark(seed.op, "seed")
        seed.set_shape([2])
    seed = tf.convert_to_tensor(seed)
    if seed.shape != [2]:
        raise ValueError(f"A dropout seed is a pair, not of shape {seed.shape}.")
    noise = tf.random.stateless_uniform(noise_shape or tf.shape(x), _operand(seed, [tf.int32], "The seed"))
    return x * tf.cast(noise >= rate, x.dtype) * (1 / (1 - rate))


def _rows(inputs, data_format, num_groups):
    inputs = _operand(inputs, _FLOATS, "The input of a norm")
    if data_format not in ("NCHW", "NHWC"):
        raise device.status("InvalidArgument", f"There is no data format {data_format!r}.")
    if inputs.shape.rank != 2 or num_groups != 1:
        # On higher ranks a group norm also reduces over the middle axes, which is not a layer norm of each token.
        raise NotModelled("Group norm other than with one group on [rows, channels].")
    return inputs


def _statistics(inputs, epsilon):
    mean, variance = tf.nn.moments(tf.cast(inputs, tf.float32), axes=[1])
    return mean, tf.math.rsqrt(variance + float(epsilon))


def _normalise(inputs, gamma, beta, mean, inv_std_dev):
    gamma, beta = (_operand(each, [inputs.dtype], "gamma or beta") for each in (gamma, beta))
    if gamma.shape != inputs.shape[1:] or beta.shape != inputs.shape[1:]:
        raise device.status("InvalidArgument", "gamma and beta have one element per channel.")
    x, mean, inv_std_dev = (tf.cast(each, tf.float32) for each in (inputs, mean, inv_std_dev))
    return tf.cast((x - mean[:, None]) * inv_std_dev[:, None], inputs.dtype) * gamma + beta


def popnn_group_norm_training(
    inputs, gamma, beta, data_format, epsilon, num_groups, strided_channel_grouping=True, name=None
):
    tracing.note("popnn_group_norm_training", epsilon=epsilon)
    inputs = _rows(inputs, data_format, num_groups)
    statistics = _statistics(inputs, epsilon)
    outputs = _normalise(inputs, gamma, beta, *statistics)
    return (outputs, *(tf.stop_gradient(tf.cast(each, inputs.dtype)) for each in statistics))


def popnn_group_norm_statistics(inputs, data_format, epsilon, num_groups, strided_channel_grouping=True, name=None):
    inputs = _rows(inputs, data_format, num_groups)
    return tuple(
        _without_gradient(tf.cast(each, inputs.dtype), "norm statistics") for each in _statistics(inputs, epsilon)
    )


def popnn_group_norm_inference(
    inputs, gamma, beta, mean, inv_std_dev, data_format, epsilon, num_groups, strided_channel_grouping=True, name=None
):
    tracing.note("popnn_group_norm_inference", epsilon=epsilon)
    outputs = _normalise(_rows(inputs, data_format, num_groups), gamma, beta, mean, inv_std_dev)
    return _without_gradient(outputs, "the inference form of a norm")
