"""The scheduler and the cache, against a worker that only keeps books."""

import random
import sys
from collections import Counter, deque
from dataclasses import replace

import pytest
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
from tests.engine.fake_worker import POISON, FakeWorker, next_token, seen_by

MAX_LENGTH, EOS = 24, 0
ATTENTION, RECURRENT, HYBRID = (16, 0), (0, 8), (16, 8)  # tokens to a KV page, pages to a state


def expected_output(request):
    tokens = list(request.prompt)
    while len(tokens) < min(MAX_LENGTH, len(request.prompt) + request.params.max_tokens):
        tokens.append(next_token(seen_by(request, tokens)))
        if tokens[-1] == EOS:
            break
    return tokens[len(request.prompt) :]


def nodes_under(parent):
    for child in parent.children.values():
        yield child
        yield from nodes_under(child)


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


class Rig:
    """Serves requests of real lengths, and notes how many tokens each step prefills."""

    def __init__(self, kinds, pages, rows=64, budget=4096, drafts=0, host_pages=0):
        layout = Layout(16, *kinds, kv_offsets={}, tiles={}, drafts=drafts)
        self.scheduler = Scheduler(
            PagePool(layout, pages), rows, budget, enable_prefix_caching=True, host_pages=host_pages
        )
        self.worker, self.rng = FakeWorker(layout, random.Random(0)), random.Random(0)
        self.sequences = []

    def tokens(self, count):
        return self.rng.choices(range(1000), k=count)

    def add(self, prompt, n=1, max_tokens=2, salt=None, **fields):
        params = SamplingParams(n, max_tokens=max_tokens)
        request = EngineRequest(len(self.sequences), prompt, params, cache_salt=salt, **fields)
        for choice in range(n):
            self.sequences.append(Sequence(request, choice, 0, None))
            self.scheduler.add(self.sequences[-1])

    def step(self):
        plan = self.plan = self.scheduler.schedule()
        self.updates = self.scheduler.update_from_output(self.worker.run(plan))
        return sum(len(chunk.token_ids) for chunk in plan.chunks)

    def serve(self, *prompts, **options):
        for prompt in prompts:
            self.add(prompt, **options)
        prefilled = 0
        while self.scheduler.has_work:
            prefilled += self.step()
        return prefilled


def calls_in(function):
    events, profiler = Counter(), sys.getprofile()
    sys.setprofile(lambda frame, event, argument: events.update([event]))
    try:
        function()
    finally:
        sys.setprofile(profiler)
    return events["call"] + events["c_call"]


@pytest.mark.parametrize(("kinds", "pages"), [(RECURRENT, 48), (HYBRID, 113)])
def test_a_batch_that_would_fill_the_arena_computes_its_stem_once(kinds, pages):
    rig = Rig(kinds, pages)
    stem = rig.tokens(128)
    assert rig.serve(*(stem + rig.tokens(20) for _ in range(12))) == 128 + 12 * 20


def test_updates_that_can_wait_are_spread_over_the_steps():
    rig, counters = Rig(ATTENTION, 1000), []
    for _ in range(64):
        rig.add(rig.tokens(5), max_tokens=20, output_interval=8)
    while rig.scheduler.has_work:
        rig.step()
        counters.append(len(rig.updates))
    assert counters == [64, *[8] * 18, 64]


def test_drafts_leave_half_of_the_budget_to_a_long_prompt():
    rig = Rig(HYBRID, 1000, budget=64, drafts=3)
    rig.add(rig.tokens(2), n=15, max_tokens=99)
    rig.step()
    rig.add(rig.tokens(300))
    assert [rig.step() for _ in range(3)] == [64 - 15 * 4, 64 - 15, 64 - 15]


def test_a_sequence_that_skips_a_step_for_a_snapshot_keeps_to_the_budget():
    rig, plans = Rig(HYBRID, 1000, budget=1, drafts=2), deque()
    for _ in range(2):
        rig.add(rig.tokens(1), max_tokens=6, snapshot_interval=1)
    while rig.scheduler.has_work:
        while len(plans) < 2 and (plan := rig.scheduler.schedule()):
            assert len(plan.decode_rows) + len(plan.chunks) == 1
            plans.append(plan)
        rig.scheduler.update_from_output(rig.worker.run(plans.popleft()))


def test_choices_compute_their_prompt_once_beside_better_snapshots():
    rig = Rig(RECURRENT, (5 + 3) * 8)
    for _ in range(5):
        favourite = rig.tokens(300)
        assert [rig.serve(favourite), rig.serve(favourite)] == [300, 1]
    assert rig.serve(rig.tokens(40), n=3) == 40 + 2


@pytest.mark.parametrize("kinds", [ATTENTION, RECURRENT, HYBRID])
def test_choices_wait_for_a_branch_near_their_prompts_end(kinds):
    rig = Rig(kinds, 400)
    stem = rig.tokens(128)
    assert rig.serve(stem + rig.tokens(5), stem + rig.tokens(5), n=3) == 128 + 6 * 5


