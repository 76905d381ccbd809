"""The loss and the optimizer that Keras `fit` runs on the IPU, where the step itself cannot be overridden.

The host has weighted each example by its share of the whole update, and the SDK sums over micro-batches and
replicas under both of its strategies. Nothing here divides by either count.
"""

from __future__ import annotations

from typing import Any, Callable, Mapping, Sequence

import keras
import tensorflow as tf
from keras.optimizer_v2.optimizer_v2 import OptimizerV2

from pipetune.keras_extensions import optimizers
from pipetune.keras_extensions.schedules import LearningRates
from pipetune.model.blueprint import Parameter
from pipetune.options.training import OptimizerOptions


class OutfeedLoss(keras.losses.Loss):
    """Keras's metrics count filler and come from one replica, so the figures leave through a queue of ours."""

    def __init__(self, objective: Callable[..., Mapping[str, tf.Tensor]], scale: float, outfeed: Any) -> None:
        super().__init__(reduction="sum", name="loss")  # the default would divide by slots and replicas
        self._objective, self._scale, self._outfeed = objective, scale, outfeed

    def __call__(self, y_true: tf.Tensor, y_pred: tf.Tensor, sample_weight: tf.Tensor | None = None) -> tf.Tensor:
        statistics = dict(self._objective(y_true, y_pred, sample_weight))
        self._outfeed.enqueue(statistics)
        return statistics["loss"] * self._scale


def _key(variable: tf.Variable) -> str:
    """The same for a mirrored variable and for the component of it that an update is handed."""
    return variable.name.partition(":")[0].partition("/")[0]


def _state_variable(value: tf.Tensor) -> tf.Variable:
    return tf.Variable(value, trainable=False, aggregation=tf.VariableAggregation.ONLY_FIRST_REPLICA)


class RecipeOptimizer(OptimizerV2):
    """The host's update rules, with float32 moments. Make it in the strategy's scope.

    An update changes nothing if its gradient overflowed, or if it only pads the last execution.
    """

    def __init__(
        self,
        options: OptimizerOptions,
        rates: LearningRates,
        parameters: Sequence[Parameter],
        weights: Mapping[str, tf.Variable],
        *,
        loss_scale: float,
        outfeed: Any,
    ) -> None:
        super().__init__("recipe", gradient_transformers=[self._unscale_and_clip])
        trained = [parameter for parameter in parameters if parameter.trainable]
        self._options, self._rates, self._loss_scale, self._outfeed = options, rates, loss_scale, outfeed
        self._parameters = {_key(weights[parameter.name]): parameter for parameter in trained}
        self.moments = {
            group: {parameter.name: _state_variable(tf.zeros(parameter.shape)) for parameter in trained}
            for group in options.moment_names
        }
        self.applied_updates = _state_variable(tf.constant(0))
        self.stop = _state_variable(tf.constant(0))  # a variable, so that stopping early needs no new executable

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
        factor = optimizers.clip_factor(norm, self._options.max_grad_norm) / self._loss_scale
        return [(gradient * factor, variable) for gradient, (_, variable) in zip(gradients, pairs)]

    def _resource_apply_dense(self, grad: tf.Tensor, var: tf.Variable, apply_state: Any = None) -> tf.Operation:
        parameter = self._parameters[_key(var)]
        moments = [group[parameter.name] for group in self.moments.values()]
        weight, new_moments = optimizers.updated(
            self._options,
            tf.cast(var, tf.float32),
            grad,
            [tf.convert_to_tensor(moment) for moment in moments],
            rate=self._rate * self._rates.head_factor if parameter.in_head else self._rate,
            count=self._count,
            decays=parameter.decays,
        )
        # The hardware rounds this cast at random, which is what lets small updates reach float16 weights.
        pairs = zip([var, *moments], [tf.cast(weight, var.dtype), *new_moments])
        return tf.group([old.assign(tf.where(self._applies, new, old), read_value=False) for old, new in pairs])

    def get_config(self) -> dict[str, Any]:
        return {"name": self._name}
