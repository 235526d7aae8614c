"""`/v1/responses`, through the official client with its strict validation on."""

import itertools
import json

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from tests.server.scripted import call
from tests.server.test_replies import CITY, NO_SPACES

PATH = "/v1/responses"
WEATHER = {"type": "function", "name": "weather", "parameters": CITY}
PATCH = {
    "type": "custom",
    "name": "patch",
    "format": {"type": "grammar", "syntax": "regex", "definition": "(?s).+"},
}
FILES = {"type": "namespace", "name": "files", "description": "On disk.", "tools": [PATCH, WEATHER]}
SALTS = itertools.count()


def without_ids(value):
    if isinstance(value, list):
        return list(map(without_ids, value))
    if not isinstance(value, dict):
        return value
    varying = ("id", "call_id", "created_at")
    return {key: without_ids(each) for key, each in value.items() if key not in varying}


def joined(events):
    """Build the output from the deltas alone, and hold each `done` event to it."""
    assert [it.sequence_number for it in events] == list(range(len(events)))
    assert [it.type for it in events[:2]] == ["response.created", "response.in_progress"]
    output, is_open = [], False
    for event in (it.to_dict() for it in events[2:-1]):
        kind = event["type"].removeprefix("response.")
        if kind == "output_item.added":
            assert not is_open
            output.append(item := event["item"])
            holder, is_open = item, True
        assert is_open and event["output_index"] == len(output) - 1
        assert event.get("item_id", item["id"]) == item["id"]
        key = {"function_call": "arguments", "custom_tool_call": "input"}.get(item["type"], "text")
        if kind == "content_part.added":
            item["content"].append(holder := event["part"])
        elif kind.endswith(".delta"):
            holder[key] += event["delta"]
        elif kind == "content_part.done":
            assert event["part"] == holder
        elif kind == "output_item.done":
            item["status"], is_open = event["item"]["status"], False
            assert event["item"] == item
        elif kind.endswith(".done"):
            assert event[key] == holder[key]
    assert not is_open and events[-1].response.to_dict()["output"] == output
    assert events[-1].type == f"response.{events[-1].response.status}"
    return events[-1].response


def respond(server, says=None, extra_body=None, **request):
    """Check that the stream, joined, is the plain reply. Return that."""

    def cold(**fields):
        extra = {"cache_salt": str(next(SALTS)), "seed": 0} | (extra_body or {})
        return server.openai.responses.create(model="tiny", extra_body=extra, **fields)

    server.will_say(*[says] * 2 * bool(says))
    request.setdefault("input", "Hi")
    plain, streamed = cold(**request), joined(list(cold(**request, stream=True)))
    assert without_ids(streamed.to_dict()) == without_ids(plain.to_dict())
    return plain


def test_a_reply_has_its_reasoning_its_text_and_its_usage(scripted):
    reply = respond(scripted, "Hm.</think>Hi ж€🦊", instructions="Be kind.", metadata={"a": "b"})
    thought, _ = reply.output
    assert (thought.content[0].text, reply.output_text) == ("Hm.", "Hi ж€🦊")
    assert (reply.status, reply.store, reply.metadata) == ("completed", False, {"a": "b"})
    assert scripted.last_prompt.startswith("<|im_start|>system:Be kind.<|im_end|><|im_start|>user:")
    usage, prompt = reply.usage, len(scripted.prompts[0])
    assert usage.output_tokens_details.reasoning_tokens == len(scripted.encode("Hm.</think>"))
    assert usage.output_tokens == len(scripted.encode("Hm.</think>Hi ж€🦊<|im_end|>"))
    assert (usage.input_tokens, usage.total_tokens) == (prompt, prompt + usage.output_tokens)


def test_every_kind_of_call_comes_back_as_its_tool_was_given(scripted):
    calls = call("weather", city="Oslo") + call("files__patch", input='a\n"🦊"')
    says = "</think>Wait." + calls + call("files__weather") + call("other")
    reply = respond(scripted, says, tools=[WEATHER, FILES])
    assert [it.to_dict() for it in reply.tools] == [WEATHER, FILES]
    assert [
        (it.type, it.namespace, it.name, getattr(it, "arguments", None) or it.input)
        for it in reply.output[1:]
    ] == [
        ("function_call", None, "weather", '{"city": "Oslo"}'),
        ("custom_tool_call", "files", "patch", 'a\n"🦊"'),
        ("function_call", "files", "weather", "{}"),
        ("function_call", None, "other", "{}"),
    ]
    assert '"files__patch", "description": "On disk.\\n\\nThe input must' in scripted.last_prompt

    results = [
        {"type": f"{it.type}_output", "call_id": it.call_id, "output": f"Result {at}"}
        for at, it in enumerate(reply.output[1:])
    ]
    history = [{"role": "user", "content": "Hi"}, *reply.output, *results]
    scripted.openai.responses.create(model="tiny", input=history, max_output_tokens=1)
    written = says.removeprefix("</think>").replace("\\ud83e\\udd8a", "🦊")
    assert f"assistant:{written}<|im_end|><|im_start|>tool:Result 0" in scripted.last_prompt


