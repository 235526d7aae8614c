"""`/v1/messages`, through the official client with its strict validation on."""

import itertools
import json
import re

import pytest

from tests.server.running import KEY
from tests.server.scripted import call
from tests.server.test_replies import CITY, HELLO

PATH = "/v1/messages"
WEATHER = {"name": "weather", "input_schema": CITY}
SALTS = itertools.count()


def gist(message):
    fields = message.model_dump(exclude_none=True, exclude={"id"}, warnings=False)
    for block in fields["content"]:
        block.pop("id", None)
    return fields


def ask(server, says=None, extra_body=None, **request):
    """Check that the stream, as the client joins it, is the plain reply. Return that."""

    def cold():
        extra = {"cache_salt": str(next(SALTS)), "seed": 0} | (extra_body or {})
        return {
            "model": "tiny",
            "messages": HELLO,
            "max_tokens": 300,
            "extra_body": extra,
        } | request

    server.will_say(*[says] * 2 * bool(says))
    plain = server.anthropic.messages.create(**cold())
    with server.anthropic.messages.stream(**cold()) as stream:
        order = " ".join(it.type for it in stream if it.type.startswith(("message", "content")))
        assert gist(stream.get_final_message()) == gist(plain)
    block = "content_block_start (content_block_delta )+content_block_stop "
    assert re.fullmatch(f"message_start ({block})*message_delta message_stop", order)
    return plain


def turns(server):
    return server.last_prompt.replace("<|im_end|>", "").split("<|im_start|>")[1:]


def test_a_reply_has_its_thinking_its_text_and_its_usage(scripted):
    system = [{"type": "text", "text": it, "cache_control": {"type": "ephemeral"}} for it in "AB"]
    reply = ask(scripted, "Hm.</think>Hi ж€🦊", system=system)
    thought, text = reply.content
    assert (thought.thinking, text.text, reply.stop_reason) == ("Hm.", "Hi ж€🦊", "end_turn")
    assert thought.signature and turns(scripted)[0] == "system:A\nB"
    usage = reply.usage
    assert (usage.input_tokens, usage.cache_read_input_tokens) == (len(scripted.prompts[0]), 0)
    assert usage.output_tokens == len(scripted.encode("Hm.</think>Hi ж€🦊<|im_end|>"))
    assert usage.output_tokens_details.thinking_tokens == len(scripted.encode("Hm.</think>"))


@pytest.mark.parametrize("display", ["summarized", "omitted"])
def test_a_thought_and_its_calls_come_back_with_their_results(scripted, display):
    says = "Hm ж.</think>Wait." + call("weather", city="Oslo") + call("weather")
    thinking = {"type": "adaptive", "display": display}
    reply = ask(scripted, says, tools=[WEATHER], thinking=thinking)
    thought, _, first, second = reply.content
    assert (first.input, second.input, reply.stop_reason) == ({"city": "Oslo"}, {}, "tool_use")
    assert thought.thinking == ("" if display == "omitted" else "Hm ж.")
    results = [
        {"type": "tool_result", "tool_use_id": first.id, "content": "Cold"},
        {"type": "tool_result", "tool_use_id": second.id, "content": "Where?", "is_error": True},
    ]
    answer = {"role": "assistant", "content": reply.content}
    history = [*HELLO, answer, {"role": "user", "content": results}]
    scripted.anthropic.messages.create(model="tiny", messages=history, max_tokens=1)
    assert turns(scripted)[1:-1] == [f"assistant:<think>{says}", "tool:Cold", "tool:Error:\nWhere?"]


def test_broken_input_is_never_completed_and_never_breaks_the_stream(scripted):
    says = '</think><tool_call>{"name": "weather", "arguments": {"city": Oslo}}</tool_call>'
    (made,) = ask(scripted, says, tools=[WEATHER]).content
    assert made.input == {"unparsed_arguments": '{"city": Oslo}'}
    limit = len(scripted.encode(says.partition("lo")[0]))
    reply = ask(scripted, says, tools=[WEATHER], max_tokens=limit)
    assert reply.stop_reason == "max_tokens" and list(reply.content[0].input) == list(made.input)


def test_a_number_that_json_lacks_isnt_turned_into_null(scripted):
    (made,) = ask(
        scripted, "</think>" + call("weather", city=float("nan")), tools=[WEATHER]
    ).content
    assert made.input == {"unparsed_arguments": '{"city": NaN}'}


