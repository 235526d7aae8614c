"""Limits on what a client sends: headers, uploads, JSON, and sequences in the queue."""

import asyncio
import json
import socket
import tracemalloc
from contextlib import AsyncExitStack, ExitStack

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from stateline.errors import InvalidArgumentError, StatelineError
from tests.server.running import ENDLESS, KEY, rest_of
from tests.server.test_images import showing

GOOD = {"prompt": "Hi", "max_tokens": 2}
MIB = 2**20


def connect(server, data):
    connection = socket.create_connection(("127.0.0.1", server.port), timeout=60)
    connection.sendall(data)
    return connection


def error_in(response):
    head, _, body = response.partition(b"\r\n\r\n")
    return int(head.split()[1]), json.loads(body)["error"]["message"]


@pytest.mark.parametrize(
    "head",
    [
        b"GET /health HTTP/1.1\r\nConnection: close\r\nX: %b\r\n\r\n",
        b"GET /health?%b HTTP/1.1\r\nConnection: close\r\n\r\n",
    ],
    ids=["header", "url"],
)
def test_a_head_may_have_64_kib(server, head):
    room = 2**16 - len(head % b"")
    assert rest_of(connect(server, head % (b"a" * room))).startswith(b"HTTP/1.1 200")
    for size in (room + 1, 8 * MIB):
        status, message = error_in(rest_of(connect(server, head % (b"a" * size))))
        assert status == 431 and "64 KiB" in message


def test_each_request_on_a_connection_has_its_own_64_kib(server):
    head = b"GET /health HTTP/1.1\r\nX: " + b"a" * 40_000 + b"\r\n"
    requests = (head + b"\r\n") * 3 + head + b"Connection: close\r\n\r\n"
    assert rest_of(connect(server, requests)).count(b"HTTP/1.1 200") == 4


def test_endless_trailers_or_pipelined_requests_end_the_connection(server):
    chunked = (
        f"POST /tokenize HTTP/1.1\r\nAuthorization: Bearer {KEY}\r\n"
        "Transfer-Encoding: chunked\r\n\r\n2\r\n{}\r\n0\r\nX: "
    )
    for data in (chunked.encode() + b"a" * 16 * MIB, b"GET /health HTTP/1.1\r\n\r\n" * 700_000):
        with pytest.raises(ConnectionError), connect(server, data):
            pass
    assert server.send("/health")[0] == 200


def test_what_isnt_http_gets_an_error_in_openais_shape(server):
    status, message = error_in(rest_of(connect(server, b"Hello?\r\n\r\n")))
    assert status == 400 and "HTTP" in message


@pytest.mark.slow
def test_stalled_headers_and_bodies_time_out_and_a_long_reply_doesnt(server):
    with server.begin(ENDLESS) as answering:
        head, body = connect(server, b"GET /health HTTP/1.1\r\nX: "), server.begin(GOOD, 1000)
        assert error_in(rest_of(head)) == (408, "The headers must arrive within 20 s.")
        status, message = error_in(rest_of(body))
        assert status == 408 and "no pause of 20 s" in message
        answering.setblocking(False)
        with pytest.raises(BlockingIOError):
            answering.recv(1)
    server.wait_until_empty()


@pytest.mark.parametrize(
    ("field", "item", "count", "words"),
    [
        ("unknown", b"[]", 2**19, "524,288 strings, arrays and objects"),
        ("stop", b'""', 2**19, "524,288 strings, arrays and objects"),
        ("prompt", b"1", 2**21, "2,097,152 values"),
    ],
)
def test_too_many_values_are_refused_in_any_field(server, field, item, count, words):
    body = b'{"prompt": "Hi", "%b": [%b]}' % (field.encode(), b",".join([item] * count))
    status, reply = server.send("/v1/completions", body)
    assert status == 400 and words in reply["error"]["message"]


def test_too_many_values_are_refused_before_any_is_built():
    from stateline.entrypoints.server.json_input import read_json

    data = b'{"x": [' + b"[]," * 3_000_000 + b"[]]}"
    tracemalloc.start()
    try:
        with pytest.raises(InvalidArgumentError, match="arrays"):
            read_json(data)
        assert tracemalloc.get_traced_memory()[1] < 2 * MIB
    finally:
        tracemalloc.stop()


def test_punctuation_in_a_string_isnt_counted(server):
    body = GOOD | {"unknown": '[{"\\",' * 600_000}
    assert server.send("/v1/completions", body)[0] == 200


TEXTS = st.text('"\\[]{},é', max_size=6)
VALUES = st.recursive(
    st.integers(0, 9) | TEXTS,
    lambda inner: st.lists(inner, min_size=1) | st.dictionaries(TEXTS, inner, min_size=1),
    max_leaves=12,
)


