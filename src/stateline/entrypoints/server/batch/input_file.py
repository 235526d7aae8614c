"""Reads a batch's requests, one to a line."""

import shutil
import tempfile
from array import array
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import NamedTuple, TextIO

from stateline.config import checks
from stateline.entrypoints.server import request_limits as limits
from stateline.entrypoints.server.json_input import JsonObject, read_json
from stateline.errors import InvalidArgumentError, StatelineError


class InputLine(NamedTuple):
    """A line of the input that isn't blank. Numbers start at 1."""

    number: int
    text: str

    def parse(self) -> tuple[str, JsonObject]:
        """Return its `custom_id`, and the whole request."""
        if len(self.text) > limits.BODY_BYTES:
            raise InvalidArgumentError(
                f"The line is longer than {limits.BODY_BYTES:,} characters. Put each request on "
                "a line of its own, and link to large images."
            )
        request = read_json(self.text.encode(errors="surrogatepass"))  # for the parser to refuse
        return checks.text("custom_id", request.get("custom_id")), request


class InputFile:
    """The lines that the input had when it was opened.

    Only a hash of each is kept, since the file may be larger than memory. A later pass ends at
    the first line that differs, so `check_unchanged` must follow it.
    """

    def __init__(self, path: Path, file: TextIO) -> None:
        self._path, self._file = path, file
        self._changed = False
        file.seek(0)
        if "\0" in file.read(4):
            raise InvalidArgumentError(
                f"{path} isn't UTF-8 text: it has NUL bytes, as UTF-16 and compressed files do. "
                "Unpack it, or save it as UTF-8, for example with `iconv -f UTF-16 -t UTF-8`."
            )
        self._hashes = array("q", map(hash, self._read()))
        self._check_is_batch()

    @classmethod
    @contextmanager
    def open(cls, path: Path) -> Iterator["InputFile"]:
        with ExitStack() as stack:
            try:
                # Bytes that aren't UTF-8 are kept, so that they spoil only their own line.
                file = stack.enter_context(path.open(encoding="utf-8", errors="surrogateescape"))
                if not file.seekable():  # counting a pipe's lines would use them up
                    copy = stack.enter_context(
                        tempfile.TemporaryFile("w+", encoding="utf-8", errors="surrogateescape")
                    )
                    shutil.copyfileobj(file, copy)
                    file = copy
                requests = cls(path, file)
            except OSError as error:
                raise InvalidArgumentError(f"Can't read {path}: {error.strerror}.") from None
            yield requests

    def __len__(self) -> int:
        return len(self._hashes)

    def __iter__(self) -> Iterator[InputLine]:
        lines = self._read()
        for counted in self._hashes:
            if (line := next(lines, None)) is None or hash(line) != counted:
                self._changed = True
                return
            yield line
        self._changed |= next(lines, None) is not None

    def check_unchanged(self) -> None:
        if self._changed:
            raise StatelineError(
                f"{self._path} changed during the run, so some of its lines are unanswered. "
                "Run again once it is complete, which will resume."
            )

    def _check_is_batch(self) -> None:
        """Refuse a file in another format, which would get a misleading error for every line."""
        first_error = None
        for line in self._read():
            try:
                line.parse()
                return
            except StatelineError as error:
                first_error = first_error or f"Line {line.number}: {error}"
        if first_error:
            raise InvalidArgumentError(
                f"No line of {self._path} is a request. Each must be a whole JSON object with a "
                "custom_id, as `jq -c '.[]'` makes of an array, and `jq -c .` of indented "
                f"objects. {first_error}"
            )

    def _read(self) -> Iterator[InputLine]:
        """Yield the lines, cut just past the limit so that none can fill memory."""
        most, number = limits.BODY_BYTES + 2, 0  # with room for a byte order mark
        try:
            self._file.seek(0)
            while text := self._file.readline(most):
                number, rest = number + 1, text
                while len(rest) == most and not rest.endswith("\n"):
                    rest = self._file.readline(most)
                # Files that were joined may each have begun with a byte order mark.
                if (text := text.removeprefix("\ufeff").removesuffix("\n")).strip():
                    yield InputLine(number, text)
        except OSError as error:
            raise StatelineError(f"Can't read {self._path}: {error.strerror}.") from None
