"""The layers of ipu_tensorflow_addons."""

import keras
import tensorflow as tf

from . import NotModelled, ops


def _refuse(layer, **arguments):
    for name, value in arguments.items():
        if value:
            raise NotImplementedError(f"The IPU's {type(layer).__name__} takes no {name}.")


class Dropout(keras.layers.Layer):
    def __init__(self, rate, noise_shape=None, seed=None, **kwargs):
        kwargs.pop("ref", None)
        super().__init__(**kwargs)
        self.rate, self.noise_shape, self.seed = rate, noise_shape, seed

    def call(self, inputs, training=None):
        return ops.dropout(inputs, self.rate, self.noise_shape, self.seed) if training else tf.identity(inputs)


class RecomputationCheckpoint(keras.layers.Layer):
    def call(self, inputs, **kwargs):
        return ops.recomputation_checkpoint(inputs)


class Embedding(keras.layers.Layer):
    def __init__(
        self,
        input_dim,
        output_dim,
        embeddings_initializer="uniform",
        embeddings_regularizer=None,
        activity_regularizer=None,
        embeddings_constraint=None,
        mask_zero=False,
        input_length=None,
        serialization_factor=1,
        **kwargs,
    ):
        super().__init__(**{**kwargs, "autocast": False})
        _refuse(self, regularizer=embeddings_regularizer or activity_regularizer, constraint=embeddings_constraint)
        _refuse(self, mask_zero=mask_zero, input_length=input_length)
        self.input_dim, self.output_dim = input_dim, output_dim
        self.embeddings_initializer = embeddings_initializer
        self.serialization_factor = serialization_factor

    def build(self, input_shape):
        if len(input_shape) != 2:
            raise ValueError(f"The IPU's Embedding takes ids of rank 2, not of shape {input_shape}.")
        shape = (self.input_dim, self.output_dim)
        self.embeddings = self.add_weight("embeddings", shape, initializer=self.embeddings_initializer)

    def call(self, inputs, inputs_are_sorted=False, training=None):
        return ops.embedding_lookup(self.embeddings, inputs, self.serialization_factor, inputs_are_sorted)


class LayerNormalization(keras.layers.Layer):
    def __init__(
        self,
        axis=-1,
        epsilon=1e-3,
        center=True,
        scale=True,
        beta_initializer="zeros",
        gamma_initializer="ones",
        beta_regularizer=None,
        gamma_regularizer=None,
        beta_constraint=None,
        gamma_constraint=None,
        trainable=True,
        **kwargs,
    ):
        super().__init__(trainable=trainable, **kwargs)
        _refuse(self, regularizer=beta_regularizer or gamma_regularizer, constraint=beta_constraint or gamma_constraint)
        if axis != -1 or not (center and scale):
            raise NotModelled("LayerNormalization other than over the last axis, with gamma and beta.")
        self.epsilon = epsilon
        self.beta_initializer, self.gamma_initializer = beta_initializer, gamma_initializer

    def build(self, input_shape):
        self.gamma = self.add_weight("gamma", input_shape[-1:], initializer=self.gamma_initializer)
        self.beta = self.add_weight("beta", input_shape[-1:], initializer=self.beta_initializer)

    def call(self, inputs, training=None):
        if not inputs.shape.is_fully_defined():
            raise ValueError(f"The IPU's LayerNormalization needs a static shape, batch included, not {inputs.shape}.")
        rows = tf.reshape(inputs, [-1, inputs.shape[-1]])
        form = {"data_format": "NCHW", "epsilon": self.epsilon, "num_groups": 1}
        if training:
            outputs = ops.popnn_group_norm_training(rows, self.gamma, self.beta, **form)[0]
        else:
            statistics = ops.popnn_group_norm_statistics(rows, **form)
            outputs = ops.popnn_group_norm_inference(rows, self.gamma, self.beta, *statistics, **form)
        return tf.reshape(outputs, inputs.shape)
