"""Receives requests' bodies, within limits of size, time and memory."""

import asyncio
import time
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager, nullcontext
from tempfile import SpooledTemporaryFile

from fastapi import Request

from stateline.entrypoints.server import limits
from stateline.entrypoints.server.bodies import Object, read_json
from stateline.entrypoints.server.refusals import Refusal
from stateline.errors import InvalidArgumentError

_SMALL_BYTES = 2**14  # below this, parsing costs less than the trip to a thread


class Uploads:
    """The bodies that are arriving or being prepared.

    Past a limit on their memory they go to temporary files, so a stalled upload delays no other.
    """

    def __init__(self) -> None:
        self._held_bytes = 0
        # Each parser would hold the GIL in turn, ahead of the event loop.
        self._parsing = asyncio.Lock()
        # A parsed body can take many times its size.
        self._large_turns = asyncio.Semaphore(limits.LARGE_BODIES)

    @asynccontextmanager
    async def read(self, request: Request) -> AsyncIterator[Object]:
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
            raise Refusal(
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
            raise Refusal(503, f"{message} Try again shortly.") from None

    async def _parse(self, file: SpooledTemporaryFile[bytes], size: int) -> Object:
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
            raise Refusal(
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
        raise Refusal(413, f"The body is over the limit of {limits.BODY_BYTES >> 20} MiB.")
