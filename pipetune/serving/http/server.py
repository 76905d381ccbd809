"""Starts the model and uvicorn, and stops them in order."""

from __future__ import annotations

import contextlib
import json
import logging
import os
import shlex
import socket
import threading
import time
from functools import partial
from typing import Any, Iterator, NamedTuple

import uvicorn

from pipetune.options.serving import API_KEY_VARIABLE, ServeOptions
from pipetune.serving.http import address
from pipetune.serving.http.app import App, model_routes
from pipetune.serving.http.connections import NeverUpgradingProtocol
from pipetune.serving.http.service import Service
from pipetune.serving.model import Model
from pipetune.utilities.errors import TrainingError

log = logging.getLogger(__name__)

_KEEP_ALIVE_SECONDS = 75  # beyond the 60 of common load balancers, which must be the ones to close
_POLL_SECONDS = 0.01
_PARALLELISM_VARIABLE = "TOKENIZERS_PARALLELISM"


class Running(NamedTuple):
    """A server that is taking requests."""

    url: str
    curl_line: str  # a request that works for its model
    thread: threading.Thread


def _curl_line(service: Service, url: str, *, has_key: bool) -> str:
    route = model_routes(service)[0]
    key = f' -H "Authorization: Bearer ${API_KEY_VARIABLE}"' if has_key else ""
    body = shlex.quote(json.dumps(route.example))
    return f"curl {shlex.quote(url + route.path)}{key} -H 'Content-Type: application/json' -d {body}"


@contextlib.contextmanager
def _tokenizing_without_the_gil(model: Model) -> Iterator[None]:
    """Under --threads the tokenizer avoids its pool by a call that holds the GIL, and so would stall every caller."""
    tokenizer = model.pretrained.tokenizer
    if tokenizer.uses_all_cores:
        yield
        return
    earlier = os.environ.get(_PARALLELISM_VARIABLE)
    os.environ[_PARALLELISM_VARIABLE] = "false"
    tokenizer.uses_all_cores = True
    try:
        yield
    finally:  # a notebook goes on after the server has stopped
        os.environ.pop(_PARALLELISM_VARIABLE, None)
        if earlier is not None:
            os.environ[_PARALLELISM_VARIABLE] = earlier


@contextlib.contextmanager
def _uvicorn_thread(app: App, listener: socket.socket, options: ServeOptions) -> Iterator[threading.Thread]:
    """On a thread of its own, uvicorn leaves the signals to us, and works beside a notebook's event loop."""
    protocol: Any = partial(NeverUpgradingProtocol, upload_timeout=options.upload_timeout)
    config = uvicorn.Config(
        app,
        http=protocol,
        ws="none",
        lifespan="off",
        log_config=None,
        log_level="error",
        access_log=False,  # a path or a query string may hold a text
        proxy_headers=False,
        server_header=False,
        timeout_keep_alive=_KEEP_ALIVE_SECONDS,
    )
    server = uvicorn.Server(config)
    thread = threading.Thread(target=server.run, args=([listener],), name="pipetune-http", daemon=True)
    thread.start()
    try:
        while not server.started:
            if not thread.is_alive():
                raise TrainingError("The HTTP server did not start. Its own error is above.")
            time.sleep(_POLL_SECONDS)
        yield thread
    finally:
        server.should_exit = True
        try:
            while thread.is_alive():  # Ctrl-C during a `join` would mark the thread as ended
                time.sleep(_POLL_SECONDS)
        except KeyboardInterrupt:
            server.force_exit = True
            thread.join()
            raise


@contextlib.contextmanager
def running(options: ServeOptions) -> Iterator[Running]:
    """Serves the model in the background. At the end it finishes the requests in flight, and releases everything."""
    api_key = address.api_key_of(options)
    with contextlib.ExitStack() as stack:
        listener = stack.enter_context(address.listen(address.permitted_address(options)))
        url = address.url_of(*listener.getsockname()[:2])
        model = Model(options)
        stack.enter_context(_tokenizing_without_the_gil(model))
        engine = stack.enter_context(contextlib.closing(model.start()))
        service = stack.enter_context(contextlib.closing(Service(model, options, engine)))
        if service.embedder and service.embedder.needs_kind:
            log.warning('This model has prefixes. Callers should send "prompt_name": "query" or "document"')
        thread = stack.enter_context(_uvicorn_thread(App(service, api_key), listener, options))
        yield Running(url, _curl_line(service, url, has_key=api_key is not None), thread)
