"""Each format, whole and broken, plain and streamed."""

import json
from collections import Counter

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from stateline import InvalidArgumentError
from stateline.parsers import TOOL_PARSERS, ContentDelta, ReasoningDelta, ReplyParser

PROPERTIES = {
    "s": {"type": "string"},
    "n": {"type": "integer"},
    "b": {"type": "boolean"},
    "maybe": {"anyOf": [{"type": "string"}, {"type": "null"}]},
    "place": {"$ref": "#/$defs/place"},
}
TOOLS = [
    {
        "function": {
            "name": "f",
            "parameters": {"properties": PROPERTIES, "$defs": {"place": {"type": "object"}}},
        }
    },
    {"function": {"name": "g"}},
]
NAMED = {"type": "function", "function": {"name": "f"}}
ARGUMENTS = '{"s": "é \\"} </tool_call>", "n": 1}'
F, G = f'{{"name": "f", "arguments": {ARGUMENTS}}}', '{"name": "g"}'


def xml(name, **values):
    inner = "".join(f"<parameter={key}>\n{value}\n</parameter>\n" for key, value in values.items())
    return f"<tool_call>\n<function={name}>\n{inner}</function>\n</tool_call>"


def kimi(*calls):
    """A section of calls, each an id and its arguments."""
    call = "<|tool_call_begin|>{}<|tool_call_argument_begin|>{}<|tool_call_end|>"
    inner = "".join(call.format(*each) for each in calls)
    return f"<|tool_calls_section_begin|>{inner}<|tool_calls_section_end|>"


def lfm2(*calls):
    return f"<|tool_call_start|>[{', '.join(calls)}]<|tool_call_end|>"


TWO_CALLS = [
    ("nemotron_json", f"<TOOLCALL>[{F}, {G}]</TOOLCALL>\n"),
    ("nemotron_json", f"[{F}]\n</TOOLCALL><TOOLCALL> [\n{G}"),
    ("lfm2", lfm2('f(s="é \\"} </tool_call>", n=1)', "g()")),
    ("lfm2", lfm2("f( s = 'é \"} </tool_call>',\n n=01, )") + "\n" + lfm2("g( ),")),
    ("kimi_k2", kimi(("functions.f:0", ARGUMENTS), ("functions.g:1", "{}"))),
    ("kimi_k2", kimi((" f:10\n", f" {ARGUMENTS} "), ("g", "")).replace("|><|", "|>\n<|")),
    ("hermes", f"<tool_call>\n{F}\n</tool_call>\n<tool_call>\n{G}\n</tool_call>\n"),
    ("hermes", f'<tool_call>{{"arguments": {ARGUMENTS}, "name": "f"}}</tool_call><tool_call>{G}'),
    ("hermes", f'<tool_call>{{"name": "f", "arguments": {json.dumps(ARGUMENTS)}}}<tool_call>{G}'),
    ("qwen3_coder", xml("f", s='é "} </tool_call>', n=1) + "\n" + xml("g")),
    ("llama3_json", f"{F.replace('arguments', 'parameters')}; {G}"),
    ("llama3_json", f'<|python_tag|>{{"type": "function", {F[1:]}\n{G}'),
    ("mistral", f'[TOOL_CALLS] [{F[:-1]}, "id": "abcdefghi"}}, {G}]'),
    ("mistral", f"[TOOL_CALLS]f[ARGS]{ARGUMENTS}[TOOL_CALLS]g[CALL_ID]abcdefghi[ARGS]{{}}"),
]


def parse(chunks, tool_parser=None, reasoning_parser=None, prompt="", **options):
    return gather(ReplyParser(tool_parser, reasoning_parser, TOOLS, prompt, **options), chunks)


def gather(parser, chunks, finish_reason=None):
    deltas = [delta for chunk in chunks for delta in parser.feed(chunk)]
    deltas += parser.finish(finish_reason)
    reasoning, content, calls = "", "", []
    for delta in deltas:
        if isinstance(delta, ReasoningDelta):
            reasoning += delta.text
        elif isinstance(delta, ContentDelta):
            content += delta.text
        else:
            if delta.name:
                calls.append([delta.name, ""])
            assert delta.index == len(calls) - 1
            calls[-1][1] += delta.arguments
    return reasoning, content, calls


