"""How each family of models marks its tool calls.

Markup is claimed once it is known to belong to a call. What a broken call leaves is content.
"""

import re
from collections.abc import Callable

from stateline.parsers.json_calls import read_call, read_call_list, read_object
from stateline.parsers.reader import Reader, Reading
from stateline.parsers.tools import Tools
from stateline.parsers.writer import Writer
from stateline.parsers.xml_calls import read_function

Format = Callable[[Reader, Writer, Tools], Reading[None]]

TAGS = ("<tool_call>", "</tool_call>", "<|python_tag|>", "[TOOL_CALLS]", "[CALL_ID]", "[ARGS]")

_WORD = re.compile(r"[\w.-]*")


def hermes(reader: Reader, writer: Writer, tools: Tools) -> Reading[None]:
    while (yield from _content_until("<tool_call>", reader, writer)):
        if (yield from read_call(reader, writer)):
            yield from _drop("</tool_call>", reader)


def qwen3_coder(reader: Reader, writer: Writer, tools: Tools) -> Reading[None]:
    while (yield from _content_until("<tool_call>", reader, writer)):
        while (yield from read_function(reader, writer, tools)):
            if (yield from _drop("</tool_call>", reader)):
                break


def llama3_json(reader: Reader, writer: Writer, tools: Tools) -> Reading[None]:
    """The tag is optional at the start, so only a tool's name tells a call from other JSON."""
    while True:
        while (yield from read_call(reader, writer, names=tools)):
            yield from _drop(";", reader)
        if not (yield from _content_until("<|python_tag|>", reader, writer)):
            return


def mistral(reader: Reader, writer: Writer, tools: Tools) -> Reading[None]:
    while (yield from _content_until("[TOOL_CALLS]", reader, writer)):
        yield from reader.skip_space()
        if name := (yield from reader.span(_WORD)):
            yield from _mistral_arguments(name, reader, writer)
        elif not (yield from reader.sees("[TOOL_CALLS]")):
            yield from read_call_list(reader, writer)


def call_list(reader: Reader, writer: Writer, tools: Tools) -> Reading[None]:
    """The form that tool_choice="required" holds any model to."""
    yield from read_call_list(reader, writer)
    writer.content_between_calls(reader.claim())
    yield from reader.rest(writer.content_between_calls)


def _mistral_arguments(name: str, reader: Reader, writer: Writer) -> Reading[None]:
    if (yield from reader.accept("[CALL_ID]")):
        yield from reader.span(_WORD)
    yield from reader.accept("[ARGS]")
    yield from reader.skip_space()
    if (yield from reader.sees("{")):
        reader.claim()
        writer.begin_call(name)
        yield from read_object(reader, writer.arguments)


def _content_until(marker: str, reader: Reader, writer: Writer) -> Reading[bool]:
    writer.content_between_calls(reader.claim())
    yield from reader.until((marker,), writer.content_between_calls)
    return (yield from reader.accept(marker))


def _drop(closing: str, reader: Reader) -> Reading[bool]:
    if found := (yield from reader.accept_after_space(closing)):
        reader.claim()
    return found
