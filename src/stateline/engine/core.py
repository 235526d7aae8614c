"""The step loop."""

import random
from collections import deque
from typing import TYPE_CHECKING

from stateline.cache.page_pool import PagePool
from stateline.config.engine import CACHE_BYTES, EngineConfig
from stateline.engine.adaptive_speculation import Backoff
from stateline.engine.scheduler import Scheduler
from stateline.engine.sequence import Sequence
from stateline.errors import InvalidArgumentError
from stateline.executor import Pending, start_workers
from stateline.grammar.vocabulary import Vocabulary
from stateline.loading.files import ModelFiles
from stateline.protocol.engine_messages import EngineOutput, EngineRequest, EngineStats

if TYPE_CHECKING:
    from stateline.engine.grammars import Grammars


class EngineCore:
    def __init__(
        self, config: EngineConfig, files: ModelFiles, vocabulary: Vocabulary | None = None
    ) -> None:
        self.config = config
        self.worker = start_workers(config, files)
        self.facts = self.worker.facts
        self.scheduler = self._new_scheduler()
        self._pending: deque[Pending] = deque()
        # The host plans and launches one step while each stage runs another.
        self._most_pending = config.pipeline_parallel_size + 1
        self._seeds = random.Random(config.seed)
        self._vocabulary = vocabulary
        self._grammars: Grammars | None = None
        self._refusals: dict[int, EngineOutput] = {}

    @property
    def has_work(self) -> bool:
        return self.scheduler.has_work or bool(self._refusals or self._compiling)

    def prepare_grammars(self) -> "Grammars":
        """Index the vocabulary. The first grammar would do so, but it holds up every request."""
        if self._grammars is None:
            if not (self._vocabulary and self._vocabulary.eos_token_ids):
                raise InvalidArgumentError(
                    "Structured output, or a budget for thinking, needs a tokenizer with an EOS."
                )
            from stateline.engine.grammars import Grammars  # it imports llguidance

            self._grammars = Grammars(self._vocabulary, self.facts.vocab_size)
        return self._grammars

    def add(self, request: EngineRequest) -> None:
        seed = request.params.seed
        seeds = self._seeds if seed is None else random.Random(f"{seed}/{request.choice}")
        sequence = Sequence(request, seeds.getrandbits(63), self.facts.max_model_len)
        if not request.params.is_constrained:
            self.scheduler.add(sequence)
            return
        try:
            self.prepare_grammars().add(sequence)
        except InvalidArgumentError as error:
            self._refusals[request.id] = EngineOutput.invalid(request.id, str(error))

    def await_grammars(self) -> None:
        """Compile the queued grammars before any step, and raise if one can't be."""
        failures = list(self._refusals.values())
        while self._grammars and self._compiling and not failures:
            self._grammars.wait_briefly()
            failures = self._release_compiled(self._grammars)
        if failures:
            raise InvalidArgumentError(failures[0].error)

    def abort(self, request_id: int) -> None:
        self.scheduler.abort(request_id)
        self._refusals.pop(request_id, None)
        if self._grammars:
            self._grammars.abort(request_id)

    def step(self) -> list[EngineOutput]:
        """Keep the device supplied, and wait for its oldest step."""
        if self._refusals:
            refusals, self._refusals = self._refusals, {}
            return list(refusals.values())
        if self._grammars and (self._grammars.constraints or self._compiling):
            return self._step_with(self._grammars)
        while len(self._pending) < self._most_pending and (plan := self.scheduler.schedule()):
            self._pending.append(self.worker.submit(plan))
        return self._retire()

    def reset(self) -> None:
        """Drop every request. An interrupt can strike anywhere, so no bookkeeping is trusted."""
        scheduler = self._new_scheduler()
        scheduler.counts = self.scheduler.counts
        self.scheduler, self._pending = scheduler, deque()
        self._refusals = {}
        if self._grammars:
            self._grammars.clear()

    def reset_prefix_cache(self) -> bool:
        """Return False if running requests keep a part of it alive."""
        return self.scheduler.reuse.clear()

    def stats(self) -> EngineStats:
        scheduler = self.scheduler
        return EngineStats(
            running=len(scheduler.running),
            waiting=len(scheduler.waiting) + self._compiling,
            arena_usage=scheduler.pool.usage,
            **vars(scheduler.counts),
        )

    @property
    def _compiling(self) -> int:
        return self._grammars.waiting if self._grammars else 0

    def _step_with(self, grammars: "Grammars") -> list[EngineOutput]:
        """A mask depends on the token before, and a forward pass doesn't depend on the mask. So
        the device runs the next forward pass while the host retires a step and computes masks."""
        if not self.scheduler.has_work:
            grammars.wait_briefly()
        failures = self._release_compiled(grammars)
        unsampled = None
        while len(self._pending) < self._most_pending and (plan := self.scheduler.schedule()):
            members = self.scheduler.in_flight[-1]
            self.worker.launch(plan)
            # In a pipeline, a sequence's last token is known before its next step is planned.
            if self._pending and self.scheduler.stages == 1 and grammars.constrained(members):
                unsampled = members, plan.query_len
                break
            self._sample(grammars, members, plan.query_len)

        updates = self._retire()
        for request_id in grammars.advance(updates):
            self.abort(request_id)
        if unsampled:
            assert not self._pending, "a mask needs every earlier token"
            self._sample(grammars, *unsampled)
        return failures + updates

    def _release_compiled(self, grammars: "Grammars") -> list[EngineOutput]:
        """Queue the sequences whose grammars are ready, and return the failures of the rest."""
        ready, failures = grammars.take_compiled()
        for sequence in ready:
            self.scheduler.add(sequence)
        return failures

    def _sample(self, grammars: "Grammars", members: list[Sequence], width: int) -> None:
        masks = None
        if sequences := grammars.constrained(members):
            masks = grammars.masks(sequences, self.worker.drafts() if width > 1 else {}, width)
        self._pending.append(self.worker.sample(masks))

    def _retire(self) -> list[EngineOutput]:
        return self.scheduler.retire(self._pending.popleft().wait()) if self._pending else []

    def _new_scheduler(self) -> Scheduler:
        config, facts, layout = self.config, self.facts, self.worker.layout
        # A CPU's arena takes memory as it is used, and the cache would go on to use it all.
        bounded = facts.device == "cpu" and config.kv_cache_memory_bytes is None
        most_idle = CACHE_BYTES // layout.page_bytes if bounded else None
        adaptive = config.speculative_config and config.speculative_config.adaptive
        return Scheduler(
            PagePool(layout, self.worker.pages, most_idle),
            facts.max_num_seqs,
            facts.max_num_batched_tokens,
            reuses=config.enable_prefix_caching,
            backoff=Backoff(config.drafts + 1) if adaptive else None,
            stages=config.pipeline_parallel_size,
        )
