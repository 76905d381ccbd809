"""The SDK's rules for the data of fit, evaluate and predict, on top of Keras's own handler."""

import tensorflow as tf
from keras.engine import data_adapter

from . import NotModelled, device


def _without_float64(dataset):
    specs = dataset.element_spec
    if all(spec.dtype != tf.float64 for spec in tf.nest.flatten(specs)):
        return dataset

    def narrow(*element):
        flat = [tf.cast(x, tf.float32) if x.dtype == tf.float64 else x for x in tf.nest.flatten(element)]
        return tf.nest.pack_sequence_as(specs, flat)

    return dataset.map(narrow)


class Feed(data_adapter.DataHandler):
    """Counts steps per replica.

    Keras's handler lowers the model's steps_per_execution variable for as long as a short epoch lasts. The SDK
    inherits that too, so a predict inside a callback of such a fit sees the lowered value.
    """

    def __init__(self, model, replicas, x, **arguments):
        self._replicas = replicas
        super().__init__(x, model=model, steps_per_execution=model._steps_per_execution, **arguments)

    def _configure_dataset_and_inferred_steps(self, strategy, x, steps_per_epoch, class_weight, distribute):
        if class_weight:
            raise NotModelled("class_weight.")
        if isinstance(self._adapter, data_adapter.GeneratorDataAdapter):
            raise ValueError("A Python generator has no static shapes; give a tf.data.Dataset.")
        if self._adapter.has_partial_batch():
            raise ValueError("The arrays end in a partial batch, whose shape would differ.")
        self._dataset = _without_float64(self._adapter.get_dataset())
        steps = self._infer_steps(steps_per_epoch, self._dataset)
        if steps is None:
            raise ValueError("The size of the dataset is unknown, so a step count is needed.")
        self._inferred_steps = int(steps // self._replicas)
        self._check_dataset()
        if self._inferred_steps == 0:
            raise ValueError(f"{steps} batches leave none for each of {self._replicas} replicas.")
        if self._inferred_steps % min(self._steps_per_execution_value, self._inferred_steps):
            raise ValueError(
                f"{self._inferred_steps} steps per replica are not a multiple of steps_per_execution, "
                f"{self._steps_per_execution_value}."
            )
        if self._steps_per_execution_value > self._inferred_steps:
            tf.get_logger().warning(
                "steps_per_execution is lowered to %d, the steps per replica.", self._inferred_steps
            )

    def _check_dataset(self):
        # The SDK sets one replica's steps against the whole dataset, so with replicas a shortfall can show only later.
        epochs = 1 if self._adapter.should_recreate_iterator() else self._epochs - self._initial_epoch
        if 0 <= self._dataset.cardinality() < epochs * self._inferred_steps:
            raise ValueError(f"The dataset has fewer than the {epochs * self._inferred_steps} batches needed.")
        for spec in tf.nest.flatten(self.element_spec):
            if not spec.shape.is_fully_defined():
                raise ValueError(f"The dataset's shape {spec.shape} is not static; batch with drop_remainder=True.")
            if spec.shape.num_elements() == 0 or spec.dtype == tf.string:
                raise device.status("InvalidArgument", f"An infeed cannot carry {spec}.")

    @property
    def element_spec(self):
        return self._dataset.element_spec

    @property
    def steps_per_execution(self):
        return self._steps_per_execution_value
