"""Who may talk to the ranks, where they listen, and how long they may take to join."""

import logging
import os
import subprocess
from contextlib import closing
from types import SimpleNamespace

import psutil
import pytest
import torch

from stateline import LLM, EngineDeadError, InvalidArgumentError
from stateline.distributed.join import join, warm_up_collectives
from tests.api.text_model import SMALL
from tests.executor.ranks import assert_on_loopback, like, ranks_under, scores, start
from tests.parallel.threads import on_ranks, together
from tests.server.running import wait_until

LOOPBACK = "127.0.0.1"


@pytest.fixture
def sockets():
    from stateline.executor.rank_sockets import RankSockets

    with closing(RankSockets(LOOPBACK)) as sockets:
        yield sockets


def secret_of(sockets):
    (secret,) = sockets.rank_environment.values()
    return secret


def store_of(sockets):
    import zmq

    from stateline.executor.rank import _connect
    from stateline.executor.store import RemoteStore

    return RemoteStore(_connect(zmq.REQ, sockets.store_url, secret_of(sockets)))


@pytest.mark.parametrize("holds", ["nothing", "another secret", "the public key", "the secret"])
def test_only_a_peer_with_the_secret_is_heard(sockets, holds):
    import zmq

    from stateline.executor import rank_messages as messages
    from stateline.executor.secret import present_secret
    from stateline.protocol.serialization import pack

    secret, report = secret_of(sockets), messages.Logged(0, "Hello")
    calls, reports, store = peers = list(
        map(zmq.Context.instance().socket, [zmq.SUB, zmq.PUSH, zmq.REQ])
    )
    outcomes = zmq.EVENT_HANDSHAKE_SUCCEEDED | zmq.EVENT_DISCONNECTED
    monitors = [peer.get_monitor_socket(outcomes) for peer in peers]
    addresses = [*sockets.rank_arguments, sockets.store_url]
    for peer, address in zip(peers, addresses, strict=True):
        if holds != "nothing":
            another = zmq.curve_keypair()[1].decode()
            present_secret(peer, secret if holds == "the secret" else another)
        if holds == "the public key":
            peer.curve_serverkey = zmq.curve_public(secret.encode())
        peer.connect(address)
    calls.subscribe(b"")
    reports.send(pack(report))
    store.send_multipart([b"address", b"mine"])
    assert all(monitor.poll(60_000) for monitor in monitors)

    admitted = holds == "the secret"
    patience = 60 if admitted else 0.05
    assert sockets.accept(patience) == admitted
    assert sockets.receive(patience) == (report if admitted else None)
    sockets.send(messages.SampleTokens(0, None))
    assert [bool(peer.poll(patience * 1000)) for peer in (calls, store)] == [admitted] * 2
    assert store_of(sockets).check(["address"]) == admitted
    for peer in peers:  # an event for a closed monitor would block ZeroMQ's I/O thread for good
        peer.disable_monitor()
    for socket in peers + monitors:
        socket.close(linger=0)


def test_ranks_meet_in_the_engines_store(sockets):
    stores = [store_of(sockets) for _ in range(4)]

    def gather(rank):
        ranks = join(stores[rank], LOOPBACK, rank, 2, 2, nccl=False)
        warm_up_collectives(ranks, "cpu")
        return ranks.gather(10 + rank)

    assert together(gather, range(4)) == [[10, 11, 12, 13]] * 4


def test_torch_can_use_the_store_as_it_does_for_nccl(sockets):
    """A `PrefixStore` is C++, so these calls take the path that NCCL's do."""
    stores, unique_id = [store_of(sockets) for _ in range(2)], bytes(range(128, 256))
    first, second = (torch.distributed.PrefixStore("nccl", store).clone() for store in stores)
    assert not second.check(["0"])
    first.set("0", unique_id)
    assert second.get("0") == unique_id and second.multi_get(["0"]) == [unique_id]


@pytest.mark.gpu
def test_nccl_takes_the_engines_store(sockets, monkeypatch):
    """One rank is all that one card allows, and it already stores NCCL's id."""
    monkeypatch.setenv("NCCL_SOCKET_IFNAME", "lo")
    monkeypatch.setenv("NCCL_RAS_ENABLE", "0")
    store, ones = store_of(sockets), torch.ones(2, device="cuda")
    group = torch.distributed.ProcessGroupNCCL(torch.distributed.PrefixStore("nccl", store), 0, 1)
    group.allreduce([ones]).wait()
    assert ones.tolist() == [1, 1] and store.check(["nccl/0"])
    group.shutdown()


def listening(process):
    return {end.laddr for end in process.net_connections() if end.status == psutil.CONN_LISTEN}


