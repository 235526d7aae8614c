"""Random traffic through the scheduler and the cache, whose books must always balance."""

import random
from collections import Counter, deque
from dataclasses import replace

from hypothesis import settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, initialize, invariant, precondition, rule

from stateline import SamplingParams
from stateline.cache import manager, snapshot_policy
from stateline.cache.layout import Layout
from stateline.cache.page_pool import PagePool
from stateline.engine import prefix_caching
from stateline.engine.scheduler import Scheduler
from stateline.engine.sequence import Sequence
from stateline.protocol.engine_messages import EngineRequest
from stateline.protocol.worker_messages import EncoderInput
from tests.engine.fake_worker import (
    POISON,
    FakeWorker,
    next_token,
    nodes_under,
    seen_by,
)

MAX_LENGTH, EOS = 24, 0


def expected_output(request):
    tokens = list(request.prompt)
    while len(tokens) < min(MAX_LENGTH, len(request.prompt) + request.params.max_tokens):
        tokens.append(next_token(seen_by(request, tokens)))
        if tokens[-1] == EOS:
            break
    return tokens[len(request.prompt) :]


def assert_the_books_balance(cache, private_pages, users):
    pool, roots = cache.pool, (cache.tree.root, cache.encoder_outputs)
    nodes = [node for root in roots for node in nodes_under(root)]
    cached = [page for node in nodes for page in node.pages]
    assert sorted(cached + private_pages + pool.free_pages) == list(range(pool.size))
    assert all(node.refcount == users[node] for node in nodes)
    for run in (node for node in nodes if node.keys):
        withdrawn = not isinstance(run.key, tuple)
        assert withdrawn or run.key == tuple(run.keys[: cache.block_tokens])
        assert run.end == run.parent.end + len(run.keys)
        assert len(run.pages) == pool.layout.kv_pages(len(run.keys))
    evictable = sum(len(node.pages) for node in nodes if not node.refcount)
    assert evictable == pool.evictable <= pool.max_evictable


class CountingPool(PagePool):
    def _evict(self, wanted):
        Serving.seen["evictions"] += 1
        super()._evict(wanted)