@settings(max_examples=40)
@given(st.text(), st.booleans(), st.data())
def test_a_custom_tools_input_is_read_in_any_pieces(text, is_ascii, data):
    arguments = json.dumps({"input": text, "more": "x"}, ensure_ascii=is_ascii)
    cuts = data.draw(st.sets(st.integers(0, len(arguments))))
    assert read_input(arguments, sorted(cuts)) == text


@pytest.mark.parametrize(
    ("arguments", "text"),
    [
        ('{"patch": "a\\n"}', "a\n"),
        ('{"a": 1}', '{"a": 1}'),
        ('{"input": "cut \\ud83e', "cut "),
        ('{"input": "\\d+\\ud800"}', "\\d+\\ud800"),
    ],
)
def test_a_custom_tools_input_is_read_as_models_write_it(arguments, text):
    assert read_input(arguments, []) == read_input(arguments, range(len(arguments))) == text


def read_input(arguments, cuts):
    from stateline.entrypoints.server.codecs.custom_input import CustomInputReader

    reader, spans = CustomInputReader(), itertools.pairwise([0, *cuts, None])
    return "".join(reader.feed(arguments[start:end]) for start, end in spans) + reader.finish()


def test_a_reply_that_is_cut_off_is_incomplete(scripted):
    says = "</think>" + call("weather", city="Oslo")
    limit = len(scripted.encode(says.partition("lo")[0]))
    reply = respond(scripted, says, tools=[WEATHER], max_output_tokens=limit)
    assert (reply.status, reply.incomplete_details.reason) == ("incomplete", "max_output_tokens")
    assert [(it.status, it.arguments) for it in reply.output] == [("incomplete", '{"city": "Os')]


def test_the_clients_helpers_parse_structured_output(scripted):
    from typing import Literal

    from pydantic import BaseModel

    class Place(BaseModel):
        city: Literal["Oslo", "Lima"]

    spaces = {scripted.encode(chr(int(byte)))[0]: bias for byte, bias in NO_SPACES.items()}
    request = {"input": "Where?", "text_format": Place, "extra_body": {"logit_bias": spaces}}
    with scripted.openai.responses.stream(
        model="tiny", reasoning={"effort": "none"}, **request
    ) as it:
        assert isinstance(it.get_final_response().output_parsed, Place)


@pytest.mark.parametrize(
    "choice",
    [
        {"type": "function", "name": "weather", "namespace": "files"},
        {
            "type": "allowed_tools",
            "mode": "required",
            "tools": [{"type": "function", "name": "files__weather"}],
        },
    ],
)
def test_a_call_can_be_forced(scripted, choice):
    reply = scripted.openai.responses.create(
        model="tiny",
        input="Hi",
        tools=[FILES],
        tool_choice=choice,
        parallel_tool_calls=False,
        reasoning={"effort": "none"},
        extra_body={"seed": 0},
    )
    (made,) = reply.output
    assert (made.namespace, made.name) == ("files", "weather")
    assert json.loads(made.arguments)["city"] in ("Oslo", "Lima")


