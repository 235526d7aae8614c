"""Calls as real models write them: with tags dropped, and values spelled loosely."""

import json

import pytest

from stateline.parsers import ReplyParser
from tests.formats.test_parsers import ARGUMENTS, TOOLS, TWO_CALLS, F, gather, xml

BOTH = [["f", ARGUMENTS], ["g", "{}"]]
COUNT = {"properties": {"n": {"type": "integer"}, "tags": {"type": "array"}}}


def read(name, text, prompt="", tools=TOOLS, finish_reason="stop"):
    parser = ReplyParser(name, "qwen3", tools, prompt)
    plain = gather(parser.fork(), [text], finish_reason)
    assert gather(parser.fork(), list(text), finish_reason) == plain
    return plain


def arguments_of(text, schema):
    tools = [{"function": {"name": "f", "parameters": schema}}]
    _, content, ((_, arguments),) = read("qwen3_coder", text, tools=tools)
    assert not content
    return arguments


@pytest.mark.parametrize(
    "schema",
    [
        {"$ref": "#/$defs/Node", "$defs": {"Node": COUNT}},
        {"$ref": "#/definitions/a~1b%20c", "definitions": {"a/b c": COUNT}},
        {"$ref": "#node", "$defs": {"a": {"$anchor": "node", **COUNT}}},
        {"allOf": [{"properties": {"n": {"type": ["integer", "string"]}}}, COUNT]},
        {"anyOf": [{"$ref": "#"}, {"properties": {"other": {}}}, COUNT]},
        {"oneOf": [{"$ref": "#/x/0"}], "x": [COUNT]},
        {"if": {"required": ["n"]}, "then": COUNT},
        {"additionalProperties": {"type": ["integer", "array"]}},
        {"patternProperties": {"^n": {"type": "int"}, "^t": {"items": {}}}},
    ],
)
def test_values_are_typed_however_the_schema_is_composed(schema):
    assert arguments_of(xml("f", n=3, tags='["a"]'), schema) == '{"n": 3, "tags": ["a"]}'


def test_a_discriminator_picks_the_types():
    variants = [{"kind": {"const": kind}, "v": {"type": kind}} for kind in ("string", "integer")]
    schema = {"oneOf": [{"properties": each} for each in variants]}
    for kind, value in [("string", "3"), ("integer", 3)]:
        assert json.loads(arguments_of(xml("f", kind=kind, v=3), schema))["v"] == value


@pytest.mark.parametrize(
    "schema",
    [
        {"properties": 3, "allOf": 3, "type": {}},
        {"$ref": "a"},
        {"allOf": [{"anyOf": [{}, {}]}] * 99},
    ],
)
def test_a_schema_that_cannot_be_read_gives_strings(schema):
    assert arguments_of(xml("f", n=3), schema) == '{"n": "3"}'


@pytest.mark.parametrize(
    ("schema", "written", "value"),
    [
        ({"type": "boolean"}, "TRUE", True),
        ({"type": "integer"}, "3.0", 3),
        ({"type": "integer"}, '"+3"', 3),
        ({"type": "number"}, ".5", 0.5),
        ({"type": "number"}, "1e999", "1e999"),
        ({"type": "integer", "nullable": True}, "NULL", None),
        ({"type": ["integer", "string"]}, "1.5", "1.5"),
        ({"type": ["integer", "string"]}, "+3", "+3"),
        ({"type": "array"}, "['a', None, true,]", ["a", None, True]),
        ({"type": "array"}, "[open('a')]", "[open('a')]"),
        ({"type": "array"}, '["\\ud800"]', '["\\ud800"]'),
        ({"type": "object"}, '{"a": "b\nc"}', {"a": "b\nc"}),
        ({"type": "object"}, "{'a': (1, False)}", {"a": [1, False]}),
        ({"enum": ["a", "None", None]}, ' "a"', "a"),
        ({"enum": ["a", "None", None]}, "None", "None"),
    ],
)
def test_loose_xml_values(schema, written, value):
    found = arguments_of(xml("f", v=written), {"properties": {"v": schema}})
    assert found == json.dumps({"v": value})


@pytest.mark.parametrize(
    ("name", "layout"),
    [
        ("hermes", "<tool_call>{'name': 'f', 'arguments': %s}</tool_call>"),
        ("hermes", '<tool_call>{"arguments": %s, "name": "f"}</tool_call>'),
        ("hermes", '<tool_call>{"name": "f", "arguments": %s\n</tool_call>'),
        ("llama3_json", '{"name": "f", "parameters": %s}'),
        ("mistral", "[TOOL_CALLS]f[ARGS]%s"),
    ],
)
def test_loose_json_values(name, layout):
    written = """{'s': 'it\\'s "True"\n\\d', "b": True, "place": {"a": [None, 1e3,],},}"""
    _, content, ((_, arguments),) = read(name, layout % written)
    expected = {"s": 'it\'s "True"\n\\d', "b": True, "place": {"a": [None, 1000]}}
    assert (content, json.loads(arguments)) == ("", expected)


