"""Adapters that outnumber the slots, in the scheduler alone."""

import random
from itertools import count

import pytest

from stateline import SamplingParams
from stateline.cache.layout import Layout
from stateline.cache.page_pool import PagePool
from stateline.engine.scheduler import Scheduler
from stateline.engine.sequence import Sequence
from stateline.protocol.adapters import Adapter
from stateline.protocol.engine_messages import EngineRequest
from stateline.protocol.worker_messages import ModelRunnerOutput

LAYOUT = Layout(16, 4, 1, kv_offsets={}, tiles={})


class Serving:
    """Checks in every step that each row's slot holds the adapter that it asked for."""

    def __init__(self, slots, rows=4, budget=64, pages=200):
        self.scheduler = Scheduler(PagePool(LAYOUT, pages), rows, budget, adapter_slots=slots)
        self.ids, self.results, self.finished, self.batch_sizes = count(), [], [], []
        self.held, self.slot_of_row, self.loads = {0: None}, {}, 0

    def call(self, *names, tokens=3, priority=0, prompt=2):
        """Queue one call, with a sequence for each adapter's name. Return their ids."""
        ids = [next(self.ids) for _ in names]
        for id_, name in zip(ids, names, strict=True):
            adapter = Adapter(name.encode(), {}) if name else None
            options = {"call_id": ids[0], "priority": priority, "adapter": adapter}
            request = EngineRequest(id_, [1] * prompt, SamplingParams(max_tokens=tokens), **options)
            self.scheduler.add(Sequence(request, 0, 0, 99))
        return ids

    def step(self):
        scheduler = self.scheduler
        while len(scheduler.in_flight) < 2 and (step := scheduler.schedule()):
            self.run(step, scheduler.in_flight[-1])
        assert scheduler.in_flight or not scheduler.has_work, "nothing can run"
        if scheduler.in_flight:
            outputs = scheduler.update_from_output(self.results.pop(0))
            self.finished += [it.sequence_id for it in outputs if it.finish_reason]

    def run(self, step, batch):
        for new in step.new_sequences:
            self.slot_of_row[new.row] = new.adapter_slot
            if new.adapter:
                self.held[new.adapter_slot], self.loads = new.adapter.digest, self.loads + 1
        for sequence in batch:
            adapter = sequence.request.adapter
            assert self.held[self.slot_of_row[sequence.row]] == (adapter and adapter.digest)
        sampled = step.decode_rows + [chunk.row for chunk in step.chunks if chunk.samples]
        self.results.append(ModelRunnerOutput({row: [1] for row in sampled}))
        self.batch_sizes.append(len(batch))

    def drain(self):
        while self.scheduler.has_work:
            self.step()


def test_a_call_that_alternates_adapters_still_fills_its_batches():
    serving = Serving(slots=2, rows=8)
    ids = serving.call(*"abcd" * 4)
    serving.drain()
    assert sorted(serving.finished) == ids
    assert serving.loads == 4 and max(serving.batch_sizes) == 8


def test_the_base_model_passes_an_adapter_that_waits():
    serving = Serving(slots=1)
    (first,), (second,), (base,) = serving.call("a", tokens=20), serving.call("b"), serving.call("")
    serving.drain()
    assert serving.finished == [base, first, second]


def test_a_stream_of_requests_for_one_adapter_starves_no_other():
    serving = Serving(slots=1)
    serving.call("a")
    serving.step()
    (waiting,) = serving.call("b")
    for _ in range(12):
        serving.call("a")
        serving.step()
    assert serving.finished[:2] == [0, waiting]


def test_a_large_call_gives_up_its_slot_after_a_turn():
    serving = Serving(slots=1, rows=4)
    serving.call(*"a" * 100)
    (small,) = serving.call("b")
    serving.drain()
    assert serving.finished.index(small) == 4


def test_only_as_many_slots_drain_as_there_are_adapters_waiting():
    serving = Serving(slots=2, rows=8)
    serving.call("a", tokens=20)
    serving.call("b", tokens=40)
    serving.step()
    (c,), (a,), (b,) = (serving.call(name) for name in "cab")
    serving.drain()
    assert serving.finished[0] == b and serving.finished.index(c) < serving.finished.index(a)


def test_priority_decides_who_gets_the_next_slot():
    serving = Serving(slots=1)
    serving.call(*"a" * 3)
    serving.step()
    (later,), (urgent,) = serving.call("b"), serving.call("c", priority=-1)
    serving.drain()
    assert serving.finished[3:] == [urgent, later]


@pytest.mark.parametrize("seed", range(20))
def test_every_request_ends_amid_aborts_priorities_and_preemptions(seed):
    rng = random.Random(seed)
    serving = Serving(
        rng.randint(1, 3), rng.randint(1, 5), rng.choice([3, 64]), rng.choice([9, 99])
    )
    sent, aborted = [], set()
    for _ in range(40):
        names = rng.choices(["", *"abcde"], k=rng.choice([0, 1, 1, 4]))
        sizes = {"tokens": rng.randint(1, 9), "prompt": rng.choice([1, 2, 20])}
        sent += serving.call(*names, priority=rng.choice([0, 0, 0, 1, -1]), **sizes)
        if sent and rng.random() < 0.3 and (victim := rng.choice(sent)) not in serving.finished:
            serving.scheduler.abort(victim)
            aborted.add(victim)
        serving.step()
    serving.drain()
    assert sorted(serving.finished) == sorted(set(sent) - aborted)
