"""Encodes replies as JSON and as server-sent events.

msgspec holds the GIL until it is done, so what may be large is encoded in pieces, in a thread.
"""

import asyncio
from collections.abc import AsyncIterator, Iterable, Iterator

from msgspec.json import encode

END_OF_STREAM = b"data: [DONE]\n\n"

_LIST_SLICE = 512  # even of log-probabilities, this many are encoded in milliseconds
_BLOCK_BYTES = 2**20
# JSON may hold these as they are, but the line readers of requests and httpx split at them.
_LINE_BREAKS = [(char.encode(), b"\\u%04x" % ord(char)) for char in "\x85\u2028\u2029"]


def event(content: object) -> bytes:
    return b"data: %b\n\n" % _on_one_line(encode(content))


def event_pieces(content: object) -> Iterator[bytes]:
    """Yield `event(content)` in pieces."""
    yield b"data: "
    yield from map(_on_one_line, json_pieces(content))
    yield b"\n\n"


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


async def blocks(pieces: Iterator[bytes]) -> AsyncIterator[tuple[bytes, bool]]:
    """Join pieces in a thread, no faster than they are taken. Say with each if more may follow."""
    more = True
    while more:
        block = await asyncio.to_thread(_next_block, pieces)
        more = len(block) >= _BLOCK_BYTES
        yield block, more


def _next_block(pieces: Iterable[bytes]) -> bytes:
    block = bytearray()
    for piece in pieces:
        block += piece
        if len(block) >= _BLOCK_BYTES:
            break
    return bytes(block)


def _on_one_line(data: bytes) -> bytes:
    if not data.isascii():
        for line_break, escape in _LINE_BREAKS:
            data = data.replace(line_break, escape)
    return data
