"""Decides what each step computes.

There is one rule: oldest first, a sequence's computed tokens catch up with its known tokens, under
a token budget. Prefill, chunked prefill, decoding and recovery from a preemption all follow.
"""

import time
from collections import OrderedDict, deque

from stateline.cache.pages import PagePool
from stateline.engine.messages import Update
from stateline.engine.sequence import Sequence
from stateline.plan import PageAssignment, StepPlan, StepResult


class Scheduler:
    def __init__(self, pool: PagePool, max_num_seqs: int, token_budget: int) -> None:
        self.pool = pool
        self.token_budget = token_budget
        self.free_rows = list(reversed(range(max_num_seqs)))
        # Both are oldest first, and every running sequence is older than every waiting one.
        self.running: dict[int, Sequence] = {}
        self.waiting: OrderedDict[int, Sequence] = OrderedDict()
        self.in_flight: deque[list[Sequence]] = deque()
        self.preemptions = 0

    @property
    def has_work(self) -> bool:
        return bool(self.running or self.waiting or self.in_flight)

    def add(self, sequence: Sequence) -> None:
        self.waiting[sequence.request.id] = sequence

    def abort(self, request_id: int) -> None:
        if request_id in self.running:
            self._finish(self.running[request_id])
        else:
            self.waiting.pop(request_id, None)

    def schedule(self) -> StepPlan | None:
        """Plan the next step, or return None if nothing can run until a step retires."""
        while not self._grow_running():
            if self.in_flight:
                return None  # those steps may free pages, and may still write a victim's
            self._preempt_youngest()

        plan, budget = StepPlan(), self.token_budget
        members = [seq for seq in self.running.values() if seq.length < seq.max_length]
        # Only the youngest can be behind by several tokens, so the budget reaches them all.
        for sequence in members:
            budget -= self._advance(sequence, plan, budget)
        while budget > 0 and (admitted := self._admit_oldest(plan)):
            members.append(admitted)
            budget -= self._advance(admitted, plan, budget) + admitted.encoded_length
        if not members:
            return None
        self.in_flight.append(members)
        return plan

    def retire(self, result: StepResult) -> list[Update]:
        """Take in the result of the oldest step in flight."""
        updates = []
        for sequence in self.in_flight.popleft():
            sequence.steps_in_flight -= 1
            if sequence.finished:  # this step was planned before the stop was seen
                self._release_if_idle(sequence)
            elif update := self._update(sequence, result):
                updates.append(update)
        return updates

    def _grow_running(self) -> bool:
        return not self.pool.layout.page_tokens or all(
            self.pool.grow(sequence.holding, sequence.length)
            for sequence in self.running.values()
            if sequence.length < sequence.max_length
        )

    def _preempt_youngest(self) -> None:
        request_id, sequence = self.running.popitem()
        self._release_if_idle(sequence)
        self.waiting[request_id] = sequence
        self.waiting.move_to_end(request_id, last=False)
        self.preemptions += 1

    def _admit_oldest(self, plan: StepPlan) -> Sequence | None:
        if not (self.waiting and self.free_rows):
            return None
        request_id, sequence = next(iter(self.waiting.items()))
        # Leave the others a page each to grow into, or the newcomer would be preempted at once.
        spare = len(self.running) if self.pool.layout.page_tokens else 0
        holding = self.pool.admit(sequence.length, sequence.encoded_length, spare)
        if holding is None:
            return None
        self.running[request_id] = self.waiting.pop(request_id)
        plan.admissions.append(sequence.admit(self.free_rows.pop(), holding, time.time()))
        return sequence

    def _advance(self, sequence: Sequence, plan: StepPlan, budget: int) -> int:
        """Add the sequence's next tokens to the plan, and return how many."""
        sequence.steps_in_flight += 1
        sent, pages = sequence.kv_pages_sent, sequence.holding.kv
        if sent < len(pages):
            plan.kv_pages.append(PageAssignment(sequence.row, sent, pages[sent:]))
            sequence.kv_pages_sent = len(pages)
        if sequence.decoding:
            plan.decode_rows.append(sequence.take_decode())
            return 1
        plan.chunks.append(sequence.take_chunk(budget))
        return len(plan.chunks[-1].token_ids)

    def _update(self, sequence: Sequence, result: StepResult) -> Update | None:
        row = sequence.row
        token_id, prompt_logprobs = result.token_ids.get(row), result.prompt_logprobs.get(row, [])
        if token_id is None and not prompt_logprobs:
            return None
        logprobs = [result.logprobs[row]] if row in result.logprobs else []
        update = Update(
            sequence.request.id, [], logprobs, prompt_logprobs, sequence.first_scheduled_time
        )
        if token_id is not None:
            sequence.append(token_id, update)
        if update.finish_reason:
            self._finish(sequence)
        return update

    def _finish(self, sequence: Sequence) -> None:
        sequence.finished = True
        del self.running[sequence.request.id]
        self._release_if_idle(sequence)

    def _release_if_idle(self, sequence: Sequence) -> None:
        if not sequence.steps_in_flight:
            self.pool.release(sequence.holding)
            self.free_rows.append(sequence.row)
