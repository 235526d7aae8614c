"""Requests, replies and errors, held against the types of the `openai` package."""

import json
import typing

import pytest

from tests.server.running import KEY
from tests.server.test_replies import CALL, HELLO, TOOLS, both_ways, saying

pytestmark = pytest.mark.filterwarnings("ignore:deprecated")  # as the client calls completions

COMPLETION, CHAT = "/v1/completions", "/v1/chat/completions"
BODIES = {COMPLETION: {"prompt": "Hi"}, CHAT: {"messages": HELLO}}
THINKS = {"chat_template_kwargs": {"thinks": True}}
# What vLLM 0.36 adds to OpenAI's fields.
VLLM_BOTH = """
    add_special_tokens allowed_token_ids bad_words cache_salt ec_transfer_params ignore_eos
    include_stop_str_in_output kv_transfer_params length_penalty logprob_token_ids
    min_p min_tokens thinking_token_budget
    mm_payload priority prompt_logprobs repetition_detection repetition_penalty request_id
    response_format return_mm_kwargs return_token_ids return_token_offsets
    return_tokens_as_token_ids return_weight_versions routed_experts_prompt_start session_id
    skip_special_tokens spaces_between_special_tokens stop_token_ids stream_interval
    stream_options.continuous_usage_stats structured_outputs top_k
    truncate_prompt_tokens truncation_side use_beam_search vllm_xargs watermarking
"""
VLLM_CONVERSATION = """
    add_generation_prompt chat_template chat_template_kwargs continue_final_message documents
    media_io_kwargs messages mm_processor_kwargs reasoning_effort tools
"""
VLLM = {
    "Completion": VLLM_BOTH + "prompt_embeds",
    "ChatCompletion": VLLM_BOTH + VLLM_CONVERSATION + "echo include_reasoning return_prompt_text",
    "Tokenize": VLLM_CONVERSATION + "add_special_tokens model prompt return_token_strs",
    "Detokenize": "model tokens",
}
# Accepted with any value.
WITHOUT_EFFECT = {
    # Labels and bookkeeping.
    "metadata",
    "response_format.json_schema.description",
    "response_format.json_schema.name",
    "safety_identifier",
    "session_id",
    "store",
    "user",
    # Hints about speed, caching and transport.
    "prediction",
    "prompt_cache_key",
    "prompt_cache_options",
    "prompt_cache_retention",
    "service_tier",
    "stream_interval",
    "stream_options.include_obfuscation",
    # Read only by vLLM's beam search, and by its /render routes.
    "length_penalty",
    "mm_payload",
    "return_mm_kwargs",
    "return_token_offsets",
    # A schema is always enforced, and text is always spaced as the tokenizer decodes it.
    "response_format.json_schema.strict",
    "spaces_between_special_tokens",
}


def paths(kind, prefix=""):
    """Yield the dotted name of every field of a TypedDict or a pydantic model, at any depth."""
    if hasattr(kind, "model_fields"):
        fields = {it.alias or name: it.annotation for name, it in kind.model_fields.items()}
    elif hasattr(kind, "__required_keys__"):
        fields = typing.get_type_hints(kind)
    else:
        for argument in typing.get_args(kind):
            yield from paths(argument, prefix)
        return
    for name, annotation in fields.items():
        yield prefix + name
        yield from paths(annotation, f"{prefix}{name}.")


@pytest.mark.parametrize("name", VLLM)
def test_every_field_is_read_or_refused_or_known_to_have_no_effect(name):
    types = pytest.importorskip("openai.types")
    from openai.types import chat

    from stateline.entrypoints.server.codecs import openai_protocol
    from stateline.entrypoints.server.codecs.unsupported_fields import REFUSED

    theirs = set(VLLM[name].split())
    if package := {"Completion": types, "ChatCompletion": chat}.get(name):
        theirs.update(paths(package.completion_create_params.CompletionCreateParamsStreaming))
        assert "stream_options.include_usage" in theirs
    read, others = (
        set(paths(getattr(openai_protocol, f"{name}Request"))),
        REFUSED.keys() | WITHOUT_EFFECT,
    )
    assert not read & others
    # The template and the parsers read what is inside these.
    whole = others | {"messages", "tools", "tool_choice"}
    assert {it for it in theirs - read - others if it.split(".")[0] not in whole} == set()


def test_an_unsupported_field_is_refused_by_name_unless_it_asks_for_nothing(server):
    from stateline.entrypoints.server.codecs.unsupported_fields import REFUSED

    for name in REFUSED:
        status, reply = server.send(CHAT, BODIES[CHAT] | {name: {"do_remote_decode": True}})
        assert (status, reply["error"]["param"]) == (400, name)
        assert reply["error"]["message"].startswith(f"{name}=")
    neutral = {name: (None, *fixed.accepted)[-1] for name, fixed in REFUSED.items()}
    unasked = {"user": "me", "store": False, "service_tier": "auto", "prompt_cache_key": "a"}
    assert server.send(CHAT, BODIES[CHAT] | neutral | unasked | {"max_tokens": 1})[0] == 200


