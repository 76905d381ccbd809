"""The options of `serve`."""

# As in training.py, pydantic evaluates the annotations on Python 3.8 too.
# ruff: noqa: UP045

from __future__ import annotations

from typing import Optional

from pydantic import NonNegativeInt, PositiveFloat, PositiveInt

from pipetune.options.fields import Layout, Output
from pipetune.options.inference import LoadOptions

API_KEY_VARIABLE = "PIPETUNE_API_KEY"


class ServeOptions(LoadOptions):
    """As for `load`, with the address to listen on and the server's limits."""

    host: str = Output("127.0.0.1", "The address to listen on. 0.0.0.0 lets other machines in.", group="Server")
    port: NonNegativeInt = Output(8080, "The port to listen on. 0 takes any free one.", le=65535)
    api_key: Optional[str] = Output(
        None, f"The bearer token that every route but /health requires. Unset: {API_KEY_VARIABLE}, or none."
    )
    allow_unauthenticated: bool = Output(False, "Listen beyond loopback without an API key.")
    max_body_bytes: PositiveInt = Output(2_000_000, "A larger request gets a 413.")
    max_inputs: PositiveInt = Output(256, "A request with more texts or pairs gets a 422.")
    max_concurrent_requests: PositiveInt = Output(256, "While so many are in progress, another gets a 429.")
    upload_timeout: PositiveFloat = Output(
        10, "A request that takes more seconds to arrive gets a 408. A reply left unread so long is dropped.", le=86400
    )
    max_batch_tokens: Optional[PositiveInt] = Layout(
        None, "Tokens that are computed together. Unset: one micro-batch for each core or device."
    )