def test_cached_kv_gives_way_from_its_end_and_no_more_than_it_must():
    rig = Rig(ATTENTION, 20)
    prompt = rig.tokens(18 * 16 + 1)
    rig.serve(prompt, max_tokens=1)
    rig.serve(rig.tokens(4 * 16 + 1), max_tokens=1)
    assert rig.serve(prompt, max_tokens=1) == 3 * 16 + 1


def test_a_step_does_the_same_work_however_many_wait():
    def calls(waiting):
        rig = Rig(HYBRID, 100, rows=4)
        for _ in range(4 + waiting):
            rig.add(rig.tokens(10), max_tokens=9)
        rig.step()
        return calls_in(rig.scheduler.schedule)

    assert calls(5) == calls(500)


@pytest.mark.parametrize("salt", [None, "salt"])
def test_a_prompt_that_waits_for_memory_is_not_compared_again(salt):
    compared = []

    class Token(int):
        __hash__ = int.__hash__

        def __eq__(self, other):
            compared.append(self)
            return int(self) == other

    rig = Rig(ATTENTION, 24)
    stem = rig.tokens(256)
    rig.add(stem, max_tokens=9, salt=salt)
    rig.add([*map(Token, stem), *rig.tokens(120)], salt=salt)
    rig.step()
    rig.step()
    assert len(compared) >= len(stem)
    compared.clear()
    rig.step()
    assert rig.scheduler.waiting and not compared


@pytest.mark.parametrize(
    "limit", [{"rows": 8}, {"budget": 8}, {"pages": 80}], ids=["rows", "budget", "pages"]
)
@pytest.mark.parametrize("bulks", [1, 3])
def test_a_small_request_waits_for_nobodys_bulk(limit, bulks):
    rig = Rig(HYBRID, **{"pages": 10_000, **limit})
    for call_id in range(bulks):
        rig.add(rig.tokens(2), n=128, max_tokens=10_000, call_id=call_id)
    for _ in range(12):
        rig.step()
    rig.add(rig.tokens(1), max_tokens=1, call_id=bulks)
    rig.step()
    assert rig.sequences[-1].final_length == 2


def test_bulky_requests_share_the_rows_evenly():
    rig = Rig(RECURRENT, 1000, rows=12)
    for call_id in range(3):
        rig.add(rig.tokens(2), n=50, max_tokens=10_000, call_id=call_id)
        for _ in range(12):
            rig.step()
    shares = Counter(seq.request.call_id for seq in rig.scheduler.running.values())
    assert shares == {0: 4, 1: 4, 2: 4}


def test_requests_of_one_sequence_run_in_their_order_and_undisturbed():
    rig, finished = Rig(HYBRID, 1000, rows=2), []
    for call_id in range(9):
        rig.add(rig.tokens(3), max_tokens=4, call_id=call_id)
    while rig.scheduler.has_work:
        rig.step()
        finished += [update.sequence_id for update in rig.updates if update.finish_reason]
    assert finished == list(range(9)) and not rig.scheduler.counters.preemptions