@pytest.mark.parametrize(
    ("path", "fields", "status", "code", "param"),
    [
        (COMPLETION, {"n": "many"}, 400, None, "n"),
        (COMPLETION, {"temperature": -1}, 400, None, None),
        (COMPLETION, {"prompt": "a" * 40_000}, 400, "context_length_exceeded", None),
        (COMPLETION, {"prompt": [1] * 40_000}, 400, "context_length_exceeded", None),
        (COMPLETION, {"max_tokens": 32_768}, 400, "context_length_exceeded", None),
        (CHAT, {"max_completion_tokens": 32_768}, 400, "context_length_exceeded", None),
        (COMPLETION, {"model": "huge"}, 404, "model_not_found", None),
        (COMPLETION, {"logprob_token_ids": [1]}, 400, None, "logprob_token_ids"),
        (CHAT, {"logprob_token_ids": [256], "logprobs": True}, 400, None, None),
        (CHAT, {"top_logprobs": 2}, 400, None, "top_logprobs"),
        (CHAT, {"reasoning_effort": "some"}, 400, None, "reasoning_effort"),
        (CHAT, {"response_format": {"type": "structural_tag"}}, 400, None, "response_format"),
        ("/tokenize", {"prompt": "Hi", "messages": HELLO}, 400, None, "messages"),
        ("/detokenize", {"tokens": [1] * (2**20 + 1)}, 400, None, "tokens"),
        ("/v1/embeddings", {}, 404, None, None),
    ],
)
def test_errors_have_openais_type(server, path, fields, status, code, param):
    from openai.types import ErrorObject

    got, reply = server.send(path, BODIES.get(path, {}) | fields)
    error = ErrorObject.model_validate(reply["error"], strict=True)
    assert (got, error.code, error.param) == (status, code, param)


def test_a_wrong_key_has_openais_code(server):
    assert server.send("/v1/models", key="wrong")[1]["error"]["code"] == "invalid_api_key"


@pytest.mark.parametrize(
    ("fields", "param"),
    [
        ({"stop": "\ud800"}, "stop"),
        ({"stop": ["🙂", "a\udc00"]}, "stop.1"),
        ({"messages": [{"role": "user", "content": "cut \ud83d"}]}, "messages.0.content"),
        ({"logit_bias": {"\ud800": 1}}, "logit_bias.\\ud800"),
    ],
)
def test_a_lone_surrogate_is_named_with_its_field(server, fields, param):
    status, reply = server.send(CHAT, BODIES[CHAT] | fields)
    assert (status, reply["error"]["param"]) == (400, param)
    assert "lone surrogate" in reply["error"]["message"]


def events(text):
    return [json.loads(it[6:]) for it in text.split("\n\n") if it.startswith("data: {")]


@pytest.mark.parametrize("fields", [THINKS, {"tools": TOOLS} | saying("Well." + CALL)])
def test_a_chat_and_its_chunks_have_openais_types(server, fields):
    from openai.types.chat import ChatCompletion, ChatCompletionChunk

    body = BODIES[CHAT] | fields | {"logprobs": True, "top_logprobs": 1, "seed": 0}
    body["max_tokens"] = 90 if "tools" in fields else 3
    ChatCompletion.model_validate(server.send(CHAT, body)[1], strict=True)
    body |= {"stream": True, "stream_options": {"include_usage": True}}
    chunks = events(server.send(CHAT, body)[1])
    *_, last = (ChatCompletionChunk.model_validate(chunk, strict=True) for chunk in chunks)
    assert last.usage.completion_tokens > 0


def test_a_completion_and_its_last_chunks_have_openais_type(server):
    """The type has no room for the null `finish_reason` of OpenAI's own earlier chunks."""
    from openai.types import Completion

    body = BODIES[COMPLETION] | {"logprobs": 1, "max_tokens": 3, "request_id": "mine"}
    plain = server.send(COMPLETION, body)[1]
    body |= {"stream": True, "stream_options": {"include_usage": True}}
    for reply in (plain, *events(server.send(COMPLETION, body)[1])[-2:]):
        assert Completion.model_validate(reply, strict=True).id == "cmpl-mine"


def test_a_model_can_be_retrieved(server):
    import openai

    for card in server.client.models.list():
        assert server.client.models.retrieve(card.id) == card
        openai.types.Model.model_validate(server.send(f"/v1/models/{card.id}")[1], strict=True)
    assert card.id == "org/alias"
    with pytest.raises(openai.NotFoundError, match="org/huge") as error:
        server.client.models.retrieve("org/huge")
    assert error.value.code == "model_not_found"


