"""Kimi's calls: a section in which each has an id, functions.name:index, and JSON arguments."""

import re
from dataclasses import replace

from stateline.parsers.deltas import DeltaWriter
from stateline.parsers.json_calls import read_arguments
from stateline.parsers.scanner import Scan, Scanner
from stateline.parsers.tools import Tools

SECTION_START, SECTION_END = "<|tool_calls_section_begin|>", "<|tool_calls_section_end|>"
CALL_START, CALL_END = "<|tool_call_begin|>", "<|tool_call_end|>"
ARGUMENTS = "<|tool_call_argument_begin|>"
TAGS = (SECTION_START, SECTION_END, CALL_START, CALL_END, ARGUMENTS)
ID = re.compile(r"[^<{\s]*")

_AROUND_THE_NAME = re.compile(r"^functions\.|:\d+$")


def read_section(scanner: Scanner, writer: DeltaWriter, tools: Tools) -> Scan[None]:
    """Read calls as far as they are whole, and then the section's closing tag."""
    while (yield from _read_call(scanner, writer, tools)):
        for closing in (CALL_END, SECTION_END):
            if found := (yield from scanner.accept_after_space(closing)):
                scanner.claim()
        if found:
            return


def read_untagged_section(scanner: Scanner, writer: DeltaWriter, tools: Tools) -> Scan[None]:
    return read_section(scanner, writer, replace(tools, any_name=False))


def _read_call(scanner: Scanner, writer: DeltaWriter, tools: Tools) -> Scan[bool]:
    if not (yield from scanner.accept_after_space(CALL_START)):
        return False
    yield from scanner.skip_space()
    name = _AROUND_THE_NAME.sub("", (yield from scanner.span(ID)))
    if not (name and tools.accepts(name)):
        return False
    if (yield from scanner.accept_after_space(ARGUMENTS)):
        yield from scanner.skip_space()
    if not (yield from scanner.sees(CALL_END)):
        return (yield from read_arguments(name, scanner, writer))
    scanner.claim()
    writer.begin_call(name)
    writer.arguments("{}")
    return True
