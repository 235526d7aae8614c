"""Sends a generation's reply, for as long as its client stays."""

import asyncio
from collections.abc import Awaitable, Callable

from fastapi import Response
from starlette.types import Receive, Scope, Send

from stateline.async_driver import Run
from stateline.errors import StatelineError
from stateline.server.bodies import Object
from stateline.server.gate import json_response
from stateline.server.refusals import describe
from stateline.server.reply import END_OF_STREAM, Reply, event
from stateline.server.service import Service

_STREAM_HEADERS = [(b"content-type", b"text/event-stream"), (b"cache-control", b"no-cache")]


class Answer(Response):
    def __init__(
        self, service: Service, prepare: Callable[[Object], Awaitable[Reply]], fields: Object
    ) -> None:
        super().__init__()
        self._service, self._prepare, self._fields = service, prepare, fields

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        work = asyncio.create_task(self._answer(scope, receive, send))
        # The body has been read, so the only message left says that the exchange is over.
        departure = asyncio.ensure_future(receive())
        try:
            await asyncio.wait([work, departure], return_when=asyncio.FIRST_COMPLETED)
            if work.done():
                work.result()
        finally:
            work.cancel()
            departure.cancel()

    async def _answer(self, scope: Scope, receive: Receive, send: Send) -> None:
        reply = await self._prepare(self._fields)
        with self._service.running(reply) as run:
            if reply.streams:
                await _stream(reply, run, send)
            else:
                await json_response(await reply.whole(run))(scope, receive, send)


async def _stream(reply: Reply, run: Run, send: Send) -> None:
    # The status waits for a token, so that a grammar that can't be compiled still gets its 400.
    first = reply.events(await anext(run))
    await send({"type": "http.response.start", "status": 200, "headers": _STREAM_HEADERS})
    await send({"type": "http.response.body", "body": first, "more_body": True})
    try:
        async for changed in run:
            events = reply.events(changed)
            await send({"type": "http.response.body", "body": events, "more_body": True})
        last = reply.last_events()
    except StatelineError as error:
        last = event(describe(error)[1]) + END_OF_STREAM
    await send({"type": "http.response.body", "body": last})
