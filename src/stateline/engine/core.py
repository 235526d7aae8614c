"""The step loop."""

import random
from collections import deque

from stateline.cache.pages import PagePool
from stateline.config import EngineConfig
from stateline.engine.messages import EngineStats, Request, Update
from stateline.engine.scheduler import Scheduler
from stateline.engine.sequence import Sequence
from stateline.grammar.vocabulary import Vocabulary
from stateline.loading.files import ModelFiles
from stateline.worker.results import PendingResult
from stateline.worker.worker import Worker

STEPS_IN_FLIGHT = 2  # the host plans and launches one step while the device runs the other


class Engine:
    def __init__(
        self, config: EngineConfig, files: ModelFiles, vocabulary: Vocabulary | None = None
    ) -> None:
        self.worker = Worker(config, files)
        self.facts = self.worker.facts
        self.scheduler = self._new_scheduler()
        self._pending: deque[PendingResult] = deque()
        self._seeds = random.Random(config.seed)

    @property
    def has_work(self) -> bool:
        return self.scheduler.has_work

    def add(self, request: Request) -> None:
        seed = request.params.seed
        seeds = self._seeds if seed is None else random.Random(f"{seed}/{request.choice}")
        self.scheduler.add(Sequence(request, seeds.getrandbits(63), self.facts.max_model_len))

    def abort(self, request_id: int) -> None:
        self.scheduler.abort(request_id)

    def step(self) -> list[Update]:
        """Keep the device supplied, and wait for its oldest step."""
        while len(self._pending) < STEPS_IN_FLIGHT and (plan := self.scheduler.schedule()):
            self._pending.append(self.worker.submit(plan))
        return self.scheduler.retire(self._pending.popleft().wait()) if self._pending else []

    def reset(self) -> None:
        """Drop every request. An interrupt can strike anywhere, so no bookkeeping is trusted."""
        scheduler = self._new_scheduler()
        scheduler.preemptions = self.scheduler.preemptions
        self.scheduler, self._pending = scheduler, deque()

    def stats(self) -> EngineStats:
        scheduler = self.scheduler
        return EngineStats(
            running=len(scheduler.running),
            waiting=len(scheduler.waiting),
            arena_usage=scheduler.pool.usage,
            preemptions=scheduler.preemptions,
        )

    def _new_scheduler(self) -> Scheduler:
        pool = PagePool(self.worker.layout, self.worker.pages)
        return Scheduler(pool, self.facts.max_num_seqs, self.facts.max_num_batched_tokens)
