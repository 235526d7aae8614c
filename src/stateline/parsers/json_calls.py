"""Parses tool calls that are written as JSON.

Arguments are passed on as the model wrote them, except that Python's spellings become JSON's.
"""

import json
import re
from collections.abc import Callable

from stateline.parsers.deltas import DeltaWriter
from stateline.parsers.scanner import Scan, Scanner, Sink
from stateline.parsers.tools import Tools

ReadCall = Callable[[Scanner, DeltaWriter, Tools], Scan[bool]]

_IN_STRING = re.compile(r"""[^"'\\\x00-\x1f]*""")
_PUNCTUATION = re.compile(r"""[^"'{}<,\w]*""")
_WORD = re.compile(r"[\w']*")  # an apostrophe in a word opens no string
PYTHON_WORDS = {"True": "true", "False": "false", "None": "null"}
_ARGUMENT_KEYS = ("arguments", "parameters")
_STRING_KEYS = ("name", "id", "type", *_ARGUMENT_KEYS)


def read_call(scanner: Scanner, writer: DeltaWriter, tools: Tools) -> Scan[bool]:
    """Read {"name": ..., "arguments": {...}}, and return whether it was a whole, accepted call."""
    if not (yield from scanner.accept_after_space("{")):
        return False
    members: dict[str, str] = {}

    def begin() -> bool:
        name = members.get("name")
        if not (name and tools.accepts(name)):
            return False
        scanner.claim()
        writer.begin_call(name)
        return True

    begun = False
    while True:
        key = yield from _read_string(scanner)
        if key not in _STRING_KEYS or not (yield from scanner.accept_after_space(":")):
            return False
        key = "arguments" if key in _ARGUMENT_KEYS else key
        if key in members:
            return False
        yield from scanner.skip_space()
        if key == "arguments" and (yield from scanner.sees("{")):
            begun = begin()
            # Arguments that come before the name have to wait for it.
            value = yield from read_object(scanner, writer.arguments if begun else None)
        elif key == "arguments" and (yield from scanner.accept("null")):
            value = "{}"
        else:
            value = yield from _read_string(scanner)
        if value is None:
            return False
        members[key] = value
        if not (yield from scanner.accept_after_space(",")):
            break

    # Models forget the last brace. Arguments that are whole need none.
    is_closed = yield from scanner.accept("}")
    if not begun:
        if not (is_closed and begin()):
            return False
        writer.arguments(members.get("arguments") or "{}")
    scanner.claim()
    return True


def read_untagged_call(scanner: Scanner, writer: DeltaWriter, tools: Tools) -> Scan[bool]:
    """Read a call that no tag announces. Only its exact start tells it from other JSON."""
    if not (yield from _accept_all(scanner, "{")):
        return False
    if (yield from _accept_all(scanner, '"type"')) and not (
        yield from _accept_all(scanner, ":", '"function"', ",")
    ):
        return False
    if not (yield from _accept_all(scanner, '"name"', ":", '"')):
        return False
    name = yield from scanner.span(_IN_STRING)
    if name not in tools.schemas or not (yield from scanner.accept('"')):
        return False
    if not (yield from _accept_all(scanner, ",", '"')):
        return False
    if (yield from scanner.span(_IN_STRING)) not in _ARGUMENT_KEYS:
        return False
    if not ((yield from scanner.accept('"')) and (yield from _accept_all(scanner, ":"))):
        return False
    if not (yield from read_arguments(name, scanner, writer)):
        return False
    yield from scanner.accept_after_space("}")
    scanner.claim()
    return True


def read_arguments(name: str, scanner: Scanner, writer: DeltaWriter) -> Scan[bool]:
    """Begin a call if an object comes next, and return whether it was whole."""
    yield from scanner.skip_space()
    if not (yield from scanner.sees("{")):
        return False
    scanner.claim()
    writer.begin_call(name)
    return (yield from read_object(scanner, writer.arguments)) is not None


def read_list(
    scanner: Scanner, writer: DeltaWriter, tools: Tools, read_item: ReadCall
) -> Scan[bool]:
    """Read a JSON list of calls, as far as its items are whole. Return whether they all were."""
    if not (yield from scanner.accept_after_space("[")):
        return False
    while (yield from read_item(scanner, writer, tools)):
        if not (yield from scanner.accept_after_space(",")):
            yield from scanner.accept("]")
            scanner.claim()
            return True
    return False


def read_object(scanner: Scanner, sink: Sink | None) -> Scan[str | None]:
    """Read from a brace to its partner. Return it as JSON, or None if it breaks off."""
    pieces, depth = [], 0

    def write(text: str) -> None:
        pieces.append(text)
        if sink:
            scanner.claim()
            sink(text)

    while True:
        write((yield from scanner.span(_PUNCTUATION)))
        character = yield from scanner.peek()
        if character in ("", "<"):  # a closing tag ends a call that lacks a brace
            return None
        if character in "\"'":
            yield from _read_quoted(scanner, write)
        elif character == ",":
            comma = (yield from scanner.take()) + (yield from scanner.skip_space())
            write(comma[1:] if (yield from scanner.sees("}", "]")) else comma)
        elif character in "{}":
            write((yield from scanner.take()))
            if not (depth := depth + (1 if character == "{" else -1)):
                return "".join(pieces)
        else:
            word = yield from scanner.span(_WORD)
            write(PYTHON_WORDS.get(word, word))


def _accept_all(scanner: Scanner, *literals: str) -> Scan[bool]:
    for literal in literals:
        if not (yield from scanner.accept_after_space(literal)):
            return False
    return True


def _read_string(scanner: Scanner) -> Scan[str | None]:
    yield from scanner.skip_space()
    if not (yield from scanner.sees('"', "'")):
        return None
    pieces: list[str] = []
    yield from _read_quoted(scanner, pieces.append)
    try:
        value = json.loads("".join(pieces))
        value.encode()  # an escape can name half a character, which no client could be sent
    except ValueError:
        return None
    return value


def _read_quoted(scanner: Scanner, write: Sink) -> Scan[None]:
    """Read a string in either kind of quotes, and write it with JSON's quotes and escapes."""
    quote = yield from scanner.take()
    write('"')
    while True:
        yield from scanner.span(_IN_STRING, write)
        character = yield from scanner.take()
        if character in (quote, ""):
            write('"' if character else "")
            return
        if character != "\\":
            write(json.dumps(character)[1:-1])
        elif (yield from scanner.accept("'")):
            write("'")
        elif (yield from scanner.peek()) in '"\\/bfnrtu':
            write("\\" + (yield from scanner.take()))
        else:
            write("\\\\")  # it escapes nothing, as in a regex's \d
