"""Starting, draining, and the death of either process."""

import json
import re
import shutil
import signal
import socket
import sys
from pathlib import Path

import psutil
import pytest

from tests.api.test_failures import POISON, write_poisoned_model
from tests.server.forking import ForkedCommand
from tests.server.running import (
    ENDLESS,
    LONG,
    ON_CPU,
    ForkedServer,
    has_ended,
    rest_of,
    wait_until,
)


@pytest.fixture
def bare(folder, tmp_path):
    """A server of a folder that has only a config."""
    shutil.copy(folder / "config.json", tmp_path)
    flags = ["--load-format", "dummy", "--skip-tokenizer-init", "--shutdown-timeout", 2, *LONG]
    with ForkedServer(tmp_path / "log", "--model", tmp_path, *flags) as server:
        yield server


def test_sigterm_drains_until_the_timeout(bare):
    endless = bare.begin(ENDLESS)
    bare.wait_for(running=1)
    short = bare.begin(ENDLESS | {"max_tokens": 20, "stream": True})
    short.recv(1)
    bare.engine.terminate()  # a service manager signals both
    bare.process.terminate()
    assert b'"finish_reason":"length"' in rest_of(short)
    assert b"stopped before the request finished" in rest_of(endless)
    assert bare.process.wait(60) == 0 and has_ended(bare.engine)
    assert "Traceback" not in bare.log.read_text()


def test_a_second_interrupt_cuts_the_drain_short(folder, tmp_path):
    with ForkedServer(tmp_path / "log", folder, "--shutdown-timeout", 600, *LONG) as server:
        endless = server.begin(ENDLESS | {"n": 8})
        server.wait_for(running=8)
        server.process.send_signal(signal.SIGINT)
        wait_until(lambda: "before stopping" in server.log.read_text())
        server.process.send_signal(signal.SIGINT)
        assert rest_of(endless).startswith(b"HTTP/1.1 503")
        server.process.wait(60)
    assert "Traceback" not in server.log.read_text()


def test_the_engines_death_fails_open_requests_and_the_server(bare):
    plain, streamed = bare.begin(ENDLESS), bare.begin(ENDLESS | {"stream": True})
    streamed.recv(1)
    bare.wait_for(running=2)
    bare.engine.kill()
    assert rest_of(plain).startswith(b"HTTP/1.1 503")
    assert b'data: {"error":{"message":"The engine' in rest_of(streamed)
    assert bare.process.wait(60) == 1
    assert "ended by signal 9" in bare.log.read_text()


@pytest.mark.slow
def test_a_stopped_engine_fails_open_requests_and_the_server(bare):
    plain = bare.begin(ENDLESS)
    bare.wait_for(running=1)
    bare.engine.suspend()
    response = rest_of(plain)
    assert response.startswith(b"HTTP/1.1 503") and b"silent for 30 s" in response
    assert bare.process.wait(60) == 1 and has_ended(bare.engine)


def test_the_engines_death_during_a_drain_fails_the_server(bare):
    endless = bare.begin(ENDLESS)
    bare.wait_for(running=1)
    bare.process.terminate()
    wait_until(lambda: "before stopping" in bare.log.read_text())
    bare.engine.kill()
    assert rest_of(endless).startswith(b"HTTP/1.1 503")
    assert bare.process.wait(60) == 1


def test_the_engine_ends_with_a_killed_server(bare):
    (sockets,) = {Path(it.laddr).parent for it in bare.engine.net_connections("unix") if it.laddr}
    assert sockets.stat().st_mode & 0o077 == 0
    with bare.begin(ENDLESS):
        bare.wait_for(running=1)
        bare.process.kill()
        wait_until(lambda: has_ended(bare.engine))
    assert not sockets.exists()


@pytest.mark.slow
def test_the_log_level_holds_for_both_processes(folder, tmp_path):
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    flags = ["--port", port, "--log-level", "warning", "--skip-tokenizer-init", *ON_CPU]
    server = ForkedCommand(["serve", folder, *flags], tmp_path / "log")

    def is_listening():
        return any(it.status == "LISTEN" for it in psutil.Process(server.pid).net_connections())

    try:
        wait_until(is_listening)
        connection = socket.create_connection(("127.0.0.1", port))
        connection.sendall(b"GET /nowhere HTTP/1.0\r\n\r\n")
        rest_of(connection)
        wait_until(lambda: "got 404" in (tmp_path / "log").read_text())
    finally:
        server.kill()
    assert " INFO " not in (tmp_path / "log").read_text()


def test_a_port_in_use_is_named(folder, tmp_path):
    with socket.create_server(("127.0.0.1", 0)) as taken:
        arguments = ["serve", folder, "--port", taken.getsockname()[1]]
        assert ForkedCommand(arguments, tmp_path / "log").wait(60) == 1
    assert "Can't listen on 127.0.0.1" in (tmp_path / "log").read_text()


@pytest.mark.skipif(sys.platform != "linux", reason="elsewhere the second to bind is refused")
def test_a_port_that_is_taken_during_the_load_is_named(folder, tmp_path):
    with socket.socket() as rival:
        rival.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        rival.bind(("127.0.0.1", 0))
        flags = ["--port", str(rival.getsockname()[1]), "--skip-tokenizer-init", *ON_CPU]
        server = ForkedCommand(["serve", folder, *flags], tmp_path / "log")
        wait_until(psutil.Process(server.pid).children)  # the engine starts once the port is bound
        rival.listen()
        assert server.wait(120) == 1
    log = (tmp_path / "log").read_text()
    assert "Can't listen on 127.0.0.1" in log and "Traceback" not in log


def test_a_request_that_fails_alone_gets_500_and_the_server_goes_on(checkpoint, tmp_path):
    model = write_poisoned_model(checkpoint, tmp_path / "model")
    # The penalty soon makes the poisoned token the likeliest.
    biased = {"frequency_penalty": 2, "logit_bias": {5: 100, POISON: 85}, "temperature": 0}
    later = {"prompt": [1], "max_tokens": 40, "stream": True} | biased
    with ForkedServer(tmp_path / "log", model, "--skip-tokenizer-init") as server:
        for stream in (False, True):
            status, reply = server.send("/v1/completions", {"prompt": [POISON], "stream": stream})
            assert (status, reply["error"]["type"]) == (500, "server_error")
            assert "NaN" in reply["error"]["message"]
        status, events = server.send("/v1/completions", later)
        last_event = events.split("\n\n")[-3].removeprefix("data: ")
        assert (status, json.loads(last_event)) == (200, reply)
        assert server.send("/v1/completions", {"prompt": [1], "max_tokens": 1})[0] == 200
        assert server.metric("request_success_total", finished_reason="error") == 3
        assert server.metric("http_requests_total", status="5xx") == 2
        assert server.metric("e2e_request_latency_seconds_count") == 1
    cause = re.escape(repr(reply["error"]["message"]))
    lines = re.findall(
        rf"ERROR Request '(\w+)': POST .* got (\d+) .*{cause}", server.log.read_text()
    )
    assert [status for _, status in lines] == ["500", "500", "200"]
    assert all(f"Request {name!r} failed" in server.log.read_text() for name, _ in lines)
