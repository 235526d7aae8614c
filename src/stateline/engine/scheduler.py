"""Decides what each step computes.

There is one rule: a sequence's computed tokens catch up with its known tokens, under a token
budget. Prefill, chunked prefill, decoding and recovery from a preemption all follow.
"""

import time
from collections import deque
from collections.abc import Iterator
from itertools import islice

from stateline.cache.manager import CacheHit, CacheManager
from stateline.cache.page_pool import PagePool
from stateline.engine.adaptive_speculation import Backoff
from stateline.engine.prefix_caching import Reuse
from stateline.engine.sequence import Sequence
from stateline.engine.turns import Turns
from stateline.protocol.engine_messages import EngineCounters, EngineOutput
from stateline.protocol.worker_messages import ModelRunnerOutput, PageAssignment, SchedulerOutput

NOT_FINITE = (
    "The model's logits hold a NaN or an infinity. Its weights may be damaged, or its "
    "activations may overflow: in float16, try dtype='bfloat16'."
)
_MOST_OVERTAKERS = 32  # waiting requests in which a short prompt is sought, beside a long one


class Scheduler:
    def __init__(
        self,
        pool: PagePool,
        max_num_seqs: int,
        token_budget: int,
        *,
        reuses: bool = False,
        backoff: Backoff | None = None,
        stages: int = 1,
    ) -> None:
        self.pool = pool
        self.stages = stages
        self.memory = CacheManager(pool)
        self.reuse = Reuse(self.memory, reuses)
        self.token_budget = token_budget
        self.backoff = backoff
        self.full_width = pool.layout.drafts + 1
        self.free_rows = list(reversed(range(max_num_seqs)))
        self.turns = Turns()
        self.running, self.waiting = self.turns.running, self.turns.waiting
        self.in_flight: deque[list[Sequence]] = deque()
        self.counts = EngineCounters()

    @property
    def has_work(self) -> bool:
        return bool(self.running or self.waiting or self.in_flight)

    @property
    def preemptions(self) -> int:
        return self.counts.preemptions

    def add(self, sequence: Sequence) -> None:
        self.reuse.note(sequence)
        self.turns.add(sequence)

    def abort(self, request_id: int) -> None:
        if sequence := self.running.get(request_id):
            sequence.final_length = len(sequence.token_ids)
            self._finish(sequence)
        elif sequence := self.waiting.get(request_id):
            self.turns.remove(sequence)

    def schedule(self) -> SchedulerOutput | None:
        """Plan the next step, or return None if nothing can run until a step retires."""
        while not self._grow(decoding := self._decoding()) or self._owes_a_turn():
            if self.in_flight:
                return None  # those steps may free pages, and may still write a victim's
            self._preempt(self.turns.victim())

        if self.stages > 1:
            decoding = self._one_stages_share(decoding)
        # Longest first, so that attention's last programs are short ones.
        decoding.sort(key=lambda sequence: -len(sequence.token_ids))
        plan = SchedulerOutput(query_len=self._width(len(decoding)))
        if self.stages > 1:
            plan.last_tokens = [(len(seq.token_ids) - 1, seq.token_ids[-1]) for seq in decoding]
        for sequence in decoding:
            sequence.unseen += 1
        plan.decode_rows = [sequence.row for sequence in decoding]
        prefilled = self._prefill(plan, self.token_budget - len(decoding) * plan.query_len)
        self._enrol(members := decoding + prefilled, plan)
        self.reuse.commit(prefilled, plan)
        if not members:
            return None
        self.in_flight.append(members)
        return plan

    def retire(self, result: ModelRunnerOutput) -> list[EngineOutput]:
        """Take in the result of the oldest step in flight."""
        if self.backoff:
            self.backoff.observe(result)
        updates = []
        for sequence in self.in_flight.popleft():
            sequence.steps_in_flight -= 1
            if sequence.row in result.failed:
                updates += self._fail(sequence)
                continue
            if token_ids := result.token_ids.get(sequence.row, []):
                sequence.append(token_ids)
            if sequence.final_length:  # this step was planned before the stop was seen
                self._release_if_idle(sequence)
                continue
            if token_ids and sequence.retrying:
                self.reuse.blame_cache(sequence)
            if drafted := result.drafted.get(sequence.row):
                self.counts.spec_decode_num_drafts += 1
                self.counts.spec_decode_num_draft_tokens += drafted
                self.counts.spec_decode_num_accepted_tokens += len(token_ids) - 1
            stops = not sequence.stop_token_ids.isdisjoint(token_ids)
            due = len(sequence.token_ids) >= sequence.update_due
            if stops or due or result.prompt_logprobs.get(sequence.row):
                updates.append(self._update(sequence, result, stops))
        return updates

    def _decoding(self) -> list[Sequence]:
        """Each step in flight adds a token at least, so some sequences are known to be ending."""
        return [
            sequence
            for sequence in self.running.values()
            if sequence.decoding and len(sequence.token_ids) + sequence.unseen < sequence.max_length
        ]

    def _one_stages_share(self, decoding: list[Sequence]) -> list[Sequence]:
        """A sequence waits for its token to leave the pipeline, and others keep the stages busy."""
        share = min(-(-len(decoding) // self.stages), self.token_budget)
        return [sequence for sequence in decoding if not sequence.unseen][:share]

    def _width(self, rows: int) -> int:
        """Drafts leave half of the budget to a prompt that is under way."""
        tokens, budget = rows * self.full_width, self.token_budget
        if not rows < tokens <= budget - bool(self.waiting and self.free_rows):
            return 1
        if 2 * tokens > budget and not all(seq.decoding for seq in self.running.values()):
            return 1
        return self.full_width if not self.backoff or self.backoff.speculates(rows) else 1

    def _grow(self, decoding: list[Sequence]) -> bool:
        page_tokens, width = self.pool.layout.page_tokens, self.full_width
        for sequence in decoding if page_tokens else ():
            # The most positions that it has filled after one more step.
            reach = len(sequence.token_ids) + (sequence.unseen + 1) * width - 1
            full = reach > len(sequence.holding.kv) * page_tokens
            if full and not self.memory.grow(sequence.holding, min(reach, sequence.max_length)):
                return False
        return True

    def _owes_a_turn(self) -> bool:
        """Whether the next sequence to be admitted lacks room because of another's bulk."""
        sequence = next(self.turns.in_turn(), None)
        if not (sequence and self.turns.is_crowded_out(sequence)):
            return False
        full = not self.free_rows or len(self.running) >= self.token_budget
        return full or not self.memory.fits(self.reuse.match(sequence), *self._needs(sequence))

    def _preempt(self, sequence: Sequence) -> None:
        self._finish(sequence)
        self.turns.add(sequence, at_front=True)
        self.counts.preemptions += 1

    def _fail(self, sequence: Sequence) -> list[EngineOutput]:
        """A NaN may be the sequence's own, or have come from the cache, which offers a step's
        pages before its result is known. So the sequence is tried once more without the cache."""
        self.reuse.discard(sequence)
        if sequence.final_length:
            self._release_if_idle(sequence)
            return []
        again = sequence.retry() if self.reuse.enabled and not sequence.retrying else None
        self.abort(sequence.request.id)
        if again:
            self.turns.add(again, at_front=True)
            return []
        update = sequence.update([])
        update.finish_reason, update.error = "error", NOT_FINITE
        return [update]

    def _prefill(self, plan: SchedulerOutput, budget: int) -> list[Sequence]:
        """Spend the budget on the sequences that are behind, and then on new ones."""
        behind, prefilled = [seq for seq in self.running.values() if not seq.decoding], []
        overtakers = self._admit_short(behind, budget)
        queue = iter(overtakers + behind)
        while budget > 0 and (sequence := next(queue, None) or self._admit_next()):
            encoded = 0
            if not sequence.started:
                if not self.reuse.begin(sequence, plan):
                    continue
                encoded = self._start(sequence, plan)
            plan.chunks.append(sequence.take_chunk(budget))
            budget -= len(plan.chunks[-1].token_ids) + encoded
            prefilled.append(sequence)
        return prefilled

    def _admit_short(self, behind: list[Sequence], budget: int) -> list[Sequence]:
        """A prompt that will take several more steps leaves half of this one to short prompts."""
        long = next((seq for seq in behind if seq.started and seq.to_compute > 2 * budget), None)
        if long is None:
            return []
        admitted, room = [], budget // 2
        for sequence in list(self._others_in_turn(long)):
            hit = self.reuse.match(sequence)
            tokens = len(sequence.token_ids) - hit.position
            if tokens <= room and self._admit(sequence, hit):
                admitted.append(sequence)
                room -= tokens
        return admitted

    def _others_in_turn(self, sequence: Sequence) -> Iterator[Sequence]:
        waiting = islice(self.turns.in_turn(), _MOST_OVERTAKERS if self.free_rows else 0)
        return (other for other in waiting if other.request.group != sequence.request.group)

    def _admit_next(self) -> Sequence | None:
        sequence = next(self.turns.in_turn(), None)
        if not (sequence and self.free_rows):
            return None
        if self._admit(sequence, self.reuse.match(sequence)):
            return sequence
        # Sizing leaves room for one sequence, but not for its snapshot too. Retry as a cache miss.
        alone = not (self.running or self.in_flight)
        return sequence if alone and self._admit(sequence, self.memory.miss) else None

    def _admit(self, sequence: Sequence, hit: CacheHit) -> bool:
        if not (self.free_rows and self.memory.fits(hit, *self._needs(sequence))):
            return False
        holding = self.memory.admit(hit, len(sequence.token_ids), sequence.encoded_length)
        self.turns.admit(sequence)
        sequence.admit(self.free_rows.pop(), holding, hit.position)
        return True

    def _needs(self, sequence: Sequence) -> tuple[int, int, int]:
        """Its tokens, its encoder's keys, and the pages that it must leave to others."""
        # Leave the others a page each to grow into, or the newcomer would be preempted at once.
        growth = len(self.running) if self.pool.layout.page_tokens else 0
        return len(sequence.token_ids), sequence.encoded_length, growth + self.reuse.reserved_pages

    def _start(self, sequence: Sequence, plan: SchedulerOutput) -> int:
        """Return the length of the inputs that the encoder must run on."""
        if self.reuse.enabled and not sequence.first_scheduled_time:
            self.counts.prefix_cache_queries += len(sequence.token_ids)
            self.counts.prefix_cache_hits += sequence.computed
        kept = self.reuse.keep_inputs(sequence)
        plan.admissions.append(sequence.start(kept, time.time()))
        inputs = zip(sequence.request.encoder_inputs, kept, strict=True)
        return sum(given.length for given, place in inputs if not place.filled)

    def _enrol(self, members: list[Sequence], plan: SchedulerOutput) -> None:
        """Bring their page tables up to date for this step."""
        for sequence in members:
            sequence.steps_in_flight += 1
            sent, pages = sequence.kv_pages_sent, sequence.holding.kv
            if sent < len(pages):
                plan.kv_pages.append(PageAssignment(sequence.row, sent, pages[sent:]))
                sequence.kv_pages_sent = len(pages)

    def _update(self, sequence: Sequence, result: ModelRunnerOutput, stops: bool) -> EngineOutput:
        row = sequence.row
        update = sequence.update(result.prompt_logprobs.get(row, []))
        if stops or len(sequence.token_ids) >= sequence.max_length:
            sequence.end_at_stop(update)
        if row in result.logprobs:
            update.logprobs = result.logprobs[row][: len(update.token_ids)]
        if update.finish_reason:
            self._finish(sequence)
        return update

    def _finish(self, sequence: Sequence) -> None:
        self.turns.remove(sequence)
        self._release_if_idle(sequence)

    def _release_if_idle(self, sequence: Sequence) -> None:
        if not sequence.steps_in_flight:
            self.reuse.release(sequence)
            self.free_rows.append(sequence.row)
