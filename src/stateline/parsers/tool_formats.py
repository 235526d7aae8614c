"""The tool-call syntax of each model family, with its parser.

A parser claims markup once it is known to belong to a call. What a broken call leaves is content.
"""

import re
from collections.abc import Callable
from dataclasses import dataclass, replace

from stateline.config.structured_outputs import THINK_END, THINK_START
from stateline.parsers import kimi_calls, python_calls
from stateline.parsers.deltas import DeltaWriter
from stateline.parsers.json_calls import read_arguments, read_call, read_list, read_untagged_call
from stateline.parsers.scanner import Scan, Scanner
from stateline.parsers.tools import Tools
from stateline.parsers.xml_calls import read_function

ReadCalls = Callable[[Scanner, DeltaWriter, Tools], Scan[None]]

_MISTRAL_TAGS = ("[TOOL_CALLS]", "[CALL_ID]", "[ARGS]")
# What a tokenizer may count as special.
TAGS = (
    *(THINK_START, THINK_END, "<tool_call>", "</tool_call>", "<|python_tag|>"),
    *_MISTRAL_TAGS,
    *kimi_calls.TAGS,
    python_calls.START,  # its closing tag is one of Kimi's
    *("<TOOLCALL>", "</TOOLCALL>"),
)
MISTRAL_NAME = re.compile(r"[\w.-]*")

_FENCE = "```"


@dataclass(frozen=True)
class ToolFormat:
    """One family's tool-call syntax. Models drop tags, so it also has an untagged form."""

    tag: str
    read_tagged: ReadCalls  # from after the tag
    untagged_start: str
    read_untagged: ReadCalls  # takes only calls to the offered tools
    after_tag: str = ""  # what the chat template puts there
    closing_tag: str = "</tool_call>"

    def read(self, scanner: Scanner, writer: DeltaWriter, tools: Tools) -> Scan[None]:
        """Read an answer in which text and calls may alternate."""
        starts, is_fenced = (self.tag, self.untagged_start, _FENCE), False
        yield from self.read_untagged(scanner, writer, tools)
        while True:
            writer.content_between_calls(scanner.claim())
            if not (yield from scanner.until(starts, writer.content_between_calls)):
                return
            if (yield from scanner.accept(self.tag)):
                yield from self.read_tagged(scanner, writer, tools)
            elif (yield from scanner.accept(_FENCE)):
                is_fenced = not is_fenced
            elif is_fenced:  # an example in a code block
                yield from scanner.take()
            else:
                yield from self.read_untagged(scanner, writer, tools)


def _hermes(scanner: Scanner, writer: DeltaWriter, tools: Tools) -> Scan[None]:
    while (yield from read_call(scanner, writer, tools)):
        if (yield from _drop("</tool_call>", scanner)) or tools.constrained:
            return


def _hermes_untagged(scanner: Scanner, writer: DeltaWriter, tools: Tools) -> Scan[None]:
    while (yield from read_untagged_call(scanner, writer, tools)):
        yield from _drop("</tool_call>", scanner)


def _xml(scanner: Scanner, writer: DeltaWriter, tools: Tools) -> Scan[None]:
    while (yield from read_function(scanner, writer, tools)):
        if (yield from _drop("</tool_call>", scanner)):
            return


def _xml_untagged(scanner: Scanner, writer: DeltaWriter, tools: Tools) -> Scan[None]:
    return _xml(scanner, writer, replace(tools, any_name=False))


def _llama(scanner: Scanner, writer: DeltaWriter, tools: Tools) -> Scan[None]:
    """Read Llama's calls. Its tag is optional and also opens code, so only a name marks a call."""
    read = read_untagged_call if tools.constrained else read_call
    while (yield from read(scanner, writer, replace(tools, any_name=False))):
        yield from _drop(";", scanner)


def _mistral(scanner: Scanner, writer: DeltaWriter, tools: Tools) -> Scan[None]:
    yield from scanner.skip_space()
    if name := (yield from scanner.span(MISTRAL_NAME)):
        if (yield from scanner.accept("[CALL_ID]")):
            yield from scanner.span(MISTRAL_NAME)
        yield from scanner.accept("[ARGS]")
        if tools.accepts(name):
            yield from read_arguments(name, scanner, writer)
    elif not (yield from scanner.sees("[TOOL_CALLS]")):
        yield from read_list(scanner, writer, tools, read_call)


def _mistral_untagged(scanner: Scanner, writer: DeltaWriter, tools: Tools) -> Scan[None]:
    yield from scanner.skip_space()
    if not (yield from scanner.sees("[TOOL_CALLS]")):
        yield from read_list(scanner, writer, tools, read_untagged_call)


def _nemotron(scanner: Scanner, writer: DeltaWriter, tools: Tools) -> Scan[None]:
    if (yield from read_list(scanner, writer, tools, read_call)):
        yield from _drop("</TOOLCALL>", scanner)


def _nemotron_untagged(scanner: Scanner, writer: DeltaWriter, tools: Tools) -> Scan[None]:
    if (yield from read_list(scanner, writer, tools, read_untagged_call)):
        yield from _drop("</TOOLCALL>", scanner)


def _drop(closing: str, scanner: Scanner) -> Scan[bool]:
    """Read and discard `closing` if it comes next. Return whether it did."""
    if found := (yield from scanner.accept_after_space(closing)):
        scanner.claim()
    return found


HERMES = ToolFormat("<tool_call>", _hermes, "\n{", _hermes_untagged, after_tag="\n")
XML = ToolFormat("<tool_call>", _xml, "<function=", _xml_untagged, after_tag="\n")
LLAMA = ToolFormat("<|python_tag|>", _llama, "\n{", _llama)
MISTRAL = ToolFormat("[TOOL_CALLS]", _mistral, "\n[", _mistral_untagged)
NEMOTRON = ToolFormat("<TOOLCALL>", _nemotron, "\n[", _nemotron_untagged, closing_tag="</TOOLCALL>")
LFM2 = ToolFormat(
    python_calls.START,
    python_calls.read_python_calls,
    "\n[",
    python_calls.read_untagged_python_calls,
    closing_tag=python_calls.END,
)
KIMI = ToolFormat(
    kimi_calls.SECTION_START,
    kimi_calls.read_section,
    kimi_calls.CALL_START,
    kimi_calls.read_untagged_section,
)
