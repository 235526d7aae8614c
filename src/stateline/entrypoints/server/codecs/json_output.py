"""Encodes replies as JSON and as server-sent events.

msgspec holds the GIL until it is done, so what may be large is encoded in pieces, in a thread.
"""

import asyncio
from collections.abc import AsyncIterator, Iterable, Iterator
from typing import Any

from msgspec.json import encode

_LIST_SLICE = 512  # even of log-probabilities, this many are encoded in milliseconds
_BATCH_BYTES = 2**20
# JSON may hold these as they are, but the line readers of requests and httpx split at them.
_LINE_BREAKS = [(char.encode(), b"\\u%04x" % ord(char)) for char in "\x85\u2028\u2029"]


def event(content: object) -> bytes:
    return b"data: %b\n\n" % _on_one_line(encode(content))


def event_pieces(content: object) -> Iterator[bytes]:
    """Yield `event(content)` in pieces."""
    yield b"data: "
    yield from map(_on_one_line, json_pieces(content))
    yield b"\n\n"


def typed_event(content: dict[str, Any], *, in_pieces: bool = False) -> Iterator[bytes]:
    """Yield an event that is named after its content's `type`."""
    yield b"event: %b\n" % content["type"].encode()
    yield from event_pieces(content) if in_pieces else [event(content)]


def json_pieces(value: object) -> Iterator[bytes]:
    """Yield the value's JSON in pieces. An iterator becomes an array, one large item at a time."""
    if isinstance(value, dict):
        yield b"{"
        for index, (key, member) in enumerate(value.items()):
            yield b"%b%b:" % (b"," if index else b"", encode(key))
            yield from json_pieces(member)
        yield b"}"
    elif isinstance(value, Iterator):
        yield b"["
        for index, item in enumerate(value):
            yield b"," if index else b""
            yield from json_pieces(item)
        yield b"]"
    elif isinstance(value, list) and len(value) > _LIST_SLICE:
        for start in range(0, len(value), _LIST_SLICE):
            yield (b"," if start else b"[") + encode(value[start : start + _LIST_SLICE])[1:-1]
        yield b"]"
    else:
        yield encode(value)


async def batched(pieces: Iterator[bytes]) -> AsyncIterator[tuple[bytes, bool]]:
    """Join pieces in a thread, no faster than they are sent. Yield whether more may follow too."""
    more = True
    while more:
        batch = await asyncio.to_thread(_next_batch, pieces)
        more = len(batch) >= _BATCH_BYTES
        yield batch, more


def _next_batch(pieces: Iterable[bytes]) -> bytes:
    batch = bytearray()
    for piece in pieces:
        batch += piece
        if len(batch) >= _BATCH_BYTES:
            break
    return bytes(batch)


def _on_one_line(data: bytes) -> bytes:
    if not data.isascii():
        for line_break, escape in _LINE_BREAKS:
            data = data.replace(line_break, escape)
    return data
