"""Parses untrusted JSON, within limits that are checked before any value is built."""

import codecs
import json
import re
from collections.abc import Iterator
from itertools import accumulate
from typing import Any

import msgspec

from stateline.config import checks
from stateline.entrypoints.server import request_limits as limits
from stateline.entrypoints.server.http_errors import FieldError
from stateline.errors import InvalidArgumentError

JsonObject = dict[str, Any]

_SLICE_BYTES = 2**16  # scanned in about a millisecond, after which another thread can run
_NOT_PUNCTUATION = bytes(set(range(256)) - set(b'"[]{},'))
_DEPTH_CHANGE = dict.fromkeys(b"[{", 1) | dict.fromkeys(b"]}", -1)
_SURROGATE = re.compile("[\ud800-\udfff]")


def read_json(data: bytes) -> JsonObject:
    """Parse a JSON object, if it is within the limits on values and nesting."""
    data = data.removeprefix(codecs.BOM_UTF8)
    _check_limits(data)
    try:
        value = msgspec.json.decode(data)
    except (msgspec.DecodeError, UnicodeError) as error:
        _check_surrogates(data)
        raise InvalidArgumentError(f"This isn't valid JSON in UTF-8: {error}.") from None
    if not isinstance(value, dict):
        raise checks.invalid("The JSON", "an object", value)
    return value


def _check_limits(data: bytes) -> None:
    """Refuse JSON that has too many values or levels, without building any of them.

    A parser holds the GIL until it is done, so a thread would not keep it off the event loop.
    """
    values = quotes = containers = depth = 0
    for punctuation in _punctuation(data):
        parts = punctuation.split(b'"')
        outside_strings = b"".join(parts[quotes % 2 :: 2])
        brackets = outside_strings.replace(b",", b"")
        opened = brackets.count(b"[") + brackets.count(b"{")
        quotes += len(parts) - 1
        containers += opened
        values += opened + outside_strings.count(b",")  # one of these comes before each value
        depths = list(accumulate(map(_DEPTH_CHANGE.__getitem__, brackets), initial=depth))
        depth = depths[-1]
        if max(depths) > limits.JSON_NESTING:
            raise InvalidArgumentError(f"The JSON is nested more than {limits.JSON_NESTING} deep.")
        if containers + quotes // 2 > limits.JSON_NON_NUMBERS:
            raise _too_many(limits.JSON_NON_NUMBERS, "strings, arrays and objects")
        if values > limits.JSON_VALUES:
            raise _too_many(limits.JSON_VALUES, "values")
        if depth < 0:  # malformed, as the parser will say on reaching this place
            return


def _check_surrogates(data: bytes) -> None:
    """Refuse JSON that escapes half of a UTF-16 pair. msgspec reports that as truncated input."""
    try:
        # Python's own parser lets them through. The numbers' values aren't needed.
        value = json.loads(data.decode(), parse_int=bool)
    except ValueError:
        return
    for path, text in _strings(value, ()):
        if found := _SURROGATE.search(text):
            field = ".".join(path)[:100].encode(errors="backslashreplace").decode()
            raise FieldError(
                field,
                f"{field or 'The JSON'} isn't valid Unicode: it has the lone surrogate "
                f"{found[0]!a}, which is half of a character. Send the whole character in the "
                "JSON, or leave it out.",
            )


def _punctuation(data: bytes) -> Iterator[bytes]:
    """Yield the brackets, commas and unescaped quotes of each slice."""
    open_escape = b""
    for start in range(0, len(data), _SLICE_BYTES):
        text = open_escape + data[start : start + _SLICE_BYTES]
        text = text.replace(b"\\\\", b"")
        open_escape = b"\\" if text.endswith(b"\\") else b""
        yield text.replace(b'\\"', b"").translate(None, _NOT_PUNCTUATION)


def _strings(value: object, path: tuple[str, ...]) -> Iterator[tuple[tuple[str, ...], str]]:
    """Yield every key and string, with the path that leads to it."""
    if isinstance(value, str):
        yield path, value
    elif isinstance(value, dict | list):
        for key, child in value.items() if isinstance(value, dict) else enumerate(value):
            if isinstance(key, str):
                yield (*path, key), key
            if isinstance(child, str | dict | list):
                yield from _strings(child, (*path, str(key)))


def _too_many(limit: int, what: str) -> InvalidArgumentError:
    return InvalidArgumentError(f"The JSON has more than {limit:,} {what}. Send less at once.")
