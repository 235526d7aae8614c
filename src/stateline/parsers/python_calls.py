"""LFM2's calls, which are a Python list: [f(a="x", n=1), g()]. Their arguments become JSON."""

import json
import re
from contextlib import suppress
from dataclasses import replace

from stateline.parsers.deltas import DeltaWriter
from stateline.parsers.json_calls import PYTHON_WORDS
from stateline.parsers.scanner import Scan, Scanner, Sink
from stateline.parsers.tools import Tools

START, END = "<|tool_call_start|>", "<|tool_call_end|>"
IDENTIFIER = re.compile(r"""[^\s=(),\[\]{}<"']*""")  # looser than Python's, as tools' names are

_WORD = re.compile(r"[\w.+-]*")
_JSON_WORD = re.compile(r"true|false|null|-?(0|[1-9]\d*)(\.\d+)?([eE][+-]?\d+)?", re.ASCII)
_PLAIN_TEXT = re.compile(r"""[^"'\\]*""")
_HEX = re.compile(r"[0-9a-fA-F]*")
_HEX_DIGITS = {"x": 2, "u": 4, "U": 8}
_ESCAPES = dict(zip("\\'\"/abfnrtv", "\\'\"/\a\b\f\n\r\t\v", strict=True))
_OPENING, _CLOSING = {"[": "[", "(": "[", "{": "{"}, {"]": "]", ")": "]", "}": "}"}


def read_python_calls(scanner: Scanner, writer: DeltaWriter, tools: Tools) -> Scan[None]:
    """Read a list of calls as far as they are whole, and then its closing tag."""
    if not (yield from scanner.accept_after_space("[")):
        return
    while (yield from _read_call(scanner, writer, tools)):
        has_comma = yield from scanner.accept_after_space(",")
        if (yield from scanner.accept_after_space("]")) or not has_comma:
            scanner.claim()
            if (yield from scanner.accept_after_space(END)):
                scanner.claim()
            return


def read_untagged_python_calls(scanner: Scanner, writer: DeltaWriter, tools: Tools) -> Scan[None]:
    """These models sometimes repeat a list after its closing tag, which must not call it twice."""
    yield from scanner.skip_space()
    if not writer.calls:
        yield from read_python_calls(scanner, writer, replace(tools, any_name=False))


def _read_call(scanner: Scanner, writer: DeltaWriter, tools: Tools) -> Scan[bool]:
    """Read one call, and return whether it was whole. If not, its JSON is left unfinished."""

    def write(text: str) -> None:
        scanner.claim()
        writer.arguments(text)

    yield from scanner.skip_space()
    name = yield from scanner.span(IDENTIFIER)
    if not (name and tools.accepts(name) and (yield from scanner.accept("("))):
        return False
    writer.begin_call(name)
    write("{")
    separator = ""
    while not (yield from scanner.accept_after_space(")")):
        key = yield from scanner.span(IDENTIFIER)
        if not (key and (yield from scanner.accept_after_space("="))):
            return False
        write(f"{separator}{json.dumps(key, ensure_ascii=False)}: ")
        if not (yield from _read_value(scanner, write)):
            return False
        separator = ", "
        if not ((yield from scanner.accept_after_space(",")) or (yield from scanner.sees(")"))):
            return False
    write("}")
    return True


def _read_value(scanner: Scanner, write: Sink) -> Scan[bool]:
    """Write a Python or JSON literal as JSON, and return whether it was whole."""
    depth = 0
    while True:
        yield from scanner.skip_space()
        character = yield from scanner.peek()
        if character in ('"', "'"):
            if not (yield from _read_string(scanner, write, is_argument=not depth)):
                return False
        elif character in _OPENING:
            write(_OPENING[(yield from scanner.take())])
            depth += 1
        elif depth and character in _CLOSING:
            write(_CLOSING[(yield from scanner.take())])
            depth -= 1
        elif depth and character in (",", ":"):
            yield from scanner.take()
            yield from scanner.skip_space()
            write("" if (yield from scanner.sees(*_CLOSING)) else f"{character} ")
        elif word := _json_word((yield from scanner.span(_WORD))):
            is_key = depth and (yield from scanner.look_ahead(scanner.accept_after_space(":")))
            write(f'"{word}"' if is_key else word)  # JSON's keys are strings
        else:
            return False
        if not depth:
            return True


def _json_word(word: str) -> str | None:
    """Spell a constant or a number as JSON does. Models also write such as 07, .5 and 1_000."""
    if _JSON_WORD.fullmatch(word := PYTHON_WORDS.get(word, word)):
        return word
    for number in (int, float):
        with suppress(ValueError):
            return json.dumps(number(word), allow_nan=False)
    return None


def _read_string(scanner: Scanner, write: Sink, is_argument: bool) -> Scan[bool]:
    """Pass a string on as it comes. Return False if the reply ends first."""

    def write_text(text: str) -> None:
        write(json.dumps(text, ensure_ascii=False)[1:-1])

    quote = yield from scanner.take()
    if (yield from scanner.accept(quote * 2)):
        quote *= 3
    write('"')
    while True:
        yield from scanner.span(_PLAIN_TEXT, write_text)
        if (yield from scanner.accept(quote)):
            # Models leave the quotes inside an argument unescaped.
            if not is_argument or (yield from scanner.look_ahead(_ends_argument(scanner))):
                write('"')
                return True
            write_text(quote)
        elif (yield from scanner.accept("\\")):
            write((yield from _read_escape(scanner)))
        elif character := (yield from scanner.take()):
            write_text(character)
        else:
            return False


def _read_escape(scanner: Scanner) -> Scan[str]:
    """Return JSON for what follows a backslash. If it escapes nothing, the backslash stays."""
    letter, digits = (yield from scanner.peek()), ""
    if letter in _ESCAPES:
        return json.dumps(_ESCAPES[(yield from scanner.take())])[1:-1]
    if letter not in _HEX_DIGITS:
        return "\\\\"
    yield from scanner.take()
    while len(digits) < _HEX_DIGITS[letter]:
        if not ((digit := (yield from scanner.peek())) and _HEX.fullmatch(digit)):
            break
        digits += yield from scanner.take()
    if len(digits) == _HEX_DIGITS[letter] and int(digits, 16) <= 0x10FFFF:
        return json.dumps(chr(int(digits, 16)))[1:-1]
    return f"\\\\{letter}{digits}"


def _ends_argument(scanner: Scanner) -> Scan[bool]:
    """Return whether what follows continues the call, and so is no part of a string."""
    has_comma = yield from scanner.accept_after_space(",")
    if (yield from scanner.accept_after_space(")")):
        yield from scanner.skip_space()
        return (yield from scanner.peek()) in ("", ",", "]", "<")
    key = yield from scanner.span(IDENTIFIER)
    if not (key or (yield from scanner.peek())):
        return True
    return has_comma and bool(key) and (yield from scanner.accept_after_space("="))
