"""Answers a file of requests in OpenAI's batch format."""

import asyncio
import uuid
from collections.abc import Callable, Iterator
from contextlib import closing, suppress
from pathlib import Path
from typing import BinaryIO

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
    try:
        total = sum(1 for _ in _lines(source))
        answered = _keep_answers(target)
        file = target.open("ab", buffering=0)
    except OSError as error:
        raise InvalidArgumentError(f"Can't use {error.filename}: {error.strerror}.") from None
    with file, closing(AsyncDriver(settings)) as driver, progress("Answering", total) as advance:
        batch = _Batch(Service(driver, options, settings.engine.model), answered, file, advance)
        asyncio.run(batch.run(_lines(source)))
    logger.info("%d line(s): %d answered before, %d failed.", total, batch.skipped, batch.failed)


def _lines(source: Path) -> Iterator[tuple[int, str]]:
    """Bytes that aren't UTF-8 are kept, so that they spoil only their own line."""
    with source.open(encoding="utf-8-sig", errors="surrogateescape") as file:
        yield from ((number, line) for number, line in enumerate(file, 1) if line.strip())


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
        self._file.write(msgspec.json.encode(row) + b"\n")

    async def _generate(self, request: Object) -> Object:
        checks.one_of("method", request.get("method", "POST"), ["POST"])
        prepare = self._routes[checks.one_of("url", request.get("url"), self._routes)]
        if not isinstance(fields := request.get("body"), dict):
            raise checks.invalid("body", "an object", fields)
        reply = await prepare(fields)
        with self._service.driver.running(reply.jobs) as run:
            return await reply.whole(run)
