"""What uvicorn's connections lack: limits on a caller who stalls, and the body of a request that offers HTTP/2."""

from __future__ import annotations

import asyncio
from typing import Any

import httptools
from uvicorn.protocols.http.httptools_impl import HttpToolsProtocol

_GRACE_SECONDS = 1  # for the application's 408 to come first
_MOST_HEAD_BYTES = 2**20


class TimedProtocol(HttpToolsProtocol):
    """Gives a new connection, and then each request's head and body, `upload_timeout` seconds to arrive.

    It also drops a caller who reads none of a reply for that long. The rest of the reply would otherwise stay in
    memory, and the server could never stop.
    """

    def __init__(self, *arguments: Any, upload_timeout: float, **keywords: Any) -> None:
        super().__init__(*arguments, **keywords)
        self._allowed_seconds = upload_timeout + _GRACE_SECONDS
        self._upload_timer: asyncio.TimerHandle | None = None
        self._reply_timer: asyncio.TimerHandle | None = None
        self._is_in_head = False
        self._head_bytes = 0

    def _stop_timer(self) -> None:
        if self._upload_timer:
            self._upload_timer.cancel()

    def _restart_timer(self) -> None:
        self._stop_timer()
        self._upload_timer = self.loop.call_later(self._allowed_seconds, self.transport.close)

    def _stop_watching_reply(self) -> None:
        if self._reply_timer:
            self._reply_timer.cancel()

    def _watch_reply(self) -> None:
        self._stop_watching_reply()
        unsent_bytes = self.transport.get_write_buffer_size()
        if unsent_bytes:
            self._reply_timer = self.loop.call_later(self._allowed_seconds, self._check_reply, unsent_bytes)

    def _check_reply(self, unsent_before: int) -> None:
        if self.transport.get_write_buffer_size() == unsent_before:
            self.transport.abort()  # `close` would wait for the reader
        else:
            self._watch_reply()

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

    def pause_writing(self) -> None:
        super().pause_writing()
        self._watch_reply()

    def on_response_complete(self) -> None:
        super().on_response_complete()
        self._watch_reply()

    def connection_lost(self, exc: Exception | None) -> None:
        self._stop_timer()
        self._stop_watching_reply()
        super().connection_lost(exc)


class _Parser(httptools.HttpRequestParser):
    """Keeps the bytes that follow the head of a request with an `Upgrade` header, where httptools stops."""

    def __init__(self, protocol: Any) -> None:
        super().__init__(protocol)
        self.set_dangerous_leniencies(lenient_data_after_close=True)  # as uvicorn does
        self.unparsed = b""

    def feed_data(self, data: Any) -> None:
        try:
            super().feed_data(data)
        except httptools.HttpParserUpgrade as upgrade:
            self.unparsed = data[upgrade.args[0] :]


class NeverUpgradingProtocol(TimedProtocol):
    """Answers in HTTP/1.1 a request that offers another protocol, as Java's client and `curl --http2` do.

    httptools skips the body of such a request, so the request is parsed again without its `Upgrade` header.
    """

    parser: _Parser

    def __init__(self, *arguments: Any, **keywords: Any) -> None:
        super().__init__(*arguments, **keywords)
        self.parser = _Parser(self)
        self._head_to_parse_again = b""

    def data_received(self, data: bytes) -> None:
        super().data_received(data)
        while self._head_to_parse_again:
            request = self._head_to_parse_again + self.parser.unparsed
            self._head_to_parse_again = b""
            self.parser = _Parser(self)
            super().data_received(request)

    def on_headers_complete(self) -> None:
        if not (self.parser.should_upgrade() and b"upgrade" in dict(self.headers)):
            super().on_headers_complete()
            return
        first_line = b"%s %s HTTP/%s" % (self.parser.get_method(), self.url, self.parser.get_http_version().encode())
        headers = [b"%s: %s" % (name, value) for name, value in self.headers if name != b"upgrade"]
        self._head_to_parse_again = b"\r\n".join([first_line, *headers]) + b"\r\n\r\n"

    def on_message_complete(self) -> None:
        if not self._head_to_parse_again:
            super().on_message_complete()
