"""What users' callbacks get as `self.model` from an engine that runs no Keras model."""

from __future__ import annotations

import contextlib
import sys
from typing import Any, Callable, Iterator, Mapping, Sequence

import numpy as np

from pipetune.keras_extensions.tensorflow_start import hide_gpus, import_tensorflow
from pipetune.model.blocks import Block
from pipetune.model.weights import Tensors


class KerasView:
    """Stands in for a Keras model. `stop_training`, `get_weights` and `set_weights` need no TensorFlow.

    Any other attribute is that of a real Keras model on the CPU, which is built on first use. From then on
    `synchronised` copies the engine's weights there before callbacks run, and takes them back afterwards.
    """

    # Defined on the class, so that `__getattr__` never looks for them in the Keras model.
    _keras_model: Any = None
    _keras_variables: Mapping[str, Any] = {}

    def __init__(
        self,
        blocks: Sequence[Block],
        input_names: Sequence[str],
        read: Callable[[], Tensors],
        write: Callable[[Tensors], None],
    ) -> None:
        """`read` returns all of the engine's weights, and `write` sets some of them."""
        self.stop_training = False
        self.optimizer = None  # TensorBoard and other callbacks look for a learning rate there
        self._blocks = blocks
        self._input_names = input_names
        self._read = read
        self._write = write
        # Keras lists each layer's frozen weights after its other ones.
        in_order = (sorted(block.parameters.values(), key=lambda p: not p.trainable) for block in blocks)
        self._shapes = {parameter.name: parameter.shape for parameters in in_order for parameter in parameters}

    def get_weights(self) -> list[np.ndarray]:
        """Returns copies of the weights, in Keras's order."""
        if self._keras_model is not None:
            return self._keras_model.get_weights()
        by_name = dict(self._read())
        return [np.array(by_name[name]) for name in self._shapes]

    def set_weights(self, weights: Sequence[np.ndarray]) -> None:
        """Sets the weights from a list such as `get_weights` returns."""
        if [np.shape(value) for value in weights] != list(self._shapes.values()):
            raise ValueError("set_weights needs arrays of the shapes that get_weights gives, in the same order")
        self._write((name, np.array(value, np.float32)) for name, value in zip(self._shapes, weights))
        self.refresh()

    def refresh(self) -> None:
        """Copies the engine's weights to the Keras model, if there is one."""
        for name, value in self._read() if self._keras_variables else ():
            self._keras_variables[name].assign(np.array(value))  # TensorFlow may adopt an array without copying it

    def write_back(self) -> None:
        """Copies the weights of the Keras model, if there is one, to the engine."""
        if self._keras_variables:
            self._write((name, variable.numpy()) for name, variable in self._keras_variables.items())

    @contextlib.contextmanager
    def synchronised(self) -> Iterator[None]:
        """Lets the block see the engine's present weights, and change them."""
        self.refresh()
        yield
        self.write_back()

    def state_sync(self) -> None:
        """Does nothing. Keras 3 looks for this at every `callback.model`, which would otherwise build the model."""

    def detach(self) -> None:
        """Keeps the present weights and lets go of the engine, since callbacks often outlive their run."""
        self.refresh()
        kept = {} if self._keras_variables else {name: np.array(value) for name, value in self._read()}
        self._read = kept.items
        self._write = kept.update

    def _built(self, use: str) -> Any:
        """Returns the Keras model. `use` is what a callback wrote, for the message if Keras is missing."""
        if self._keras_model is None:
            import_tensorflow(f"A callback uses `{use}`, which")
            hide_gpus()
            from pipetune.keras_extensions.functional import build_model
            from pipetune.keras_extensions.tensorflow_ops import TensorFlowOps

            shapes = dict.fromkeys(self._input_names, (None, None))
            self._keras_model, self._keras_variables = build_model(self._blocks, TensorFlowOps(), "float32", shapes)
            self.refresh()
        return self._keras_model

    def __getattr__(self, name: str) -> Any:
        is_probe = name.startswith("__") or (name.startswith("_") and self._keras_model is None)
        if is_probe:  # such as those of `copy` and of a notebook, which should build nothing
            raise AttributeError(name)
        return getattr(self._built(f"model.{name}"), name)

    def __call__(self, *arguments: Any, **keywords: Any) -> Any:
        return self._built("model(...)")(*arguments, **keywords)

    # With these two, Keras's functions that take a model, such as `keras.saving.save_weights`, accept the view.

    def __dir__(self) -> list[str]:
        return dir(self._keras_model) if self._keras_model is not None else list(object.__dir__(self))

    @property  # type: ignore[misc]
    def __class__(self) -> type:
        if self._keras_model is not None:
            return type(self._keras_model)
        return getattr(sys.modules.get("keras"), "Model", KerasView)
