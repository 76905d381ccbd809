"""Closes connections whose request never arrives, for which uvicorn has no timeout."""

from __future__ import annotations

import asyncio
from typing import Any

from uvicorn.protocols.http.httptools_impl import HttpToolsProtocol

_GRACE_SECONDS = 1  # for the application's 408 to come first


class TimedProtocol(HttpToolsProtocol):
    """Gives a new connection, and then each request's head and body, `upload_timeout` seconds to arrive."""

    def __init__(self, *arguments: Any, upload_timeout: float, **keywords: Any) -> None:
        super().__init__(*arguments, **keywords)
        self._allowed_seconds = upload_timeout + _GRACE_SECONDS
        self._upload_timer: asyncio.TimerHandle | None = None

    def _stop_timer(self) -> None:
        if self._upload_timer:
            self._upload_timer.cancel()

    def _restart_timer(self) -> None:
        self._stop_timer()
        self._upload_timer = self.loop.call_later(self._allowed_seconds, self.transport.close)

    def connection_made(self, transport: Any) -> None:
        super().connection_made(transport)
        self._restart_timer()

    def on_message_begin(self) -> None:
        self._restart_timer()
        super().on_message_begin()

    def on_headers_complete(self) -> None:
        self._restart_timer()
        super().on_headers_complete()

    def on_message_complete(self) -> None:
        self._stop_timer()
        super().on_message_complete()

    def connection_lost(self, exc: Exception | None) -> None:
        self._stop_timer()
        super().connection_lost(exc)
