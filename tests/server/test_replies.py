"""What the official client gets, streamed and plain."""

import itertools
import json
import shutil

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from stateline import LLM, SamplingParams
from tests.api.text_model import SMALL
from tests.frontend.tiny_tokenizers import BOS, END_OF_TURN, EOS
from tests.server.running import ForkedServer

pytestmark = pytest.mark.filterwarnings("ignore:deprecated")  # as the client calls completions

HELLO = [{"role": "user", "content": "Hello"}]
CITY = {
    "type": "object",
    "properties": {"city": {"enum": ["Oslo", "Lima"]}},
    "required": ["city"],
    "additionalProperties": False,
}
TOOLS = [{"type": "function", "function": {"name": "weather", "parameters": CITY}}]
CALL = '<tool_call>{"name": "weather", "arguments": {"city": "Oslo"}}</tool_call>'
SALTS = itertools.count()
NO_SPACES = {str(byte): -100 for byte in b" \t\r\n"}


def saying(text):
    """Makes the random model write this text."""
    return {"structured_outputs": {"choice": [text]}}


def add(total, piece):
    """Join a chunk's piece to those before it."""
    for key, value in piece.items():
        if isinstance(value, dict):
            add(total.setdefault(key, {}), value)
        elif key == "tool_calls":
            for call in value:
                add(total.setdefault(key, {}).setdefault(call["index"], {}), call)
        elif isinstance(value, str | list) and key in total:
            total[key] += value
        elif value is not None and value != "":
            total[key] = value
    return total


def gist(choice):
    """Leave out the ids of calls, which are random."""
    message = choice.pop("delta", None) or choice.pop("message", {})
    calls = [call["function"] for call in message.pop("tool_calls", {}).values()]
    return choice | message | {"calls": calls}


def to_rounding(value):
    if isinstance(value, dict):
        return {key: to_rounding(each) for key, each in value.items()}
    if isinstance(value, list):
        return list(map(to_rounding, value))
    return pytest.approx(value, abs=1e-5) if isinstance(value, float) else value


def both_ways(create, **request):
    """Check that the stream, joined, is the plain reply. Return its choices."""

    def cold(extra_body=None, **fields):
        """A hit would change the usage, and the rounding."""
        salted = (extra_body or {}) | {"cache_salt": str(next(SALTS))}
        return create(model="", extra_body=salted, **fields)

    plain = cold(**request).to_dict()
    options = {"include_usage": True}
    *chunks, last = cold(stream=True, stream_options=options, **request)
    joined = {}
    for chunk in chunks:
        (piece,) = chunk.to_dict()["choices"]
        add(joined.setdefault(piece["index"], {}), piece)
    for choice in plain["choices"]:
        for index, call in enumerate(choice.get("message", {}).get("tool_calls", [])):
            call["index"] = index
    choices = [gist(add({}, choice)) for choice in plain["choices"]]
    # A stop string reaches the engine a step sooner or later, which changes the others' batch.
    races = request.get("stop") and len(choices) > 1
    expected = to_rounding(choices) if races else choices
    assert [gist(joined[index]) for index in sorted(joined)] == expected
    assert (last.choices, last.usage.to_dict()) == ([], plain["usage"])
    return choices


SAMPLING = {
    "seed": st.integers(0, 99),
    "n": st.integers(1, 2),
    "max_tokens": st.integers(1, 12),
    "stop": st.lists(st.text("abcde\ufffd", min_size=1, max_size=3), max_size=3),
    "logit_bias": st.sampled_from([{}, {str(byte): 9 for byte in [*b"abcde", 0xC3, 0xA9, EOS]}]),
    "extra_body": st.fixed_dictionaries(
        {"include_stop_str_in_output": st.booleans(), "return_token_ids": st.booleans()}
    ),
}
PROMPTS = st.sampled_from(["Hé", [5, 6, 7], [[9], [8, 200]], ["a", "bc"]])


@settings(max_examples=30)
@given(request=st.fixed_dictionaries(SAMPLING), prompt=PROMPTS, echo=st.booleans())
def test_a_completions_stream_is_its_plain_reply(server, request, prompt, echo):
    both_ways(server.client.completions.create, prompt=prompt, echo=echo, logprobs=2, **request)


@settings(max_examples=20)
@given(request=st.fixed_dictionaries(SAMPLING), thinks=st.booleans())
def test_a_chats_stream_is_its_plain_reply(server, request, thinks):
    request["extra_body"]["chat_template_kwargs"] = {"thinks": thinks}
    create = server.client.chat.completions.create
    choices = both_ways(create, messages=HELLO, logprobs=True, top_logprobs=2, **request)
    assert all(("content" if thinks else "reasoning") not in choice for choice in choices)
    assert all(len(each["top_logprobs"]) == 2 for each in choices[0]["logprobs"]["content"])