def measure(value):
    """Return the values inside it, its strings and containers, and its depth."""
    if not isinstance(value, list | dict):
        return 0, isinstance(value, str), 0
    is_dict = isinstance(value, dict)
    values, others, depths = zip(*map(measure, value.values() if is_dict else value), strict=True)
    return len(value) + sum(values), 1 + is_dict * len(value) + sum(others), 1 + max(depths)


@settings(max_examples=100)
@given(value=VALUES, slice_bytes=st.integers(1, 9))
def test_the_limits_on_json_are_exact_wherever_its_slices_end(value, slice_bytes):
    from stateline.entrypoints.server import json_input
    from stateline.entrypoints.server import request_limits as limits
    from stateline.entrypoints.server.json_input import read_json

    body = {"x": value}
    data = json.dumps(body, ensure_ascii=False).encode()
    names = ("JSON_VALUES", "JSON_NON_NUMBERS", "JSON_NESTING")
    for name, count in zip(names, measure(body), strict=True):
        with pytest.MonkeyPatch.context() as patch:
            patch.setattr(json_input, "_SLICE_BYTES", slice_bytes)
            patch.setattr(limits, name, count)
            assert read_json(data) == body
            patch.setattr(limits, name, count - 1)
            with pytest.raises(InvalidArgumentError, match="more than"):
                read_json(data)


class Upload:
    """Stands for a request whose body is an empty object, after this many pieces of spaces."""

    def __init__(self, pieces, piece_bytes=MIB // 4, pause=0):
        self.headers, self._left, self._piece_bytes, self._pause = {}, pieces, piece_bytes, pause

    async def receive(self):
        await asyncio.sleep(self._pause)
        self._left -= 1
        more = self._left >= 0
        body = b" " * self._piece_bytes if more else b"{}"
        return {"type": "http.request", "body": body, "more_body": more}


def test_uploads_past_the_limit_on_memory_go_to_files_and_then_are_refused(monkeypatch):
    from stateline.entrypoints.server import request_limits as limits
    from stateline.entrypoints.server.http.uploads import Uploads

    monkeypatch.setattr(limits, "UPLOAD_MEMORY_BYTES", 2 * MIB)
    monkeypatch.setattr(limits, "UPLOAD_BYTES", 15 * MIB)

    async def run():
        uploads = Uploads()
        async with AsyncExitStack() as held:
            for _ in range(20):
                assert await held.enter_async_context(uploads.read(Upload(3))) == {}
            assert tracemalloc.get_traced_memory()[0] < 3 * MIB
            with pytest.raises(StatelineError, match="15 MiB in all"):
                await held.enter_async_context(uploads.read(Upload(5)))
        async with uploads.read(Upload(50)) as fields:  # all the room has come back
            assert fields == {}

    tracemalloc.start()
    try:
        asyncio.run(run())
    finally:
        tracemalloc.stop()


def test_an_upload_that_never_pauses_still_has_a_deadline(monkeypatch):
    from stateline.entrypoints.server import request_limits as limits
    from stateline.entrypoints.server.http.uploads import Uploads

    monkeypatch.setattr(limits, "BODY_SECONDS", 0.05)

    async def run():
        async with Uploads().read(Upload(100, piece_bytes=1, pause=0.01)):
            pass

    with pytest.raises(StatelineError, match=r"within 0\.05 s"):
        asyncio.run(run())


def test_fetching_an_image_has_a_deadline(monkeypatch):
    from stateline.entrypoints.server import request_limits as limits
    from stateline.entrypoints.server.generation.media import MediaConnector

    monkeypatch.setattr(limits, "FETCH_SECONDS", 0.1)
    with socket.create_server(("127.0.0.1", 0)) as silent:
        messages = showing(f"http://127.0.0.1:{silent.getsockname()[1]}/cat")
        with pytest.raises(InvalidArgumentError, match="took over"):
            asyncio.run(MediaConnector(["127.0.0.1"], None, 1).load_into(messages))


def test_a_full_queue_refuses_more_bulk_but_not_small_requests(server):
    """The queue holds 12 sequences, so each client has one more."""
    with ExitStack() as requests:
        requests.enter_context(server.begin(ENDLESS | {"n": 12}))
        server.wait_for(running=4, waiting=8)
        status, reply = server.send("/v1/completions", GOOD | {"n": 2})
        assert (status, reply["error"]["code"]) == (429, "rate_limit_exceeded")
        requests.enter_context(server.begin(ENDLESS))
        server.wait_for(running=4, waiting=9)
        assert server.send("/v1/completions", GOOD)[0] == 429
        with server.begin(GOOD, key="other") as small:
            requests.close()
            assert rest_of(small).startswith(b"HTTP/1.1 200")
    server.wait_until_empty()
