"""What users' Keras callbacks get as `self.model`."""

from __future__ import annotations

from typing import Any, Callable, Mapping, Sequence

import numpy as np

from pipetune.keras_extensions.tensorflow_start import hide_gpus
from pipetune.model.blocks import Block
from pipetune.model.weights import Tensors


class KerasView:
    """`stop_training`, `get_weights` and `set_weights` need no TensorFlow.

    Any other attribute is that of a real Keras model on the CPU, which is built on first use. From then on the engine
    copies its weights there before callbacks run, and takes them back afterwards.
    """

    def __init__(
        self,
        blocks: Sequence[Block],
        input_names: Sequence[str],
        read: Callable[[], Tensors],
        write: Callable[[Tensors], None],
    ) -> None:
        self.stop_training = False
        self._blocks = blocks
        self._input_names = input_names
        self._read = read
        self._write = write
        self._model: Any = None
        self._variables: Mapping[str, Any] = {}
        # Keras lists each layer's frozen weights after its other ones.
        in_order = (sorted(block.parameters.values(), key=lambda p: not p.trainable) for block in blocks)
        self._shapes = {parameter.name: parameter.shape for parameters in in_order for parameter in parameters}

    def get_weights(self) -> list[np.ndarray]:
        self.write_back()
        by_name = dict(self._read())
        return [np.array(by_name[name]) for name in self._shapes]

    def set_weights(self, weights: Sequence[np.ndarray]) -> None:
        if [np.shape(value) for value in weights] != list(self._shapes.values()):
            raise ValueError("set_weights needs arrays of the shapes that get_weights gives, in the same order")
        self._write(zip(self._shapes, weights))
        self.refresh()

    def refresh(self) -> None:
        for name, value in self._read() if self._variables else ():
            self._variables[name].assign(value)

    def write_back(self) -> None:
        self._write((name, variable.numpy()) for name, variable in self._variables.items())

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_"):
            raise AttributeError(name)
        if self._model is None:
            hide_gpus()
            from pipetune.keras_extensions.functional import build_model
            from pipetune.keras_extensions.tensorflow_ops import TensorFlowOps

            shapes = dict.fromkeys(self._input_names, (None, None))
            self._model, self._variables = build_model(self._blocks, TensorFlowOps(), "float32", shapes, {})
            self.refresh()
        return getattr(self._model, name)
