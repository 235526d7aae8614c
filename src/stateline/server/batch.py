"""Answers a file of requests in OpenAI's batch format."""

import asyncio
import shutil
import tempfile
import uuid
from collections.abc import Callable, Iterator
from contextlib import ExitStack, closing, contextmanager, suppress
from pathlib import Path
from typing import BinaryIO, TextIO

import msgspec

from stateline import checks
from stateline.arguments import Settings
from stateline.async_driver import AsyncDriver
from stateline.console import logger, progress
from stateline.errors import EngineDeadError, InvalidArgumentError, StatelineError
from stateline.server import limits
from stateline.server.bodies import Object, read_json
from stateline.server.options import Options
from stateline.server.refusals import describe
from stateline.server.service import Service

_ROW_START = b'{"id":"batch_req_'


def run_batch(settings: Settings, options: Options, source: Path, target: Path) -> None:
    if target.exists() and target.samefile(source):
        raise InvalidArgumentError("The output is the input. Name another file with -o.")
    if target.is_file():
        target = target.resolve()  # or rewriting it would replace a link, and not its file
    with ExitStack() as stack:
        try:
            requests = stack.enter_context(_rereadable(source))
            total = sum(1 for _ in _lines(requests))
            answered = _keep_answers(target)
            file = stack.enter_context(target.open("ab", buffering=0))
        except OSError as error:
            name = error.filename or "the files"
            raise InvalidArgumentError(f"Can't use {name}: {error.strerror}.") from None
        driver = stack.enter_context(closing(AsyncDriver(settings)))
        advance = stack.enter_context(progress("Answering", total))
        batch = _Batch(Service(driver, options, settings.engine.model), answered, file, advance)
        asyncio.run(batch.run(_lines(requests)))
    logger.info("%d line(s): %d answered before, %d failed.", total, batch.skipped, batch.failed)


@contextmanager
def _rereadable(source: Path) -> Iterator[TextIO]:
    """Bytes that aren't UTF-8 are kept, so that they spoil only their own line."""
    with source.open(encoding="utf-8", errors="surrogateescape") as file:
        if file.seekable():
            yield file
            return
        # Counting a pipe's lines would use them up.
        with tempfile.TemporaryFile("w+", encoding="utf-8", errors="surrogateescape") as copy:
            shutil.copyfileobj(file, copy)
            yield copy


def _lines(file: TextIO) -> Iterator[tuple[int, str]]:
    file.seek(0)
    for number, line in enumerate(file, 1):
        # Files that were joined may each have begun with a byte order mark.
        if (line := line.removeprefix("\ufeff")).strip():
            yield number, line


def _keep_answers(target: Path) -> set[str]:
    """Return the ids that an earlier run answered. Drop its errors, and a row that it cut short."""
    if not target.is_file():
        return set()
    answered, draft = set(), target.with_name(f"{target.name}.{uuid.uuid4().hex}")
    try:
        with target.open("rb") as rows, draft.open("wb") as kept:
            draft.chmod(target.stat().st_mode)
            for line in filter(bytes.strip, rows):
                if not _ROW_START.startswith(line[: len(_ROW_START)]):
                    raise InvalidArgumentError(
                        f"{target} holds something other than results. Name another file with -o."
                    )
                with suppress(msgspec.DecodeError, UnicodeError):
                    if (row := msgspec.json.decode(line))["error"] is None:
                        answered.add(row["custom_id"])
                        kept.write(line.rstrip() + b"\n")
        draft.replace(target)
    finally:
        draft.unlink(missing_ok=True)
    return answered


class _Batch:
    def __init__(
        self, service: Service, answered: set[str], file: BinaryIO, advance: Callable[[int], None]
    ) -> None:
        self.skipped = self.failed = 0
        self._service, self._answered, self._file, self._advance = service, answered, file, advance
        self._routes = {"/v1/chat/completions": service.chat, "/v1/completions": service.complete}
        self._first_lines: dict[str, int] = {}

    async def run(self, lines: Iterator[tuple[int, str]]) -> None:
        async def work() -> None:
            for number, line in lines:
                await self._answer(number, line)
                self._advance(1)

        # Enough to keep the engine full, with no more of the file than that in memory.
        await asyncio.gather(*(work() for _ in range(2 * self._service.driver.facts.max_num_seqs)))

    async def _answer(self, number: int, line: str) -> None:
        row: Object = {"id": f"batch_req_{uuid.uuid4().hex}", "custom_id": None, "line": number}
        try:
            checks.integer("A line's length", len(line), high=limits.BODY_BYTES)
            request = read_json(line)
            name = row["custom_id"] = checks.text("custom_id", request.get("custom_id"))
            if (first := self._first_lines.setdefault(name, number)) != number:
                raise InvalidArgumentError(f"Line {first} has the same custom_id. Change one.")
            if name in self._answered:
                self.skipped += 1
                return
            body = await self._generate(request)
            response = {"status_code": 200, "request_id": body["id"], "body": body}
            row.update(response=response, error=None)
        except EngineDeadError:
            raise
        except StatelineError as error:
            self.failed += 1
            details = describe(error)[1]["error"] | {"message": f"Line {number}: {error}"}
            row.update(response=None, error=details)
        self._write(msgspec.json.encode(row) + b"\n")

    def _write(self, data: bytes) -> None:
        try:
            while data:  # a disk that fills takes a part, and only then fails
                data = data[self._file.write(data) :]
        except OSError as error:
            raise StatelineError(
                f"Can't write {self._file.name}: {error.strerror}. A rerun will resume."
            ) from None

    async def _generate(self, request: Object) -> Object:
        checks.one_of("method", request.get("method", "POST"), ["POST"])
        prepare = self._routes[checks.one_of("url", request.get("url"), self._routes)]
        if not isinstance(fields := request.get("body"), dict):
            raise checks.invalid("body", "an object", fields)
        reply = await prepare(fields)
        with self._service.driver.running(reply.jobs) as run:
            return await reply.whole(run)