class Serving(RuleBasedStateMachine):
    seen = Counter()  # noqa: RUF012 (over all runs)

    @initialize(
        kinds=st.sampled_from([(2, 0), (0, 3), (2, 3), (1, 1), (4, 1), (4, 0)]),
        window_pages=st.sampled_from([0, 0, 3, 5]),
        spare_pages=st.sampled_from([40, 0, 1, 4, 12, 80]),
        max_evictable=st.sampled_from([None, None, 5]),
        rows=st.sampled_from([5, 4, 3, 2, 1]),
        budget=st.sampled_from([64, 16, 7, 2, 1]),
        drafts=st.sampled_from([0, 2, 3]),
        reuses=st.sampled_from([True, True, True, False]),
        stages=st.sampled_from([1, 1, 2]),
        host_pages=st.sampled_from([200, 0, 30, 8, 0]),
        late=st.sampled_from([True, True, False]),
    )
    def start(
        self,
        kinds,
        window_pages,
        spare_pages,
        max_evictable,
        rows,
        budget,
        drafts,
        reuses,
        stages,
        host_pages,
        late,
    ):
        page_tokens, tile_pages = kinds
        layout = Layout(
            16, page_tokens, tile_pages + window_pages, kv_offsets={}, tiles={},
            cross_page_tokens=2, drafts=drafts, window_page_tokens=3, window_pages=window_pages,
        )  # fmt: skip
        pages = layout.sequence_pages(MAX_LENGTH) + 2 + spare_pages
        options = {
            "enable_prefix_caching": reuses,
            "stages": stages,
            "host_pages": host_pages * reuses,
        }
        self.new_scheduler = lambda: Scheduler(
            CountingPool(layout, pages, max_evictable), rows, budget, **options
        )
        self.scheduler = self.new_scheduler()
        self.worker = FakeWorker(layout, random.Random(0), late)
        self.rows, self.budget, self.plans = rows, budget, deque()
        self.requests, self.outputs, self.scores, self.open = [], [], [], set()

    @property
    def pool(self):
        return self.scheduler.pool

    @property
    def host(self):
        return self.scheduler.prefix_caching.host

    @rule(
        tails=st.lists(st.lists(st.integers(1, 3), max_size=6), min_size=1, max_size=3),
        stem=st.tuples(st.integers(0, 99), st.sampled_from(range(17, -1, -1))),
        max_tokens=st.integers(1, MAX_LENGTH),
        images=st.sampled_from([(), (), (1,), (2,), (1, 2)]),
        salt=st.sampled_from([None, None, "salt"]),
        first_scored=st.sampled_from([None, None, 1, 5]),
        boundary=st.integers(0, 12),
        n=st.sampled_from([2, 1, 1]),
        interval=st.sampled_from([1, 3, 32]),
        poisoned=st.sampled_from([False] * 5 + [True]),
    )
    def arrive(
        self, tails, stem, max_tokens, images, salt, first_scored, boundary, n, interval, poisoned
    ):
        """Prompts begin as an earlier request and its answer did."""
        earlier, (which, length) = [1] * 17, stem
        if self.requests:
            which %= len(self.requests)
            earlier = self.requests[which].prompt + self.outputs[which]
            earlier = [token for token in earlier if token != POISON]
        call_id, tails[0] = len(self.requests), [POISON] * poisoned + tails[0][poisoned:]
        params = SamplingParams(n, max_tokens=max_tokens, prompt_logprobs=first_scored and 0)
        priority = (0, 0, 0, -1, 1)[max_tokens % 5]
        for tail in tails:
            prompt = earlier[:length] + tail or [1]
            inputs = tuple(
                EncoderInput({}, image, min(3 * index, len(prompt) - 1), digest=bytes([image]))
                for index, image in enumerate(images)
            )
            request = EngineRequest(
                len(self.requests), prompt, params, frozenset([EOS]),
                inputs, salt, (boundary,), first_scored or 1, interval, call_id,
                snapshot_interval=boundary % 4 or None, priority=priority,
            )  # fmt: skip
            self.submit(request)

    def submit(self, request):
        for choice, sequence_id in enumerate(request.sequence_ids):
            self.scheduler.add(Sequence(request, choice, 0, MAX_LENGTH))
            self.requests.append(request)
            self.outputs.append([])
            self.scores.append([])
            self.open.add(sequence_id)

    @precondition(lambda self: self.requests)
    @rule(data=st.data())
    def abort(self, data):
        request_id = data.draw(st.integers(0, len(self.requests) - 1))
        self.scheduler.abort(request_id)
        self.open.discard(request_id)

    @rule()
    def clear_the_cache(self):
        self.scheduler.prefix_caching.clear()
        assert self.pool.evictable == 0
        assert not self.host or len(self.host.cache.pool.free_pages) == self.host.cache.pool.size

    @precondition(lambda self: self.host)
    @rule(
        which=st.integers(0, 99),
        n=st.sampled_from([1, 2]),
        then=st.sampled_from(["go on", "abort", "interrupt"]),
    )
    def come_back_after_an_eviction(self, which, n, then):
        """A new prompt comes with it, whose steps go on beside its load."""
        params, stops = SamplingParams(n, max_tokens=3), frozenset([EOS])
        self.submit(EngineRequest(len(self.requests), [1] * 9 + [which + 5], params, stops))
        self.step(12)
        self.scheduler.prefix_caching.evict_from_arena()
        for earlier in self.requests[-1], self.requests[which % len(self.requests)]:
            self.submit(replace(earlier, id=len(self.requests), params=params, call_id=-which))
        self.submit(EngineRequest(len(self.requests), [4, which + 5], params, stops))
        self.step(1)
        for sequence in self.loads() if then == "abort" else ():
            self.seen["aborted loads"] += 1
            self.scheduler.abort(sequence.id)
            self.open.remove(sequence.id)
        if then == "interrupt" and self.is_copying():
            self.interrupt()

    def is_copying(self):
        return self.worker.transfers and self.scheduler.transfers.unsettled

    @precondition(is_copying)
    @rule()
    def interrupt(self):
        """Ctrl-C replaces the scheduler, and the device goes on with what it was sent."""
        while self.plans:
            self.run_oldest_plan()
        self.seen.update(["interrupts"], **vars(self.scheduler.counters))
        earlier, self.scheduler, self.open = self.scheduler, self.new_scheduler(), set()
        self.scheduler.transfers.continue_after(earlier.transfers)

    @rule(count=st.integers(1, 12))
    def step(self, count):
        """A plan runs only as it retires, so a page that is freed too early does harm."""
        for _ in range(count):
            while len(self.plans) <= self.scheduler.stages and (plan := self.scheduler.schedule()):
                sizes = [len(chunk.token_ids) for chunk in plan.chunks]
                assert 0 < len(plan.decode_rows) * plan.query_len + sum(sizes) <= self.budget
                self.plans.append((plan, []))
                self.every_page_and_row_has_one_owner()
                self.seen["answer snapshots"] += bool(plan.saves and not plan.chunks)
                self.seen["restores"] += bool(plan.restores)
                self.seen["waits"] += any(
                    seq.awaited_snapshot for seq in self.scheduler.running.values()
                )
            assert self.plans or not self.open, "requests are waiting, and nothing runs"
            if self.plans:
                self.take(self.scheduler.update_from_output(self.run_oldest_plan()))
            send = self.plans[-1][1].extend if self.plans else self.worker.start_transfers
            send(self.scheduler.transfers.take_unsent())

    def run_oldest_plan(self):
        plan, later_transfers = self.plans.popleft()
        result = self.worker.run(plan)
        self.worker.start_transfers(later_transfers)
        return result

    def loads(self):
        loader = self.scheduler.prefix_caching.loader
        return {sequence: each.load for sequence, each in loader.loading.items()} if loader else {}

    def take(self, updates):
        for update in updates:
            own = update.sequence_id
            assert own in self.open
            request = self.requests[own]
            self.outputs[own] += update.token_ids
            self.scores[own] += [scores[:2] for scores in update.prompt_logprobs]
            if update.finish_reason == "error":
                self.open.remove(own)
                self.seen["failures"] += 1
                assert POISON in request.prompt and not self.outputs[own]
            elif update.finish_reason:
                self.open.remove(own)
                assert POISON not in request.prompt
                assert self.outputs[own] == expected_output(request)
                assert (update.finish_reason == "stop") == (update.token_ids[-1] == EOS)
                pairs = list(zip(request.prompt[1:], request.prompt, strict=False))
                scored = request.params.prompt_logprobs is not None and own == request.id
                assert self.scores[own] == pairs[request.first_scored - 1 :] * scored
                kin = [other for other in self.requests if other.cache_salt == request.cache_salt]
                assert len(kin) > 1 or not update.num_cached_tokens

    @invariant()
    def every_page_and_row_has_one_owner(self):
        scheduler = self.scheduler
        holders = set(scheduler.running.values()).union(*scheduler.in_flight)
        pages = [
            page
            for load in self.loads().values()
            for room in load.encoder_outputs.values()
            for page in room
        ]
        users = Counter(node for _, held in scheduler.transfers.unsettled for node in held.path())
        for held in (holder.pages for holder in holders):
            runs = held.prefix.path()
            shared = [page for run in reversed(runs) for page in run.pages]
            assert held.kv[: len(shared)] == shared
            pages += held.state + held.kv[len(shared) :] + held.cross
            users.update([*runs, held.snapshot])
        assert_the_books_balance(scheduler.cache, pages, users)
        if self.host:
            assert_the_books_balance(self.host.cache, [], Counter())
        rows = [holder.row for holder in holders] + scheduler.free_rows
        assert sorted(rows) == list(range(self.rows))

    @invariant()
    def every_open_sequence_runs_or_waits(self):
        assert sorted([*self.scheduler.running, *self.scheduler.waiting]) == sorted(self.open)

    def teardown(self):
        if not hasattr(self, "scheduler"):
            return
        # Some request gains a token at least every other step.
        self.step(2 * MAX_LENGTH * len(self.open) + 2)
        assert not self.open and not self.scheduler.has_work
        assert self.scheduler.arena_usage == 0
        self.clear_the_cache()
        cache = self.scheduler.cache
        assert not (cache.tree.root.children or cache.encoder_outputs.children)
        assert len(self.pool.free_pages) == self.pool.size
        self.seen.update(vars(self.scheduler.counters))


def test_arrivals_aborts_preemptions_hits_evictions_and_drafts(monkeypatch):
    monkeypatch.setattr(prefix_caching, "MIN_GAIN", 2)
    monkeypatch.setattr(snapshot_policy, "MIN_GAIN", 2)
    monkeypatch.setattr(snapshot_policy, "STRIDE", 3)
    monkeypatch.setattr(manager, "_BLOCK_TOKENS_WITHOUT_KV", 3)
    Serving.TestCase.settings = settings(max_examples=150, stateful_step_count=25)
    Serving.TestCase().runTest()

    seen = Serving.seen
    events = "preemptions", "evictions", "restores", "waits", "failures", "answer snapshots"
    assert [event for event in events if seen[event] <= 20] == [], seen
    assert min(seen["prefix_cache_hits"], seen["external_prefix_cache_hits"]) > 200
    assert min(seen["aborted loads"], seen["interrupts"]) > 5
    assert 20 < seen["spec_decode_num_accepted_tokens"] < seen["spec_decode_num_draft_tokens"] - 20
