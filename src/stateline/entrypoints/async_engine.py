"""Joins the frontend to an engine in another process, for many callers on one event loop."""

import asyncio
import time
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Protocol

from stateline.config.arguments import Settings
from stateline.config.engine import EngineConfig
from stateline.console import logger
from stateline.engine.client import commands as wire
from stateline.engine.client.multiprocess import EngineProcess
from stateline.errors import EngineDeadError, GenerationError, InvalidArgumentError, StatelineError
from stateline.frontend.input_processor import Frontend
from stateline.frontend.lengths import SERVER_LIMITS
from stateline.frontend.request_state import RequestState
from stateline.grammar.vocabulary import Vocabulary
from stateline.loading.files import ModelFiles
from stateline.outputs import Metric, RequestOutput
from stateline.protocol.engine_messages import EngineOutput, EngineStats
from stateline.protocol.worker_messages import ModelFacts


class Observer(Protocol):
    def on_tokens(self, count: int, seconds_since_last: float | None) -> None: ...
    def on_first_token(self, output: RequestOutput) -> None: ...
    def on_finished(self, output: RequestOutput) -> None: ...


class Run:
    """Yields the places of the sequences that have changed, counted through its jobs' choices.

    Updates go into the jobs whether or not anyone iterates. So a slow reader holds nothing up,
    and finds more in each change.
    """

    def __init__(self) -> None:
        self.open_ids: set[int] = set()
        self._changed: set[int] = set()
        self._error: StatelineError | None = None
        self._news = asyncio.Event()

    def note(self, place: int) -> None:
        self._changed.add(place)
        self._news.set()

    def fail(self, error: StatelineError) -> None:
        self._error = error
        self._news.set()

    def __aiter__(self) -> "Run":
        return self

    async def __anext__(self) -> list[int]:
        if not (self.open_ids or self._news.is_set()):
            raise StopAsyncIteration
        await self._news.wait()
        self._news.clear()
        if self._error:
            raise self._error
        changed, self._changed = self._changed, set()
        return sorted(changed)


@dataclass(slots=True)
class _Sequence:
    run: Run
    place: int
    job: RequestState
    choice: int
    last_token_time: float | None = None


class AsyncEngine(Frontend):
    """What `AsyncLLM` and the server share."""

    def __init__(self, settings: Settings) -> None:
        self._engine = EngineProcess()  # it imports torch while the tokenizer loads here
        try:
            super().__init__(settings)
        except BaseException:
            self._engine.close()
            raise
        if self.tokenizer:
            self.tokenizer.limits = SERVER_LIMITS
        self.stats = EngineStats(running=0, waiting=0, arena_usage=0.0, preemptions=0)
        self.failure: str | None = None
        self.observer: Observer | None = None
        self._sequences: dict[int, _Sequence] = {}
        self._listener: asyncio.Task[None] | None = None

    def _start_engine(
        self, config: EngineConfig, files: ModelFiles, vocabulary: Vocabulary | None
    ) -> ModelFacts:
        return self._engine.start(config, vocabulary)

    @property
    def open_sequences(self) -> int:
        return len(self._sequences)

    def metrics(self) -> list[Metric]:
        return self._totals.report(self._files.name, self.stats)

    def check_health(self) -> None:
        if self.failure:
            raise EngineDeadError(self.failure)
        self._engine.check_alive()

    def reset_prefix_cache(self) -> None:
        """Commands keep their order, so this is done before any later request starts."""
        self.check_health()
        self._engine.send(wire.ResetCache())

    def listen(self) -> None:
        """Take in the engine's reports from now on, in the running event loop."""
        listener, loop = self._listener, asyncio.get_running_loop()
        if self.failure or (listener and not listener.done() and listener.get_loop() is loop):
            return
        self._stop_listening()
        self._listener = loop.create_task(self._listen())

    @contextmanager
    def running(self, jobs: list[RequestState]) -> Iterator[Run]:
        """Queue the jobs. Whatever is unfinished when the block is left is aborted."""
        self.check_health()
        self.listen()
        run, adds, sequences = Run(), [], dict[int, _Sequence]()
        for job in jobs:
            requests = self._requests(job, watched=True)
            adds.append(wire.Add(requests[0], [request.id for request in requests]))
            for request in requests:
                sequences[request.id] = _Sequence(run, len(sequences), job, request.choice)
        self._engine.send(adds)
        self._sequences |= sequences
        run.open_ids.update(sequences)
        try:
            yield run
        finally:
            self.abort(run)

    def abort(self, run: Run) -> None:
        if run.open_ids and not self.failure:
            self._engine.send(wire.Abort(list(run.open_ids)))
        while run.open_ids:
            self._sequences.pop(run.open_ids.pop()).run.note(0)

    def fail(self, reason: str) -> None:
        """End every open request, and refuse all later ones."""
        self.failure = self.failure or reason
        for sequence in self._sequences.values():
            sequence.run.fail(EngineDeadError(self.failure))

    def close(self) -> None:
        self.fail("The engine has been shut down.")
        self._stop_listening()
        self._engine.close()

    def _stop_listening(self) -> None:
        if self._listener and not self._listener.get_loop().is_closed():
            self._listener.cancel()

    async def _listen(self) -> None:
        socket = self._engine.listen()
        try:
            while True:
                for report in await self._engine.receive(socket):
                    now = time.time()
                    self.stats = report.stats
                    for update in report.updates:
                        # An aborted sequence's last updates may still be on their way.
                        if sequence := self._sequences.get(update.request_id):
                            self._absorb(sequence, update, now)
                await asyncio.sleep(0)  # let the readers run, even if more reports wait
        except EngineDeadError as error:
            self.fail(str(error))
        except Exception as error:  # or every open request would wait for ever
            logger.exception("The engine's report couldn't be taken in.")
            self.fail(f"The engine's report couldn't be taken in: {error!r}.")

    def _absorb(self, sequence: _Sequence, update: EngineOutput, now: float) -> None:
        run, output = sequence.run, sequence.job.output
        if update.error:
            if update.is_callers_fault:
                run.fail(InvalidArgumentError(update.error))
            else:
                logger.error("Request %s failed: %s", output.request_id, update.error)
                run.fail(GenerationError(update.error))
            self.abort(run)
            return
        had_token = output.metrics.first_token_time is not None
        if sequence.job.absorb(sequence.choice, update, now):
            self._engine.send(wire.Abort([update.request_id]))
        if not update.token_ids:
            return
        run.note(sequence.place)
        if output.outputs[sequence.choice].finish_reason:
            del self._sequences[update.request_id]
            run.open_ids.remove(update.request_id)
        if output.finished:
            self._totals.count(output)
        if self.observer:
            last, sequence.last_token_time = sequence.last_token_time, now
            self.observer.on_tokens(len(update.token_ids), None if last is None else now - last)
            if not had_token:
                self.observer.on_first_token(output)
            if output.finished:
                self.observer.on_finished(output)
