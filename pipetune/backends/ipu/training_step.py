"""The loss and the optimizer that Keras `fit` runs on the IPU, where the step itself cannot be overridden.

The host has weighted each example by its share of the whole update, and the SDK sums over micro-batches and
replicas under both of its strategies. Nothing here divides by either count.
"""

from __future__ import annotations

from typing import Any, Mapping, Sequence

import keras
import tensorflow as tf
from keras.optimizer_v2.optimizer_v2 import OptimizerV2

from pipetune.backends.engine import Job, LossFunction
from pipetune.keras_extensions import optimizers
from pipetune.keras_extensions.tensorflow_ops import TensorFlowOps
from pipetune.model.blocks import Parameter

_OPS = TensorFlowOps()


class JoinedOutputs:
    """Keras would give each output a loss of its own, so a head's several outputs travel as one tensor [rows, all]."""

    def __init__(self, model: keras.Model, names: Sequence[str]) -> None:
        self._shapes = {name: output.shape[1:] for name, output in zip(names, model.outputs)}
        self.model = model
        if len(names) > 1:
            joined = keras.layers.Concatenate()([keras.layers.Flatten()(output) for output in model.outputs])
            self.model = keras.Model(model.input, joined)

    def split(self, joined: tf.Tensor) -> dict[str, tf.Tensor]:
        if len(self._shapes) == 1:
            return dict.fromkeys(self._shapes, joined)
        parts = tf.split(joined, [shape.num_elements() for shape in self._shapes.values()], axis=1)
        return {name: tf.reshape(part, [-1, *shape]) for (name, shape), part in zip(self._shapes.items(), parts)}


class OutfeedLoss(keras.losses.Loss):
    """Keras's metrics count filler and come from one replica, so the figures leave through a queue of ours."""

    def __init__(self, loss: LossFunction, outputs: JoinedOutputs, scale: float, outfeed: Any) -> None:
        super().__init__(reduction="sum", name="loss")  # the default would divide by slots and replicas
        self._loss, self._outputs, self._scale, self._outfeed = loss, outputs, scale, outfeed

    def __call__(self, y_true: tf.Tensor, y_pred: tf.Tensor, sample_weight: tf.Tensor | None = None) -> tf.Tensor:
        sums = dict(self._loss(_OPS, self._outputs.split(y_pred), y_true, sample_weight))
        self._outfeed.enqueue(sums)
        return sums["loss"] * self._scale


def _key(variable: tf.Variable) -> str:
    """The same for a mirrored variable and for the component of it that an update is handed."""
    return variable.name.partition(":")[0].partition("/")[0]


def _state_variable(value: tf.Tensor) -> tf.Variable:
    return tf.Variable(value, trainable=False, aggregation=tf.VariableAggregation.ONLY_FIRST_REPLICA)


class RecipeOptimizer(OptimizerV2):
    """The shared update rules, with float32 moments. Make it in the strategy's scope.

    An update changes nothing if its gradient overflowed, or if it only pads the last execution.
    """

    def __init__(self, job: Job, variables: Mapping[Parameter, tf.Variable], loss_scale: float, outfeed: Any) -> None:
        super().__init__("recipe", gradient_transformers=[self._unscale_and_clip])
        assert job.rates is not None
        self._options, self._rates = job.options.optimizer_opts, job.rates
        self._loss_scale, self._outfeed = loss_scale, outfeed
        self._parameters = {_key(variable): parameter for parameter, variable in variables.items()}
        self.moments = {
            group: {parameter.name: _state_variable(tf.zeros(parameter.shape)) for parameter in variables}
            for group in self._options.moment_names
        }
        self.applied_updates = _state_variable(tf.constant(0))
        self.stop = _state_variable(tf.constant(0))  # a variable, so that stopping early needs no new executable
        self.gradient_outfeed: Any = None  # if set when the update is traced, the gradients leave through it

    def _unscale_and_clip(self, pairs: Sequence[tuple[tf.Tensor, tf.Variable]]) -> list[tuple[tf.Tensor, tf.Variable]]:
        """Runs once per update, after the sum over replicas."""
        gradients = [tf.cast(tf.convert_to_tensor(gradient), tf.float32) for gradient, _ in pairs]
        norm = tf.sqrt(tf.add_n([tf.reduce_sum(tf.square(gradient)) for gradient in gradients])) / self._loss_scale
        update = tf.cast(self.iterations, tf.int32)
        # A table of the host's own rates: Keras would hand a schedule its step in float16.
        table = tf.constant(self._rates.encoder, tf.float32)
        self._rate = tf.gather(table, tf.minimum(update, len(self._rates.encoder) - 1))
        self._applies = tf.math.is_finite(norm) & (update < self.stop)
        self._count = tf.cast(self.applied_updates + 1, tf.float32)
        with tf.control_dependencies([self._count]):
            self.applied_updates.assign_add(tf.cast(self._applies, tf.int32))
        self._outfeed.enqueue({"learning_rate": self._rate, "grad_norm": norm})
        if self.gradient_outfeed is not None:
            names = [self._parameters[_key(variable)].name for _, variable in pairs]
            self.gradient_outfeed.enqueue(dict(zip(names, gradients)))
        factor = optimizers.clip_factor(norm, self._options.max_grad_norm, tf.minimum) / self._loss_scale
        return [(gradient * factor, variable) for gradient, (_, variable) in zip(gradients, pairs)]

    def _resource_apply_dense(self, grad: tf.Tensor, var: tf.Variable, apply_state: Any = None) -> tf.Operation:
        parameter = self._parameters[_key(var)]
        variables = [var, *(group[parameter.name] for group in self.moments.values())]
        state = [tf.cast(tf.convert_to_tensor(variable), tf.float32) for variable in variables]
        rate = self._rate * self._rates.head_factor if parameter.in_head else self._rate
        state = optimizers.apply_update(_OPS, self._options, state, grad, rate, self._count, parameter.decays)
        # The hardware rounds this cast at random, which is what lets small updates reach float16 weights.
        pairs = [(old, tf.cast(new, old.dtype)) for old, new in zip(variables, state)]
        return tf.group([old.assign(tf.where(self._applies, new, old), read_value=False) for old, new in pairs])

    def get_config(self) -> dict[str, Any]:
        return {"name": self._name}
