"""Joins the frontend to an engine in this process, and steps it until a batch is done."""

import gc
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager

from stateline.config.arguments import Settings
from stateline.config.engine import EngineConfig
from stateline.console import logger
from stateline.engine.core import EngineCore
from stateline.frontend.input_processor import Frontend
from stateline.frontend.request_state import RequestState
from stateline.grammar.vocabulary import Vocabulary
from stateline.loading.files import ModelFiles
from stateline.outputs import Metric
from stateline.protocol.worker_messages import ModelFacts


@contextmanager
def _collector_paused() -> Iterator[None]:
    """A step's many objects die with it. Collections in its midst would count them as long-lived,
    and so bring on full ones, each of which walks all of torch while the device waits."""
    was_enabled = gc.isenabled()
    try:
        gc.disable()
        yield
    finally:
        if was_enabled:
            gc.enable()


class LLMEngine(Frontend):
    """What `LLM` and the command line share. It has no reference cycles, so that dropping it
    frees the device's memory at once."""

    def __init__(self, settings: Settings) -> None:
        super().__init__(settings)
        self._lock = threading.Lock()

    def _start_engine(
        self, config: EngineConfig, files: ModelFiles, vocabulary: Vocabulary | None
    ) -> ModelFacts:
        self._engine = EngineCore(config, files, vocabulary)
        return self._engine.facts

    def metrics(self) -> list[Metric]:
        return self._totals.report(self._files.name, self._engine.stats())

    def reset_prefix_cache(self) -> bool:
        with self._lock:
            self._engine.reset()  # nothing runs, and unlike a clearing this is safe from Ctrl-C
        return True

    def run(
        self,
        jobs: list[RequestState],
        *,
        on_finished: Callable[[int], None] | None = None,
        on_step: Callable[[], None] | None = None,
    ) -> None:
        """Fill in every job's output. `on_finished` is told how many jobs a step completed."""
        with self._lock:
            if self._engine.has_work:  # a second Ctrl-C cut the last run's reset short
                self._engine.reset()
            try:
                sequences = self._submit(jobs, watched=on_step is not None)
                self._engine.await_grammars()
                while self._engine.has_work:
                    with _collector_paused():
                        finished = self._step(sequences)
                    if on_finished and finished:
                        on_finished(finished)
                    if on_step:
                        on_step()
            except BaseException:  # Ctrl-C too, which can strike in the middle of a step
                self._engine.reset()
                raise

    def _submit(
        self, jobs: list[RequestState], *, watched: bool = False
    ) -> dict[int, tuple[RequestState, int]]:
        """Queue every job's sequences. Return the job and the choice of each, by its id."""
        sequences = {}
        for job in jobs:
            for request in self._requests(job, watched=watched):
                sequences[request.id] = job, request.choice
                self._engine.add(request)
        return sequences

    def _step(self, sequences: dict[int, tuple[RequestState, int]]) -> int:
        updates = self._engine.step()
        now = time.time()
        finished = 0
        for update in updates:
            job, choice = sequences[update.request_id]
            if update.error:
                logger.error("Request %s failed: %s", job.output.request_id, update.error)
            if job.absorb(choice, update, now):
                self._engine.abort(update.request_id)
            if job.output.finished:
                self._totals.count(job.output)
                finished += 1
        return finished
