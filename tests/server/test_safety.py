"""Bad requests, limits, and clients that leave or dawdle."""

import json
import select
import socket
from contextlib import ExitStack
from pathlib import Path

import pytest

from tests.server.running import ENDLESS, KEY, run_in_process, wait_until

GOOD = {"prompt": "Hi", "max_tokens": 2}
CHAT = {"messages": [{"role": "user", "content": "Hi"}], "max_tokens": 2}


def check_error(server, path, body, words, status=400):
    got, content = server.send(path, body)
    assert got == status
    assert words in content["error"]["message"]
    assert server.send("/v1/completions", GOOD)[0] == 200


@pytest.mark.parametrize(
    ("fields", "words"),
    [
        ({"prompt": ""}, "empty"),
        ({"prompt": []}, "empty"),
        ({"prompt": [[1], []]}, "empty"),
        ({"prompt": [256]}, "vocabulary"),
        ({"prompt": [-1]}, "vocabulary"),
        ({"prompt": [True]}, "prompt"),
        ({"stop_token_ids": [256]}, "vocabulary"),
        ({"logit_bias": {"256": 1}}, "vocabulary"),
        ({"prompt": "a" * 40_000}, "max_model_len"),
        ({"prompt": "a" * (2**23 + 1)}, "characters"),
        ({"max_tokens": 32_768}, "maximum context length"),
        ({"max_tokens": 0}, "echo"),
        ({"temperature": -1}, "temperature"),
        ({"seed": 2**70}, "64 bits"),
        ({"n": 129}, "128"),
        ({"n": 13}, "at most 12"),
        ({"prompt": [[1]] * 2049}, "2048"),
        ({"prompt": [[1]] * 2048, "n": 3}, "at most 4096"),
        ({"stop_token_ids": [1] * 4097}, "at most 4096"),
        ({"logit_bias": dict.fromkeys(range(4097), 1)}, "at most 4096"),
        ({"logprobs": 21}, "at most 20"),
        ({"prompt": [1] * 9000, "n": 100, "echo": True, "logprobs": 20}, "at most 16777216"),
        ({"prompt_logprobs": -1}, "prompt_logprobs"),
        ({"stop": ["a"] * 257}, "256"),
        ({"stop": "a" * 8193}, "8192"),
        ({"use_beam_search": True}, "beam search"),
        ({"structured_outputs": {"regex": "("}}, "grammar"),
        ({"structured_outputs": {"regex": "("}, "stream": True, "n": 2}, "grammar"),
        ({"structured_outputs": {"self": 1}}, "self"),
        ({"x": json.loads("[" * 101 + "]" * 101)}, "nested"),
        ({"structured_outputs": {"json": '{"a":' * 70 + "1" + "}" * 70}}, "nested"),
    ],
)
def test_a_bad_completion_gets_400(server, fields, words):
    check_error(server, "/v1/completions", GOOD | fields, words)


@pytest.mark.parametrize(
    ("fields", "words"),
    [
        ({"messages": []}, "empty"),
        ({"messages": [{"role": "robot", "content": "Hi"}]}, "No robots"),
        ({"messages": [{"role": "user", "content": 5}]}, "content"),
        ({"max_tokens": 0}, "max_tokens"),
        ({"messages": [{}] * 16_385}, "at most 16384"),
        ({"tools": [{}] * 1025}, "at most 1024"),
        ({"tool_choice": "required"}, "no tools"),
        ({"chat_template": "{{ 1 }}"}, "operator"),
        ({"chat_template_kwargs": {"chat_template": "{{ 1 }}"}}, "can't set"),
    ],
)
def test_a_bad_chat_gets_400(server, fields, words):
    check_error(server, "/v1/chat/completions", CHAT | fields, words)


@pytest.mark.parametrize(
    "body",
    [b"", b"{", b"[]", b'{"prompt": "\xff"}', b'{"prompt": "\\ud800"}', b"[" * 100_000],
    ids=range(6),
)
def test_bad_json_gets_400(server, body):
    check_error(server, "/v1/completions", body, "JSON")