@pytest.mark.parametrize(("name", "text"), TWO_CALLS)
def test_calls_after_thinking(name, text):
    text = f"<think>hm</think>\n\n{text}"
    expected = ("hm", "", [["f", ARGUMENTS], ["g", "{}"]])
    assert parse([text], name, "qwen3") == parse(list(text), name, "qwen3") == expected


@pytest.mark.parametrize(("name", "text"), TWO_CALLS)
def test_without_parallel_calls_only_the_first_is_kept(name, text):
    assert parse(list(text), name, parallel_tool_calls=False) == ("", "", [["f", ARGUMENTS]])


def test_kimis_calls_without_their_section_are_to_offered_tools():
    known, unknown = (kimi((f"functions.{name}:0", "{}")) for name in ("g", "a.b:c"))
    assert parse([unknown], "kimi_k2") == ("", "", [["a.b:c", "{}"]])
    known, unknown = (it.removeprefix("<|tool_calls_section_begin|>") for it in (known, unknown))
    assert parse(list(f"So. {known}"), "kimi_k2") == ("", "So.", [["g", "{}"]])
    assert parse(list(unknown), "kimi_k2") == ("", unknown, [])


def test_text_around_calls_is_content():
    text = f"Let me see.\n<tool_call>{G}</tool_call>\n"
    assert parse([text], "hermes") == ("", "Let me see.", [["g", "{}"]])
    assert parse([text + "Done. "], "hermes")[1] == "Let me see.\n\nDone. "
    assert parse([text], "hermes", tool_choice="none") == ("", text, [])


@pytest.mark.parametrize(
    ("key", "written", "value"),
    [
        ("s", "12", "12"),
        ("s", "  a\r\n\n", "  a\r\n\n"),
        ("s", "", ""),
        ("n", " 12", 12),
        ("n", "twelve", "twelve"),
        ("n", "NaN", "NaN"),
        ("b", "True", True),
        ("maybe", "null", None),
        ("maybe", "12", "12"),
        ("place", '{"a": [1]}', {"a": [1]}),
        pytest.param("place", "[" * 10**5, "[" * 10**5, id="deep"),
        ("unknown", "12", "12"),
    ],
)
def test_xml_values_take_the_schemas_types(key, written, value):
    ((_, arguments),) = parse([xml("f", **{key: written})], "qwen3_coder")[2]
    assert arguments == json.dumps({key: value})


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("hermes", "Write <tool_call> and then JSON. <tool_"),
        ("hermes", '<tool_call>{"name": 3}</tool_call>'),
        ("hermes", '<tool_call>{"name": "\\ud800"}</tool_call>'),
        ("hermes", '<tool_call>\n{"name": "f", "argu'),
        ("qwen3_coder", "<tool_call>\n<function=f"),
        ("llama3_json", ' {"name": "Alice"}\n'),
        ("llama3_json", '{"name": "f", "age": 3}'),
        ("llama3_json", "<|python_tag|>print(1)"),
        ("lfm2", "<|tool_call_start|>[]<|tool_call_end|>"),
        ("lfm2", "[h(n=1)] and\n[f] or [g()]"),
        ("mistral", "[TOOL_CALLS] I won't."),
        ("mistral", "[TOOL_CALLS][1]"),
        ("nemotron_json", "<TOOLCALL>[]</TOOLCALL>"),
        ("nemotron_json", "[1] </TOOLCALL>"),
    ],
)
def test_what_is_no_call_stays_as_it_was(name, text):
    assert parse([text], name, "qwen3") == ("", text, [])


def test_a_broken_call_keeps_its_text_and_spoils_no_other():
    cut = '<tool_call>{"name": "f", "arguments": {"n": 1'
    assert parse([cut], "hermes") == ("", "", [["f", '{"n": 1']])
    calls = parse([f"{cut}</tool_call><tool_call>{G}"], "hermes")[2]
    assert calls == [["f", '{"n": 1'], ["g", "{}"]]
    cut = "<tool_call><function=f><parameter=s>\nrm -r /tm"
    assert parse([cut], "qwen3_coder")[2] == [["f", '{"s": "rm -r /tm']]
    unclosed = xml("f", s="a", n=1).replace("</parameter>\n", "")
    assert parse([unclosed], "qwen3_coder") == ("", "", [["f", '{"s": "a", "n": 1}']])


