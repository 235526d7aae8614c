"""Any valid chat is rendered, whatever the template, and none of its text is lost."""

import copy
import itertools
import re
from operator import eq

import pytest

from stateline import InvalidArgumentError
from stateline.frontend.chat.renderer import render_conversations
from tests.frontend.templates import JOINING, STRICT, TOOLS, calling, read_template, say
from tests.frontend.tiny_model import render

ROLES = ["system", "developer", "user", "assistant", "call", "calls"]


@pytest.fixture
def text_of(chat_llm):
    def prompt_of(messages, template, **options):
        given = copy.deepcopy(messages)
        result = render(chat_llm, given, template, **options)
        assert given == messages, "the caller's messages were changed"
        return result.prompt

    return prompt_of


def chat_of(roles):
    """Every text is a numbered word. A "call" is the assistant's, with its result."""
    words, messages = (f"word{number:02}" for number in itertools.count()), []
    for role in roles:
        if count := {"call": 1, "calls": 2}.get(role):
            messages.append(calling(*(f'{{"start": "{next(words)}"}}' for _ in range(count))))
            messages += [
                say("tool", next(words)) | {"tool_call_id": f"id{n}"} for n in range(count)
            ]
        else:
            messages.append(say(role, next(words)))
    return messages


@pytest.mark.parametrize("length", [1, 2, pytest.param(3, marks=pytest.mark.slow)])
def test_every_order_of_roles_is_rendered_whole(text_of, template, length):
    for roles, tools in itertools.product(itertools.product(ROLES, repeat=length), [None, TOOLS]):
        messages = chat_of(roles)
        rendered = re.findall(r"word\d+", text_of(messages, template, tools=tools))
        assert sorted(rendered) == re.findall(r"word\d+", repr(messages)), roles


@pytest.mark.parametrize("name", ["strict", "qwen3_6"])
@pytest.mark.parametrize("second", ["system", "developer"])
def test_opening_instructions_share_the_system_turn(text_of, name, second):
    messages = [say("system", "One."), say(second, "Two."), say("user", "Hi")]
    text = text_of(messages, read_template(name))
    assert text.startswith("<|im_start|>system\nOne.\n\nTwo.<|im_end|>\n<|im_start|>user\nHi")


def test_a_template_that_shows_only_ids_gets_the_names_in_them(text_of):
    template = (
        "{% for m in messages %}{{ m.tool_call_id }} {{ m.content }}"
        "{% for call in m.tool_calls %}[{{ call.id }}]{% endfor %}{% endfor %}"
    )
    messages = chat_of(["user", "calls", "call"])
    name = messages[1]["tool_calls"][0]["function"]["name"]
    ids = re.findall(rf"functions\.{name}:(\d)", text_of(messages, template))
    assert ids == list("010122")


def test_results_are_shown_in_the_order_of_their_calls(text_of, template):
    *asked, first, second = messages = chat_of(["user", "calls", "calls"])
    assert text_of([*asked, second, first], template) == text_of(messages, template)


@pytest.mark.parametrize("ids", [("id1", "id1"), ("id1", "other"), (None, None)])
def test_results_whose_ids_dont_pair_them_keep_their_order(text_of, ids):
    results = [say("tool", f"word{at}") | {"tool_call_id": it} for at, it in enumerate(ids)]
    text = text_of([say("user", "Hi"), calling({}, {}), *results], STRICT)
    assert re.findall(r"word\d", text) == ["word0", "word1"]


def test_any_call_gets_an_id_of_a_bounded_length(text_of):
    template = "{% for m in messages %}{% for call in m.tool_calls %}{{ call.id }} {% endfor %}"
    calls = [{"name": "bare"}, {"function": {}}, {"function": {"name": "x" * 999}}]
    messages = [say("user", "Hi"), {"role": "assistant", "tool_calls": calls}]
    ids = text_of(messages, template + "{% endfor %}").split()
    assert (ids[0], len(ids[2])) == ("functions.bare:0", len("functions.:2") + 256)


