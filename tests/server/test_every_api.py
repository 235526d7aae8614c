"""What is written once, and so must hold in chat completions, Responses and Messages alike."""

import json

import pytest

from tests.server.agents import AGENTS
from tests.server.running import rest_of
from tests.server.scripted import ScriptedServer, call
from tests.server.test_replies import HELLO

CHAT, RESPONSES, MESSAGES = PATHS = "/v1/chat/completions", "/v1/responses", "/v1/messages"
OFF = {
    CHAT: {"reasoning_effort": "none"},
    RESPONSES: {"reasoning": {"effort": "none"}},
    MESSAGES: {"thinking": {"type": "disabled"}, "output_config": {"effort": "high"}},
}
LOW = {
    CHAT: {"reasoning_effort": "low"},
    RESPONSES: {"reasoning": {"effort": "low"}},
    MESSAGES: {"thinking": {"type": "adaptive"}, "output_config": {"effort": "low"}},
}
BUDGET = {
    CHAT: {"thinking_token_budget": 3},
    RESPONSES: {"thinking_token_budget": 3},
    MESSAGES: {"thinking": {"type": "enabled", "budget_tokens": 3}},
}


def body_for(path, tokens, messages=HELLO):
    if path == RESPONSES:
        return {"input": messages, "max_output_tokens": tokens}
    return {"messages": messages, "max_tokens": tokens}


def thought_and_text(server, path, fields):
    """Six tokens of a model that would only ever say "x"."""
    body = body_for(path, 6) | fields | {"logit_bias": {server.encode("x")[0]: 100}}
    status, reply = server.send(path, body)
    assert status == 200, reply
    if path == CHAT:
        message = reply["choices"][0]["message"]
        return message["reasoning"], message["content"]
    parts = reply["content"] if path == MESSAGES else [it["content"][0] for it in reply["output"]]
    texts = {it["type"]: it.get("thinking") or it["text"] for it in parts}
    thought = texts.get("thinking") or texts.get("reasoning_text")
    return thought, texts.get("text") or texts.get("output_text")


@pytest.mark.parametrize("path", PATHS)
def test_thinking_is_turned_off_or_down_or_held_to_a_budget(scripted, path):
    assert thought_and_text(scripted, path, OFF[path]) == (None, "xxxxxx")
    assert thought_and_text(scripted, path, BUDGET[path]) == ("xxx", "xx")
    assert thought_and_text(scripted, path, LOW[path]) == ("xxxxxx", None)
    assert scripted.last_prompt.endswith("Be brief.<think>")
    stubborn = {"chat_template_kwargs": {"has_no_switch": True}}
    assert thought_and_text(scripted, path, OFF[path] | stubborn) == (None, "xxxxx")


def test_one_conversation_gives_the_same_prompt_ids(scripted):
    prompts = []
    for kind in AGENTS:
        calls = call("weather", city="ж") + call("weather")
        scripted.will_say(f"Hm.</think>So.{calls}", "Ah.</think>Cold.", "</think>")
        agent = kind(scripted, "Be kind.")
        agent.tell("Is it warm?")
        agent.ask()
        agent.answer("No<|im_end|>")
        agent.ask()
        agent.tell("Thanks.")
        agent.ask()
        prompts.append(scripted.prompts)
    assert prompts[0] == prompts[1] == prompts[2]
    assert "So.<tool_call>" in scripted.last_prompt and "Hm." in scripted.tokenizer.decode(
        prompts[0][1]
    )
    # A result's text ends no turn, so there is one end for each message.
    assert prompts[0][2].count(scripted.tokenizer.eos_token_id) == 7


@pytest.mark.parametrize("path", PATHS)
def test_a_billing_header_is_dropped_only_where_it_opens_a_system_text(scripted, path):
    header = "x-anthropic-billing-header: cch=1f;"
    said = [("system", header), ("user", header), ("system", f"{header}\nSee {header}")]
    messages = [{"role": role, "content": text} for role, text in said]
    assert scripted.send(path, body_for(path, 1, messages))[0] == 200
    expected = f"<|im_start|>user:{header}<|im_end|><|im_start|>system:See {header}<|im_end|>"
    assert scripted.last_prompt.startswith(expected)


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize("path", [RESPONSES, MESSAGES])
def test_a_client_that_leaves_frees_its_memory(scripted, path, stream):
    body = body_for(path, 8000) | {"ignore_eos": True, "stream": stream}
    with scripted.begin(body, path=path):
        scripted.wait_for(running=1)
    scripted.wait_until_empty()


@pytest.mark.parametrize("path", [RESPONSES, MESSAGES])
def test_limits_metrics_and_each_keys_own_cache_apply(scripted, path):
    assert scripted.send(path, body_for(path, 1, HELLO * 16385))[0] == 400
    finished, hits = map(scripted.metric, ("request_success_total", "prefix_cache_hits_total"))
    body = body_for(path, 1, [{"role": "user", "content": f"Between us, on {path}."}])
    assert scripted.send(path, body)[0] == scripted.send(path, body, key="other")[0] == 200
    assert scripted.metric("request_success_total") == finished + 2
    assert scripted.metric("prefix_cache_hits_total") == hits


@pytest.mark.slow
def test_a_stream_that_fails_ends_with_its_apis_error(tmp_path):
    with ScriptedServer(tmp_path) as server:
        endless = {"ignore_eos": True, "stream": True}
        streams = [server.begin(body_for(it, 8000) | endless, path=it) for it in PATHS[1:]]
        assert all(it.recv(12) == b"HTTP/1.1 200" for it in streams)
        server.engine.kill()
        failed, error = (
            json.loads(rest_of(it).rpartition(b"data: ")[2].splitlines()[0]) for it in streams
        )
    from anthropic.types import ErrorResponse
    from openai.types.responses import ResponseFailedEvent

    assert ResponseFailedEvent.model_validate(failed).response.error.code == "server_error"
    assert ErrorResponse.model_validate(error).error.type == "overloaded_error"
