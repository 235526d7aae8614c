"""Sends replies that are large or take long, for as long as their client stays."""

import asyncio
from abc import ABC, abstractmethod
from contextlib import AbstractContextManager

from fastapi import Response
from starlette.types import Receive, Scope, Send

from stateline.entrypoints.async_engine import OutputStream
from stateline.entrypoints.server.bodies import Object
from stateline.entrypoints.server.encoding import (
    END_OF_STREAM,
    blocks,
    event,
    event_pieces,
    json_pieces,
)
from stateline.entrypoints.server.refusals import describe
from stateline.entrypoints.server.reply import Reply
from stateline.errors import StatelineError

_JSON_HEADERS = [(b"content-type", b"application/json")]
_STREAM_HEADERS = [
    (b"content-type", b"text/event-stream; charset=utf-8"),
    (b"cache-control", b"no-cache"),
]
_INLINE_TOKENS = 256  # chunks with fewer are written on the event loop, and the rest in a thread


class _Cancellable(Response, ABC):
    """A response whose work stops when its client leaves."""

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        work = asyncio.create_task(self._respond(send))
        # The body has been read, so the only message left says that the exchange is over.
        departure = asyncio.ensure_future(receive())
        try:
            await asyncio.wait([work, departure], return_when=asyncio.FIRST_COMPLETED)
            if work.done():
                work.result()
        finally:
            work.cancel()
            departure.cancel()

    @abstractmethod
    async def _respond(self, send: Send) -> None: ...


class LargeJson(_Cancellable):
    """A JSON response that is encoded off the event loop."""

    def __init__(self, content: Object) -> None:
        super().__init__()
        self._content = content

    async def _respond(self, send: Send) -> None:
        await _send_json(self._content, send)


class Answer(_Cancellable):
    """Runs a completion or a chat, and sends its reply, streamed or whole."""

    def __init__(self, reply: Reply, running: AbstractContextManager[OutputStream]) -> None:
        super().__init__()
        self._reply, self._running = reply, running

    async def _respond(self, send: Send) -> None:
        with self._running as run:
            if self._reply.streams:
                await _stream(self._reply, run, send)
                return
            content = await self._reply.finished(run)
        await _send_json(content, send)


async def _send_json(content: Object, send: Send) -> None:
    started = False
    async for block, more in blocks(json_pieces(content)):
        if not started:
            length = [] if more else [(b"content-length", b"%d" % len(block))]
            headers = _JSON_HEADERS + length
            await send({"type": "http.response.start", "status": 200, "headers": headers})
            started = True
        await send({"type": "http.response.body", "body": block, "more_body": more})


async def _stream(reply: Reply, run: OutputStream, send: Send) -> None:
    # The status waits for a token, so that a grammar that can't be compiled still gets its 400.
    first = await anext(run)
    await send({"type": "http.response.start", "status": 200, "headers": _STREAM_HEADERS})
    try:
        await _send_chunks(reply, first, send)
        async for changed in run:
            await _send_chunks(reply, changed, send)
        last = b"".join(map(event, reply.last_chunks()))
    except StatelineError as error:
        last = event(describe(error)[1])
    await send({"type": "http.response.body", "body": last + END_OF_STREAM})


async def _send_chunks(reply: Reply, changed: list[int], send: Send) -> None:
    tokens, chunks = reply.chunks(changed)
    if tokens < _INLINE_TOKENS:
        events = b"".join(map(event, chunks))
        await send({"type": "http.response.body", "body": events, "more_body": True})
        return
    # A chunk has one choice, which as an iterator's item is encoded in pieces too.
    chunks = (chunk | {"choices": iter(chunk["choices"])} for chunk in chunks)
    async for block, _ in blocks(piece for chunk in chunks for piece in event_pieces(chunk)):
        await send({"type": "http.response.body", "body": block, "more_body": True})