def test_priority_decides_the_order_and_arrival_breaks_ties():
    rig, finished = Rig(HYBRID, 1000, rows=1), []
    for number, priority in enumerate([2, 0, -1, 0, 2, 1]):
        rig.add(rig.tokens(3), call_id=number // 2, priority=priority)
    while rig.scheduler.has_work:
        rig.step()
        finished += [update.sequence_id for update in rig.updates if update.finish_reason]
    assert finished == [2, 1, 3, 5, 0, 4] and not rig.scheduler.counters.preemptions


@pytest.mark.parametrize(
    "limit", [{"rows": 8}, {"budget": 8}, {"pages": 80}], ids=["rows", "budget", "pages"]
)
def test_an_urgent_request_displaces_the_least_urgent(limit):
    rig = Rig(HYBRID, **{"pages": 10_000, **limit})
    rig.add(rig.tokens(2), max_tokens=10_000, priority=2)
    rig.step()
    for call_id in range(1, 100):
        rig.add(rig.tokens(2), max_tokens=10_000, call_id=call_id, priority=1)
    for _ in range(12):
        rig.step()
    assert 0 in rig.scheduler.waiting
    rig.add(rig.tokens(1), max_tokens=1, call_id=100)
    rig.step()
    assert rig.sequences[-1].final_length == 2


@pytest.mark.parametrize("priority", [-1, 1])
def test_only_a_prompt_that_is_as_urgent_overtakes(priority):
    rig = Rig(RECURRENT, 1000, budget=64)
    rig.add(rig.tokens(1000))
    rig.step()
    rig.add(rig.tokens(10), max_tokens=1, call_id=1, priority=priority)
    rig.step()
    assert bool(rig.sequences[-1].final_length) == (priority < 0)


def test_a_short_prompt_overtakes_long_ones():
    rig = Rig(RECURRENT, 1000, budget=64)
    for call_id in range(3):
        rig.add(rig.tokens(1000), call_id=call_id)
    rig.step()
    rig.add(rig.tokens(10), max_tokens=1, call_id=3)
    assert rig.step() == 64 and rig.sequences[-1].final_length == 11


@pytest.mark.parametrize("kinds", [ATTENTION, RECURRENT, HYBRID])
def test_a_failure_withdraws_what_it_wrote_and_not_what_it_read(kinds):
    rig = Rig(kinds, 400)
    stem, more = rig.tokens(128), rig.tokens(64)
    rig.serve(stem + rig.tokens(1), max_tokens=1)
    evictable = rig.scheduler.pool.evictable
    rig.serve([*stem, *more, POISON])
    assert rig.updates[0].finish_reason == "error" and rig.scheduler.pool.evictable == evictable
    assert rig.serve([*stem, *more, 1], max_tokens=1) == 65


def test_a_chunk_is_one_entry_of_the_index():
    rig = Rig(ATTENTION, 40, budget=160)
    rig.serve(rig.tokens(320), max_tokens=1)
    runs = [node for node in nodes_under(rig.scheduler.cache.tree.root) if node.keys]
    assert [len(run.keys) for run in runs] == [160, 144, 16]  # the last is parted by a snapshot


def rig_with_a_prompt_on_the_host(kinds):
    rig = Rig(kinds, 400, host_pages=400)
    prompt = rig.tokens(200)
    rig.serve(prompt, max_tokens=1)
    rig.scheduler.prefix_caching.evict_from_arena()
    return rig, prompt


@pytest.mark.parametrize("kinds", [ATTENTION, RECURRENT, HYBRID])
def test_choices_load_their_prompt_once_and_leave_it_in_the_arena(kinds):
    rig, prompt = rig_with_a_prompt_on_the_host(kinds)
    assert [rig.serve(prompt, n=3), rig.serve(prompt)] == [3, 1]
    counters = rig.scheduler.counters
    assert (counters.external_prefix_cache_hits, counters.prefix_cache_hits) == (199, 3 * 199)


def test_tickets_do_not_depend_on_other_engines_in_the_process():
    """Under torchrun, one rank's reports settle the transfers of every process's scheduler."""
    tickets = []
    for _ in range(2):
        rig, prompt = rig_with_a_prompt_on_the_host(HYBRID)
        rig.serve(prompt)
        tickets.append(rig.worker.started)
    assert tickets[0] == tickets[1] != []


def test_no_step_waits_for_a_transfer_while_it_has_other_work():
    rig, prompt = rig_with_a_prompt_on_the_host(HYBRID)
    rig.worker.rng.random = lambda: 1  # no transfer is reported to have ended
    rig.add(rig.tokens(50), max_tokens=9)
    rig.step()
    awaited = rig.plan.awaited_transfer
    rig.add(prompt)
    for _ in range(8):
        assert rig.step() == 0 and rig.plan.decode_rows and rig.plan.awaited_transfer == awaited
    assert [transfer.to_host for transfer in rig.worker.transfers] == [True, False]
    assert rig.serve() == 1


@pytest.mark.parametrize("kinds", [ATTENTION, RECURRENT, HYBRID])
def test_a_failure_leaves_nothing_on_the_host(kinds):
    rig = Rig(kinds, 400, host_pages=400)
    rig.serve([POISON, *rig.tokens(100)])
    assert rig.updates[0].finish_reason == "error" and rig.worker.started
    assert len(rig.scheduler.prefix_caching.host.cache.pool.free_pages) == 400


def test_a_full_host_tier_keeps_what_the_arena_goes_on_using():
    rig = Rig(RECURRENT, 400, host_pages=3 * 8)
    favourite = rig.tokens(100)
    for _ in range(6):
        rig.serve(favourite, rig.tokens(100), max_tokens=1)
    rig.scheduler.prefix_caching.evict_from_arena()
    assert rig.serve(favourite) == 1


def test_an_idle_engines_old_stores_keep_no_prompt_waiting():
    rig = Rig(ATTENTION, 20, host_pages=400)
    rig.serve(rig.tokens(160), max_tokens=1)
    rig.worker.start_transfers(rig.scheduler.transfers.take_unsent())
    rig.add(rig.tokens(100))
    rig.add(rig.tokens(100))
    assert rig.step() == 200


@pytest.mark.parametrize("drafts", [0, 3])
@pytest.mark.parametrize("kinds", [RECURRENT, HYBRID])
def test_an_answer_that_is_cut_is_reused_to_near_the_cut(kinds, drafts):
    rig = Rig(kinds, 400, drafts=drafts)
    rig.serve(rig.tokens(50), max_tokens=300, snapshot_interval=40)
    states = [it for it in nodes_under(rig.scheduler.cache.tree.root) if not it.keys]
    assert len(states) == 4  # at the prompt's end, the answer's end, and two before that
    answered = rig.sequences[0].token_ids
    for cut in range(1, 40, 6):
        assert rig.serve([*answered[:-cut], 1000], max_tokens=1) <= 40 + 2 * drafts + 1
