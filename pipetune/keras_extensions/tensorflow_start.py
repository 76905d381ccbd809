"""Imports TensorFlow and Keras with the settings that must precede them, and without their start-up noise."""

from __future__ import annotations

import contextlib
import importlib.util
import logging
import os
import sys
from typing import Any, Iterator

from pipetune.utilities.errors import UserError
from pipetune.utilities.native import collector_paused, native_noise_hidden

log = logging.getLogger(__name__)


@contextlib.contextmanager
def _jax_hidden() -> Iterator[None]:
    """TensorFlow imports JAX if it can, for a converter to TFLite. That takes half a second and 100 MB."""
    modules: dict[str, Any] = sys.modules
    modules.setdefault("jax", None)  # which makes importing it fail
    try:
        yield
    finally:
        if modules["jax"] is None:
            del modules["jax"]


def prepare_environment() -> None:
    if "tensorflow" not in sys.modules:
        os.environ.setdefault("TF_CPP_MIN_LOG_LEVEL", "0" if log.isEnabledFor(logging.DEBUG) else "3")
    if "keras" not in sys.modules:
        os.environ["KERAS_BACKEND"] = "tensorflow"


def _not_installed(subject: str) -> UserError:
    return UserError(
        f"{subject} needs TensorFlow and Keras. Install them with `pip install 'pipetune[keras]'`, or with "
        "`pip install '.[keras]'` in pipetune's source folder."
    )


def check_installed(subject: str) -> None:
    """Raises a `UserError` if TensorFlow or Keras is missing, without importing them. `subject` begins its message."""
    if not all(map(importlib.util.find_spec, ("tensorflow", "keras"))):
        raise _not_installed(subject)


def import_tensorflow(subject: str = "This") -> Any:
    """Returns TensorFlow, with Keras on top of it. `subject` names what needs them, in case they are missing."""
    prepare_environment()
    try:
        with native_noise_hidden(), collector_paused():
            with _jax_hidden():
                import tensorflow as tf  # isort: skip
            import keras
    except ModuleNotFoundError as error:
        if error.name not in ("tensorflow", "keras"):
            raise
        raise _not_installed(subject) from None
    if keras.backend.backend() != "tensorflow":
        raise UserError("Keras was imported with another back end. Set KERAS_BACKEND=tensorflow before importing it.")
    if not log.isEnabledFor(logging.DEBUG):
        tf.get_logger().setLevel(logging.ERROR)
    return tf


def hide_gpus() -> None:
    """TensorFlow would take nearly all of each card's memory. If the program has started it already, it is too late."""
    tf = import_tensorflow()
    with native_noise_hidden(), contextlib.suppress(RuntimeError):
        tf.config.set_visible_devices([], "GPU")
