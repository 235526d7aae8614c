"""Several frontend processes on one port, which share the replicas."""

import http.client
import json
import signal
import socket
import subprocess
import sys
from contextlib import closing
from functools import partial
from pathlib import Path

import psutil
import pytest

from stateline import InvalidArgumentError
from stateline.entrypoints.server.http.frontends import count_frontends
from stateline.entrypoints.server.http.listeners import bound_sockets, start_listening
from tests.lora.adapters import write_adapter
from tests.server.running import (
    ENDLESS,
    ENVIRONMENT,
    KEY,
    LONG,
    ForkedServer,
    has_ended,
    rest_of,
    wait_until,
)
from tests.server.test_adapters import assert_scored_by, scoring
from tests.server.test_replicas import by_replica

slow = pytest.mark.slow
SHORT = {"prompt": list(range(40)), "max_tokens": 4, "temperature": 0, "ignore_eos": True}


def start(tmp_path, folder, *flags):
    return ForkedServer(tmp_path / "log", folder, "-asc", 2, *LONG, *flags)


def holders(processes, connection):
    own = connection.getsockname()
    return [it for it in processes for end in it.net_connections() if end.raddr == own]


def begin_on(server, is_first, body):
    """Send a request on new connections until the system deals one to the wanted frontend."""
    both = [server.frontends[0], psutil.Process(server.process.pid)]
    while True:
        connection = server.begin(body, length=len(json.dumps(body)) + 1)
        if wait_until(partial(holders, both, connection)) == [both[is_first]]:
            connection.sendall(b" ")  # the body's last byte
            return connection
        connection.close()


def answer_of(connection):
    return json.loads(rest_of(connection).partition(b"\r\n\r\n")[2])


def test_frontends_share_routing_and_metrics_and_drain_together(folder, tmp_path):
    with start(tmp_path, folder, "-dp", 2) as server:
        one, two = (answer_of(begin_on(server, is_first, SHORT)) for is_first in (True, False))
        assert one["choices"] == two["choices"]
        assert two["usage"]["prompt_tokens_details"]["cached_tokens"] == 39

        endless = begin_on(server, False, ENDLESS)  # a new prefix, so for the other replica
        wait_until(lambda: by_replica(server, "vllm:num_requests_running") == [0, 1])
        wait_until(lambda: server.send("/load")[1] == {"server_load": 1})
        endless.close()
        server.wait_until_empty()
        wait_until(lambda: by_replica(server, "vllm:request_success_total", "abort") == [0, 1])
        for _ in range(6):  # whichever frontend is scraped
            assert by_replica(server, "vllm:request_success_total", "length") == [2, 0]
        assert by_replica(server, "vllm:prefix_cache_hits_total") == [39, 0]

        for engine in server.engines:
            engine.suspend()
        last = begin_on(server, False, SHORT)
        wait_until(lambda: server.send("/load")[1] == {"server_load": 1})
        server.process.terminate()
        wait_until(lambda: server.log.read_text().count("Finishing") == 2)
        for engine in server.engines:
            engine.resume()
        assert answer_of(last)["choices"] == one["choices"]
        assert server.process.wait(60) == 0
        assert all(map(has_ended, server.frontends + server.engines))
    log = server.log.read_text()
    assert log.count("Serving on") == log.count("2 replicas") == 1
    assert "Traceback" not in log and "ERROR" not in log


@slow
def test_a_frontend_that_dies_takes_only_its_own_requests(folder, tmp_path):
    with start(tmp_path, folder) as server:
        doomed, spared = (begin_on(server, is_first, ENDLESS) for is_first in (False, True))
        server.wait_for(running=2)
        server.frontends[0].kill()
        wait_until(lambda: "Frontend 1 has died" in server.log.read_text())
        server.wait_for(running=1)
        assert rest_of(doomed) == b""
        assert all(server.send("/v1/completions", SHORT)[0] == 200 for _ in range(6))
        wait_until(lambda: server.send("/load")[1] == {"server_load": 1})
        spared.close()


