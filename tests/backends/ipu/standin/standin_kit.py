"""Tiny models and data for the stand-in's own tests."""

import json
import os
import subprocess
import sys

import keras
import numpy as np
import pytest
import tensorflow as tf
from poplar_standin import flags
from tensorflow.python import ipu

ROWS, WIDTH = 2, 3
RATE = 0.1


@pytest.fixture(autouse=True)
def log(monkeypatch, tmp_path):
    """An unconfigured system for each test. Called with the name of an event, it gives those logged so far."""
    path = tmp_path / "events.jsonl"
    path.touch()
    monkeypatch.setenv("POPLAR_STANDIN_LOG", str(path))
    set_flags(monkeypatch, "")
    ipu.config.reset_ipu_configuration()
    return lambda event: [line for line in map(json.loads, path.read_text().splitlines()) if line["event"] == event]


def set_flags(monkeypatch, text):
    """As if the process had started with these flags."""
    monkeypatch.setenv("TF_POPLAR_FLAGS", text)
    monkeypatch.setattr(flags, "_text", text)


def configure(ipus=1, **attributes):
    """Double underscores in a keyword stand for dots."""
    config = ipu.config.IPUConfig()
    config.auto_select_ipus = ipus
    for name, value in attributes.items():
        *categories, last = name.split("__")
        owner = config
        for category in categories:
            owner = getattr(owner, category)
        setattr(owner, last, value)
    config.configure_ipu_system()
    return ipu.ipu_strategy.IPUStrategy()


def offline(connection, ipus=1, **attributes):
    kind = ipu.config.DeviceConnectionType[connection]
    return configure(ipus, device_connection__type=kind, device_connection__version="ipu2", **attributes)


def dense(seed):
    return keras.layers.Dense(WIDTH, "tanh", kernel_initializer=tf.keras.initializers.GlorotUniform(seed))


def chain(layers, model_class=keras.Model):
    x = inputs = keras.Input(batch_shape=[ROWS, WIDTH])
    for layer in layers:
        x = layer(x)
    return model_class(inputs, x)


def assign(model, stages):
    assignments = model.get_pipeline_stage_assignment()
    for assignment, stage in zip(assignments, stages):
        assignment.pipeline_stage = stage
    model.set_pipeline_stage_assignment(assignments)


def build(strategy, stages=None, steps=1, layers=None, optimizer=None, loss="mse", model_class=keras.Model, **options):
    """A compiled chain with one layer per entry of `stages`. `layers` and `optimizer` are made inside the scope."""
    with strategy.scope():
        model = chain(layers() if layers else [dense(i + 1) for i in range(len(stages or "ab"))], model_class)
        if stages:
            assign(model, stages)
            model.set_pipelining_options(**options)
        elif options:
            model.set_gradient_accumulation_options(**options)
        model.compile(optimizer() if optimizer else tf.keras.optimizers.SGD(RATE), loss, steps_per_execution=steps)
    return model


def depth(count):
    return {"gradient_accumulation_steps_per_replica": count}


def arrays(batches):
    return tuple(np.random.default_rng(0).normal(size=(2, batches, ROWS, WIDTH)).astype("float32"))


def data(batches):
    return tf.data.Dataset.from_tensor_slices(arrays(batches))


def fit(model, batches, **arguments):
    return model.fit(data(batches), verbose=0, **arguments)


def plain_weights(batches, per_update, factor, layers=2):
    """SGD in plain TensorFlow on `factor` times the sum of each `per_update` consecutive batches' losses."""
    model = chain([dense(i + 1) for i in range(layers)])
    for group in data(batches).batch(per_update):
        with tf.GradientTape() as tape:
            loss = factor * sum(tf.reduce_mean((model(x) - y) ** 2) for x, y in zip(*group))
        for variable, gradient in zip(model.weights, tape.gradient(loss, model.weights)):
            variable.assign_sub(RATE * gradient)
    return model.get_weights()


def assert_weights(actual, expected):
    assert len(actual) == len(expected)
    for mine, theirs in zip(actual, expected):
        np.testing.assert_allclose(mine, theirs, atol=1e-5)


def run(strategy, function, *args):
    return strategy.run(tf.function(function), args)


def python(code, **environment):
    """Start a fresh interpreter that sees the stand-in."""
    environment = {**os.environ, "PYTHONPATH": os.path.dirname(os.path.abspath(__file__)), **environment}
    return subprocess.Popen([sys.executable, "-c", code], env=environment, stdout=subprocess.PIPE, text=True)


def output_of(process):
    text = process.communicate(timeout=180)[0]
    assert process.returncode == 0
    return json.loads(text)
