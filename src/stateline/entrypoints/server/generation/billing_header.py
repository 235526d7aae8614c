"""Drops the billing header with which Claude Code opens its system prompt.

It changes with each request, so nothing after it could be reused. Proxies pass it on in every API.
"""

import re
from collections.abc import Iterator

from stateline.entrypoints.server.json_input import JsonObject

_HEADER = re.compile(r"x-anthropic-billing-header:.*\n*")


def without_billing_headers(messages: list[JsonObject]) -> Iterator[JsonObject]:
    """Drop each header, and a message that had nothing else. Messages may be malformed here."""
    for message in messages:
        match message:
            case {"role": "system" | "developer", "content": str(text)} if _HEADER.match(text):
                content: str | list[object] = _after_header(text)
            case {"role": "system" | "developer", "content": [_, *_] as parts}:
                content = list(_parts_without_headers(parts))
            case _:
                yield message
                continue
        if content:
            yield message | {"content": content}


def _parts_without_headers(parts: list[object]) -> Iterator[object]:
    for part in parts:
        match part:
            case {"text": str(text), **rest} if _HEADER.match(text):
                if text := _after_header(text):
                    yield rest | {"text": text}
            case _:
                yield part


def _after_header(text: str) -> str:
    return _HEADER.sub("", text, count=1)
