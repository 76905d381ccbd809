"""Makes the start of a large native library, such as JAX or TensorFlow, quiet and quick."""

from __future__ import annotations

import contextlib
import gc
import logging
import os
import sys
import tempfile
from typing import Iterator

log = logging.getLogger(__name__)

STANDARD_OUTPUT = 1
STANDARD_ERROR = 2


@contextlib.contextmanager
def native_noise_hidden(*, show_on_failure: bool = True, descriptor: int = STANDARD_ERROR) -> Iterator[None]:
    """Hides the C++ messages that ignore every log level. They are shown only if the block fails."""
    if log.isEnabledFor(logging.DEBUG):
        yield
        return
    stream = sys.stderr if descriptor == STANDARD_ERROR else sys.stdout
    stream.flush()
    terminal = os.dup(descriptor)
    with tempfile.TemporaryFile() as noise:
        os.dup2(noise.fileno(), descriptor)
        try:
            yield
        except Exception:
            noise.seek(0)
            os.write(terminal, noise.read() if show_on_failure else b"")
            raise
        finally:
            stream.flush()
            os.dup2(terminal, descriptor)
            os.close(terminal)


@contextlib.contextmanager
def collector_paused() -> Iterator[None]:
    """An import makes a million objects and no garbage, and Python's collector would look through them many times."""
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_enabled:
            gc.enable()
