"""Calls in one process leave nothing behind. benchmarks/repeated_calls.py measures the memory itself."""

import gc
import threading
from collections import Counter

import pytest
import tensorflow as tf

import pipetune


def kept():
    """What a leak would multiply, once the threads that were told to end have ended."""
    for thread in threading.enumerate():
        if thread.name.startswith("pipetune"):
            thread.join(10)
    gc.collect()
    types = map(type, gc.get_objects())  # `isinstance` would fail on a dead weak proxy
    kinds = Counter(each.__name__ for each in types if issubclass(each, (tf.Graph, tf.Variable)))
    engines = sum(type(each).__name__.endswith("Engine") for each in gc.get_objects())
    return kinds, engines, threading.active_count()


@pytest.mark.slow
@pytest.mark.parametrize("layout", [{}, {"fused_kernels": False}, {"xla": True}], ids=["fused", "NumPy", "xla"])
def test_training_and_predicting_again_keeps_no_more(options, layout):
    def train_and_predict():
        pipetune.predict(pipetune.train(options(**layout))["run_dir"], text=["red train"], **layout)

    train_and_predict()
    before = kept()
    train_and_predict()
    assert kept() == before
