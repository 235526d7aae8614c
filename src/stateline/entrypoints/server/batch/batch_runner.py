"""Runs a batch: decides which stored answers still hold, and answers the other lines."""

import asyncio
import reprlib
from collections import defaultdict
from collections.abc import Callable, Iterator
from contextlib import closing
from pathlib import Path

from stateline.config import checks
from stateline.config.arguments import Settings
from stateline.console import logger, progress
from stateline.entrypoints.async_engine import AsyncEngine
from stateline.entrypoints.server.batch.fingerprint import Fingerprinter
from stateline.entrypoints.server.batch.input_file import InputFile, InputLine
from stateline.entrypoints.server.batch.result_rows import StoredAnswer, answer_row, error_row
from stateline.entrypoints.server.batch.results_file import ResultsFile
from stateline.entrypoints.server.codecs import CODECS
from stateline.entrypoints.server.generation.service import GenerationService
from stateline.entrypoints.server.json_input import JsonObject
from stateline.entrypoints.server.server_args import ServerArgs
from stateline.errors import EngineDeadError, GenerationError, InvalidArgumentError, StatelineError

_URLS = ("/v1/chat/completions", "/v1/completions")  # those that `Fingerprinter` understands


def run_batch(
    settings: Settings, args: ServerArgs, source: Path, target: Path, *, replace_stale: bool = False
) -> None:
    if target.is_file() and target.samefile(source):
        raise InvalidArgumentError("The output is the input. Name another file with -o.")
    with InputFile.open(source) as requests, ResultsFile.open(target) as results:
        fingerprinter = Fingerprinter(settings, args)
        stale = _find_stale(requests, results, fingerprinter)
        if stale and not replace_stale:
            raise _stale_error(target, stale)
        kept = [answer for answer in results.answers if answer not in stale]
        with closing(AsyncEngine(settings)) as engine:
            service = GenerationService(engine, args, settings.engine.model)
            results.keep_only(kept)  # only now, so that a model that can't load costs no row
            batch = _BatchRunner(service, fingerprinter, results, kept)
            with progress("Answering", len(requests)) as advance:
                asyncio.run(batch.run(iter(requests), advance))
    requests.check_unchanged()
    logger.info(
        "%d line(s): %d answered before, %d failed.", len(requests), batch.skipped, batch.failed
    )


def _find_stale(
    requests: InputFile, results: ResultsFile, fingerprinter: Fingerprinter
) -> dict[StoredAnswer, list[str]]:
    """Map each stored answer that no longer fits its `custom_id` to the parts that changed."""
    unchecked = defaultdict[str, list[StoredAnswer]](list)
    for answer in results.answers:
        unchecked[answer.custom_id].append(answer)
    stale = {}
    for line in requests if unchecked else ():
        try:
            custom_id, request = line.parse()
        except StatelineError:
            continue  # it will get an error row
        for answer in unchecked.pop(custom_id, ()):
            if changes := fingerprinter.changes(request, results.read(answer)):
                stale[answer] = changes
    requests.check_unchanged()
    return stale


def _stale_error(target: Path, stale: dict[StoredAnswer, list[str]]) -> InvalidArgumentError:
    first, changes = next(iter(stale.items()))
    causes = [
        f"the {name}" if name in ("request", "model") else "--" + name.replace("_", "-")
        for name in changes
    ]
    return InvalidArgumentError(
        f"{len(stale)} answer(s) in {target} are stale. The first, for custom_id "
        f"{reprlib.repr(first.custom_id)}, predates a change to {' and '.join(causes)}. "
        "Name another file with -o, or pass --replace-stale to delete them and answer again."
    )


class _BatchRunner:
    """Gives each line that has no answer yet one row, which holds its answer or its error."""

    def __init__(
        self,
        service: GenerationService,
        fingerprinter: Fingerprinter,
        results: ResultsFile,
        kept: list[StoredAnswer],
    ) -> None:
        self.skipped = self.failed = 0
        self._service, self._fingerprinter = service, fingerprinter
        self._results, self._answered = results, {answer.custom_id for answer in kept}
        self._first_lines: dict[str, int] = {}

    async def run(self, lines: Iterator[InputLine], advance: Callable[[int], None]) -> None:
        async def work() -> None:
            for line in lines:
                if row := await self._row_for(line):
                    self._results.append(row)
                advance(1)

        # Enough to keep the replicas full, with no more of the file than that in memory.
        engine = self._service.engine
        at_once = 2 * engine.facts.max_num_seqs * engine.config.data_parallel_size
        await asyncio.gather(*(work() for _ in range(at_once)))

    async def _row_for(self, line: InputLine) -> bytes | None:
        custom_id = None
        try:
            custom_id, request = line.parse()
            if (first := self._first_lines.setdefault(custom_id, line.number)) != line.number:
                raise InvalidArgumentError(f"Line {first} has the same custom_id. Change one.")
            if custom_id in self._answered:
                self.skipped += 1
                return None
            fingerprint = self._fingerprinter.of_request(request)
            response = await self._generate(custom_id, request)
            fingerprint |= self._fingerprinter.of_context(request, response)
            return answer_row(custom_id, line.number, fingerprint, response)
        except EngineDeadError:
            raise
        except StatelineError as error:
            failure = error
        except Exception as error:  # or this line would end every rerun too
            logger.exception("Line %d couldn't be answered.", line.number)
            failure = GenerationError(f"Stateline failed with {error!r}. The log has more.")
        self.failed += 1
        return error_row(custom_id, line.number, failure)

    async def _generate(self, custom_id: str, request: JsonObject) -> JsonObject:
        checks.one_of("method", request.get("method", "POST"), ["POST"])
        codec_type = CODECS[checks.one_of("url", request.get("url"), _URLS)]
        if not isinstance(fields := request.get("body"), dict):
            raise checks.invalid("body", "an object", fields)
        codec = await codec_type.prepare(self._service, fields, None, custom_id)
        with self._service.engine.running(codec.generation.requests) as stream:
            reply = codec.reply(await codec.generation.take_all(stream))
        return reply | {"choices": await asyncio.to_thread(list, reply["choices"])}
