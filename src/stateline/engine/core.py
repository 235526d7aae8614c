"""The step loop."""

import random
from collections import deque
from typing import TYPE_CHECKING

from stateline.cache.pages import PagePool
from stateline.config import EngineConfig
from stateline.engine.messages import EngineStats, Request, Update
from stateline.engine.scheduler import Scheduler
from stateline.engine.sequence import Sequence
from stateline.errors import InvalidArgumentError
from stateline.executor import start_workers
from stateline.grammar.vocabulary import Vocabulary
from stateline.loading.files import ModelFiles
from stateline.worker.results import PendingResult

if TYPE_CHECKING:
    from stateline.engine.grammars import Grammars

STEPS_IN_FLIGHT = 2  # the host plans and launches one step while the device runs the other


class Engine:
    def __init__(
        self, config: EngineConfig, files: ModelFiles, vocabulary: Vocabulary | None = None
    ) -> None:
        self.worker = start_workers(config, files)
        self.facts = self.worker.facts
        self.scheduler = self._new_scheduler()
        self._pending: deque[PendingResult] = deque()
        self._seeds = random.Random(config.seed)
        self._vocabulary = vocabulary
        self._grammars: Grammars | None = None
        self._refusals: dict[int, Update] = {}

    @property
    def has_work(self) -> bool:
        return self.scheduler.has_work or bool(self._refusals or self._compiling)

    def prepare_grammars(self) -> "Grammars":
        """Index the vocabulary. The first grammar would do so, but it holds up every request."""
        if self._grammars is None:
            if not (self._vocabulary and self._vocabulary.eos_token_ids):
                raise InvalidArgumentError("Structured output needs a tokenizer with an EOS token.")
            from stateline.engine.grammars import Grammars  # it imports llguidance

            self._grammars = Grammars(self._vocabulary, self.facts.vocab_size)
        return self._grammars

    def add(self, request: Request) -> None:
        seed = request.params.seed
        seeds = self._seeds if seed is None else random.Random(f"{seed}/{request.choice}")
        sequence = Sequence(request, seeds.getrandbits(63), self.facts.max_model_len)
        if request.params.structured_outputs is None:
            self.scheduler.add(sequence)
            return
        try:
            self.prepare_grammars().add(sequence, request.params.structured_outputs)
        except InvalidArgumentError as error:
            self._refusals[request.id] = Update.failure(request.id, str(error))

    def abort(self, request_id: int) -> None:
        self.scheduler.abort(request_id)
        self._refusals.pop(request_id, None)
        if self._grammars:
            self._grammars.abort(request_id)

    def step(self) -> list[Update]:
        """Keep the device supplied, and wait for its oldest step."""
        if self._refusals:
            refusals, self._refusals = self._refusals, {}
            return list(refusals.values())
        if self._grammars and (self._grammars.constraints or self._compiling):
            return self._step_with(self._grammars)
        while len(self._pending) < STEPS_IN_FLIGHT and (plan := self.scheduler.schedule()):
            self._pending.append(self.worker.submit(plan))
        return self._retire()

    def reset(self) -> None:
        """Drop every request. An interrupt can strike anywhere, so no bookkeeping is trusted."""
        scheduler = self._new_scheduler()
        scheduler.preemptions = self.scheduler.preemptions
        self.scheduler, self._pending = scheduler, deque()
        self._refusals = {}
        if self._grammars:
            self._grammars.clear()

    def stats(self) -> EngineStats:
        scheduler = self.scheduler
        return EngineStats(
            running=len(scheduler.running),
            waiting=len(scheduler.waiting) + self._compiling,
            arena_usage=scheduler.pool.usage,
            preemptions=scheduler.preemptions,
        )

    @property
    def _compiling(self) -> int:
        return self._grammars.waiting if self._grammars else 0

    def _step_with(self, grammars: "Grammars") -> list[Update]:
        """A mask depends on the token before, and a forward pass doesn't depend on the mask. So
        the device runs the next forward pass while the host retires a step and computes masks."""
        if not self.scheduler.has_work:
            grammars.wait_briefly()
        ready, failures = grammars.take_compiled()
        for sequence in ready:
            self.scheduler.add(sequence)

        unsampled = None
        while len(self._pending) < STEPS_IN_FLIGHT and (plan := self.scheduler.schedule()):
            members = self.scheduler.in_flight[-1]
            self.worker.launch(plan)
            if self._pending and grammars.constrained(members):
                unsampled = members
                break
            self._pending.append(self.worker.sample(grammars.masks(members)))

        updates = self._retire()
        for request_id in grammars.advance(updates):
            self.abort(request_id)
        if unsampled:
            assert not self._pending, "a mask needs every earlier token"
            self._pending.append(self.worker.sample(grammars.masks(unsampled)))
        return failures + updates

    def _retire(self) -> list[Update]:
        return self.scheduler.retire(self._pending.popleft().wait()) if self._pending else []

    def _new_scheduler(self) -> Scheduler:
        pool = PagePool(self.worker.layout, self.worker.pages)
        return Scheduler(pool, self.facts.max_num_seqs, self.facts.max_num_batched_tokens)