@pytest.mark.parametrize(
    "value",
    [
        "Close it with </parameter> and go on",
        "ends with </parameter>",
        "a\n</parameter> begins this line",
        "<parameter=x>1</parameter><parameter=y>2</parameter></function> is a call",
        "a\n<parameter=x>\n</function> b",
    ],
)
def test_a_tag_in_a_value(value):
    expected = ("", "", [["f", json.dumps({"s": value, "n": 1})]])
    assert read("qwen3_coder", xml("f", s=value, n=1)) == expected


@pytest.mark.parametrize(
    "dropped",
    [
        ["<tool_call>"],
        ["</tool_call>"],
        ["</function>"],
        ["\n"],
        ["</function>", "</tool_call>"],
        ["<tool_call>", "</tool_call>"],
        ["</parameter>\n", "</function>\n"],
        ["</parameter>", "\n"],
        ["</parameter>", "</function>", "\n"],
    ],
)
def test_xml_calls_with_tags_dropped(dropped):
    text = xml("f", s="a", n=1) + "\n" + xml("f", s="b")
    for tag in dropped:
        text = text.replace(tag, "")
    assert read("qwen3_coder", text)[1:] == ("", [["f", '{"s": "a", "n": 1}'], ["f", '{"s": "b"}']])


def test_a_call_that_is_cut_off_between_arguments_stays_unfinished():
    text = "<tool_call>\n<function=f>\n<parameter=n>\n1\n</parameter>\n"
    assert read("qwen3_coder", text, finish_reason="length")[2] == [["f", '{"n": 1']]


@pytest.mark.parametrize(
    ("name", "call"),
    [
        ("hermes", f"{F}\n</tool_call>"),
        ("llama3_json", F),
        ("mistral", f"[{F}]"),
        ("qwen3_coder", xml("f", s='é "} </tool_call>', n=1).removeprefix("<tool_call>\n")),
    ],
)
def test_without_its_tag_only_a_call_to_an_offered_tool_counts(name, call):
    assert read(name, call) == ("", "", BOTH[:1])
    assert read(name, f"Well.\n{call}") == ("", "Well.", BOTH[:1])
    other = call.replace('"f"', '"h"').replace("=f", "=h")
    for text in [other, f"For example:\n```\n{call}\n```"]:
        assert read(name, text) == ("", text, [])


@pytest.mark.parametrize(("name", "calls"), TWO_CALLS)
def test_calls_that_end_a_thought_are_calls(name, calls):
    assert read(name, f"hm\n{calls}", "<think>") == ("hm", "", BOTH)
    assert read(name, f"<think>hm\n{calls}</think>\n") == ("hm", "", BOTH)
    assert read(name, f"hm\n{calls}", "<think>", finish_reason="length") == ("hm", "", BOTH)


@pytest.mark.parametrize(("name", "calls"), TWO_CALLS)
def test_a_draft_of_a_call_is_reasoning(name, calls):
    thought = f"Perhaps\n{calls}\nOr not."
    assert read(name, f"{thought}</think>No.", "<think>") == (thought, "No.", [])
    assert read(name, f"{thought}</think>{calls}", "<think>") == (thought, "", BOTH)
    assert read(name, thought, "<think>", finish_reason="length") == (thought, "", [])
    cut = f"hm\n{calls[: calls.index('</tool_call>')]}"
    assert read(name, cut, "<think>") == (cut, "", [])
    others = [{"function": {"name": "h"}}]
    assert read(name, f"hm\n{calls}", "<think>", others) == (f"hm\n{calls}", "", [])


def test_a_thought_that_mentions_the_tag_is_still_streamed():
    parser = ReplyParser("hermes", "qwen3", TOOLS, "<think>")
    assert [delta.text for delta in parser.feed("Use <tool_call> tags")] == ["Use <tool_call> tags"]


def test_a_whole_call_in_a_thought_outlives_one_that_is_cut_off():
    text = "hm\n" + xml("f", n=1) + "\n<tool_call>\n<function=f>\n<parameter=s>\nab"
    calls = [["f", '{"n": 1}'], ["f", '{"s": "ab']]
    assert read("qwen3_coder", text, "<think>", finish_reason="length") == ("hm", "", calls)
