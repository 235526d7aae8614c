"""Reads a flag's text as vLLM does: JSON, in which a number may have a suffix such as 2K."""

import json
import re
from contextlib import suppress
from decimal import Decimal
from typing import Any

_SIZE = r"\d{1,20}[KMGT]|\d{1,20}(?:\.\d{1,20})?[kmgt]"
_STRING_OR_SIZE = re.compile(rf'"(?:[^"\\]|\\.)*"?|(?<![\w.])({_SIZE})\b')


def integer_or_size(text: str) -> int:
    """A lower-case suffix is a power of 1000, and an upper-case one a power of 1024."""
    if not re.fullmatch(_SIZE, text):
        return int(text)
    number, suffix = text[:-1], text[-1]
    base = 1000 if suffix.islower() else 1024
    return int(Decimal(number) * base ** " kmgt".index(suffix.lower()))


def json_or_text(text: str) -> Any:
    """Parse JSON, in which a number may be a size. Other text is left for the argument's check."""
    spelt_out = _STRING_OR_SIZE.sub(
        lambda it: str(integer_or_size(it[1])) if it[1] else it[0], text
    )
    with suppress(ValueError, RecursionError):
        return json.loads(spelt_out)
    return text
