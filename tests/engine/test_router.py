"""The choice of a replica, with no engine behind it."""

import heapq
from collections import Counter
from itertools import count
from random import Random
from types import SimpleNamespace

import pytest

from stateline import SamplingParams
from stateline.engine.client import router
from stateline.engine.client.router import Router
from stateline.protocol.engine_messages import EngineRequest

PARAMS, IDLE = SamplingParams(), {0: 0, 1: 0}
DOCUMENT = list(range(5000))


@pytest.fixture(autouse=True)
def clock(monkeypatch):
    clock = SimpleNamespace(now=0.0, monotonic=lambda: clock.now)
    monkeypatch.setattr(router, "time", clock)
    return clock


def route(on, prompt, loads=IDLE, **more):
    return on.route(EngineRequest(0, prompt, PARAMS, **more), loads)


def test_a_prefix_is_followed_unless_its_replica_is_much_busier():
    two = Router(2, by_prefix=True)
    assert route(two, DOCUMENT, {0: 1, 1: 0}) == 1
    assert [route(two, [*DOCUMENT, question], {0: 0, 1: 8}) for question in range(9)] == [1] * 9
    assert route(two, [*DOCUMENT, 9], {0: 40, 1: 58}) == 1
    assert route(two, [*DOCUMENT, 10], {0: 40, 1: 59}) == 0


@pytest.mark.parametrize("length", [3, 31, 32, 33, 100])
def test_a_turn_of_any_length_is_found(length):
    """The template drops the end of the first prompt from the second."""
    two, history = Router(2, by_prefix=True), DOCUMENT[:length]
    assert route(two, [*history, 7, 7], {0: 1, 1: 0}, boundaries=(length,)) == 1
    assert route(two, [*history, *[8] * 50], {0: 0, 1: 1}) == 1


def test_only_a_prefix_that_could_be_hit_counts():
    two = Router(2, by_prefix=True)
    assert route(two, DOCUMENT, cache_salt="a") == 0
    assert route(two, DOCUMENT, {0: 1, 1: 0}, cache_salt="b") == 1
    assert route(two, DOCUMENT, {0: 1, 1: 0}, cache_salt="a") == 0
    assert route(two, DOCUMENT, {1: 5}, cache_salt="a") == 1  # the other has died
    two.forget_prefixes()
    assert route(two, DOCUMENT, {0: 1, 1: 0}, cache_salt="a") == 1
    uncached = Router(2, by_prefix=False)
    assert [route(uncached, DOCUMENT) for _ in range(4)] == [0, 1, 0, 1]


def test_old_prefixes_are_forgotten(monkeypatch):
    monkeypatch.setattr(router, "_HISTORY", 100)
    two = Router(2, by_prefix=True)
    for first in range(3):
        assert route(two, [first, *DOCUMENT], {0: 0, 1: 1}) == 0
    assert route(two, [2, *DOCUMENT], {0: 1, 1: 0}) == 0
    assert route(two, [0, *DOCUMENT], {0: 1, 1: 0}) == 1


@pytest.mark.parametrize("replicas", [2, pytest.param(4, marks=pytest.mark.slow)])
@pytest.mark.parametrize("system", [0, 20, 1000])
@pytest.mark.parametrize("clients", [1, 16, 128])
@pytest.mark.parametrize("in_waves", [False, True])
def test_chats_return_to_their_replicas_and_load_is_even(
    clock, replicas, system, clients, in_waves
):
    """`in_waves`, a replica's requests all end together, just after the last replica's."""
    rng, chosen, loads = Random(0), Router(replicas, by_prefix=True), Counter()
    chats = ([*DOCUMENT[:system], number] for number in range(max(24 * replicas, clients)))
    served, returns, order = Counter(), [], count()
    loads.update(dict.fromkeys(range(replicas), 0))
    due = []  # the time, and the chat with its turns so far and its replica

    def send(chat, turn, last):
        chat = chat + rng.choices(range(256), k=rng.randint(5, 60))
        rank = route(chosen, chat, loads, boundaries=(system, len(chat) - 2))
        loads[rank] += 1
        served[rank] += 1
        returns.extend([rank == last] * bool(turn))
        end = int(clock.now) + 1 + rank / 100 if in_waves else clock.now + rng.uniform(0.5, 5)
        heapq.heappush(due, (end, next(order), chat, turn + 1, rank))

    for _ in range(clients):
        send(next(chats), 0, None)
    while due:
        clock.now, ended = due[0][0], []
        while due and due[0][0] < clock.now + 0.05:
            ended.append(heapq.heappop(due)[2:])
            loads[ended[-1][2]] -= 1
        for chat, turn, rank in ended:
            if turn < 4:
                send(chat, turn, rank)
            elif chat := next(chats, None):
                send(chat, 0, None)
    assert sum(returns) >= 0.9 * len(returns)
    assert len(served) == replicas and min(served.values()) >= 0.8 * max(served.values())
