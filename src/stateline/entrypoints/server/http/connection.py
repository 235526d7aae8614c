"""Limits a connection's headers, idle time and pipelining, which uvicorn leaves unbounded."""

import asyncio
from http import HTTPStatus
from typing import Any

import msgspec
from uvicorn.protocols.http.httptools_impl import HttpToolsProtocol

from stateline.entrypoints.server import request_limits as limits
from stateline.entrypoints.server.codecs.openai_base import OpenAICodec
from stateline.entrypoints.server.http.prometheus import PrometheusMetrics
from stateline.entrypoints.server.http.request_log import report_unread_request
from stateline.entrypoints.server.http_errors import HTTPError

# Closing while the client still sends would reset the connection, and lose the error.
_LINGER_SECONDS = 5


class LimitedHttpProtocol(HttpToolsProtocol):
    """uvicorn's HTTP protocol, with limits of size and time on a request's URL and headers."""

    _head_bytes = 0  # since the last head or piece of a body, so trailers count too
    _in_head = False
    _refused = False
    _timer: asyncio.TimerHandle | None = None

    def __init__(self, metrics: PrometheusMetrics, **arguments: Any) -> None:
        super().__init__(**arguments)
        self._metrics = metrics

    def connection_made(self, transport: asyncio.Transport) -> None:  # type: ignore[override]
        super().connection_made(transport)
        self._set_timer(limits.IDLE_SECONDS)

    def connection_lost(self, exc: Exception | None) -> None:
        super().connection_lost(exc)
        if self._timer:
            self._timer.cancel()

    def data_received(self, data: bytes) -> None:
        while data and not (self._refused or self.transport.is_closing()):
            if len(self.pipeline) > limits.PIPELINED_REQUESTS:
                self.transport.abort()
            elif room := limits.HEAD_BYTES - self._head_bytes:
                piece, data = data[:room], data[room:]
                self._head_bytes += len(piece)
                super().data_received(piece)
            else:
                limit = f"{limits.HEAD_BYTES >> 10} KiB"
                self._refuse(431, f"The URL and the headers are over the limit of {limit}.")

    def on_message_begin(self) -> None:
        super().on_message_begin()
        self._in_head = True
        self._set_timer(limits.HEAD_SECONDS)

    def on_headers_complete(self) -> None:
        self._in_head, self._head_bytes = False, 0
        super().on_headers_complete()

    def on_body(self, body: bytes) -> None:
        self._head_bytes = 0
        super().on_body(body)

    def on_response_complete(self) -> None:
        super().on_response_complete()
        # Any byte stops uvicorn's own timer, even one more of a body that has been refused.
        self._set_timer(limits.IDLE_SECONDS)

    def send_400_response(self, msg: str) -> None:
        self._refuse(400, "This isn't a valid HTTP/1.1 request.")

    @property
    def _is_answering(self) -> bool:
        return self.cycle is not None and not self.cycle.response_complete

    def _set_timer(self, seconds: float) -> None:
        if self._timer:
            self._timer.cancel()
        self._timer = self.loop.call_later(seconds, self._time_out)

    def _time_out(self) -> None:
        if self._is_answering or self.transport.is_closing():
            return
        if self._in_head and not self._refused:
            self._refuse(408, f"The headers must arrive within {limits.HEAD_SECONDS} s.")
        else:
            self.transport.close()

    def _refuse(self, status: int, message: str) -> None:
        self._refused, error = True, HTTPError(status, message)
        request_id = report_unread_request(self._metrics, self.client and self.client[0], error)
        if self._is_answering:  # an error would land in the middle of that reply
            self.transport.abort()
            return
        body = msgspec.json.encode(OpenAICodec.error_body(error))
        head = (
            f"HTTP/1.1 {status} {HTTPStatus(status).phrase}\r\ncontent-type: application/json\r\n"
            f"content-length: {len(body)}\r\nx-request-id: {request_id}\r\n"
            "connection: close\r\n\r\n"
        )
        self.transport.write(head.encode() + body)
        if self.transport.can_write_eof():  # TLS can't close one direction alone
            self.transport.write_eof()
        self._set_timer(_LINGER_SECONDS)
