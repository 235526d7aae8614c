"""The scheduler and the cache, against a worker that only keeps books."""

import random
import sys
from collections import Counter, deque

import pytest

from stateline import SamplingParams
from stateline.cache.layout import Layout
from stateline.cache.page_pool import PagePool
from stateline.engine.scheduler import Scheduler
from stateline.engine.sequence import Sequence
from stateline.protocol.engine_messages import EngineRequest
from tests.engine.fake_worker import (
    ATTENTION,
    HYBRID,
    POISON,
    RECURRENT,
    FakeWorker,
    nodes_under,
)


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