def test_the_server_gives_what_the_offline_engine_gives(server, folder):
    params = {"seed": 3, "n": 2, "max_tokens": 8, "logprobs": 0, "top_p": 0.9}
    (result,) = LLM(folder, **SMALL).generate("Hello", SamplingParams(**params), use_tqdm=False)
    reply = server.client.completions.create(model="alias", prompt="Hello", **params)
    for choice, expected in zip(reply.choices, result.outputs, strict=True):
        assert choice.text == expected.text
        assert sum(choice.logprobs.token_logprobs) == pytest.approx(expected.cumulative_logprob)


@pytest.mark.parametrize("max_tokens", [0, 1])
def test_echo_scores_batches_of_ids_as_lm_eval_needs(server, max_tokens):
    prompts = [[200, 201, 202, 203], [7]]
    reply = server.client.completions.create(
        model="tiny",
        prompt=prompts,
        echo=True,
        logprobs=20,
        max_tokens=max_tokens,
        logit_bias={str(EOS): 100},
    )
    assert reply.usage.completion_tokens == 2 * max_tokens
    for prompt, choice in zip(prompts, reply.choices, strict=True):
        first, *tops = choice.logprobs.top_logprobs
        assert first is None and len(tops) == len(prompt) - 1 + max_tokens
        assert all(len(top) >= 20 for top in tops)


def test_a_choice_may_hold_any_character(server):
    text = "".join(map(chr, range(160)))
    request = {"prompt": "a", "max_tokens": 200} | saying(text)
    assert server.send("/v1/completions", request)[1]["choices"][0]["text"] == text


def test_a_stop_string_that_spans_tokens_is_held_back(server):
    request = {"prompt": "a", "max_tokens": 40, "stop": "STOP", "extra_body": saying("aSTbSTOPc")}
    (choice,) = both_ways(server.client.completions.create, **request)
    assert (choice["text"], choice["stop_reason"]) == ("aSTb", "STOP")


@pytest.mark.parametrize(("max_tokens", "text"), [(9, "a🙂b"), (3, "a\ufffd")])
def test_only_whole_characters_are_streamed(server, max_tokens, text):
    request = {"prompt": "a", "max_tokens": max_tokens, "extra_body": saying("a🙂b")}
    assert both_ways(server.client.completions.create, **request)[0]["text"] == text


@pytest.mark.parametrize(
    ("tool_choice", "extra_body", "reason"),
    [
        ("auto", saying("Well." + CALL), "tool_calls"),
        ("required", {}, "tool_calls"),
        ({"type": "function", "function": {"name": "weather"}}, {}, "stop"),
    ],
)
def test_tool_calls(server, tool_choice, extra_body, reason):
    (choice,) = both_ways(
        server.client.chat.completions.create,
        messages=HELLO,
        tools=TOOLS,
        tool_choice=tool_choice,
        parallel_tool_calls=False,
        temperature=0,
        logit_bias=NO_SPACES,
        extra_body=extra_body,
    )
    (call,) = choice["calls"]
    assert (call["name"], choice["finish_reason"]) == ("weather", reason)
    assert json.loads(call["arguments"])["city"] in ("Oslo", "Lima")


def test_a_parser_lets_no_special_token_into_the_reply(server):
    request = {"messages": HELLO, "tools": TOOLS, "max_tokens": 3, "logit_bias": {str(BOS): 100}}
    (choice,) = both_ways(server.client.chat.completions.create, **request)
    assert choice["finish_reason"] == "length" and "content" not in choice


def test_a_tag_that_is_a_special_token_reaches_the_parser(folder, tmp_path):
    model = shutil.copytree(folder, tmp_path / "model")
    for file in model.glob("tokenizer*.json"):
        file.write_text(file.read_text().replace("<|end|>", "</think>"))
    flags = ["--reasoning-parser", "qwen3", "--chat-template", "{{ 1 }}<think>"]
    with ForkedServer(tmp_path / "log", model, *flags) as server:
        request = {"seed": 0, "logit_bias": {str(END_OF_TURN): 100}, "extra_body": saying("Yes")}
        (choice,) = both_ways(server.client.chat.completions.create, messages=HELLO, **request)
    assert choice["content"] == "Yes"


def test_tool_choice_none_leaves_the_text_alone(server):
    request = {"messages": HELLO, "tools": TOOLS, "tool_choice": "none", "extra_body": saying(CALL)}
    assert both_ways(server.client.chat.completions.create, **request)[0]["content"] == CALL


