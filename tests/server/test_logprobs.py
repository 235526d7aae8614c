"""Log-probabilities describe tokens by their own bytes, even those that are part of a character."""

import json

import pytest

from tests.frontend.tiny_model import TINY
from tests.frontend.tiny_tokenizers import BOS, write_sentencepiece
from tests.server.running import ForkedServer
from tests.server.test_replies import HELLO, both_ways, saying

pytestmark = pytest.mark.filterwarnings("ignore:deprecated")  # as the client calls completions


def test_a_chats_bytes_join_into_its_text(server):
    request = {"messages": HELLO, "logprobs": True, "top_logprobs": 20, "max_tokens": 4}
    (choice,) = both_ways(
        server.client.chat.completions.create, **request, extra_body=saying("a€b")
    )
    content = choice["logprobs"]["content"]
    assert [each["bytes"] for each in content] == [[byte] for byte in "a€".encode()]
    assert [each["token"] for each in content] == ["a", r"\xe2", r"\x82", r"\xac"]
    for each in content:
        assert len({bytes(top["bytes"]) for top in each["top_logprobs"]}) == 20


@pytest.mark.parametrize("as_ids", [False, True])
@pytest.mark.parametrize(
    ("prompt", "echo", "text", "offsets"),
    [
        ("é!", False, "€b", [0, 0, 0, 1]),
        ("é!", True, "é!€b", [0, 0, 0, 1, 2, 2, 2, 3]),  # the text doesn't show the BOS
        ([BOS, 0xE2, *b" a"], True, "<s>\ufffd a€b", [0, 3, 4, 5, 6, 6, 6, 7]),
    ],
)
def test_text_offset_points_into_the_text(server, prompt, echo, text, offsets, as_ids):
    fields = saying("€bc") | {"return_tokens_as_token_ids": as_ids}
    request = {"prompt": prompt, "echo": echo, "logprobs": 0, "max_tokens": 4, "extra_body": fields}
    (choice,) = both_ways(server.client.completions.create, **request)
    assert (choice["text"], choice["logprobs"]["text_offset"]) == (text, offsets)


@pytest.mark.parametrize(("skips", "offsets"), [(True, [0, 0]), (False, [0, 3])])
def test_a_special_token_takes_room_only_if_the_text_shows_it(server, skips, offsets):
    body = {"prompt": "a", "logprobs": 0, "max_tokens": 2, "logit_bias": {BOS: 100}}
    (choice,) = server.send("/v1/completions", body | {"skip_special_tokens": skips})[1]["choices"]
    assert choice["logprobs"]["text_offset"] == offsets


def test_logprob_token_ids_are_scored_as_a_prompts_tokens_are(server):
    prompt = server.send("/tokenize", {"messages": HELLO})[1]["tokens"]
    echoed = server.client.completions.create(
        model="", prompt=[[*prompt, it] for it in b"xy"], echo=True, max_tokens=0, logprobs=0
    )
    expected = {it.logprobs.tokens[-1]: it.logprobs.token_logprobs[-1] for it in echoed.choices}
    body = {"logprob_token_ids": list(b"xy"), "max_tokens": 1, "logit_bias": {ord("a"): 100}}
    reply = server.send("/v1/completions", body | {"prompt": prompt, "logprobs": 5})[1]
    (in_completion,) = reply["choices"][0]["logprobs"]["top_logprobs"]
    reply = server.send("/v1/chat/completions", body | {"messages": HELLO, "logprobs": True})[1]
    (position,) = reply["choices"][0]["logprobs"]["content"]
    for top in (in_completion, {it["token"]: it["logprob"] for it in position["top_logprobs"]}):
        assert top.keys() == set("axy")
        assert {name: top[name] for name in "xy"} == pytest.approx(expected, abs=1e-4)


def test_sentencepieces_first_space_isnt_counted_in_an_echo(tmp_path):
    pieces, text = write_sentencepiece(tmp_path / "tokenizer.model"), "the € fox"
    assert pieces.encode(text, out_type=str)[:3] == ["▁the", "▁", "<0xE2>"]
    (tmp_path / "config.json").write_text(json.dumps(TINY))
    with ForkedServer(tmp_path / "log", tmp_path, "--load-format", "dummy") as server:
        body = {"prompt": text, "echo": True, "logprobs": 0, "max_tokens": 0}
        (choice,) = server.send("/v1/completions", body)[1]["choices"]
    assert choice["logprobs"]["text_offset"] == [0, 0, 3, 4, 4, 4, 5]
