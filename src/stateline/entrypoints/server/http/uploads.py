"""Receives requests' bodies, within limits of size, time and memory."""

import asyncio
import time
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager, nullcontext
from tempfile import SpooledTemporaryFile

from fastapi import Request

from stateline.entrypoints.server import request_limits as limits
from stateline.entrypoints.server.http_errors import HTTPError
from stateline.entrypoints.server.json_input import JsonObject, read_json
from stateline.errors import InvalidArgumentError

_SMALL_BYTES = 2**14  # below this, parsing costs less than the trip to a thread


class Uploads:
    """Bounds the memory of the bodies that are arriving or being prepared.

    Past the limit they go to temporary files, so a stalled upload delays no other.
    """

    def __init__(self) -> None:
        self._held_bytes = 0
        # One parse at a time: several would pass the GIL among them, and starve the event loop.
        self._parsing = asyncio.Lock()
        # Few large bodies at a time: once parsed, one can take many times its size.
        self._large_turns = asyncio.Semaphore(limits.LARGE_BODIES)

    @asynccontextmanager
    async def read(self, request: Request) -> AsyncIterator[JsonObject]:
        """Receive and parse a body. It counts towards the limits until the block is left."""
        _check_size(int(request.headers.get("content-length", 0)))
        size = 0
        with SpooledTemporaryFile() as file:
            try:
                async for piece in _pieces(request):
                    size += len(piece)
                    self._held_bytes += len(piece)
                    _check_size(size)
                    self._store(file, piece, size)
                async with self._large_turns if size > limits.LARGE_BODY_BYTES else nullcontext():
                    fields = await self._parse(file, size)
                    try:
                        yield fields
                    finally:
                        fields.clear()  # an error's traceback would keep it until a collection
            finally:
                self._held_bytes -= size

    def _store(self, file: SpooledTemporaryFile[bytes], piece: bytes, size: int) -> None:
        if size > limits.LARGE_BODY_BYTES and self._held_bytes > limits.UPLOAD_BYTES:
            raise HTTPError(
                429,
                f"Uploads are at their limit of {limits.UPLOAD_BYTES >> 20} MiB in all. "
                "Try again shortly.",
                "rate_limit_exceeded",
            )
        try:
            if size > _SMALL_BYTES and self._held_bytes > limits.UPLOAD_MEMORY_BYTES:
                file.rollover()
            file.write(piece)
        except OSError as error:
            message = f"The body can't be kept in a temporary file: {error.strerror}."
            raise HTTPError(503, f"{message} Try again shortly.") from None

    async def _parse(self, file: SpooledTemporaryFile[bytes], size: int) -> JsonObject:
        file.seek(0)
        if size <= _SMALL_BYTES:
            return read_json(file.read())
        async with self._parsing:
            return await asyncio.to_thread(lambda: read_json(file.read()))


async def _pieces(request: Request) -> AsyncIterator[bytes]:
    deadline = time.monotonic() + limits.BODY_SECONDS
    while True:
        try:
            async with asyncio.timeout(min(limits.BODY_STALL_SECONDS, deadline - time.monotonic())):
                message = await request.receive()
        except TimeoutError:
            raise HTTPError(
                408,
                f"The body must arrive within {limits.BODY_SECONDS} s, with no pause of "
                f"{limits.BODY_STALL_SECONDS} s. Send it again.",
            ) from None
        if message["type"] == "http.disconnect":
            raise InvalidArgumentError("The body was cut short.")
        yield message["body"]
        if not message["more_body"]:
            return


def _check_size(size: int) -> None:
    if size > limits.BODY_BYTES:
        raise HTTPError(413, f"The body is over the limit of {limits.BODY_BYTES >> 20} MiB.")