def test_a_call_goes_back_to_the_template_with_its_arguments_parsed(server):
    create = server.client.chat.completions.create
    reply = create(model="tiny", messages=HELLO, tools=TOOLS, extra_body=saying(CALL))
    history = [*HELLO, reply.choices[0].message.to_dict()]
    assert server.send("/tokenize", {"messages": history})[1]["tokens"][:4] == list(b"Oslo")


def test_a_response_format_is_followed(server):
    form = {"type": "json_schema", "json_schema": {"name": "city", "schema": CITY}}
    request = {"messages": HELLO, "response_format": form, "seed": 0, "logit_bias": NO_SPACES}
    (choice,) = both_ways(server.client.chat.completions.create, **request)
    assert json.loads(choice["content"]) in ({"city": "Oslo"}, {"city": "Lima"})


def test_usage_can_come_with_every_chunk_of_a_truncated_prompt(server):
    chunks = server.client.completions.create(
        model="tiny",
        prompt="abcdef",
        max_tokens=5,
        stream=True,
        stream_options={"continuous_usage_stats": True},
        extra_body={"ignore_eos": True, "truncate_prompt_tokens": 2, "return_token_ids": True},
    )
    chunks, count = list(chunks), 0
    for chunk in chunks:
        count += len(chunk.choices[0].token_ids)
        assert (chunk.usage.prompt_tokens, chunk.usage.completion_tokens) == (2, count)
    assert count == 5 and chunks[0].choices[0].prompt_token_ids == list(b"ef")


def test_a_chats_prompt_is_described_beside_its_choices(server):
    asked = {"return_token_ids": True, "prompt_logprobs": 0, "ignore_eos": True}
    request = {"model": "", "messages": HELLO, "max_tokens": 3, "n": 2, "extra_body": asked}
    plain = server.client.chat.completions.create(**request)
    first, *later = server.client.chat.completions.create(**request, stream=True)
    for reply in (plain, first):
        assert reply.prompt_token_ids == server.send("/tokenize", {"messages": HELLO})[1]["tokens"]
        assert [int(*entry) for entry in reply.prompt_logprobs[1:]] == reply.prompt_token_ids[1:]
    assert later and not any(chunk.model_extra for chunk in later)


def test_the_small_routes(server, folder):
    cards = [(card.id, card.root) for card in server.client.models.list()]
    assert cards == [(name, str(folder)) for name in ("tiny", "alias", "org/alias")]
    assert server.send("/tokenize", {"prompt": "Hi"})[1]["tokens"] == [BOS, *b"Hi"]
    assert server.send("/detokenize", {"tokens": [BOS, *b"Hi"]})[1] == {"prompt": "<s>Hi"}
    assert server.send("/tokenizer_info")[1]["eos_token"] == "</s>"
    assert server.send("/reset_prefix_cache", b"")[0] == server.send("/version")[0] == 200
    listed = server.client.models.with_raw_response.list(extra_headers={"x-request-id": "mine"})
    assert listed.headers["x-request-id"] == "mine"


def test_metrics_count_a_request(server):
    expected = {
        "prompt_tokens_total": 3,
        "generation_tokens_total": 5,
        "request_success_total": 1,
        "time_to_first_token_seconds_count": 1,
        "inter_token_latency_seconds_count": 4,
        "e2e_request_latency_seconds_count": 1,
        "request_queue_time_seconds_count": 1,
        "request_prefill_time_seconds_count": 1,
        "request_decode_time_seconds_count": 1,
        "request_time_per_output_token_seconds_count": 1,
        "request_prompt_tokens_sum": 3,
        "request_generation_tokens_sum": 5,
        "request_max_num_generation_tokens_sum": 5,
        "request_params_max_tokens_sum": 5,
        "num_preemptions_total": 0,
        "prefix_cache_hits_total": 0,
        "spec_decode_num_drafts_total": 0,
    }
    before = {name: server.metric(name) for name in expected}
    server.send("/v1/completions", {"prompt": [1, 2, 3], "max_tokens": 5, "ignore_eos": True})
    assert {name: server.metric(name) - before[name] for name in expected} == expected


@pytest.mark.hub
def test_smollm2_answers(tmp_path):
    with ForkedServer(tmp_path / "log", "HuggingFaceTB/SmolLM2-135M-Instruct") as server:
        parts = [{"type": "text", "text": "What is the capital of France?"}]
        request = {"messages": [{"role": "user", "content": parts}], "temperature": 0, "stop": None}
        (choice,) = both_ways(server.client.chat.completions.create, **request)
        assert "Paris" in choice["content"] and choice["finish_reason"] == "stop"
        status, reply = server.send("/v1/chat/completions", request | {"tools": TOOLS})
        assert status == 400 and "--enable-auto-tool-choice" in reply["error"]["message"]
