"""The step loop: schedule, run the model, sample, and take in the results."""

import random
from collections import deque
from collections.abc import Callable, Iterable
from dataclasses import asdict
from typing import Any

from stateline.cache.page_pool import PagePool
from stateline.config.engine import CACHE_BYTES, EngineConfig
from stateline.config.rollouts import CALL_SECONDS
from stateline.engine.adaptive_speculation import AdaptiveSpeculation
from stateline.engine.grammar_manager import GrammarManager
from stateline.engine.scheduler import Scheduler
from stateline.engine.sequence import Sequence
from stateline.errors import InvalidArgumentError
from stateline.executor import start_executor
from stateline.executor.base import OutputFuture
from stateline.loading.files import ModelFiles
from stateline.protocol.engine_messages import (
    EngineOutput,
    EngineRequest,
    EngineStats,
    EngineStatus,
)
from stateline.protocol.vocabulary import Vocabulary
from stateline.protocol.worker_messages import WorkerStatus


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
        any_seed = self.executor.shared_seed(random.SystemRandom().getrandbits(63))
        self._seeds = random.Random(any_seed if config.seed is None else config.seed)
        self._status = EngineStatus()
        self._weights_epoch = 0  # of the weights that filled the arena, summed over the workers
        self._undelivered: list[EngineOutput] = []  # of steps that ended outside `step`

    @property
    def has_work(self) -> bool:
        has_sequences = self.scheduler.has_work or bool(self.grammars.num_waiting)
        return has_sequences and self._status.can_generate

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
        outputs, self._undelivered = self._undelivered, []
        if not self._status.can_generate:
            return outputs
        outputs += self._queue_compiled(block=not self.scheduler.has_work)
        deferred = None
        while len(self._in_flight) < self._max_in_flight and (step := self.scheduler.schedule()):
            self.executor.execute_model(step)
            batch = self.scheduler.in_flight[-1]
            # In a pipeline, a sequence is scheduled only once its previous token is known.
            if self._in_flight and self.scheduler.stages == 1 and self.grammars.constrained(batch):
                deferred = batch, step.query_len
                break
            self._sample(batch, step.query_len)

        if self._in_flight:
            outputs += self._finish_oldest_step()
        if deferred:
            self._sample(*deferred)
        if self.scheduler.transfers.unsent:  # no later step may come to carry them
            self.executor.start_transfers(self.scheduler.transfers.take_unsent())
        return outputs

    def await_grammars(self) -> None:
        """Queue the sequences with grammars, in their own order, or raise the first failure."""
        sequences: list[Sequence] = []
        while self.grammars.num_waiting:
            ready, failures = self.grammars.take_compiled(block=True)
            if failures:
                raise InvalidArgumentError(failures[0].error)
            sequences += ready
        for sequence in sorted(sequences, key=lambda sequence: sequence.id):
            self.scheduler.add(sequence)

    def reset(self) -> None:
        """Drop every request and the prefix cache. The scheduler is replaced, because an
        interrupt may have left it halfway through a change."""
        self.scheduler, self._in_flight, self._undelivered = self._next_scheduler(), deque(), []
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

    # Pausing, sleep and new weights. A frontend reaches these through `EngineClient.call`.

    def status(self) -> EngineStatus:
        """Ask the workers what has become of their memory and weights, and act on that.

        A trainer in this process can change a weight directly, so `LLM` asks before every batch.
        """
        workers = [WorkerStatus(*each) for each in self.executor.collective_rpc("status")]
        if (epoch := sum(worker.weights_epoch for worker in workers)) != self._weights_epoch:
            self.recompute_all()
            self._weights_epoch = epoch
        self._status = self._status._replace(
            is_asleep=any(worker.sleeping_tags for worker in workers),
            refusal=_refusal(workers),
            was_updated=any(worker.was_updated for worker in workers),
        )
        return self._status

    def pause(self, clear_cache: bool) -> None:
        self._drain()
        self._status = self._status._replace(is_paused=True)
        if clear_cache:
            self.recompute_all()

    def sleep(self, level: int) -> None:
        if level == 0:
            self.pause(clear_cache=False)
        else:
            self.recompute_all()
            self._call_workers("sleep", [level])

    def wake_up(self, tags: list[str]) -> None:
        if self.status().is_asleep:
            self._call_workers("wake_up", [tags])
        if "scheduling" in tags:
            self._status = self._status._replace(is_paused=False)

    def collective_rpc(
        self,
        method: str | Callable[..., Any],
        timeout: float,
        args: list[Any],
        kwargs: dict[str, Any],
    ) -> list[Any]:
        try:
            return self._call_workers("call_for_user", [method, args, kwargs], timeout)
        except Exception:
            if self._status.was_updated:
                self.note_missed_update()
            raise

    def note_missed_update(self) -> None:
        """A failed call has changed some ranks or replicas. Make the others refuse to generate."""
        self._call_workers("note_missed_update", [])

    def recompute_all(self) -> None:
        """Drop the prefix cache, its host tier, and the memory of running sequences too."""
        self._drain()
        old, self.scheduler = self.scheduler, self._next_scheduler()
        for sequence in [*old.running.values(), *old.waiting.values()]:
            sequence.leave_scheduler()
            self.scheduler.add(sequence)

    def _call_workers(
        self, method: str, args: list[Any], timeout: float = CALL_SECONDS
    ) -> list[Any]:
        self._drain()
        try:
            return self.executor.try_rpc(method, args, timeout)
        finally:
            self.status()

    def _drain(self) -> None:
        while self._in_flight:
            self._undelivered += self._finish_oldest_step()

    # The parts of a step

    def _queue_compiled(self, *, block: bool) -> list[EngineOutput]:
        """Hand the scheduler the sequences whose grammars are ready. Return the failures."""
        if not self.grammars.num_waiting:
            return []
        ready, failures = self.grammars.take_compiled(block=block)
        for sequence in ready:
            self.scheduler.add(sequence)
        return failures

    def _finish_oldest_step(self) -> list[EngineOutput]:
        outputs = self.scheduler.update_from_output(self._in_flight.popleft().result())
        self.abort(self.grammars.advance(outputs))
        return outputs

    def _sample(self, batch: list[Sequence], query_len: int) -> None:
        bitmask = None
        if sequences := self.grammars.constrained(batch):
            drafts = self.executor.draft_token_ids() if query_len > 1 else {}
            bitmask = self.grammars.bitmask(sequences, drafts, query_len)
        self._in_flight.append(self.executor.sample_tokens(bitmask))

    def _next_scheduler(self) -> Scheduler:
        """Return an empty scheduler that goes on with this one's counters and tickets."""
        scheduler = self._new_scheduler()
        scheduler.counters = self.scheduler.counters
        scheduler.transfers.continue_after(self.scheduler.transfers)
        return scheduler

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
            adapter_slots=config.lora.slots if config.lora else 0,
        )


def _refusal(workers: list[WorkerStatus]) -> str | None:
    if tags := sorted({tag for worker in workers for tag in worker.sleeping_tags}):
        return f"The engine is asleep. Wake its {' and '.join(tags)} with wake_up."
    if missing := next(filter(None, (worker.missing_weights for worker in workers)), None):
        return (
            "The model lacks weights, after a sleep at level 2 or an update that failed halfway "
            f"({missing}). Send them, or call reload_weights."
        )
    return None
