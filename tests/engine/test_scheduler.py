"""Hypothesis drives the scheduler and the page pool against a worker that only keeps books."""

from collections import deque
from dataclasses import astuple
from itertools import chain

from hypothesis import given, settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, initialize, invariant, precondition, rule

from stateline import SamplingParams
from stateline.cache.layout import ALIGNMENT, KVSpec, Layout, TileSpec, lay_out
from stateline.cache.pages import PagePool
from stateline.engine.messages import Request
from stateline.engine.scheduler import Scheduler
from stateline.engine.sequence import Sequence
from stateline.plan import EncoderInput, Scores, StepResult

MAX_LENGTH, EOS = 24, 0


def next_token(history):
    return hash(tuple(history)) % 13


def expected_output(request):
    tokens = list(request.prompt)
    while len(tokens) < min(MAX_LENGTH, len(request.prompt) + request.params.max_tokens):
        tokens.append(next_token(tokens))
        if tokens[-1] == EOS:
            break
    return tokens[len(request.prompt) :]


class FakeWorker:
    """Keeps each history in its pages, so a page that is shared wrongly changes the output."""

    def __init__(self, layout):
        self.layout = layout
        self.pages, self.state_pages, self.kv_pages, self.lengths, self.last = {}, {}, {}, {}, {}

    def run(self, plan):
        for admission in plan.admissions:
            row = admission.row
            self.state_pages[row], self.kv_pages[row] = list(admission.state_pages), []
            self.lengths[row] = 0
            encoded = sum(given.length for given in admission.encoder_inputs)
            assert len(admission.cross_pages) == self.layout.cross_pages(encoded)
            self.pages.update({page: ["encoded"] for page in admission.cross_pages})
        for row, first_index, pages in plan.kv_pages:
            assert first_index == len(self.kv_pages[row])
            self.kv_pages[row] += pages
        result = StepResult({})
        for row in plan.decode_rows:
            result.token_ids[row] = self.feed(row, [self.last[row]])
        for chunk in plan.chunks:
            assert chunk.token_ids and chunk.start == self.lengths[chunk.row]
            token = self.feed(chunk.row, chunk.token_ids)
            if chunk.samples:
                result.token_ids[chunk.row] = token
            after = chunk.token_ids[chunk.first_scored :]
            result.prompt_logprobs[chunk.row] = [
                Scores(target, after[index], 1, [], [])
                for index, target in enumerate(chunk.targets)
            ]
        self.last.update(result.token_ids)
        return result

    def feed(self, row, tokens):
        start, size, histories = self.lengths[row], self.layout.page_tokens, []
        self.lengths[row] += len(tokens)
        for page in self.state_pages[row]:
            self.pages[page] = [*(self.pages[page] if start else []), *tokens]
            histories.append(self.pages[page])
        if size:
            for position, token in enumerate(tokens, start):
                page = self.kv_pages[row][position // size]
                self.pages[page] = [*self.pages.get(page, [])[: position % size], token]
            written = self.kv_pages[row][: self.layout.kv_pages(self.lengths[row])]
            histories.append([token for page in written for token in self.pages[page]])
        assert all(history == histories[0] for history in histories)
        return next_token(histories[0])


class Serving(RuleBasedStateMachine):
    preemptions_seen = 0

    @initialize(
        kinds=st.sampled_from([(2, 0), (0, 3), (2, 3), (1, 1)]),
        spare_pages=st.integers(0, 12),
        rows=st.integers(1, 5),
        budget=st.sampled_from([1, 2, 7, 64]),
    )
    def start(self, kinds, spare_pages, rows, budget):
        layout = Layout(16, *kinds, kv_offsets={}, tiles={}, cross_page_tokens=2)
        self.pool = PagePool(layout, layout.sequence_pages(MAX_LENGTH) + 2 + spare_pages)
        self.scheduler, self.worker = Scheduler(self.pool, rows, budget), FakeWorker(layout)
        self.rows, self.budget, self.plans = rows, budget, deque()
        self.requests, self.outputs, self.scores, self.open = [], [], [], set()

    @rule(
        prompts=st.lists(st.lists(st.integers(1, 12), min_size=1, max_size=12), max_size=3),
        max_tokens=st.integers(1, MAX_LENGTH),
        encoded=st.lists(st.integers(1, 2), max_size=2),
    )
    def arrive(self, prompts, max_tokens, encoded):
        for prompt in prompts:
            params = SamplingParams(max_tokens=max_tokens, prompt_logprobs=0)
            inputs = tuple(EncoderInput({}, length) for length in encoded)
            request = Request(len(self.requests), prompt, params, frozenset([EOS]), 0, inputs)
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

    @rule(count=st.integers(1, 8))
    def step(self, count):
        """A plan runs only as it retires, so a page that is freed too early does harm."""
        for _ in range(count):
            while len(self.plans) < 2 and (plan := self.scheduler.schedule()):
                sizes = [len(chunk.token_ids) for chunk in plan.chunks]
                assert 0 < len(plan.decode_rows) + sum(sizes) <= self.budget
                self.plans.append(plan)
                self.every_page_and_row_has_one_owner()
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
                assert (update.finish_reason == "stop") == (update.token_ids == [EOS])
                pairs = zip(request.prompt[1:], request.prompt, strict=False)
                assert self.scores[request.id] == list(pairs)

    @invariant()
    def every_page_and_row_has_one_owner(self):
        scheduler = self.scheduler
        holders = set(scheduler.running.values()).union(*scheduler.in_flight)
        held = [page for holder in holders for page in chain(*astuple(holder.holding))]
        assert sorted(held + self.pool.free) == list(range(self.pool.size))
        assert sorted([holder.row for holder in holders] + scheduler.free_rows) == list(
            range(self.rows)
        )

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
        assert self.pool.usage == 0
        Serving.preemptions_seen += self.scheduler.preemptions


def test_arrivals_aborts_and_preemptions():
    Serving.TestCase.settings = settings(max_examples=200, stateful_step_count=25)
    Serving.TestCase().runTest()
    assert Serving.preemptions_seen > 20


tile_specs = st.builds(
    TileSpec,
    st.integers(1, 40),
    st.tuples(st.integers(1, 9), st.integers(1, 70)),
    st.sampled_from(["model", "state", "float32"]),
)
kv_specs = st.builds(KVSpec, st.integers(1, 3), st.integers(1, 20))


@given(st.lists(tile_specs | kv_specs, min_size=1, max_size=8))
def test_no_tile_overlaps_another_or_leaves_its_page(specs):
    itemsizes = {"model": 2, "state": 4, "float32": 4}
    layout, extents = lay_out(specs, itemsizes), []
    for spec, place in layout.tiles.items():
        size = spec.shape[0] * spec.shape[1] * itemsizes[spec.precision]
        for slot in range(place.first_slot, place.first_slot + spec.count):
            page, offset = slot // place.per_page, slot % place.per_page * place.stride_bytes
            assert page < layout.state_pages and offset + size <= layout.page_bytes
            extents.append((page * layout.page_bytes + offset, size))
    for spec, offset in layout.kv_offsets.items():
        size = layout.page_tokens * 2 * spec.heads * spec.head_size * itemsizes["model"]
        assert offset + size <= layout.page_bytes
        extents.append((layout.state_pages * layout.page_bytes + offset, size))

    end = 0
    for start, size in sorted(extents):
        assert start >= end and start % ALIGNMENT == 0
        end = start + size
