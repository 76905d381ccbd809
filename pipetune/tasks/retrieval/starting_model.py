"""Runs with the weights that training started from, so that a run can say whether it has helped."""

from __future__ import annotations

import contextlib
from typing import Iterator

import numpy as np

from pipetune.backends.engine import WEIGHTS, Engine
from pipetune.model.weights import InitialWeights

UNTRAINED = "The untrained model"  # its name among the baselines


@contextlib.contextmanager
def with_starting_weights(engine: Engine, start: InitialWeights) -> Iterator[None]:
    """Puts the trained weights back afterwards. Doing this at a run's end needs nothing stored for a resume."""
    trained = [(name, np.array(value)) for name, value in engine.tensors(WEIGHTS)]
    engine.assign(WEIGHTS, start)
    try:
        yield
    finally:
        engine.assign(WEIGHTS, trained)