def test_a_json_schema_format_without_a_schema_gives_any_object(server):
    form = {"type": "json_schema", "json_schema": {"name": "anything"}}
    reply = server.client.chat.completions.create(
        model="tiny", messages=HELLO, response_format=form, logit_bias={ord("{"): 50, ord("}"): 99}
    )
    assert json.loads(reply.choices[0].message.content) == {}


@pytest.mark.parametrize("repeats", [1, 100], ids=["short", "written in a thread"])
def test_a_stream_survives_the_line_reader_of_requests(server, repeats):
    session = pytest.importorskip("requests").Session()
    session.trust_env = False
    text = "ж€\u2028\x85\u2029"
    body = {"prompt": text * repeats, "echo": True, "max_tokens": 40, "stream": True} | saying(text)
    headers = {"Authorization": f"Bearer {KEY}"}
    with session, session.post(server.url + COMPLETION, json=body, headers=headers) as response:
        *lines, _ = filter(None, response.iter_lines(decode_unicode=True))
    pieces = [json.loads(line[6:])["choices"][0]["text"] for line in lines]
    assert "".join(pieces) == text * (repeats + 1)


def test_a_reply_of_many_pieces_is_whole_and_equals_its_stream(server):
    prompt = [*range(32, 127)] * 11
    request = {"prompt": prompt, "echo": True, "logprobs": 20, "max_tokens": 1, "n": 2, "seed": 0}
    plain = server.send(COMPLETION, request | {"cache_salt": "plain"})[1]
    chunks = events(server.send(COMPLETION, request | {"stream": True})[1])
    assert len(json.dumps(plain)) > 2**20
    assert [len(it["logprobs"]["top_logprobs"]) for it in plain["choices"]] == [1046, 1046]
    streamed = {it["index"]: it["logprobs"]["tokens"] for each in chunks for it in each["choices"]}
    assert streamed == {it["index"]: it["logprobs"]["tokens"] for it in plain["choices"]}


@pytest.mark.parametrize(
    ("fields", "seen"),
    [
        ({}, ""),
        ({"reasoning_effort": "high"}, "high True"),
        ({"reasoning_effort": "none"}, "none False"),
        ({"reasoning_effort": "low", "chat_template_kwargs": {"enable_thinking": 0}}, "low 0 low"),
    ],
)
def test_reasoning_effort_reaches_the_template(server, fields, seen):
    body = BODIES[CHAT] | fields
    text = server.send(CHAT, body | {"max_tokens": 1, "return_prompt_text": True})[1]["prompt_text"]
    assert text.partition("<s>")[0] == seen
    assert server.send("/detokenize", server.send("/tokenize", body)[1])[1]["prompt"] == text


def test_reasoning_can_be_left_out(server):
    create = server.client.chat.completions.create
    request = {"messages": HELLO, "max_tokens": 3, "logit_bias": {ord("a"): 100}}
    assert both_ways(create, **request, extra_body=THINKS)[0]["reasoning"] == "aaa"
    (choice,) = both_ways(create, **request, extra_body=THINKS | {"include_reasoning": False})
    assert "reasoning" not in choice and "content" not in choice


@pytest.mark.parametrize("path", BODIES)
def test_a_prompt_is_truncated_on_the_side_that_is_asked_for(server, path):
    def prompt_ids(**fields):
        body = BODIES[path] | fields | {"max_tokens": 1, "return_token_ids": True}
        reply = server.send(path, body)[1]
        return (reply if path == CHAT else reply["choices"][0])["prompt_token_ids"]

    whole = prompt_ids()
    assert prompt_ids(truncate_prompt_tokens=2) == whole[-2:]
    assert prompt_ids(truncate_prompt_tokens=2, truncation_side="left") == whole[-2:]
    assert prompt_ids(truncate_prompt_tokens=2, truncation_side="right") == whole[:2]


def test_usage_counts_the_reasoning_that_a_budget_ends(server):
    body = BODIES[CHAT] | {"max_tokens": 14, "n": 2, "logit_bias": {ord("a"): 100}}
    reply = server.send(CHAT, body | THINKS | {"thinking_token_budget": 4})[1]
    message = reply["choices"][1]["message"]
    assert (message["reasoning"], message["content"]) == ("aaaa", "aa")
    assert reply["usage"]["completion_tokens_details"]["reasoning_tokens"] == 2 * len(
        "aaaa</think>"
    )
    assert server.send(CHAT, body)[1]["usage"]["completion_tokens_details"]["reasoning_tokens"] == 0


def test_a_stop_string_ends_the_answer_and_not_the_reasoning(server):
    fields = THINKS | {"thinking_token_budget": 3}
    request = {"messages": HELLO, "stop": "aa", "max_tokens": 20, "logit_bias": {ord("a"): 100}}
    (choice,) = both_ways(server.client.chat.completions.create, **request, extra_body=fields)
    assert (choice["reasoning"], choice["stop_reason"]) == ("aaa", "aa")