@pytest.mark.parametrize("thoughts", [range(12), range(6, 12), ()])
def test_a_long_loops_boundary_is_where_the_next_turn_diverges(chat_tokenizer, template, thoughts):
    messages = chat_of(["user", *["call"] * 12])
    for at in thoughts:
        messages[1 + 2 * at]["reasoning"] = "Hm."
    now, later = (
        render_conversations(it, chat_tokenizer, chat_template=template)[0]
        for it in (messages, [*messages, say("assistant", "Done."), say("user", "Thanks.")])
    )
    shared = [*map(eq, now.token_ids, later.token_ids), False].index(False)
    assert shared - 3 <= now.boundaries[-1] <= shared


def test_a_later_instruction_leaves_the_history_as_it_was(text_of):
    history = [say("system", "One."), say("user", "Hi"), say("assistant", "Yes?")]
    before = text_of(history, STRICT, add_generation_prompt=False)
    assert text_of([*history, say("system", "Two."), say("user", "Go")], STRICT).startswith(before)


def test_a_template_that_takes_two_system_turns_gets_both(text_of):
    messages = [say("system", "One."), say("system", "Two."), say("user", "Hi")]
    assert text_of(messages, JOINING) == "One.Two.Hi<|im_end|>"


def test_a_role_that_the_template_would_drop_is_refused(text_of):
    with pytest.raises(InvalidArgumentError, match=r"role must be one of.*'usr'"):
        text_of([say("usr", "Hi")], JOINING)


def after_call(arguments):
    return [say("user", "Hi"), calling(arguments), say("tool", "Warm")]


@pytest.mark.parametrize(
    ("text", "parsed"), [('{"start":"Oslo"}', {"start": "Oslo"}), ("", {}), (None, {})]
)
def test_arguments_may_be_json_text(text_of, template, text, parsed):
    assert text_of(after_call(text), template) == text_of(after_call(parsed), template)


@pytest.mark.parametrize(
    "arguments",
    [
        '{"start": "Oslo',
        '["Oslo"]',
        '{"Oslo": "\\ud800"}',
        '{"Oslo":' + "[" * 500 + "]" * 500 + "}",
    ],
    ids=["cut off", "a list", "half a character", "too deep"],
)
def test_a_chat_goes_on_after_broken_arguments(text_of, template, arguments):
    text = text_of([*after_call(arguments), say("user", "Again")], template)
    assert "Oslo" in text and "Again" in text


def test_the_older_form_of_a_call_is_rendered(text_of):
    function = {"name": "weather", "arguments": '{"start": "Oslo"}'}
    older = [say("user", "Hi"), {"role": "assistant", "function_call": function}]
    assert text_of([*older, say("function", "Warm")], STRICT) == text_of(
        after_call({"start": "Oslo"}), STRICT
    )


@pytest.mark.parametrize(
    "reply",
    [
        say("assistant", [{"type": "refusal", "refusal": "No."}]),
        say("assistant", [{"type": "output_text", "text": "No."}]),
        say("assistant", None) | {"refusal": "No.", "tool_calls": []},
    ],
)
def test_openais_other_forms_of_text(text_of, reply):
    asked = say("user", [{"type": "input_text", "text": "Hi"}])
    plain = [say("user", "Hi"), say("assistant", "No.")]
    assert text_of([asked, reply], STRICT) == text_of(plain, STRICT)


def test_a_thinking_part_is_reasoning_where_the_template_has_a_place_for_it(text_of):
    parts = [{"type": "thinking", "thinking": "Hm."}, {"type": "text", "text": "No."}]
    messages = [say("user", "Hi"), say("assistant", parts)]
    assert "<think>Hm.</think>No." in text_of(messages, STRICT)
    assert "Hm.\nNo." in text_of(messages, JOINING)