def test_what_codex_sends_unasked_is_taken(scripted):
    agent = [{"type": "encrypted_content", "encrypted_content": "Report."}]
    body = {
        "input": [
            {"type": "additional_tools", "role": "developer", "tools": [FILES]},
            {"type": "message", "id": "msg_1", "role": "developer", "content": "Rules."},
            {"type": "reasoning", "summary": [], "content": None, "encrypted_content": "gAAAA"},
            {"type": "reasoning", "summary": [{"type": "summary_text", "text": "Hm."}]},
            {"role": "assistant", "content": [{"type": "output_text", "text": "Hello."}]},
            {"type": "agent_message", "author": "/root", "content": agent},
        ],
        "tools": [{"type": "web_search", "external_web_access": False}, {"type": "tool_search"}],
        "reasoning": {"summary": "auto", "context": "all_turns"},
        "text": {"verbosity": "low"},
        "include": ["reasoning.encrypted_content"],
        "store": False,
        "prompt_cache_key": "a",
        "client_metadata": {"turn_id": "1"},
    }
    status, reply = scripted.send(PATH, body | {"max_output_tokens": 1})
    assert (status, reply["tools"]) == (200, [])
    tools, *turns = scripted.last_prompt.replace("<|im_end|>", "").split("<|im_start|>")
    assert "files__weather" in tools and "search" not in tools
    assert turns[:-1] == ["system:Rules.", "assistant:<think>Hm.</think>Hello.", "user:Report."]


def test_reasoning_can_be_left_out(scripted):
    reply = respond(scripted, "Hm.</think>Hi", extra_body={"include_reasoning": False})
    assert [it.type for it in reply.output] == ["message"]


@pytest.mark.parametrize(
    ("fields", "named"),
    [
        ({"previous_response_id": "resp_1"}, "send the whole history"),
        ({"conversation": "conv_1"}, "send the whole history"),
        ({"background": True}, "background"),
        ({"truncation": "auto"}, "truncation"),
        ({"top_logprobs": 2}, "top_logprobs"),
        ({"include": ["message.output_text.logprobs"]}, "logprobs"),
        ({"input": [{"type": "computer_call"}]}, "'computer_call' isn't supported"),
        ({"input": [{"id": "msg_1"}]}, "'item_reference' isn't supported"),
        ({"input": [{"role": "user", "content": [{"type": "input_file"}]}]}, "'input_file'"),
        ({"input": [{"role": "user", "content": [{"type": "input_image"}]}]}, "image_url"),
        ({"input": [{"type": "function_call_output", "call_id": "lost", "output": ""}]}, "'lost'"),
        ({"input": [{"type": "x" * 10_000}]}, "xxx' isn't supported"),
        ({"tools": [{"type": "file_search"}]}, "'file_search' isn't supported"),
        ({"tools": [FILES, WEATHER | {"name": "files__patch"}]}, "'files__patch'"),
        ({"tools": [FILES | {"tools": [PATCH] * 600}] * 2}, "number of tools"),
        ({"tools": [FILES | {"name": "x" * 1025}]}, "at most 1024 characters"),
        ({"tool_choice": {"type": "web_search"}}, "'web_search' isn't supported"),
        ({"tool_choice": {"type": "function", "name": "absent"}}, "'absent'"),
        ({"input": []}, "empty"),
    ],
)
@pytest.mark.parametrize("stream", [False, True])
def test_bad_input_gets_a_400_that_names_it(scripted, fields, named, stream):
    status, reply = scripted.send(PATH, {"input": "Hi", "stream": stream} | fields)
    assert status == 400 and named in reply["error"]["message"]
    assert len(reply["error"]["message"]) < 500


def test_an_overflow_gets_the_error_on_which_clients_compact(scripted):
    import openai

    request = {"model": "tiny", "input": "x" * 9000}
    with pytest.raises(openai.BadRequestError) as plain:
        scripted.openai.responses.create(**request)
    with pytest.raises(openai.APIError, match="maximum context length") as streamed:
        list(scripted.openai.responses.create(**request, stream=True))
    assert plain.value.code == streamed.value.code == "context_length_exceeded"
    # Older releases of Codex look for the code only in this event.
    status, text = scripted.send(PATH, request | {"stream": True})
    name, data = text.strip().splitlines()[-2:]
    assert (status, name) == (200, "event: response.failed")
    assert json.loads(data[6:])["response"]["error"]["code"] == "context_length_exceeded"


def test_every_field_is_read_or_refused_or_known_to_have_no_effect():
    types = pytest.importorskip("openai.types.responses.response_create_params")
    from stateline.entrypoints.server.codecs.responses_protocol import ResponsesRequest

    labels = "access_programs safety_identifier storage_routing store user"
    hints = "prompt_cache_key prompt_cache_options prompt_cache_retention service_tier image"
    of_what_is_refused = "background_options max_tool_calls"
    known = ResponsesRequest.model_fields.keys() | ResponsesRequest.refused.keys()
    known |= {*f"{labels} {hints} {of_what_is_refused} stream_options".split()}
    assert types.ResponseCreateParamsStreaming.__annotations__.keys() - known == set()