@pytest.mark.parametrize(
    ("prompt", "text", "reasoning", "content"),
    [
        ("assistant\n", "\n<think>a</think>\n\nb", "a", "b"),
        ("assistant\n<think>\n", "a</think>b</think>", "a", "b</think>"),
        ("assistant\n<think>\n", "cut </thi", "cut </thi", ""),
        ("<think>\n\n</think>\n\n", "<think>b", "", "<think>b"),
        ("user: what is <think>?\nassistant\n", " b", "", " b"),
    ],
)
def test_think_blocks(prompt, text, reasoning, content):
    assert parse([text], None, "qwen3", prompt) == (reasoning, content, [])


def test_forced_calls_need_no_parser():
    assert parse([f"[{F}, {G}]"], tool_choice="required")[2] == [["f", ARGUMENTS], ["g", "{}"]]
    thought = parse([f"a</think>{ARGUMENTS}"], None, "qwen3", "<think>", tool_choice=NAMED)
    assert thought == ("a", "", [["f", ARGUMENTS]])


def test_bad_arguments_are_named():
    with pytest.raises(InvalidArgumentError, match="one of the tools"):
        ReplyParser(None, None, TOOLS[1:], tool_choice=NAMED)
    with pytest.raises(InvalidArgumentError, match="no tools"):
        ReplyParser(None, None, [], tool_choice="required")
    with pytest.raises(InvalidArgumentError, match="'hermes'"):
        ReplyParser("hermez", None)
    for allowed, cause in [
        ({"mode": "all"}, "mode"),
        ({"mode": "auto", "tools": [NAMED]}, "one of"),
    ]:
        with pytest.raises(InvalidArgumentError, match=cause):
            ReplyParser(None, None, TOOLS[1:], tool_choice={"allowed_tools": allowed})


@pytest.mark.parametrize(
    ("name", "opening"),
    [
        ("hermes", '<tool_call>{"name": "f", "arguments": {"s": "'),
        ("qwen3_coder", "<tool_call><function=f><parameter=s>\n"),
        ("lfm2", "<|tool_call_start|>[f(s='a"),
        ("mistral", '[TOOL_CALLS]f[ARGS]{"s": "'),
    ],
)
def test_a_long_argument_is_passed_on_and_never_read_again(name, opening):
    parser = ReplyParser(name, None, TOOLS)
    parser.feed(opening)
    for _ in range(500):
        assert [delta.arguments for delta in parser.feed("word ")] == ["word "]
        assert parser._scanner._text == "word "


@st.composite
def damaged_replies(draw):
    """A good reply with stretches replaced. Each "§" is text that no format may drop."""
    name, text = draw(st.sampled_from(TWO_CALLS))
    text = draw(st.sampled_from(["", "<think>§</think>\n", "§</think>", "§ ", "§\n"])) + text
    scraps = st.sampled_from(
        ["", "§", " ", "\n", '"', "\\", "{", "}", "<", "[", ",", "'", "```", "</parameter>", text]
    )
    for _ in range(draw(st.integers(0, 3))):
        start = draw(st.integers(0, len(text)))
        end = start + draw(st.sampled_from([0, 1, 5, 1000]))
        text = text[:start] + draw(scraps) + text[end:]
    cuts = sorted(draw(st.lists(st.integers(0, len(text)))))
    return name, [text[a:b] for a, b in zip([0, *cuts], [*cuts, None], strict=True)]


@settings(max_examples=400)
@given(
    damaged_replies(),
    st.sampled_from([None, "qwen3"]),
    st.sampled_from(["", "<think>"]),
    st.sampled_from(["auto", "auto", "auto", "required", NAMED]),
)
def test_a_stream_joined_equals_the_plain_reply(reply, reasoning_parser, prompt, tool_choice):
    name, chunks = reply
    text = "".join(chunks)
    plain, streamed, by_character = (
        parse(pieces, name, reasoning_parser, prompt, tool_choice=tool_choice)
        for pieces in ([text], chunks, list(text))
    )
    assert plain == streamed == by_character
    # Ids and types are dropped, and so is any call after a named one.
    if '"id"' not in text and '"type"' not in text and tool_choice != NAMED:
        assert Counter(str(plain))["§"] == text.count("§")


def test_every_format_is_covered():
    assert {TOOL_PARSERS[name] for name, _ in TWO_CALLS} == set(TOOL_PARSERS.values())
