"""The format of a results file: writes a row, and finds the answers among stored rows.

docs/batch.md describes each version. Every earlier one must stay readable.
"""

import codecs
import re
import uuid
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import NamedTuple

import msgspec

from stateline.entrypoints.server.codecs.openai_base import OpenAICodec
from stateline.entrypoints.server.json_input import JsonObject
from stateline.errors import InvalidArgumentError, StatelineError

FORMAT_VERSION = 2
_ID_PREFIX = "batch_req_"
_ROW_START = b'{"id":"batch_req_'
# Where a damaged line is cut: at the zeros that a crash leaves, and before each row. A row's start
# can't occur inside a string, where its quotes would be escaped.
_FRAGMENT = re.compile(rb'[^\0](?:(?!\{"id": ?"batch_req_)[^\0])*+')


class StoredAnswer(NamedTuple):
    """Where an answered row lies in its file, in bytes, without the space around it."""

    start: int
    end: int
    custom_id: str


def answer_row(custom_id: str, line: int, fingerprint: JsonObject, body: JsonObject) -> bytes:
    response = {"status_code": 200, "request_id": body["id"], "body": body}
    return _row(custom_id, line, fingerprint=fingerprint, response=response, error=None)


def error_row(custom_id: str | None, line: int, error: StatelineError) -> bytes:
    # A message may quote input that isn't valid Unicode.
    message = f"Line {line}: {error}".encode(errors="backslashreplace").decode()
    details = OpenAICodec.error_body(error)["error"] | {"message": message}
    return _row(custom_id, line, response=None, error=details)


def _row(custom_id: str | None, line: int, **outcome: object) -> bytes:
    head = {"id": _ID_PREFIX + uuid.uuid4().hex, "custom_id": custom_id, "line": line}
    return msgspec.json.encode(head | {"format_version": FORMAT_VERSION} | outcome) + b"\n"


def find_answers(path: Path, lines: Iterable[bytes]) -> list[StoredAnswer]:
    """List the answered rows, and pass over failed rows and those that a crash has cut.

    What is passed over will be deleted, so a file that holds anything else is refused.
    """
    answers, offset, has_rows = [], 0, False
    first_zeroed = None  # the first line with something unknown beside zeros
    for number, line in enumerate(lines, 1):
        for start, text, row in _fragments(line):
            if row is not None:
                has_rows = True
                _check_version(path, row)
                if _is_answer(row):
                    start += offset
                    answers.append(StoredAnswer(start, start + len(text), str(row["custom_id"])))
            elif not _is_cut_row(text, line):
                if b"\0" not in line:
                    raise _not_results(path, number)
                first_zeroed = first_zeroed or number
        offset += len(line)
    if first_zeroed and not has_rows:  # a binary file, and not a row whose start was lost
        raise _not_results(path, first_zeroed)
    return answers


def _fragments(line: bytes) -> Iterator[tuple[int, bytes, JsonObject | None]]:
    """Yield each part of a line: its offset, its text, and the row that it is, if it is one."""
    if row := _decode(text := _trim(line)):
        yield line.index(text), text, row
        return
    for match in _FRAGMENT.finditer(line):
        if text := _trim(match[0]):
            yield line.index(text, match.start()), text, _decode(text)


def _trim(text: bytes) -> bytes:
    return text.removeprefix(codecs.BOM_UTF8).strip()


def _decode(text: bytes) -> JsonObject | None:
    try:
        row = msgspec.json.decode(text)
    except (msgspec.DecodeError, UnicodeError, RecursionError):
        return None
    is_row = isinstance(row, dict) and str(row.get("id")).startswith(_ID_PREFIX)
    return row if is_row else None


def _is_answer(row: JsonObject) -> bool:
    match row:
        case {"custom_id": _, "response": {"body": dict()} as response} if not row.get("error"):
            return bool(response.get("status_code", 200) == 200)
    return False


def _is_cut_row(text: bytes, line: bytes) -> bool:
    """Whether this is only a row's start. A whole line that doesn't parse was edited instead."""
    start = text[: 2 * len(_ROW_START)].replace(b" ", b"")[: len(_ROW_START)]
    is_whole = text == _trim(line) and text.endswith(b"}") and line.endswith(b"\n")
    return _ROW_START.startswith(start) and not is_whole


def _check_version(path: Path, row: JsonObject) -> None:
    if (version := row.get("format_version") or 1) not in range(1, FORMAT_VERSION + 1):
        raise InvalidArgumentError(
            f"{path} has rows of format version {version!r:.20}, and this release reads up to "
            f"{FORMAT_VERSION}. Upgrade Stateline, or name another file with -o."
        )


def _not_results(path: Path, line: int) -> InvalidArgumentError:
    return InvalidArgumentError(
        f"Line {line} of {path} isn't a row of results in UTF-8. Name another file with -o, or "
        "mend or delete that line."
    )