def test_a_tool_can_ask_for_its_input_as_it_is_written(scripted):
    scripted.will_say("</think>" + call("weather", city="Oslo"))
    tools = [WEATHER | {"eager_input_streaming": True}]
    events = scripted.anthropic.messages.create(
        model="tiny", messages=HELLO, max_tokens=99, tools=tools, stream=True
    )
    pieces = [it.delta.partial_json for it in events if it.type == "content_block_delta"]
    assert all(pieces) and "".join(pieces) == '{"city": "Oslo"}'


def test_a_stop_sequence_is_named(scripted):
    reply = ask(scripted, "END?</think>One END two", stop_sequences=["never", "END"])
    assert (reply.stop_reason, reply.stop_sequence) == ("stop_sequence", "END")
    assert reply.content[1].text == "One "
    assert ask(scripted, "</think>END", extra_body={"stop": "END"}).stop_sequence == "END"
    both = {"messages": HELLO, "max_tokens": 1, "stop": "a", "stop_sequences": ["b"]}
    assert scripted.send(PATH, both)[0] == 400


def test_a_final_answer_is_continued(scripted):
    reply = ask(scripted, "lo.", messages=[*HELLO, {"role": "assistant", "content": "In Os"}])
    assert scripted.last_prompt.endswith("assistant:In Os") and reply.content[0].text == "lo."


@pytest.mark.parametrize("choice", [{"type": "any"}, {"type": "tool", "name": "weather"}])
def test_a_call_can_be_forced(scripted, choice):
    choice |= {"disable_parallel_tool_use": True}
    reply = ask(scripted, tools=[WEATHER], tool_choice=choice, thinking={"type": "disabled"})
    (made,) = reply.content
    assert reply.stop_reason == "tool_use" and made.input["city"] in ("Oslo", "Lima")


def test_an_answer_can_have_a_format(scripted):
    form = {"format": {"type": "json_schema", "schema": CITY}}
    reply = ask(scripted, output_config=form, thinking={"type": "enabled", "budget_tokens": 2})
    assert json.loads(reply.content[-1].text)["city"] in ("Oslo", "Lima")


def test_what_claude_code_sends_unasked_is_taken(scripted):
    header = {"type": "text", "text": "x-anthropic-billing-header: cc_version=2; cch=1f;"}
    notes = {"type": "document", "title": "Notes", "source": {"type": "text", "data": "Milk"}}
    body = {
        "max_tokens": 32_000,  # more than the model's context
        "system": [header, {"type": "text", "text": "Rules."}],
        "messages": [
            {"role": "user", "content": [notes, {"type": "tool_reference", "tool_name": "Read"}]},
            {"role": "assistant", "content": [{"type": "redacted_thinking", "data": "EuYB"}]},
            {"role": "system", "content": header["text"] + "\nIt is late."},
            {"role": "assistant", "content": ""},
        ],
        "thinking": {"type": "adaptive"},
        "output_config": {"effort": "high"},
        "context_management": {"edits": [{"type": "clear_thinking_20251015", "keep": "all"}]},
        "metadata": {"user_id": "me"},
    }
    scripted.will_say("</think>Yes")
    assert scripted.send(f"{PATH}?beta=true", body)[0] == 200
    expected = ["system:Rules.", "user:Notes\nMilk\nRead", "system:It is late."]
    assert turns(scripted) == [*expected, "assistant:<think>"]


def test_tokens_are_counted_as_a_reply_counts_them(scripted):
    messages, request = scripted.anthropic.messages, {"model": "tiny", "messages": HELLO}
    request |= {"system": "Count. " * 5, "tools": [WEATHER], "thinking": {"type": "disabled"}}
    _, usage = (messages.create(**request, max_tokens=1).usage for _ in range(2))
    assert usage.cache_read_input_tokens > 0
    counted = messages.count_tokens(**request).input_tokens
    assert counted == usage.input_tokens + usage.cache_read_input_tokens == len(scripted.prompts[0])
    too_long = [{"role": "user", "content": "x" * 9000}]
    assert messages.count_tokens(model="tiny", messages=too_long).input_tokens > 9000


def holding(role, **block):
    return {"messages": [{"role": role, "content": [block]}]}


