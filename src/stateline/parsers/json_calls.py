"""Calls that are written as JSON.

Arguments are passed on as the model wrote them, except that Python's spellings become JSON's.
"""

import json
import re
from collections.abc import Callable

from stateline.parsers.reader import Reader, Reading, Sink
from stateline.parsers.tools import Tools
from stateline.parsers.writer import Writer

_IN_STRING = re.compile(r"""[^"'\\\x00-\x1f]*""")
_PUNCTUATION = re.compile(r"""[^"'{}<,\w]*""")
_WORD = re.compile(r"[\w']*")  # an apostrophe in a word opens no string
_PYTHON_WORDS = {"True": "true", "False": "false", "None": "null"}
_ARGUMENT_KEYS = ("arguments", "parameters")
_STRING_KEYS = ("name", "id", "type", *_ARGUMENT_KEYS)


def read_call(reader: Reader, writer: Writer, accepts: Callable[[str], bool]) -> Reading[bool]:
    """Read {"name": ..., "arguments": {...}}, and return whether it was whole.

    An object with a name that `accepts` turns down is no call.
    """
    if not (yield from reader.accept_after_space("{")):
        return False
    members: dict[str, str] = {}

    def begin() -> bool:
        name = members.get("name")
        if not (name and accepts(name)):
            return False
        reader.claim()
        writer.begin_call(name)
        return True

    begun = False
    while True:
        key = yield from _read_string(reader)
        if key not in _STRING_KEYS or not (yield from reader.accept_after_space(":")):
            return False
        key = "arguments" if key in _ARGUMENT_KEYS else key
        if key in members:
            return False
        yield from reader.skip_space()
        if key == "arguments" and (yield from reader.sees("{")):
            begun = begin()
            # Arguments that come before the name have to wait for it.
            value = yield from read_object(reader, writer.arguments if begun else None)
        elif key == "arguments" and (yield from reader.accept("null")):
            value = "{}"
        else:
            value = yield from _read_string(reader)
        if value is None:
            return False
        members[key] = value
        if not (yield from reader.accept_after_space(",")):
            break

    # Models forget the last brace. Arguments that are whole need none.
    if not ((yield from reader.accept("}")) or begun):
        return False
    if not begun:
        if not begin():
            return False
        writer.arguments(members.get("arguments") or "{}")
    reader.claim()
    return True


def read_untagged_call(reader: Reader, writer: Writer, tools: Tools) -> Reading[bool]:
    """Read a call that no tag announces. Only its exact start tells it from other JSON."""
    if not (yield from _accept_all(reader, "{")):
        return False
    if (yield from _accept_all(reader, '"type"')) and not (
        yield from _accept_all(reader, ":", '"function"', ",")
    ):
        return False
    if not (yield from _accept_all(reader, '"name"', ":", '"')):
        return False
    name = yield from reader.span(_IN_STRING)
    if name not in tools.schemas or not (yield from reader.accept('"')):
        return False
    if not (yield from _accept_all(reader, ",", '"')):
        return False
    if (yield from reader.span(_IN_STRING)) not in _ARGUMENT_KEYS:
        return False
    if not ((yield from reader.accept('"')) and (yield from _accept_all(reader, ":"))):
        return False
    if not (yield from read_arguments(name, reader, writer)):
        return False
    yield from reader.accept_after_space("}")
    reader.claim()
    return True


def read_arguments(name: str, reader: Reader, writer: Writer) -> Reading[bool]:
    """Begin a call if an object comes next, and return whether it was whole."""
    yield from reader.skip_space()
    if not (yield from reader.sees("{")):
        return False
    reader.claim()
    writer.begin_call(name)
    return (yield from read_object(reader, writer.arguments)) is not None


def read_list(reader: Reader, read_item: Callable[[], Reading[bool]]) -> Reading[None]:
    if not (yield from reader.accept_after_space("[")):
        return
    while (yield from read_item()):
        if not (yield from reader.accept_after_space(",")):
            yield from reader.accept("]")
            reader.claim()
            return


def read_object(reader: Reader, sink: Sink | None) -> Reading[str | None]:
    """Read from a brace to its partner. Return it as JSON, or None if it breaks off."""
    pieces, depth = [], 0

    def write(text: str) -> None:
        pieces.append(text)
        if sink:
            reader.claim()
            sink(text)

    while True:
        write((yield from reader.span(_PUNCTUATION)))
        character = yield from reader.peek()
        if character in ("", "<"):  # a closing tag ends a call that lacks a brace
            return None
        if character in "\"'":
            yield from _read_quoted(reader, write)
        elif character == ",":
            comma = (yield from reader.take()) + (yield from reader.skip_space())
            write(comma[1:] if (yield from reader.sees("}", "]")) else comma)
        elif character in "{}":
            write((yield from reader.take()))
            if not (depth := depth + (1 if character == "{" else -1)):
                return "".join(pieces)
        else:
            word = yield from reader.span(_WORD)
            write(_PYTHON_WORDS.get(word, word))


def _accept_all(reader: Reader, *literals: str) -> Reading[bool]:
    for literal in literals:
        if not (yield from reader.accept_after_space(literal)):
            return False
    return True


def _read_string(reader: Reader) -> Reading[str | None]:
    yield from reader.skip_space()
    if not (yield from reader.sees('"', "'")):
        return None
    pieces: list[str] = []
    yield from _read_quoted(reader, pieces.append)
    try:
        value = json.loads("".join(pieces))
        value.encode()  # an escape can name half a character, which no client could be sent
    except ValueError:
        return None
    return value


def _read_quoted(reader: Reader, write: Sink) -> Reading[None]:
    """Read a string in either kind of quotes, and write it with JSON's quotes and escapes."""
    quote = yield from reader.take()
    write('"')
    while True:
        yield from reader.span(_IN_STRING, write)
        character = yield from reader.take()
        if character in (quote, ""):
            write('"' if character else "")
            return
        if character != "\\":
            write(json.dumps(character)[1:-1])
        elif (yield from reader.accept("'")):
            write("'")
        elif (yield from reader.peek()) in '"\\/bfnrtu':
            write("\\" + (yield from reader.take()))
        else:
            write("\\\\")  # it escapes nothing, as in a regex's \d
