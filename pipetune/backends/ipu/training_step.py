"""The loss and the optimizer that Keras `fit` runs on the IPU, where the step itself cannot be overridden.

The host has weighted each example by its share of the whole update, and the SDK sums over micro-batches and
replicas under both of its strategies. Nothing here divides by either count.
"""

from __future__ import annotations

from typing import Any, Mapping, Sequence, Tuple

import keras
import tensorflow as tf
from keras.optimizer_v2.optimizer_v2 import OptimizerV2

from pipetune.backends.engine import Job, LossFunction
from pipetune.keras_extensions.tensorflow_ops import TensorFlowOps
from pipetune.model.blocks import Parameter
from pipetune.model.split_table import whole_name
from pipetune.optimization import optimizers

_OPS = TensorFlowOps()

Pairs = Sequence[Tuple[tf.Tensor, tf.Variable]]  # (gradient, weight)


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
    """Returns a name that a mirrored variable shares with the component that an update is handed."""
    return variable.name.partition(":")[0].partition("/")[0]


def _state_variable(value: tf.Tensor) -> tf.Variable:
    return tf.Variable(value, trainable=False, aggregation=tf.VariableAggregation.ONLY_FIRST_REPLICA)


class RecipeOptimizer(OptimizerV2):
    """The shared update rules, with float32 moments. Make it in the strategy's scope.

    An update changes nothing if its gradient overflowed, or if it only pads the last execution.

    The compiler runs an operation on the IPU of its first placed operand, and keeps a moment wherever it is first
    used. So a scalar of the whole model, which is on one IPU, must neither come first nor meet a moment: either would
    draw every weight's update to that IPU.
    """

    def __init__(self, job: Job, variables: Mapping[Parameter, tf.Variable], loss_scale: float, outfeed: Any) -> None:
        super().__init__("recipe", gradient_transformers=[self._work_out_update])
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

    def _variables(self, variable: tf.Variable) -> list[tf.Variable]:
        name = self._parameters[_key(variable)].name
        return [variable, *(group[name] for group in self.moments.values())]

    def _work_out_update(self, pairs: Pairs) -> Pairs:
        """Runs once per update, after the sum over replicas. It leaves the assignments to Keras's calls."""
        sums = {_key(variable): tf.convert_to_tensor(gradient) for gradient, variable in pairs}
        # Without `abs` this cast and the later one would be merged, and every float32 copy kept until the end.
        squares = {key: tf.reduce_sum(tf.square(tf.cast(tf.abs(total), tf.float32))) for key, total in sums.items()}
        norm = tf.sqrt(tf.add_n(list(squares.values()))) / self._loss_scale
        update = tf.cast(self.iterations, tf.int32)
        # A table of the host's learning rates: Keras would hand a schedule its step in float16.
        table = tf.constant(self._rates.encoder, tf.float32)
        learning_rate = tf.gather(table, tf.minimum(update, len(self._rates.encoder) - 1))
        applies = tf.math.is_finite(norm) & (update < self.stop)
        count = tf.cast(self.applied_updates + 1, tf.float32)
        with tf.control_dependencies([count]):
            self.applied_updates.assign_add(tf.cast(applies, tf.int32))
        self._outfeed.enqueue({"learning_rate": learning_rate, "grad_norm": norm})
        gradients = {key: tf.cast(total, tf.float32) for key, total in sums.items()}
        if self.gradient_outfeed is not None:
            self.gradient_outfeed.enqueue({self._parameters[key].name: value for key, value in gradients.items()})

        factor = optimizers.clip_factor(norm, self._options.max_grad_norm, tf.minimum) / self._loss_scale
        clipped = [(gradients[_key(variable)] * factor, variable) for _, variable in pairs]
        self._next_states = self._states_after(clipped, learning_rate, count)
        # The first condition follows from the second. It is there to put the result on the weight's own IPU.
        self._applies = {key: tf.math.is_finite(square) & applies for key, square in squares.items()}
        return clipped

    def _states_after(self, pairs: Pairs, learning_rate: tf.Tensor, count: tf.Tensor) -> dict[str, list[tf.Tensor]]:
        wholes: dict[str, list[tuple[tf.Tensor, tf.Variable]]] = {}
        for gradient, variable in pairs:
            wholes.setdefault(whole_name(self._parameters[_key(variable)]), []).append((gradient, variable))
        after: dict[str, list[tf.Tensor]] = {}
        for pieces in wholes.values():
            gradients, weights = zip(*pieces)
            parameter = self._parameters[_key(weights[0])]
            states = [[tf.cast(tf.convert_to_tensor(v), tf.float32) for v in self._variables(w)] for w in weights]
            weight_learning_rate = learning_rate * self._rates.head_factor if parameter.in_head else learning_rate
            states = optimizers.apply_update_to_pieces(
                _OPS, self._options, states, gradients, weight_learning_rate, count, parameter.decays
            )
            after.update(zip(map(_key, weights), states))
        return after

    def _resource_apply_dense(self, grad: tf.Tensor, var: tf.Variable, apply_state: Any = None) -> tf.Operation:
        applies, state = self._applies[_key(var)], self._next_states[_key(var)]
        # The hardware rounds this cast at random, which is what lets small updates reach float16 weights.
        pairs = [(old, tf.cast(new, old.dtype)) for old, new in zip(self._variables(var), state)]
        return tf.group([old.assign(tf.where(applies, new, old), read_value=False) for old, new in pairs])

    def get_config(self) -> dict[str, Any]:
        return {"name": self._name}
