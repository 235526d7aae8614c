"""Calls that are written as JSON. Arguments are passed on as the model wrote them."""

import json
import re
from collections.abc import Container

from stateline.parsers.reader import Reader, Reading, Sink
from stateline.parsers.writer import Writer

_IN_STRING = re.compile(r'[^"\\]*')
_BETWEEN_STRINGS = re.compile(r'[^"{}<]*')
_ARGUMENT_KEYS = ("arguments", "parameters")
_STRING_KEYS = ("name", "id", "type", *_ARGUMENT_KEYS)


def read_call(reader: Reader, writer: Writer, names: Container[str] | None = None) -> Reading[bool]:
    """Read {"name": ..., "arguments": {...}}, and return whether it was whole.

    With `names`, an object that names anything else is no call.
    """
    if not (yield from reader.accept_after_space("{")):
        return False
    members: dict[str, str] = {}

    def begin() -> bool:
        name = members.get("name")
        if not name or (names is not None and name not in names):
            return False
        reader.claim()
        writer.begin_call(name)
        return True

    begun = False
    while True:
        key = yield from _read_string(reader)
        if key not in _STRING_KEYS or not (yield from reader.accept_after_space(":")):
            return False
        key = "arguments" if key in _ARGUMENT_KEYS else key
        if key in members:
            return False
        yield from reader.skip_space()
        if key == "arguments" and (yield from reader.sees("{")):
            begun = begin()
            # Arguments that come before the name have to wait for it.
            value = yield from read_object(reader, writer.arguments if begun else None)
        else:
            value = yield from _read_string(reader)
        if value is None:
            return False
        members[key] = value
        if not (yield from reader.accept_after_space(",")):
            break

    if not (yield from reader.accept("}")):
        return False
    if not begun:
        if not begin():
            return False
        writer.arguments(members.get("arguments", "{}"))
    reader.claim()
    return True


def read_call_list(reader: Reader, writer: Writer) -> Reading[None]:
    if not (yield from reader.accept_after_space("[")):
        return
    while (yield from read_call(reader, writer)):
        if not (yield from reader.accept_after_space(",")):
            yield from reader.accept("]")
            reader.claim()
            return


def read_object(reader: Reader, sink: Sink | None) -> Reading[str | None]:
    """Read from a brace to its partner. Return the text, or None if it breaks off."""
    pieces, depth = [], 0
    while True:
        pieces.append((yield from reader.span(_BETWEEN_STRINGS, sink)))
        character = yield from reader.peek()
        if character in ("", "<"):  # a closing tag ends a call that lacks a brace
            return None
        if character == '"':
            pieces.append((yield from _read_quoted(reader, sink)))
            continue
        pieces.append((yield from reader.take(sink)))
        depth += 1 if character == "{" else -1
        if not depth:
            return "".join(pieces)


def _read_string(reader: Reader) -> Reading[str | None]:
    yield from reader.skip_space()
    if not (yield from reader.sees('"')):
        return None
    quoted = yield from _read_quoted(reader, None)
    try:
        value = json.loads(quoted)
        value.encode()  # an escape can name half a character, which no client could be sent
    except ValueError:
        return None
    return value


def _read_quoted(reader: Reader, sink: Sink | None) -> Reading[str]:
    pieces = [(yield from reader.take(sink))]
    while True:
        pieces.append((yield from reader.span(_IN_STRING, sink)))
        pieces.append((yield from reader.take(sink)))
        if pieces[-1] != "\\":
            return "".join(pieces)
        pieces.append((yield from reader.take(sink)))
