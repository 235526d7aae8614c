"""The step loop: schedule, run the model, sample, and take in the results."""

import random
from collections import deque
from collections.abc import Iterable
from dataclasses import asdict

from stateline.cache.page_pool import PagePool
from stateline.config.engine import CACHE_BYTES, EngineConfig
from stateline.engine.adaptive_speculation import AdaptiveSpeculation
from stateline.engine.grammar_manager import GrammarManager
from stateline.engine.scheduler import Scheduler
from stateline.engine.sequence import Sequence
from stateline.executor import start_executor
from stateline.executor.base import OutputFuture
from stateline.loading.files import ModelFiles
from stateline.protocol.engine_messages import EngineOutput, EngineRequest, EngineStats
from stateline.protocol.vocabulary import Vocabulary


class EngineCore:
    """Joins the scheduler to the executor. It takes token ids, and each `step` returns some."""

    def __init__(
        self, config: EngineConfig, files: ModelFiles, vocabulary: Vocabulary | None = None
    ) -> None:
        self.config = config
        self.executor = start_executor(config, files)
        self.facts = self.executor.facts
        self.scheduler = self._new_scheduler()
        self.grammars = GrammarManager(vocabulary, self.facts.vocab_size)
        self._in_flight: deque[OutputFuture] = deque()
        # One step runs on each stage of the pipeline, while the host launches one more.
        self._max_in_flight = config.pipeline_parallel_size + 1
        self._seeds = random.Random(config.seed)

    @property
    def has_work(self) -> bool:
        return self.scheduler.has_work or bool(self.grammars.num_waiting)

    def add_requests(self, requests: Iterable[EngineRequest]) -> None:
        """Queue a sequence for each choice. One with a grammar first waits for that to compile."""
        for request in requests:
            params = request.params
            queue = self.grammars if params.is_constrained else self.scheduler
            for choice in range(params.n):
                unseeded = params.seed is None
                seeds = self._seeds if unseeded else random.Random(f"{params.seed}/{choice}")
                queue.add(
                    Sequence(request, choice, seeds.getrandbits(63), self.facts.max_model_len)
                )

    def abort(self, sequence_ids: Iterable[int]) -> None:
        for sequence_id in sequence_ids:
            self.scheduler.abort(sequence_id)
            self.grammars.abort(sequence_id)

    def step(self) -> list[EngineOutput]:
        """Launch steps until the device has enough, then wait for the oldest one's outputs.

        A bitmask needs the previous step's tokens, and a forward pass doesn't. So a step with a
        grammar is launched at once, but sampled only after the previous one has ended.
        """
        failures = self.queue_compiled(block=not self.scheduler.has_work)
        deferred = None
        while len(self._in_flight) < self._max_in_flight and (step := self.scheduler.schedule()):
            self.executor.execute_model(step)
            batch = self.scheduler.in_flight[-1]
            # In a pipeline, a sequence is scheduled only once its previous token is known.
            if self._in_flight and self.scheduler.stages == 1 and self.grammars.constrained(batch):
                deferred = batch, step.query_len
                break
            self._sample(batch, step.query_len)

        outputs = []
        if self._in_flight:
            outputs = self.scheduler.update_from_output(self._in_flight.popleft().result())
            self.abort(self.grammars.advance(outputs))
        if deferred:
            self._sample(*deferred)
        if self.scheduler.transfers.unsent:  # no later step may come to carry them
            self.executor.start_transfers(self.scheduler.transfers.take_unsent())
        return failures + outputs

    def queue_compiled(self, *, block: bool) -> list[EngineOutput]:
        """Hand the scheduler the sequences whose grammars are ready. Return the failures."""
        if not self.grammars.num_waiting:
            return []
        ready, failures = self.grammars.take_compiled(block=block)
        for sequence in ready:
            self.scheduler.add(sequence)
        return failures

    def reset(self) -> None:
        """Drop every request and the prefix cache. The scheduler is replaced, because an
        interrupt may have left it halfway through a change."""
        scheduler = self._new_scheduler()
        scheduler.counters = self.scheduler.counters
        self.scheduler, self._in_flight = scheduler, deque()
        self.grammars.clear()

    def reset_prefix_cache(self) -> None:
        self.scheduler.prefix_caching.clear()

    def stats(self) -> EngineStats:
        scheduler = self.scheduler
        return EngineStats(
            running=len(scheduler.running),
            waiting=len(scheduler.waiting) + self.grammars.num_waiting,
            arena_usage=scheduler.arena_usage,
            **asdict(scheduler.counters),
        )

    def _sample(self, batch: list[Sequence], query_len: int) -> None:
        bitmask = None
        if sequences := self.grammars.constrained(batch):
            drafts = self.executor.draft_token_ids() if query_len > 1 else {}
            bitmask = self.grammars.bitmask(sequences, drafts, query_len)
        self._in_flight.append(self.executor.sample_tokens(bitmask))

    def _new_scheduler(self) -> Scheduler:
        config, facts, layout = self.config, self.facts, self.executor.layout
        # A CPU's arena takes memory as it is touched, and the prefix cache would touch it all.
        bounded = facts.device == "cpu" and config.kv_cache_memory_bytes is None
        max_evictable = CACHE_BYTES // layout.page_bytes if bounded else None
        adaptive = config.speculative_config and config.speculative_config.adaptive
        return Scheduler(
            PagePool(layout, self.executor.pages, max_evictable),
            facts.max_num_seqs,
            facts.max_num_batched_tokens,
            enable_prefix_caching=config.enable_prefix_caching,
            speculation=AdaptiveSpeculation(config.drafts + 1) if adaptive else None,
            stages=config.pipeline_parallel_size,
            drafts_ahead=config.uses_draft_head and config.pipeline_parallel_size > 1,
            host_pages=facts.host_pages,
        )
