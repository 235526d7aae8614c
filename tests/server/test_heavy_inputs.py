"""Beside a heavy input, small requests are answered promptly, and the server stays small."""

import json
import select
import socket
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager, suppress

import psutil
import pytest

from tests.server.running import ENDLESS, LONG, Server, rest_of

pytestmark = pytest.mark.slow

ANSWER_SECONDS, GROWTH_BYTES = 2, 400e6
CAP_SECONDS, CAP_BYTES = 90, 1e9  # past either, the server is killed
WATCH_SECONDS = 4  # once the heavy input has been sent
ONE_TOKEN = {"prompt": "Hi", "max_tokens": 1}
SMALL_REQUESTS = {
    "/health": ("/health", None),
    "one token": ("/v1/completions", ONE_TOKEN),
    "a small schema": ("/v1/completions", ONE_TOKEN | {"structured_outputs": {"json": {}}}),
}


def check_overflow(server, path, body):
    status, reply = server.send(path, json.dumps(body, ensure_ascii=False).encode())
    assert (status, reply["error"]["code"]) == (400, "context_length_exceeded")


def emoji_in_a_prompt(server, _):
    for path in ("/v1/completions", "/tokenize"):
        check_overflow(server, path, {"prompt": "🙂" * 8_000_000})


def emoji_in_a_chat(server, _):
    messages = [{"role": "user", "content": "🙂" * 8_000_000}]
    check_overflow(server, "/v1/chat/completions", {"messages": messages})


def empty_lists(server, _):
    for count, status in [(11_000_000, 400), (500_000, 200)]:
        body = b'{"prompt": "Hi", "max_tokens": 1, "x": [%b[]]}' % (b"[]," * (count - 1))
        assert server.send("/v1/completions", body)[0] == status


def two_full_batches(server, held):
    """Two fill the queue exactly, so the second is refused if it meets a small request there."""
    while server.metric("num_requests_waiting") <= 4096:
        held.enter_context(server.begin(ENDLESS | {"prompt": ["Hello"] * 32, "n": 128}))
        time.sleep(0.5)


def check_too_costly(server, held, forms):
    bodies = [ONE_TOKEN | {"structured_outputs": form} for form in forms]
    connections = [held.enter_context(server.begin(body)) for body in bodies]
    (first, *_), _, _ = select.select(connections, [], [])  # its trial has run to the end
    assert b"Simplify it" in rest_of(first)


def schemas_that_take_memory(server, held):
    patterns = [f"^{'a?' * 100_000}{index}$" for index in range(8)]
    check_too_costly(server, held, [{"json": {"type": "string", "pattern": it}} for it in patterns])


def regexes_that_take_time(server, held):
    patterns = [r"(?i:\p{Any})" * 4000 + str(index) for index in range(8)]
    check_too_costly(server, held, [{"regex": it} for it in patterns])


def a_huge_header(server, _):
    connection = socket.create_connection(("127.0.0.1", server.port))
    connection.sendall(b"GET /health HTTP/1.1\r\nX: %b\r\n\r\n" % (b"a" * 46 * 2**20))
    assert rest_of(connection).startswith(b"HTTP/1.1 431")


def stalled_uploads(server, held):
    for _ in range(20):
        held.enter_context(server.begin({}, length=31_000_000)).sendall(b" " * 30_000_000)


def resident_bytes(server):
    """Of the HTTP process, the engine's, and those that try grammars."""
    total, engine = 0, server.engine
    with suppress(psutil.NoSuchProcess):
        total += psutil.Process(server.process.pid).memory_info().rss + engine.memory_info().rss
        for trial in engine.children():
            # Until it has started its own program, a child reports its parent's memory.
            if trial.cmdline() != engine.cmdline():
                total += trial.memory_info().rss
    return total


def seconds_to_answer(server, path, body):
    start = time.monotonic()
    assert server.send(path, body)[0] == 200
    return time.monotonic() - start


@contextmanager
def capped(server):
    """Yield a list that gathers how much the server has grown."""
    before, deadline = resident_bytes(server), time.monotonic() + CAP_SECONDS
    growths, done = [0], threading.Event()

    def watch():
        while not done.wait(0.02):
            growths.append(resident_bytes(server) - before)
            if growths[-1] > CAP_BYTES or time.monotonic() > deadline:
                server.process.kill()
                return

    watcher = threading.Thread(target=watch)
    watcher.start()
    try:
        yield growths
    finally:
        done.set()
        watcher.join()


@pytest.mark.parametrize(
    "send_heavy_input",
    [
        emoji_in_a_prompt,
        emoji_in_a_chat,
        empty_lists,
        two_full_batches,
        schemas_that_take_memory,
        regexes_that_take_time,
        a_huge_header,
        stalled_uploads,
    ],
)
def test_nobody_else_notices(folder, tmp_path, send_heavy_input):
    """Each gets a new server, which has no freed memory to use again."""
    longest = dict.fromkeys(SMALL_REQUESTS, 0)
    with Server(tmp_path / "log", folder, *LONG) as server:
        for request in SMALL_REQUESTS.values():
            seconds_to_answer(server, *request)
        with ThreadPoolExecutor() as pool, ExitStack() as held, capped(server) as growths:

            def send_and_hold():
                send_heavy_input(server, held)
                time.sleep(WATCH_SECONDS)

            heavy = pool.submit(send_and_hold)
            while not heavy.done():
                for name, request in SMALL_REQUESTS.items():
                    longest[name] = max(longest[name], seconds_to_answer(server, *request))
            heavy.result()
    waits = ", ".join(f"{name} {seconds:.2f} s" for name, seconds in longest.items())
    print(f"{send_heavy_input.__name__}: {waits}, growth {max(growths) / 1e6:.0f} MB")
    assert max(longest.values()) < ANSWER_SECONDS and max(growths) < GROWTH_BYTES
    assert "Traceback" not in server.log.read_text()
