"""Qwen3-Coder's calls: <function=name><parameter=key>value</parameter></function>.

Nothing in a value is escaped, and models forget closing tags. So a tag ends a value only if what
follows it continues the call.
"""

import json
import re

from stateline.parsers.deltas import DeltaWriter
from stateline.parsers.scanner import Scan, Scanner, Sink
from stateline.parsers.tools import Tools
from stateline.parsers.xml_values import Parameters, is_free_text, typed_value

NAME = re.compile(r"[^<>\n]*")
# The line break before a tag is no part of the value.
_VALUE_ENDS = ("\n</parameter>", "</parameter>", "\n<parameter=", "\n</function>", "\n</tool_call>")
_ONE_LINE_VALUE_ENDS = (*_VALUE_ENDS, "<parameter=", "</function>", "</tool_call>")
_AFTER_FUNCTION = ("</tool_call>", "<tool_call>", "<function=")


def read_function(scanner: Scanner, writer: DeltaWriter, tools: Tools) -> Scan[bool]:
    """Read one call, and return whether it was whole. If not, its JSON is left unfinished."""
    name = yield from _read_tag(scanner, "<function=")
    if not (name and tools.accepts(name)):
        return False
    scanner.claim()
    writer.begin_call(name)
    writer.arguments("{")
    parameters = Parameters(tools.schemas.get(name, {}))
    is_closed = True
    while True:
        yield from scanner.skip_space()
        if (yield from scanner.accept("</function>")) or (
            yield from scanner.sees(*_AFTER_FUNCTION)
        ):
            break
        if is_closed and not (yield from scanner.peek()) and scanner.finish_reason == "stop":
            break  # the model ended its turn without the last tags
        if not (key := (yield from _read_tag(scanner, "<parameter="))):
            return False
        scanner.claim()
        writer.arguments(f"{', ' if parameters.given else ''}{_as_json(key)}: ")
        parameters.given.add(key)
        is_closed = yield from _read_value(scanner, writer, parameters, key, tools.constrained)
    scanner.claim()
    writer.arguments("}")
    return True


def _read_tag(scanner: Scanner, opening: str) -> Scan[str | None]:
    if not (yield from scanner.accept_after_space(opening)):
        return None
    name = (yield from scanner.span(NAME)).strip()
    return name if (yield from scanner.accept(">")) else None


def _read_value(
    scanner: Scanner, writer: DeltaWriter, parameters: Parameters, key: str, constrained: bool
) -> Scan[bool]:
    """Write one argument's value as JSON, and return whether it was whole."""
    alternatives = parameters.alternatives(key)
    if is_free_text(alternatives):  # it may be a whole file, so it is passed on as it comes
        writer.arguments('"')
        is_whole = yield from _read_text(
            scanner, lambda text: writer.arguments(_as_json(text)[1:-1]), parameters, constrained
        )
        writer.arguments('"' if is_whole else "")
    else:
        pieces: list[str] = []
        is_whole = yield from _read_text(scanner, pieces.append, parameters, constrained)
        value = typed_value("".join(pieces), alternatives)
        parameters.filter_variants(key, value)
        writer.arguments(_as_json(value))
    yield from scanner.accept_after_space("</parameter>")
    scanner.claim()
    return is_whole


def _read_text(
    scanner: Scanner, sink: Sink, parameters: Parameters, constrained: bool
) -> Scan[bool]:
    """Pass on a value's text, up to the tag that ends it. Return False if the reply ends first."""
    is_multiline = yield from scanner.accept("\n")
    if is_multiline and constrained:
        # The grammar ends it at the first closing tag that begins a line.
        return (yield from scanner.sees("</parameter>")) or (
            yield from scanner.until(("\n</parameter>",), sink)
        )
    ends = _VALUE_ENDS if is_multiline or constrained else _ONE_LINE_VALUE_ENDS
    while (yield from scanner.until(ends, sink)):
        if (yield from scanner.look_ahead(_ends_value(scanner, parameters, is_multiline))):
            return True
        yield from scanner.take(sink)
    return False


def _ends_value(scanner: Scanner, parameters: Parameters, is_multiline: bool) -> Scan[bool]:
    """Return whether the next tag ends the value, rather than being part of its text."""
    begins_line = yield from scanner.accept("\n")
    closes = yield from scanner.accept("</parameter>")
    is_in_place = closes and (begins_line or not is_multiline)
    yield from scanner.skip_space()
    if (yield from scanner.sees("<parameter=")):
        key = yield from _read_tag(scanner, "<parameter=")
        return is_in_place or bool(key and parameters.awaits(key))
    if (yield from scanner.accept("</function>")) and is_in_place:
        return True
    if (yield from scanner.accept_after_space("</tool_call>")) and is_in_place:
        return True
    yield from scanner.skip_space()
    return not (yield from scanner.peek()) or (yield from scanner.sees(*_AFTER_FUNCTION[1:]))


def _as_json(value: object) -> str:
    return json.dumps(value, ensure_ascii=False)
