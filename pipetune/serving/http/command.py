"""`pipetune serve` and `pipetune.serve`. Importing this needs none of the extra's packages."""

from __future__ import annotations

import contextlib
import gc
import logging
import signal
import sys
import threading
import time
from importlib.util import find_spec
from typing import Any, Iterator

from pipetune.options.serving import API_KEY_VARIABLE, ServeOptions
from pipetune.utilities import terminal
from pipetune.utilities.errors import TrainingError, UserError

log = logging.getLogger(__name__)

_EXTRA_MODULES = ("starlette", "uvicorn", "httptools", "prometheus_client")
_POLL_SECONDS = 0.1


@contextlib.contextmanager
def _stop_signals() -> Iterator[list[int]]:
    """Gives a list that collects SIGTERM and Ctrl-C. A Ctrl-C after either raises `KeyboardInterrupt`."""
    received: list[int] = []

    def handle(number: int, frame: Any) -> None:
        if received and number == signal.SIGINT:
            raise KeyboardInterrupt
        received.append(number)

    with contextlib.ExitStack() as stack:
        if threading.current_thread() is threading.main_thread():  # only that one may handle signals
            for number in (signal.SIGINT, signal.SIGTERM):
                stack.callback(signal.signal, number, signal.signal(number, handle) or signal.SIG_DFL)
        yield received


def serve_command(options: ServeOptions) -> None:
    """Serves until SIGTERM or Ctrl-C, and then finishes the requests in flight."""
    missing = [name for name in _EXTRA_MODULES if find_spec(name) is None]
    if missing:
        raise UserError(f"Serving needs {', '.join(missing)}. Install it with: pip install 'pipetune[serve]'")

    from pipetune.serving.http.server import running

    # The handlers begin once the model has loaded, so that a signal can interrupt that, and outlast the server.
    with terminal.logging_to(sys.stdout, options.logging), contextlib.ExitStack() as stack, running(options) as server:
        signals = stack.enter_context(_stop_signals())
        gc.freeze()  # or each full collection would stall all callers, to look through the libraries' objects
        stack.callback(gc.unfreeze)
        with_key = f", once you have set {API_KEY_VARIABLE} to the key" if options.api_key else ""
        log.info("Serving at %s. Ctrl-C stops it. Try this%s:\n  %s", server.url, with_key, server.curl_line)
        while not signals:
            if not server.thread.is_alive():
                raise TrainingError("The HTTP server has stopped. Its own error is above.")
            time.sleep(_POLL_SECONDS)
        log.info("Finishing the requests in flight. Press Ctrl-C to quit at once.")
