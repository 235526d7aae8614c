"""Decides what each step computes.

A step decodes first, and spends the rest of its token budget on prefill chunks. A preempted
sequence prefills again, from whatever the prefix cache has kept of it.
"""

import time
from collections import deque
from itertools import islice

from stateline.cache.manager import CacheHit, CacheManager
from stateline.cache.page_pool import PagePool
from stateline.engine.adapter_queue import AdapterQueue
from stateline.engine.adaptive_speculation import AdaptiveSpeculation
from stateline.engine.prefix_caching import PrefixCaching
from stateline.engine.sequence import Sequence
from stateline.protocol.engine_messages import EngineCounters, EngineOutput
from stateline.protocol.worker_messages import ModelRunnerOutput, PageAssignment, SchedulerOutput

NOT_FINITE = (
    "The model's logits hold a NaN or an infinity. Its weights may be damaged, or its "
    "activations may overflow: in float16, try dtype='bfloat16'."
)
_SHORT_PROMPT_LOOKAHEAD = 32  # calls whose next sequence is checked for a short prompt


class Scheduler:
    """Continuous batching, for any mix of KV, recurrent state and cross-attention.

    Scheduling is asynchronous: `schedule` runs before the last step's tokens are known, and
    `update_from_output` takes them in later, oldest step first.
    """

    def __init__(
        self,
        pool: PagePool,
        max_num_seqs: int,
        token_budget: int,
        *,
        enable_prefix_caching: bool = False,
        speculation: AdaptiveSpeculation | None = None,
        stages: int = 1,
        drafts_ahead: bool = False,
        host_pages: int = 0,
        adapter_slots: int = 0,
    ) -> None:
        self.pool = pool
        self.cache = CacheManager(pool)
        self.prefix_caching = PrefixCaching(self.cache, enable_prefix_caching, host_pages)
        self.transfers = self.prefix_caching.transfers  # to and from the host tier
        self.token_budget = token_budget
        self.speculation = speculation
        self.stages = stages  # of the pipeline
        self.drafts_ahead = drafts_ahead  # whether a step's drafts are made by the step before it
        self.max_query_len = pool.layout.drafts + 1
        self.free_rows = list(reversed(range(max_num_seqs)))
        self.queue = AdapterQueue(adapter_slots, turn_length=max_num_seqs)
        self.running, self.waiting = self.queue.running, self.queue.waiting
        self.in_flight: deque[list[Sequence]] = deque()  # each scheduled step's batch
        self.counters = EngineCounters(
            spec_decode_num_accepted_tokens_per_pos=[0] * pool.layout.drafts
        )

    @property
    def has_work(self) -> bool:
        return bool(self.running or self.waiting or self.in_flight)

    @property
    def arena_usage(self) -> float:
        """The share of the arena that sequences hold."""
        return 1 - (self.pool.available + self.transfers.held_pages) / self.pool.size

    def add(self, sequence: Sequence) -> None:
        self.prefix_caching.observe(sequence)
        self.queue.add(sequence)

    def abort(self, sequence_id: int) -> None:
        if sequence := self.running.get(sequence_id):
            sequence.final_length = len(sequence.token_ids)
            self._remove(sequence)
        elif sequence := self.waiting.get(sequence_id):
            self.queue.remove(sequence)

    def schedule(self) -> SchedulerOutput | None:
        """Schedule the next step: decodes first, then prefills with the rest of the budget.

        Return None if nothing can run until a step in flight has ended.
        """
        while not self._extend_kv(decoding := self._decoding()) or self._is_unfair():
            if self.in_flight:
                return None  # those steps may free pages, and may still write to a victim's pages
            if not self.transfers.settle_all():  # stores give up their pages first
                self._preempt(self.queue.victim())

        settled = self.transfers.settled
        step = self._schedule_decodes(decoding)
        prefilled = self._schedule_prefills(step)
        batch = decoding + prefilled
        for sequence in batch:
            sequence.steps_in_flight += 1
            sent, pages = sequence.kv_pages_sent, sequence.pages.kv
            if sent < len(pages):
                step.kv_pages.append(PageAssignment(sequence.row, sent, pages[sent:]))
                sequence.kv_pages_sent = len(pages)
            if (sent := sequence.state_pages_sent) < len(pages := sequence.pages.state):
                step.state_pages.append(PageAssignment(sequence.row, sent, pages[sent:]))
                sequence.state_pages_sent = len(pages)
        if batch and self.prefix_caching.host:  # the stores of this step's own pages follow it
            step.transfers = self.transfers.take_unsent()
            step.awaited_transfer = self.transfers.settled
        self.prefix_caching.cache_decodes(decoding, step)
        self.prefix_caching.cache_prefills(prefilled, step)
        if not batch:
            self._settle_if_idle()
            return self.schedule() if self.transfers.settled > settled else None
        self.in_flight.append(batch)
        return step

    def update_from_output(self, result: ModelRunnerOutput) -> list[EngineOutput]:
        """Take in the result of the oldest step in flight, and return the outputs that are due."""
        if self.speculation:
            self.speculation.observe(result)
        if result.ended_transfer:
            self.transfers.settle(result.ended_transfer)
        outputs = []
        for sequence in self.in_flight.popleft():
            sequence.steps_in_flight -= 1
            if sequence.row in result.failed:
                outputs += self._retry_or_fail(sequence)
                continue
            if token_ids := result.token_ids.get(sequence.row, []):
                sequence.append(token_ids)
            if sequence.final_length:  # this step was scheduled before the stop was seen
                self._free_if_idle(sequence)
                continue
            if token_ids and sequence.retrying:
                self.prefix_caching.invalidate_read(sequence)
            if drafts := result.num_drafts.get(sequence.row):
                self.counters.count_drafts(drafts, accepted=len(token_ids) - 1)
            if result.next_drafts:
                sequence.draft_token_ids = result.next_drafts.get(sequence.row, [])
            stops = not sequence.stop_token_ids.isdisjoint(token_ids)
            due = len(sequence.token_ids) >= sequence.next_output_length
            if stops or due or result.prompt_logprobs.get(sequence.row):
                outputs.append(self._take_output(sequence, result, stops))
        return outputs

    # Decoding

    def _decoding(self) -> list[Sequence]:
        """Return the sequences to decode, without those that the steps in flight will finish."""
        decoding = [
            seq
            for seq in self.running.values()
            if seq.decoding and len(seq.token_ids) + seq.pending_samples < seq.max_length
        ]
        if self.max_query_len == 1:
            return decoding
        # Drafts in flight hide a sequence's position, so one that is due a snapshot skips a step.
        return [
            seq
            for seq in decoding
            if not seq.pending_samples or len(seq.token_ids) < seq.next_answer_snapshot
        ]

    def _extend_kv(self, decoding: list[Sequence]) -> bool:
        """Allocate KV for one more step, as if every draft were accepted. False if it runs out."""
        query_len = self.max_query_len
        steps = 1 + self.drafts_ahead  # drafting writes KV in the next step's slots
        for seq in decoding if self.pool.layout.grows else ():
            reach = len(seq.token_ids) + (seq.pending_samples + steps) * query_len - 1
            full = reach > seq.pages.capacity
            if full and not self.cache.extend(seq.pages, min(reach, seq.max_length)):
                return False
        return True

    def _schedule_decodes(self, decoding: list[Sequence]) -> SchedulerOutput:
        """Start a step with these sequences. The list is cut and sorted to match it."""
        if self.stages > 1:
            # A sequence waits for its token to leave the pipeline, so each stage has a micro-batch.
            size = -(-len(decoding) // self.stages)
            decoding[:] = [seq for seq in decoding if not seq.pending_samples][:size]
        # Keep to the budget. A sequence that skipped a step may have let another one in.
        del decoding[self.token_budget :]
        # Longest first, so that the attention kernel's last thread blocks are short ones.
        decoding.sort(key=lambda seq: -len(seq.token_ids))
        step = SchedulerOutput(query_len=self._query_len(len(decoding)))
        step.decode_rows = [seq.row for seq in decoding]
        if self.stages > 1:
            step.last_tokens = [(len(seq.token_ids) - 1, seq.token_ids[-1]) for seq in decoding]
        if self.drafts_ahead:
            self._hand_on_drafts(decoding, step)
        for seq in decoding:
            seq.pending_samples += 1
        return step

    def _hand_on_drafts(self, decoding: list[Sequence], step: SchedulerOutput) -> None:
        """Let a step verify the drafts that its sequences have, and make more if they pay off."""
        step.drafts_next = step.query_len > 1
        verifies = any(seq.draft_token_ids for seq in decoding) and self._drafts_fit(len(decoding))
        step.query_len = self.max_query_len if verifies else 1
        for seq in decoding:
            step.draft_token_ids.append(seq.draft_token_ids if verifies else [])
            seq.draft_token_ids = []

    def _query_len(self, rows: int) -> int:
        """Return 1, or the query length with drafts if they fit the budget and pay off."""
        if not self._drafts_fit(rows):
            return 1
        pays = not self.speculation or self.speculation.should_speculate(rows)
        return self.max_query_len if pays else 1

    def _drafts_fit(self, rows: int) -> bool:
        """Drafts leave a token to a waiting prompt, and half of the budget to one under way."""
        tokens, budget = rows * self.max_query_len, self.token_budget
        if not rows < tokens <= budget - bool(self.waiting and self.free_rows):
            return False
        return 2 * tokens <= budget or all(seq.decoding for seq in self.running.values())

    # Prefill and admission

    def _schedule_prefills(self, step: SchedulerOutput) -> list[Sequence]:
        """Spend what is left of the budget on running prompts, and then on waiting ones."""
        budget = self.token_budget - len(step.decode_rows) * step.query_len
        prefilling, scheduled = [seq for seq in self.running.values() if not seq.decoding], []
        queue = iter(self._admit_short_prompts(prefilling, budget) + prefilling)
        while budget > 0 and (sequence := next(queue, None) or self._admit_next()):
            encoder_tokens = 0
            if not sequence.started:
                if not self.prefix_caching.try_start(sequence, step):
                    continue
                encoder_tokens = self._start(sequence, step)
            step.chunks.append(sequence.next_chunk(budget))
            budget -= len(step.chunks[-1].token_ids) + encoder_tokens
            scheduled.append(sequence)
        return scheduled

    def _admit_short_prompts(self, prefilling: list[Sequence], budget: int) -> list[Sequence]:
        """Let other calls' short prompts overtake a long one, with up to half of the budget."""
        is_long = (seq for seq in prefilling if seq.started and seq.tokens_to_prefill > 2 * budget)
        if not (self.free_rows and (long := next(is_long, None))):
            return []
        admitted, room = [], budget // 2
        for sequence in list(islice(self.queue.in_order(), _SHORT_PROMPT_LOOKAHEAD)):
            own, longs = sequence.request, long.request
            if own.priority < longs.priority or (
                own.priority == longs.priority and own.call_id != longs.call_id
            ):
                hit = self.prefix_caching.lookup(sequence)
                tokens = len(sequence.token_ids) - hit.position
                if tokens <= room and self._admit(sequence, hit):
                    admitted.append(sequence)
                    room -= tokens
        return admitted

    def _admit_next(self) -> Sequence | None:
        sequence = next(self.queue.in_order(), None)
        if not (sequence and self.free_rows):
            return None
        if self._admit(sequence, self.prefix_caching.lookup(sequence)):
            return sequence
        if self._settle_if_idle():
            return self._admit_next()
        # Sizing leaves room for one sequence, but not for its snapshot too. Retry as a cache miss,
        # to avoid deadlock.
        alone = not (self.running or self.in_flight)
        return sequence if alone and self._admit(sequence, self.cache.miss) else None

    def _settle_if_idle(self) -> bool:
        """Stop waiting for reports of transfers if no step will bring one. Return whether that
        settled any, which frees their pages and lets loading sequences start."""
        return not self.in_flight and self.transfers.settle_all()

    def _admit(self, sequence: Sequence, hit: CacheHit) -> bool:
        """Give a sequence a row and the pages of its whole prompt, or nothing."""
        if self.queue.is_held(sequence) or not self._fits(sequence, hit):
            return False
        pages = self.cache.allocate(hit, len(sequence.token_ids), sequence.encoder_length)
        self.queue.admit(sequence)
        sequence.admit(self.free_rows.pop(), pages, hit.position)
        return True

    def _fits(self, sequence: Sequence, hit: CacheHit) -> bool:
        # Leave the others a page each to grow into, or the newcomer would be preempted at once.
        growth = len(self.running) if self.pool.layout.grows else 0
        spare = growth + self.prefix_caching.reserved_pages
        tokens, encoded = len(sequence.token_ids), sequence.encoder_length
        return bool(self.free_rows) and self.cache.can_allocate(hit, tokens, encoded, spare)

    def _start(self, sequence: Sequence, step: SchedulerOutput) -> int:
        """Introduce a sequence to the worker. Return how many tokens its encoder must compute."""
        if self.prefix_caching.enabled and not sequence.first_scheduled_time:
            self._count_hits(sequence)
        cached = self.prefix_caching.encoder_outputs(sequence)
        step.new_sequences.append(sequence.start(cached, time.time()))
        self.queue.send_adapter(sequence, step.new_sequences[-1])
        inputs = zip(sequence.request.encoder_inputs, cached, strict=True)
        missing = (given for given, output in inputs if not output.filled)
        position = sequence.num_prefilled_tokens
        return sum(given.length for given in missing if given.is_needed_from(position))

    def _count_hits(self, sequence: Sequence) -> None:
        in_arena = sequence.num_prefilled_tokens - sequence.num_loaded_tokens
        self.counters.prefix_cache_queries += len(sequence.token_ids)
        self.counters.prefix_cache_hits += in_arena
        if self.prefix_caching.host:
            self.counters.external_prefix_cache_queries += len(sequence.token_ids) - in_arena
            self.counters.external_prefix_cache_hits += sequence.num_loaded_tokens

    # Preempting and finishing

    def _is_unfair(self) -> bool:
        """Whether the next waiting sequence lacks room because of a larger or less urgent call."""
        sequence = next(self.queue.in_order(), None)
        if not (sequence and self.queue.is_crowded_out(sequence)):
            return False
        no_budget = len(self.running) >= self.token_budget
        return no_budget or not self._fits(sequence, self.prefix_caching.lookup(sequence))

    def _preempt(self, sequence: Sequence) -> None:
        self._remove(sequence)
        self.queue.add(sequence, at_front=True)
        self.counters.preemptions += 1

    def _retry_or_fail(self, sequence: Sequence) -> list[EngineOutput]:
        """Handle logits that aren't finite. The sequence is retried once without the prefix cache.

        Pages are cached before their step has run, so the NaN may be another request's. It may also
        be a draft's, and the retry's prefill has no drafts.
        """
        self.prefix_caching.invalidate_written(sequence)
        if sequence.final_length:
            self._free_if_idle(sequence)
            return []
        again = None if sequence.retrying else sequence.copy_for_retry()
        self.abort(sequence.id)
        if again:
            self.queue.add(again, at_front=True)
            return []
        output = sequence.take_output([])
        output.finish_reason, output.error = "error", NOT_FINITE
        return [output]

    def _take_output(
        self, sequence: Sequence, result: ModelRunnerOutput, stops: bool
    ) -> EngineOutput:
        row = sequence.row
        output = sequence.take_output(result.prompt_logprobs.get(row, []))
        if stops or len(sequence.token_ids) >= sequence.max_length:
            sequence.check_stop(output)
        if row in result.logprobs:
            output.logprobs = result.logprobs[row][: len(output.token_ids)]
        if output.finish_reason:
            self._remove(sequence)
        return output

    def _remove(self, sequence: Sequence) -> None:
        self.queue.remove(sequence)
        self._free_if_idle(sequence)

    def _free_if_idle(self, sequence: Sequence) -> None:
        """Free a sequence's row and pages once no step in flight can write to them."""
        if not sequence.steps_in_flight:
            self.prefix_caching.cache_and_free(sequence)
            self.free_rows.append(sequence.row)