@pytest.mark.slow
def test_ranks_answer_over_tcp_and_never_show_the_secret(folder, monkeypatch, caplog, capfd):
    """As between machines."""
    monkeypatch.setattr("stateline.executor.rank_launcher.LocalLauncher.engine_host", LOOPBACK)
    before = listening(psutil.Process())
    with caplog.at_level(logging.DEBUG), caplog.at_level(logging.DEBUG, "stateline"):
        llm, ranks = start(folder, pipeline_parallel_size=2)
        assert scores(llm) == like(scores(LLM(folder, **SMALL)))
    assert_on_loopback(ranks)
    assert [len(listening(rank)) for rank in ranks] == [1, 1]  # gloo's, and no store
    (secret,) = {rank.environ()["STATELINE_RANK_SECRET"] for rank in ranks}
    shown = [caplog.text, *capfd.readouterr(), *(" ".join(rank.cmdline()) for rank in ranks)]
    assert not any(secret in text for text in shown)
    del llm
    wait_until(lambda: listening(psutil.Process()) <= before, 30)


@pytest.mark.slow
def test_a_rank_that_never_joins_fails_start_up(folder, monkeypatch):
    from stateline.executor.multiproc import MultiprocExecutor

    connect, ranks = MultiprocExecutor._await_connections, []

    def connect_and_stop_one(workers, count):
        connect(workers, count)
        ranks.extend(set(ranks_under(psutil.Process())) - set(before))
        ranks[0].suspend()
        workers._join_timeout = 0.5  # which would be too short for a process to start

    before = ranks_under(psutil.Process())
    monkeypatch.setattr(MultiprocExecutor, "_await_connections", connect_and_stop_one)
    cause = r"over gloo .* 0\.5 seconds on rank\(s\) 0 at 127.0.0.1, 1 at .*GLOO_SOCKET_IFNAME"
    with pytest.raises(EngineDeadError, match=cause):
        start(folder, tensor_parallel_size=2)
    assert len(ranks) == 2 and not any(rank.is_running() for rank in ranks)


def test_a_rank_that_never_connects_fails_start_up(folder, monkeypatch):
    monkeypatch.setenv("STATELINE_JOIN_TIMEOUT", "0.01")
    with pytest.raises(EngineDeadError, match=r"2 rank.* connect in 0\.01 s.*_JOIN_TIMEOUT"):
        start(folder, tensor_parallel_size=2)


def test_a_first_collective_that_hangs_in_nccl_fails_start_up(folder, monkeypatch):
    """The ranks are stand-ins. Both join over gloo, and only the first over NCCL."""
    from stateline.executor import rank_messages as messages
    from stateline.executor.rank_sockets import RankSockets
    from stateline.executor.supervisor import Supervisor

    reports = [messages.Joined(0, "gloo"), messages.Joined(0, "NCCL"), messages.Joined(1, "gloo")]
    monkeypatch.setenv("STATELINE_JOIN_TIMEOUT", "0.2")
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 2)
    monkeypatch.setattr(Supervisor, "start", lambda *_: None)
    monkeypatch.setattr(RankSockets, "accept", lambda *_: True)
    monkeypatch.setattr(RankSockets, "receive", lambda *_: reports.pop(0) if reports else None)
    cause = r"over NCCL .* 0\.2 seconds on rank\(s\) 1 at 127.0.0.1\. .*NCCL_SOCKET_IFNAME"
    with pytest.raises(EngineDeadError, match=cause):
        start(folder, tensor_parallel_size=2, device="auto")


@pytest.mark.parametrize(
    ("engine_host", "at_engine", "at_node", "expected"),
    [
        (None, None, None, "lo"),
        (None, "ib0", "ib0", "ib0"),
        (LOOPBACK, None, None, None),
        (LOOPBACK, "ib0", None, "ib0"),
        (LOOPBACK, "ib0", "ib1", "ib1"),
        (None, None, "ib1", "ib1"),
    ],
)
def test_a_users_interface_reaches_the_rank(monkeypatch, engine_host, at_engine, at_node, expected):
    """No process starts, so no interface is used."""
    from stateline.executor.rank_process import RankProcess
    from stateline.executor.supervisor import Supervisor

    def choose(name):
        monkeypatch.setattr(os, "environ", {"NCCL_SOCKET_IFNAME": name} if name else {})

    def start_on_node(_, arguments, environment):
        choose(at_node)
        RankProcess().start(arguments, environment)

    seen = {}
    monkeypatch.setattr(subprocess, "Popen", lambda *_, env, **__: seen.update(env))
    monkeypatch.setattr(Supervisor, "_watch", lambda *_: None)
    choose(at_engine)
    Supervisor(SimpleNamespace(engine_host=engine_host, resources=[0], start=start_on_node)).start(
        [], {}
    )
    assert seen.get("NCCL_SOCKET_IFNAME") == expected


def test_gloo_listens_on_the_users_interface(monkeypatch, tmp_path):
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")
    before, store = listening(psutil.Process()), f"file://{tmp_path}/store"
    ranks = together(lambda rank: join(store, "127.0.0.2", rank, 2, 1, nccl=False), range(2))
    assert {end.ip for end in listening(psutil.Process()) - before} == {LOOPBACK}
    assert together(lambda each: each.gather(7), ranks) == [[7, 7]] * 2

    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "absent0")
    with pytest.raises(InvalidArgumentError, match=r"GLOO_SOCKET_IFNAME=absent0 .* from .*lo"):
        on_ranks(id, tensor=2)
