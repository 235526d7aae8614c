"""Qwen3-Coder's calls: <function=name><parameter=key>value</parameter></function>."""

import json
import re

from stateline.parsers.reader import Reader, Reading
from stateline.parsers.tools import Tools, parameter_types, value_as_json
from stateline.parsers.writer import Writer

_NAME = re.compile(r"[^<>\n]*")
# The line break before a tag is no part of the value. Models sometimes forget the closing tag.
_VALUE_ENDS = ("\n</parameter>", "</parameter>", "\n<parameter=", "\n</function>")


def read_function(reader: Reader, writer: Writer, tools: Tools) -> Reading[bool]:
    """Return whether the call was whole. If not, its arguments are left as unfinished JSON."""
    if not (name := (yield from _read_tag(reader, "<function="))):
        return False
    writer.begin_call(name)
    writer.arguments("{")
    separator = ""
    while True:
        yield from reader.skip_space()
        if (yield from reader.accept("</function>")) or (yield from reader.sees("</tool_call>")):
            reader.claim()
            writer.arguments("}")
            return True
        if not (key := (yield from _read_tag(reader, "<parameter="))):
            return False
        writer.arguments(f"{separator}{_quoted(key)}: ")
        separator = ", "
        yield from _read_value(reader, writer, parameter_types(tools.get(name, {}), key))


def _read_tag(reader: Reader, opening: str) -> Reading[str | None]:
    if not (yield from reader.accept_after_space(opening)):
        return None
    name = (yield from reader.span(_NAME)).strip()
    if not (name and (yield from reader.accept(">"))):
        return None
    reader.claim()
    return name


def _read_value(reader: Reader, writer: Writer, types: set[str]) -> Reading[None]:
    yield from reader.accept("\n")
    if types == {"string"}:  # it may be a whole file, so it is passed on as it comes
        writer.arguments('"')
        if (yield from reader.until(_VALUE_ENDS, lambda x: writer.arguments(_quoted(x)[1:-1]))):
            writer.arguments('"')
    else:
        pieces: list[str] = []
        yield from reader.until(_VALUE_ENDS, pieces.append)
        writer.arguments(value_as_json("".join(pieces), types))
    yield from reader.accept_after_space("</parameter>")
    reader.claim()


def _quoted(text: str) -> str:
    return json.dumps(text, ensure_ascii=False)