def test_other_errors(server):
    check_error(server, "/detokenize", {"tokens": [2**40]}, "vocabulary")
    check_error(server, "/v1/completions", GOOD | {"model": "huge"}, "'tiny'", 404)
    check_error(server, "/v1/embeddings", GOOD, "Not Found", 404)
    with server.begin(GOOD, length=2**25 + 1) as connection:
        assert b" 413 " in connection.recv(100)


def test_the_key_guards_all_but_probes_and_metrics(server):
    paths = [*server.send("/openapi.json")[1]["paths"], "/openapi.json"]
    unguarded = {path for path in paths if server.send(path, key="wrong")[0] != 401}
    assert len(paths) > 12 and unguarded == {"/health", "/ping", "/load", "/metrics"}
    assert server.send("/version", key="other")[0] == 200


def test_the_log_warns_of_old_flags_and_has_no_prompts(server):
    server.send("/v1/completions", {"prompt": "my secret"})
    log = server.log.read_text()
    assert log.count("has no effect") == 6 and "secret" not in log


@pytest.mark.skipif(not Path("/proc/self/maps").exists(), reason="needs /proc")
def test_only_the_engines_process_loads_torch(server):
    pids = (server.process.pid, server.engine.pid)
    assert ["libtorch" in Path(f"/proc/{pid}/maps").read_text() for pid in pids] == [False, True]


@pytest.mark.parametrize("stream", [False, True])
def test_clients_that_leave_free_their_memory_and_a_full_queue_gets_429(server, stream):
    ended = server.metric("request_success_total")
    aborted = server.metric("request_success_total", finished_reason="abort")
    with server.begin(ENDLESS | {"stream": stream, "n": 4}):
        server.wait_for(running=4)
        with server.begin(ENDLESS | {"stream": stream, "n": 8}):
            server.wait_for(running=4, waiting=8)
            assert server.send("/v1/completions", GOOD | {"n": 2})[0] == 429
        server.wait_for(running=4)
    server.wait_until_empty()
    assert server.metric("request_success_total") == ended + 12
    assert server.metric("request_success_total", finished_reason="abort") == aborted + 12


def test_a_client_that_reads_nothing_holds_nobody_up(server):
    finished = server.metric("request_success_total")
    # Its first chunks, with their log-probabilities, are more than the sockets' buffers hold.
    body = {"prompt": [1] * 3000, "echo": True, "logprobs": 20, "n": 3, "max_tokens": 50}
    with server.begin(body | {"stream": True, "ignore_eos": True}) as slow:
        wait_until(lambda: server.metric("request_success_total") == finished + 3)
        assert server.send("/v1/completions", GOOD)[0] == 200
        received = slow.makefile("rb").read()
    assert received.count(b'"finish_reason":"length"') == 3 and b"[DONE]" in received


def test_connections_may_outnumber_the_soft_limit_on_open_files(server):
    with ExitStack() as idle:
        for _ in range(150):
            idle.enter_context(socket.create_connection(("127.0.0.1", server.port)))
        assert server.send("/v1/completions", GOOD)[0] == 200


def test_short_requests_overtake_a_long_prompts_tokenising(server):
    overtook = 0
    with server.begin({"prompt": "word " * 200_000}, path="/tokenize") as long:
        while overtook < 10 and not select.select([long], [], [], 0)[0]:
            overtook += server.send("/tokenize", {"prompt": "Hi"})[0] == 200
        assert b" 200 " in long.recv(100)
    assert overtook == 10


def test_bench_serve_reports_percentiles(server, capsys):
    flags = "--num-prompts 5 --random-input-len 40 --random_output_len 4 --request-rate 50"
    hits = server.metric("prefix_cache_hits_total")
    command = ["bench", "serve", "--base-url", server.url, *flags.split()]
    assert run_in_process(*command, "--api-key", KEY, "--json") == 0
    report = json.loads(capsys.readouterr().out)
    assert report["output_tok_s"] * report["seconds"] == pytest.approx(5 * 4)
    first, last = report["latencies"]["ttft_ms"], report["latencies"]["e2e_ms"]
    assert 0 < first["p50"] <= first["p99"] <= last["p99"]
    assert run_in_process(*command, "--api-key", KEY) == 0
    assert "to the first token" in capsys.readouterr().out
    assert server.metric("prefix_cache_hits_total") == hits  # though the prompts were the same
    assert run_in_process(*command) == 1 and "401" in capsys.readouterr().err
