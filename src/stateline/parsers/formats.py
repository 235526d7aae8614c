"""How each family of models marks its tool calls.

Markup is claimed once it is known to belong to a call. What a broken call leaves is content.
"""

import re
from collections.abc import Callable
from dataclasses import dataclass, replace

from stateline.config.structured_outputs import THINK_END, THINK_START
from stateline.parsers.json_calls import read_arguments, read_call, read_list, read_untagged_call
from stateline.parsers.reader import Reader, Reading
from stateline.parsers.tools import Tools
from stateline.parsers.writer import Writer
from stateline.parsers.xml_calls import read_function

ReadCalls = Callable[[Reader, Writer, Tools], Reading[None]]

_CALL_TAGS = (
    "<tool_call>",
    "</tool_call>",
    "<|python_tag|>",
    "[TOOL_CALLS]",
    "[CALL_ID]",
    "[ARGS]",
)
TAGS = (THINK_START, THINK_END, *_CALL_TAGS)  # what a tokenizer may count as special
MISTRAL_NAME = re.compile(r"[\w.-]*")

_FENCE = "```"


@dataclass(frozen=True)
class Format:
    """A family's syntax for calls. Models drop tags, so it has a second way in."""

    tag: str
    read_tagged: ReadCalls  # from after the tag
    untagged_start: str
    read_untagged: ReadCalls  # takes only calls to the offered tools
    after_tag: str = ""  # what the chat template puts there

    def read(self, reader: Reader, writer: Writer, tools: Tools) -> Reading[None]:
        """Read an answer in which text and calls may alternate."""
        starts, is_fenced = (self.tag, self.untagged_start, _FENCE), False
        yield from self.read_untagged(reader, writer, tools)
        while True:
            writer.content_between_calls(reader.claim())
            if not (yield from reader.until(starts, writer.content_between_calls)):
                return
            if (yield from reader.accept(self.tag)):
                yield from self.read_tagged(reader, writer, tools)
            elif (yield from reader.accept(_FENCE)):
                is_fenced = not is_fenced
            elif is_fenced:  # an example in a code block
                yield from reader.take()
            else:
                yield from self.read_untagged(reader, writer, tools)


def read_call_list(reader: Reader, writer: Writer, tools: Tools) -> Reading[None]:
    """Read a JSON list of calls, which is also what is forced where there is no tool parser."""
    return read_list(reader, lambda: read_call(reader, writer, tools.accepts))


def _hermes(reader: Reader, writer: Writer, tools: Tools) -> Reading[None]:
    while (yield from read_call(reader, writer, tools.accepts)):
        if (yield from _drop("</tool_call>", reader)) or tools.constrained:
            return


def _hermes_untagged(reader: Reader, writer: Writer, tools: Tools) -> Reading[None]:
    while (yield from read_untagged_call(reader, writer, tools)):
        yield from _drop("</tool_call>", reader)


def _xml(reader: Reader, writer: Writer, tools: Tools) -> Reading[None]:
    while (yield from read_function(reader, writer, tools)):
        if (yield from _drop("</tool_call>", reader)):
            return


def _xml_untagged(reader: Reader, writer: Writer, tools: Tools) -> Reading[None]:
    return _xml(reader, writer, replace(tools, any_name=False))


def _llama(reader: Reader, writer: Writer, tools: Tools) -> Reading[None]:
    """The tag is optional, and also opens code. So only a tool's name marks a call."""
    while (
        yield from read_untagged_call(reader, writer, tools)
        if tools.constrained
        else read_call(reader, writer, tools.schemas.__contains__)
    ):
        yield from _drop(";", reader)


def _mistral(reader: Reader, writer: Writer, tools: Tools) -> Reading[None]:
    yield from reader.skip_space()
    if name := (yield from reader.span(MISTRAL_NAME)):
        if (yield from reader.accept("[CALL_ID]")):
            yield from reader.span(MISTRAL_NAME)
        yield from reader.accept("[ARGS]")
        if tools.accepts(name):
            yield from read_arguments(name, reader, writer)
    elif not (yield from reader.sees("[TOOL_CALLS]")):
        yield from read_call_list(reader, writer, tools)


def _mistral_untagged(reader: Reader, writer: Writer, tools: Tools) -> Reading[None]:
    yield from reader.skip_space()
    if not (yield from reader.sees("[TOOL_CALLS]")):
        yield from read_list(reader, lambda: read_untagged_call(reader, writer, tools))


def _drop(closing: str, reader: Reader) -> Reading[bool]:
    if found := (yield from reader.accept_after_space(closing)):
        reader.claim()
    return found


HERMES = Format("<tool_call>", _hermes, "\n{", _hermes_untagged, after_tag="\n")
XML = Format("<tool_call>", _xml, "<function=", _xml_untagged, after_tag="\n")
LLAMA = Format("<|python_tag|>", _llama, "\n{", _llama)
MISTRAL = Format("[TOOL_CALLS]", _mistral, "\n[", _mistral_untagged)
