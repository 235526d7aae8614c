"""Hypothesis drives the scheduler and the cache against a worker that only keeps books."""

import random
from collections import Counter, deque

from hypothesis import settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, initialize, invariant, precondition, rule

from stateline import SamplingParams
from stateline.cache import branches, memory
from stateline.cache.layout import Layout
from stateline.cache.pages import PagePool
from stateline.engine import reuse
from stateline.engine.messages import Request
from stateline.engine.scheduler import Scheduler
from stateline.engine.sequence import Sequence
from stateline.plan import EncoderInput
from tests.engine.fake_worker import FakeWorker, next_token, seen_by

MAX_LENGTH, EOS = 24, 0


def expected_output(request):
    tokens = list(request.prompt)
    while len(tokens) < min(MAX_LENGTH, len(request.prompt) + request.params.max_tokens):
        tokens.append(next_token(seen_by(request, tokens)))
        if tokens[-1] == EOS:
            break
    return tokens[len(request.prompt) :]


def entries_under(parent):
    for child in parent.children.values():
        yield child
        yield from entries_under(child)


class CountingPool(PagePool):
    def _evict(self):
        Serving.seen["evictions"] += 1
        super()._evict()


class Serving(RuleBasedStateMachine):
    seen = Counter()  # noqa: RUF012 (over all runs)

    @initialize(
        kinds=st.sampled_from([(2, 0), (0, 3), (2, 3), (1, 1), (4, 1), (4, 0)]),
        spare_pages=st.sampled_from([0, 1, 4, 12, 40]),
        most_idle=st.sampled_from([None, None, 5]),
        rows=st.integers(1, 5),
        budget=st.sampled_from([1, 2, 7, 64]),
        drafts=st.sampled_from([0, 2, 3]),
        reuses=st.sampled_from([True, True, True, False]),
    )
    def start(self, kinds, spare_pages, most_idle, rows, budget, drafts, reuses):
        layout = Layout(16, *kinds, kv_offsets={}, tiles={}, cross_page_tokens=2, drafts=drafts)
        pages = layout.sequence_pages(MAX_LENGTH) + 2 + spare_pages
        self.pool = CountingPool(layout, pages, most_idle)
        self.scheduler = Scheduler(self.pool, rows, budget, reuses=reuses)
        self.worker = FakeWorker(layout, random.Random(0))
        self.rows, self.budget, self.plans = rows, budget, deque()
        self.requests, self.outputs, self.scores, self.open = [], [], [], set()

    @rule(
        tails=st.lists(st.lists(st.integers(1, 3), max_size=6), min_size=1, max_size=3),
        stem=st.tuples(st.integers(0, 99), st.integers(0, 17)),
        max_tokens=st.integers(1, MAX_LENGTH),
        images=st.sampled_from([(), (), (1,), (2,), (1, 2)]),
        salt=st.sampled_from([None, None, "salt"]),
        first_scored=st.sampled_from([None, None, 1, 5]),
        boundary=st.integers(0, 12),
    )
    def arrive(self, tails, stem, max_tokens, images, salt, first_scored, boundary):
        """Prompts begin as an earlier request and its answer did."""
        earlier, (which, length) = [1] * 17, stem
        if self.requests:
            which %= len(self.requests)
            earlier = self.requests[which].prompt + self.outputs[which]
        params = SamplingParams(max_tokens=max_tokens, prompt_logprobs=first_scored and 0)
        for tail in tails:
            prompt = earlier[:length] + tail or [1]
            inputs = tuple(
                EncoderInput({}, image, min(3 * index, len(prompt) - 1), digest=bytes([image]))
                for index, image in enumerate(images)
            )
            request = Request(
                len(self.requests), prompt, params, frozenset([EOS]), 0,
                inputs, salt, (boundary,), first_scored or 1,
            )  # fmt: skip
            self.scheduler.add(Sequence(request, 0, MAX_LENGTH))
            self.requests.append(request)
            self.outputs.append([])
            self.scores.append([])
            self.open.add(request.id)

    @precondition(lambda self: self.requests)
    @rule(data=st.data())
    def abort(self, data):
        request_id = data.draw(st.integers(0, len(self.requests) - 1))
        self.scheduler.abort(request_id)
        self.open.discard(request_id)

    @rule()
    def clear_the_cache(self):
        self.scheduler.reuse.clear()
        assert self.pool.idle == 0

    @rule(count=st.integers(1, 12))
    def step(self, count):
        """A plan runs only as it retires, so a page that is freed too early does harm."""
        for _ in range(count):
            while len(self.plans) < 2 and (plan := self.scheduler.schedule()):
                sizes = [len(chunk.token_ids) for chunk in plan.chunks]
                assert 0 < len(plan.decode_rows) * plan.width + sum(sizes) <= self.budget
                self.plans.append(plan)
                self.every_page_and_row_has_one_owner()
                self.seen["restores"] += bool(plan.restores)
                self.seen["waits"] += any(seq.awaited for seq in self.scheduler.running.values())
            assert self.plans or not self.open, "requests are waiting, and nothing runs"
            if self.plans:
                self.take(self.scheduler.retire(self.worker.run(self.plans.popleft())))

    def take(self, updates):
        for update in updates:
            assert update.request_id in self.open
            request = self.requests[update.request_id]
            self.outputs[request.id] += update.token_ids
            self.scores[request.id] += [scores[:2] for scores in update.prompt_logprobs]
            if update.finish_reason:
                self.open.remove(request.id)
                assert self.outputs[request.id] == expected_output(request)
                assert (update.finish_reason == "stop") == (update.token_ids[-1] == EOS)
                pairs = list(zip(request.prompt[1:], request.prompt, strict=False))
                scored = request.params.prompt_logprobs is not None
                assert self.scores[request.id] == pairs[request.first_scored - 1 :] * scored
                kin = [other for other in self.requests if other.cache_salt == request.cache_salt]
                assert len(kin) > 1 or not update.cached_tokens

    @invariant()
    def every_page_and_row_has_one_owner(self):
        scheduler, pool = self.scheduler, self.pool
        holders = set(scheduler.running.values()).union(*scheduler.in_flight)
        roots = scheduler.memory.prefixes, scheduler.memory.encoded
        entries = [entry for root in roots for entry in entries_under(root)]
        pages, users = [page for entry in entries for page in entry.pages], Counter()
        for holding in (holder.holding for holder in holders):
            shared = [page for block in holding.blocks for page in block.pages]
            assert holding.kv[: len(shared)] == shared
            pages += holding.state + holding.kv[len(shared) :] + holding.cross
            users.update([*holding.blocks, holding.checkpoint])
        assert sorted(pages + pool.free) == list(range(pool.size))
        assert all(entry.users == users[entry] for entry in entries)
        idle = sum(len(entry.pages) for entry in entries if not entry.users)
        assert idle == pool.idle <= pool.most_idle
        rows = [holder.row for holder in holders] + scheduler.free_rows
        assert sorted(rows) == list(range(self.rows))

    @invariant()
    def nobody_is_overtaken(self):
        """With the oldest always running, this is what rules out starvation."""
        assert [*self.scheduler.running, *self.scheduler.waiting] == sorted(self.open)

    def teardown(self):
        if not hasattr(self, "scheduler"):
            return
        # The oldest request gains a token at least every other step.
        self.step(2 * MAX_LENGTH * len(self.open) + 2)
        assert not self.open and not self.scheduler.has_work
        assert self.pool.usage == 0 and self.scheduler.reuse.clear()
        assert len(self.pool.free) == self.pool.size
        self.seen.update(vars(self.scheduler.counts))


def test_arrivals_aborts_preemptions_hits_evictions_and_drafts(monkeypatch):
    monkeypatch.setattr(reuse, "LEAST_GAIN", 2)
    monkeypatch.setattr(branches, "STRIDE", 3)
    monkeypatch.setattr(memory, "_BLOCK_WITHOUT_KV", 3)
    Serving.TestCase.settings = settings(max_examples=200, stateful_step_count=25)
    Serving.TestCase().runTest()

    seen = Serving.seen
    assert all(seen[event] > 20 for event in ("preemptions", "evictions", "restores", "waits"))
    assert seen["prefix_cache_hits"] > 200
    assert 20 < seen["spec_decode_num_accepted_tokens"] < seen["spec_decode_num_draft_tokens"] - 20