@pytest.mark.parametrize(
    ("fields", "named"),
    [
        (holding("assistant", type="server_tool_use"), "'server_tool_use' isn't supported"),
        (holding("user", type="document", source={"type": "base64"}), "document.source"),
        (holding("user", type="image", source={"type": "file"}), "'file' isn't supported"),
        (holding("user", type="tool_result", tool_use_id="lost"), "'lost'"),
        (holding("user", type="tool_use", id="a", name="b"), "tool_use block"),
        (holding("assistant", type="thinking", signature="stateline:?"), "signature"),
        ({"tools": [{"type": "web_search_20250305", "name": "a"}]}, "'web_search_20250305'"),
        ({"tools": [{"type": "computer_toolset_20260801"}]}, "'computer_toolset_20260801'"),
        ({"tools": [WEATHER, WEATHER]}, "'weather'"),
        ({"mcp_servers": [{"type": "url"}]}, "mcp_servers"),
        ({"thinking": {"type": "enabled", "budget_tokens": -5}}, "budget_tokens"),
        ({"messages": []}, "empty"),
    ],
)
@pytest.mark.parametrize("path", [PATH, f"{PATH}/count_tokens"])
def test_bad_input_gets_a_400_that_names_it(scripted, path, fields, named):
    from anthropic.types import ErrorResponse

    status, reply = scripted.send(path, {"messages": HELLO, "max_tokens": 1} | fields)
    error = ErrorResponse.model_validate(reply, strict=True).error
    assert (status, error.type) == (400, "invalid_request_error") and named in error.message


def test_other_errors_have_anthropics_shape_too(scripted):
    body = {"messages": HELLO, "max_tokens": 1}
    replies = [
        scripted.send(PATH, body, key="wrong"),
        scripted.send(PATH, body | {"model": "huge"}),
        scripted.send(f"{PATH}/batches", body),
        scripted.send(PATH, b"{"),
    ]
    assert [(status, it["type"], it["error"]["type"]) for status, it in replies] == [
        (401, "error", "authentication_error"),
        (404, "error", "not_found_error"),
        (404, "error", "not_found_error"),
        (400, "error", "invalid_request_error"),
    ]


@pytest.mark.parametrize(("tokens", "limit"), [(9000, 8192), (8192, 8191)])
def test_an_overflow_gets_the_words_on_which_claude_code_compacts(scripted, tokens, limit):
    import anthropic

    with pytest.raises(anthropic.BadRequestError) as error:
        scripted.anthropic.messages.create(**of_length(scripted, tokens), stream=True)
    message = error.value.body["error"]["message"]
    assert message == f"prompt is too long: {tokens} tokens > {limit} maximum"


@pytest.mark.slow
def test_an_answer_ends_where_the_context_does(scripted):
    request = of_length(scripted, 8190) | {"extra_body": {"ignore_eos": True}}
    reply = scripted.anthropic.messages.create(**request)
    assert (reply.stop_reason, reply.usage.output_tokens) == ("model_context_window_exceeded", 2)


def of_length(server, tokens):
    frame = len(server.encode("<|im_start|>user:<|im_end|><|im_start|>assistant:<think>"))
    messages = [{"role": "user", "content": "x" * (tokens - frame)}]
    return {"model": "tiny", "messages": messages, "max_tokens": 99}


@pytest.mark.parametrize(
    ("api_key", "auth_token", "is_let_in"),
    [(None, KEY, True), ("stale", KEY, True), (KEY, "stale", True), ("stale", "stale", False)],
)
def test_the_key_comes_in_either_header(scripted, api_key, auth_token, is_let_in):
    from anthropic import AuthenticationError, omit

    headers = {"X-Api-Key": api_key or omit, "Authorization": f"Bearer {auth_token}"}
    try:
        scripted.anthropic.messages.count_tokens(
            model="tiny", messages=HELLO, extra_headers=headers
        )
    except AuthenticationError:
        assert not is_let_in
    else:
        assert is_let_in


def test_every_field_is_read_or_refused_or_known_to_have_no_effect():
    types = pytest.importorskip("anthropic.types.message_create_params")
    from stateline.entrypoints.server.codecs.anthropic_protocol import MessagesRequest

    labels = "diagnostics inference_geo metadata user_profile_id workspace_id"
    known = MessagesRequest.model_fields.keys() | MessagesRequest.refused.keys()
    known |= {*labels.split(), "cache_control", "service_tier", "speed"}
    assert types.MessageCreateParamsStreaming.__annotations__.keys() - known == set()
