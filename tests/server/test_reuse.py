"""Prefix reuse and speculation, as a client and a dashboard see them."""

import json

import pytest

from tests.engine.parity import ngrams
from tests.server.running import ENDLESS, KEY, ForkedServer

pytestmark = pytest.mark.filterwarnings("ignore:deprecated")  # as the client calls completions


def cached(server, route="/v1/completions", key=KEY, **fields):
    status, reply = server.send(route, {"max_tokens": 1, **fields}, key)
    assert status == 200, reply
    return reply["usage"]["prompt_tokens_details"]["cached_tokens"]


def test_hits_salts_and_the_reset(server):
    prompt, counters = list(range(100)), ("prefix_cache_queries_total", "prefix_cache_hits_total")
    queries, hits = map(server.metric, counters)
    salts = None, None, "a", "b", "a"
    assert [cached(server, prompt=prompt, cache_salt=it) for it in salts] == [0, 99, 0, 0, 99]
    assert tuple(map(server.metric, counters)) == (queries + 500, hits + 198)
    assert server.send("/reset_prefix_cache", b"")[0] == 200
    assert cached(server, prompt=prompt) == 0


def test_each_key_has_a_cache_of_its_own(server):
    chat = {"messages": [{"role": "user", "content": "Between us. " * 10}]}
    for route, body in [
        ("/v1/completions", {"prompt": "Mine. " * 20}),
        ("/v1/chat/completions", chat),
    ]:
        hits = [cached(server, route, key, **body) > 0 for key in (KEY, "other", KEY, "other")]
        assert hits == [False, False, True, True]


def test_no_salt_reaches_another_keys_cache(server):
    cached(server, prompt="Ours. " * 20)
    for salt in ("1", "1:", ":"):
        assert cached(server, key="other", prompt="Ours. " * 20, cache_salt=salt) == 0


def test_a_chats_next_turn_reuses_its_history(server):
    messages = [{"role": "user", "content": "Tell me more. " * 10}]
    assert cached(server, "/v1/chat/completions", messages=messages) == 0
    messages += [{"role": "assistant", "content": "No."}, {"role": "user", "content": "Why?"}]
    assert cached(server, "/v1/chat/completions", messages=messages) >= 140
    assert cached(server, "/v1/chat/completions", messages=messages, cache_salt="a") == 0


@pytest.mark.parametrize("salt", ["x" * 1025, "\ud800", 5], ids=["long", "surrogate", "number"])
def test_a_bad_salt_is_refused(server, salt):
    status, reply = server.send("/v1/completions", {"prompt": "Hi", "cache_salt": salt})
    assert status == 400 and reply["error"]["message"]


def test_a_client_that_leaves_after_a_hit_frees_its_pages(server):
    prompt = list(range(50, 150))
    cached(server, prompt=prompt)
    hits = server.metric("prefix_cache_hits_total")
    with server.begin(ENDLESS | {"prompt": prompt}):
        server.wait_for(running=1)
        assert server.metric("prefix_cache_hits_total") == hits + 99
    server.wait_until_empty()


def test_a_speculating_stream_equals_the_plain_reply(server, folder, tmp_path):
    request = {"model": "", "prompt": "abcab", "seed": 0, "max_tokens": 60, "logprobs": 1}
    request |= {"logit_bias": dict.fromkeys(map(str, b"abc"), 50), "stop": "abcabcab"}
    (plain,) = server.client.completions.create(**request).choices
    with ForkedServer(
        tmp_path / "log", folder, "--speculative-config", json.dumps(ngrams())
    ) as other:
        chunks = [it.choices[0] for it in other.client.completions.create(**request, stream=True)]
        accepted = other.metric("spec_decode_num_accepted_tokens_total")
        assert other.metric("spec_decode_num_accepted_tokens_per_pos_total") == accepted > 0
    assert "".join(chunk.text for chunk in chunks) == plain.text
    scores = [it for chunk in chunks if chunk.logprobs for it in chunk.logprobs.token_logprobs]
    assert scores == pytest.approx(plain.logprobs.token_logprobs, abs=1e-3)


def test_a_choice_with_a_hit_waits_for_the_prompts_scores(server):
    prompt = list(range(130, 230))
    for warm in (prompt, prompt[:40] + [7] * 60):  # the first choice pauses where they part
        cached(server, prompt=warm)
    request = {"prompt": prompt, "max_tokens": 1, "n": 2, "echo": True, "logprobs": 0}
    chunks = server.client.completions.create(model="", **request, stream=True)
    assert [len(chunk.choices[0].logprobs.tokens) for chunk in chunks] == [101, 101]


@pytest.mark.slow
def test_the_host_tier_keeps_what_a_small_arena_evicts(folder, tmp_path):
    flags = "--kv-offloading-size", "0.01", "--kv-cache-memory-bytes", str(2**18)
    first, *others = [list(range(start, start + 100)) for start in range(8)]
    with ForkedServer(tmp_path / "log", folder, *flags, "--max-model-len", "128") as small:
        assert not any(cached(small, prompt=prompt) for prompt in [first, *others])
        assert [cached(small, key=key, prompt=first) for key in ("other", KEY)] == [0, 99]
        assert small.metric("external_prefix_cache_hits_total") == 99
        assert small.send("/reset_prefix_cache", b"")[0] == 200
        assert cached(small, prompt=others[0]) == 0
