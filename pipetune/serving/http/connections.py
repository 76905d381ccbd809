"""Closes connections whose request never arrives or whose head never ends, for which uvicorn has no limits."""

from __future__ import annotations

import asyncio
from typing import Any

from uvicorn.protocols.http.httptools_impl import HttpToolsProtocol

_GRACE_SECONDS = 1  # for the application's 408 to come first
_MOST_HEAD_BYTES = 2**20


class TimedProtocol(HttpToolsProtocol):
    """Gives a new connection, and then each request's head and body, `upload_timeout` seconds to arrive."""

    def __init__(self, *arguments: Any, upload_timeout: float, **keywords: Any) -> None:
        super().__init__(*arguments, **keywords)
        self._allowed_seconds = upload_timeout + _GRACE_SECONDS
        self._upload_timer: asyncio.TimerHandle | None = None
        self._is_in_head = False
        self._head_bytes = 0

    def _stop_timer(self) -> None:
        if self._upload_timer:
            self._upload_timer.cancel()

    def _restart_timer(self) -> None:
        self._stop_timer()
        self._upload_timer = self.loop.call_later(self._allowed_seconds, self.transport.close)

    def connection_made(self, transport: Any) -> None:
        super().connection_made(transport)
        self._restart_timer()

    def data_received(self, data: bytes) -> None:
        super().data_received(data)
        self._head_bytes = self._head_bytes + len(data) if self._is_in_head else 0
        if self._head_bytes > _MOST_HEAD_BYTES:
            self.send_400_response("The path and the headers are too long. Send texts in the body.")

    def on_message_begin(self) -> None:
        self._is_in_head = True
        self._restart_timer()
        super().on_message_begin()

    def on_headers_complete(self) -> None:
        self._is_in_head = False
        self._restart_timer()
        super().on_headers_complete()

    def on_message_complete(self) -> None:
        self._stop_timer()
        super().on_message_complete()

    def connection_lost(self, exc: Exception | None) -> None:
        self._stop_timer()
        super().connection_lost(exc)