@slow
@pytest.mark.parametrize("fault", ["replica", "engine", "first frontend", "Ctrl-C twice"])
def test_a_relayed_request_learns_why_it_failed(folder, tmp_path, fault):
    with start(tmp_path, folder, "-dp", 1 + (fault == "replica")) as server:
        request = begin_on(server, False, ENDLESS)
        server.wait_for(running=1)
        socket_file = max(it.laddr for it in server.frontends[0].net_connections("unix"))
        if fault == "Ctrl-C twice":
            server.process.send_signal(signal.SIGINT)
            wait_until(lambda: "Finishing" in server.log.read_text())
            server.process.send_signal(signal.SIGINT)
        else:
            (server.process if fault == "first frontend" else server.engine).kill()
        cause = {"replica": "Replica 0 has died", "engine": "was ended by signal 9"}
        cause |= {"first frontend": "first process has ended", "Ctrl-C twice": "was stopped"}
        assert cause[fault] in answer_of(request)["error"]["message"]
        if fault == "replica":
            assert all(server.send("/v1/completions", SHORT)[0] == 200 for _ in range(6))
            server.process.terminate()
        server.process.wait(60)
        wait_until(lambda: all(map(has_ended, server.frontends + server.engines)))
    assert not Path(socket_file).parents[1].exists()
    assert "Traceback" not in server.log.read_text()


@slow
def test_an_adapter_reaches_every_replica_from_every_frontend(folder, checkpoint, tmp_path):
    adapter = write_adapter(checkpoint("bamba"), tmp_path / "adapter", 0)
    flags = ["-dp", 2, "--enable-lora", "--lora-modules", f"one={adapter.request.lora_path}"]
    with start(tmp_path, folder, *flags) as server:
        for salt, is_first in enumerate([False, False, True, True]):  # new prompts alternate
            body = scoring("one") | {"cache_salt": str(salt)}
            assert_scored_by(adapter.merged, answer_of(begin_on(server, is_first, body)))
        wait_until(lambda: by_replica(server, "vllm:generation_tokens_total") == [2, 2])
        with begin_on(server, False, ENDLESS | {"model": "one"}):
            wait_until(lambda: 'running_lora_adapters="one"' in server.send("/metrics")[1])


@slow
def test_a_reset_through_any_frontend_reaches_every_replica(folder, tmp_path):
    def cached_tokens():
        bodies = (SHORT | {"cache_salt": salt} for salt in "ab")  # one for each replica
        replies = [answer_of(begin_on(server, False, body)) for body in bodies]
        return [reply["usage"]["prompt_tokens_details"]["cached_tokens"] for reply in replies]

    with start(tmp_path, folder, "-dp", 2) as server:
        assert [cached_tokens(), cached_tokens()] == [[0, 0], [39, 39]]
        while True:
            with closing(http.client.HTTPConnection("127.0.0.1", server.port)) as connection:
                connection.request("GET", "/health")
                connection.getresponse().read()
                if holders(server.frontends, connection.sock):
                    connection.request("POST", "/reset_prefix_cache", headers={"x-api-key": KEY})
                    assert connection.getresponse().status == 200
                    break
        assert cached_tokens() == [0, 0]


@slow
def test_the_benchmark_at_a_tiny_size():
    """Its clients check that every stream has all its tokens, however they were joined."""
    script = Path(__file__).parents[2] / "benchmarks" / "replicas.py"
    flags = "--replicas 2 --streams 4 --step-ms 2 --seconds 3 --warm-up 10 --client-processes 1"
    command = [sys.executable, script, *flags.split(), "--apis", "chat"]
    report = json.loads(subprocess.check_output(command, env=ENVIRONMENT))
    assert report["output_tok_s"] > 0 and len(report["frontend_cores"]) == 2


def test_a_shared_port_is_still_one_servers():
    with bound_sockets("127.0.0.1", 0, 2) as listeners:
        for listener in listeners:
            start_listening(listener, 1)
        (port,) = {listener.getsockname()[1] for listener in listeners}
        socket.create_connection(("127.0.0.1", port)).close()
        with pytest.raises(InvalidArgumentError, match="Can't listen"):
            bound_sockets("127.0.0.1", port, 2).__enter__()


def test_routes_that_change_a_frontends_state_need_there_to_be_one():
    assert count_frontends(None, 4, []) == 4 and count_frontends(2, 1, []) == 2
    assert count_frontends(None, 4, ["A_SWITCH"]) == 1
    with pytest.raises(InvalidArgumentError, match="must be 1 with A_SWITCH"):
        count_frontends(2, 4, ["A_SWITCH"])
