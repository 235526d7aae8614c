"""Sends replies that are large or take long, for as long as their client stays."""

import asyncio
from collections.abc import Callable, Coroutine
from contextlib import AbstractContextManager
from typing import Any

import msgspec
from fastapi import Request, Response
from starlette.types import Receive, Scope, Send

from stateline.entrypoints.async_engine import OutputStream
from stateline.entrypoints.server.codecs import codec_for
from stateline.entrypoints.server.codecs.codec import Codec
from stateline.entrypoints.server.codecs.json_output import batched, json_pieces
from stateline.entrypoints.server.http_errors import http_status
from stateline.entrypoints.server.json_input import JsonObject
from stateline.errors import StatelineError

_JSON_HEADERS = [(b"content-type", b"application/json")]
_STREAM_HEADERS = [
    (b"content-type", b"text/event-stream; charset=utf-8"),
    (b"cache-control", b"no-cache"),
]
_INLINE_TOKENS = 256  # deltas with fewer are written on the event loop, and the rest in a thread


class CancellableResponse(Response):
    """A response that `respond` sends, and that is cancelled if its client disconnects."""

    def __init__(self, respond: Callable[[Send], Coroutine[Any, Any, None]]) -> None:
        super().__init__()
        self._respond = respond

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        work = asyncio.create_task(self._respond(send))
        # The body has been read, so the only message left says that the exchange is over.
        disconnect = asyncio.ensure_future(receive())
        try:
            await asyncio.wait([work, disconnect], return_when=asyncio.FIRST_COMPLETED)
            if work.done():
                work.result()
        finally:
            work.cancel()
            disconnect.cancel()


class _ErrorResponse(Response):
    """A reply that leaves its error in `request.state`, for the log."""

    media_type = "application/json"
    error: StatelineError

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        Request(scope).state.error = self.error
        await super().__call__(scope, receive, send)


def json_response(content: object, status: int = 200) -> Response:
    return Response(msgspec.json.encode(content), status, media_type="application/json")


def error_response(error: StatelineError, path: str) -> Response:
    """Report an error in the shape of the path's API."""
    body = msgspec.json.encode(codec_for(path).error_body(error))
    response = _ErrorResponse(body, http_status(error))
    response.error = error
    if response.status_code == 408:  # the rest of the body may never come
        response.headers["connection"] = "close"
    return response


async def send_generation(
    request: Request, codec: Codec[Any], running: AbstractContextManager[OutputStream], send: Send
) -> None:
    """Run a request, and send its reply, streamed or whole. Cancelling this aborts the request."""
    with running as stream:
        if codec.streams:
            await _send_stream(request, codec, stream, send)
            return
        deltas = await codec.generation.take_all(stream)
    await send_large_json(await asyncio.to_thread(codec.reply, deltas), send)


async def send_large_json(content: JsonObject, send: Send) -> None:
    """Send JSON that is encoded off the event loop."""
    started = False
    async for body, more in batched(json_pieces(content)):
        if not started:
            length = [] if more else [(b"content-length", b"%d" % len(body))]
            headers = _JSON_HEADERS + length
            await send({"type": "http.response.start", "status": 200, "headers": headers})
            started = True
        await send({"type": "http.response.body", "body": body, "more_body": more})


async def _send_stream(
    request: Request, codec: Codec[Any], stream: OutputStream, send: Send
) -> None:
    # The status waits for a token, so that a grammar that can't be compiled still gets its 400.
    first = await anext(stream)
    await send({"type": "http.response.start", "status": 200, "headers": _STREAM_HEADERS})
    try:
        await _send_events(codec, first, send)
        async for changed in stream:
            await _send_events(codec, changed, send)
        last = codec.last_events(None)
    except StatelineError as error:
        request.state.error = error
        last = codec.last_events(error)
    await send({"type": "http.response.body", "body": last})


async def _send_events(codec: Codec[Any], changed: list[int], send: Send) -> None:
    tokens, deltas = codec.generation.take(changed)
    if tokens < _INLINE_TOKENS:
        body = b"".join(codec.events(deltas, in_pieces=False))
        await send({"type": "http.response.body", "body": body, "more_body": True})
        return
    async for body, _ in batched(codec.events(deltas, in_pieces=True)):
        await send({"type": "http.response.body", "body": body, "more_body": True})
