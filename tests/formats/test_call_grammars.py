"""What the grammar for tool calls allows, and that the parser reads all of it as valid calls."""

import json
from datetime import date, datetime, timedelta
from typing import Annotated, Literal
from uuid import UUID

import pytest

from stateline import InvalidArgumentError
from stateline import StructuredOutputsParams as Form
from stateline.parsers import ReplyParser
from tests.formats.test_parsers import gather, kimi, lfm2, xml

pytest.importorskip("llguidance")
pydantic = pytest.importorskip("pydantic")

from tests.formats.following import Follower  # noqa: E402

PARSERS = ["hermes", "qwen3_coder", "llama3_json", "mistral", "kimi_k2", "lfm2", "nemotron_json"]
CITY = {"properties": {"city": {"enum": ["Oslo", "Lima"]}}, "required": ["city"]}
ANSWER = {"properties": {"name": {"$ref": "#/$defs/a"}}, "$defs": {"a": {"type": "string"}}}
ANSWER |= {"type": "object", "required": ["name"], "additionalProperties": False}


def tool(name, parameters, **fields):
    return {"type": "function", "function": {"name": name, "parameters": parameters, **fields}}


def written(parser, name, **arguments):
    """A call as the family's chat template writes it."""
    text = json.dumps({"name": name, "arguments": arguments})
    return {
        "hermes": f"<tool_call>\n{text}\n</tool_call>",
        "qwen3_coder": xml(name, **arguments),
        "llama3_json": text.replace('"arguments"', '"parameters"'),
        "mistral": f"[TOOL_CALLS][{text}]",
        "nemotron_json": f"<TOOLCALL>[{text}]</TOOLCALL>",
        "kimi_k2": kimi((f"functions.{name}:0", json.dumps(arguments))),
        "lfm2": lfm2(f"{name}({', '.join(f'{k}={json.dumps(v)}' for k, v in arguments.items())})"),
    }[parser]


class Request:
    def __init__(self, name, tools, prompt=None, form=None, special=False, **options):
        reasoning = None if prompt is None else "qwen3"
        self.parser = ReplyParser(name, reasoning, tools, prompt or "", **options)
        self.follower = Follower(self.parser.structured_outputs(form), special)
        self.accepts = self.follower.accepts

    def read(self, text):
        assert self.accepts(text), text
        reasoning, content, calls = gather(self.parser.fork(), [text])
        assert gather(self.parser.fork(), list(text)) == (reasoning, content, calls)
        return reasoning, content, [(name, json.loads(given)) for name, given in calls]


OSLO = ("weather", {"city": "Oslo"})
TOOLS = [tool("weather", CITY, strict=True), tool("note", {"type": "text"})]
each_parser = pytest.mark.parametrize("name", PARSERS)
each_kind_of_tag = pytest.mark.parametrize("special", [False, True])


@each_parser
@each_kind_of_tag
@pytest.mark.parametrize("choice", ["required", {"function": {"name": "weather"}}])
def test_a_forced_call_has_the_models_own_form(name, special, choice):
    request = Request(name, TOOLS[:1], "<think>", Form(json=ANSWER), special, tool_choice=choice)
    call = written(name, "weather", city="Oslo")
    assert request.read(f"hm</think>\n\n{call}") == ("hm", "", [OSLO])
    two = call + ("; " if name == "llama3_json" else "\n") + call
    assert request.accepts(f"</think>{two}") == (choice == "required")
    for wrong in [
        "Hello",
        '{"name": "Ann"}',
        '{"city": "Oslo"}',
        '[{"name": "weather", "arguments": {"city": "Oslo"}}]',
        written(name, "weather"),
        written(name, "weather", city="Oslo", invented="a"),
    ]:
        assert not request.accepts(f"hm</think>{wrong}"), wrong


@each_parser
@each_kind_of_tag
def test_a_strict_tool_is_held_once_a_call_opens(name, special):
    request = Request(name, TOOLS, "", special=special)
    call, tag = written(name, "weather", city="Oslo"), "<|python_tag|>" * (name == "llama3_json")
    assert request.read('A <b> {"name": "Ann"}') == ("", 'A <b> {"name": "Ann"}', [])
    assert request.read(f"<think>hm</think>\n\nWell.\n{call}") == ("hm", "Well.", [OSLO])
    assert request.read(f"{call}\n{call}\n")[2] == [OSLO, OSLO]
    assert request.read(f"<think>hm{tag}{call}") == ("hm", "", [OSLO])
    assert request.read(written(name, "note", free="a"))[2] == [("note", {"free": "a"})]
    for start in ["", "Well.\n", f"{call}\n", f"<think>hm{tag}", "<think></think>"]:
        assert not request.accepts(start + written(name, "weather", city="Rome"))
        assert not request.accepts(start + tag + written(name, "other"))


@each_kind_of_tag
@pytest.mark.parametrize("name", ["hermes", "qwen3_coder"])
def test_a_strict_call_may_drop_its_opening_tag(name, special):
    request = Request(name, TOOLS, "<think>", special=special)
    call = written(name, "weather", city="Oslo").removeprefix("<tool_call>\n")
    thought = "Use <tool_call> tags."
    assert request.read(f"{thought}</think>{call}") == (thought, "", [OSLO])
    assert not request.accepts(f"</think>{call.replace('Oslo', 'Rome')}")


@each_parser
@each_kind_of_tag
def test_a_reply_is_a_call_or_an_answer_in_the_format(name, special):
    request = Request(name, [tool("weather", CITY)], "", Form(json=ANSWER), special)
    call = written(name, "weather", city="Oslo")
    for thought in ["", "<think></think>\n\n"]:
        assert request.read(thought + call) == ("", "", [OSLO])
        assert request.read(thought + '{"name": "weather"}') == ("", '{"name": "weather"}', [])
        assert not request.accepts(thought + "Hello")
    if not special:
        answer = json.dumps({"name": "<function=weather></function> [TOOL_CALLS]weather{}"})
        assert request.read(answer) == ("", answer, [])


@pytest.mark.parametrize(
    "form", [Form(choice=["yes"]), Form(regex="ye?s"), Form(grammar='root ::= "yes"')]
)
def test_a_strict_call_or_any_other_form(form):
    request = Request("hermes", TOOLS, form=form)
    assert request.read("yes") == ("", "yes", []) and not request.accepts("no")
    assert request.read(written("hermes", "weather", city="Oslo"))[2] == [OSLO]


@pytest.mark.parametrize("mode", ["auto", "required"])
@each_parser
def test_allowed_tools(name, mode):
    allowed = {"mode": mode, "tools": [{"type": "function", "function": {"name": "weather"}}]}
    choice = {"type": "allowed_tools", "allowed_tools": allowed}
    request = Request(name, [tool("weather", CITY), tool("note", {})], tool_choice=choice)
    assert request.read(written(name, "weather", city="Oslo"))[2] == [OSLO]
    assert request.accepts("Hello") == (mode == "auto")
    other = written(name, "note")
    assert not request.accepts(other) or request.read(other) == ("", other, [])


@each_kind_of_tag
def test_kimis_section_holds_several_calls_and_may_lack_its_opening_tag(special):
    request = Request("kimi_k2", TOOLS, special=special)
    two = kimi(*[(f"functions.weather:{index}", '{"city": "Oslo"}') for index in (9, 10)])
    for text in (two, two.removeprefix("<|tool_calls_section_begin|>")):
        assert request.read(text) == ("", "", [OSLO, OSLO])
        assert not request.accepts(text.replace("Oslo", "Rome"))
    assert not Request("kimi_k2", TOOLS, special=special, parallel_tool_calls=False).accepts(two)
    with pytest.raises(InvalidArgumentError, match="'a b'"):
        Request("kimi_k2", [tool("a b", {})], tool_choice="required")


@each_kind_of_tag
def test_lfm2_may_write_pythons_spellings_and_drop_its_opening_tag(special):
    kinds = {"a": {"type": "boolean"}, "s": {"type": ["string", "null"]}, **CITY["properties"]}
    request = Request("lfm2", [tool("f", {"properties": kinds}, strict=True)], special=special)
    two = lfm2("f(a=True, s='it\\'s')", "f(s=None, city='Oslo')")
    calls = [("f", {"a": True, "s": "it's"}), ("f", {"s": None, "city": "Oslo"})]
    for text in (two, two.removeprefix("<|tool_call_start|>")):
        assert request.read(text) == ("", "", calls)
        for right, wrong in ("Oslo", "Rome"), ("True", "None"), (", s", "s"), ("(s", "(, s"):
            assert not request.accepts(text.replace(right, wrong))
    with pytest.raises(InvalidArgumentError, match="'a b'"):
        Request("lfm2", [tool("f", {"required": ["a b"]})], tool_choice="required")


def test_newer_mistral_models_write_the_name_first():
    request = Request("mistral", TOOLS, special=True)
    assert request.read('[TOOL_CALLS]weather[CALL_ID]abcdefghi[ARGS]{"city": "Oslo"}')[2] == [OSLO]
    assert not request.accepts("[TOOL_CALLS]weather[ARGS]{}")


A, B = ({"properties": {key: {"type": "integer"}}} for key in "ab")


@pytest.mark.parametrize("name", [None, "hermes", "qwen3_coder", "lfm2"])
@pytest.mark.parametrize(
    ("schema", "fits", "misfit"),
    [
        (A, {"a": 1}, {"a": 1, "z": 1}),
        ({"allOf": [A, B]}, {"a": 1, "b": 2}, {"a": 1, "z": 1}),
        ({"$ref": "#/$defs/a", "$defs": {"a": A}, **B}, {"b": 2, "a": 1}, {"z": 1}),
        ({"oneOf": [A, B]}, {"b": 2}, {"z": 1}),
        ({"properties": {"o": {"items": A}}}, {"o": [{"a": 1}]}, {"o": [{"z": 1}]}),
        ({"properties": {"o": {"$ref": "#"}}}, {"o": {"o": {}}}, {"o": {"o": {"z": 1}}}),
        ({**A, "required": ["r"]}, {"a": 1, "r": "x"}, {"a": 1}),
        ({**A, "additionalProperties": {"type": "integer"}}, {"a": 1, "z": 2}, {"z": "x"}),
        ({**A, "additionalProperties": True}, {"a": 1, "z": "x"}, {"a": "x"}),
        ({**A, "patternProperties": {"^x": {"type": "integer"}}}, {"x1": 1}, {"z": 1}),
        ({"propertyNames": {"enum": ["k"]}}, {"k": "x"}, {"z": "x"}),
        ({"type": "object", "required": ["r"]}, {"r": "x", "z": "x"}, {"z": "x"}),
        (None, {}, {"z": "x"}),
    ],
)
def test_only_declared_arguments_unless_the_schema_asks_for_more(name, schema, fits, misfit):
    def call(arguments):
        if name == "qwen3_coder":
            arguments = {
                k: v if isinstance(v, str) else json.dumps(v) for k, v in arguments.items()
            }
        return written(name, "f", **arguments) if name else json.dumps(arguments)

    request = Request(name, [tool("f", schema)], tool_choice={"function": {"name": "f"}})
    assert request.read(call(fits))[2] == [("f", fits)]
    assert not request.accepts(call(misfit))


def test_a_strict_xml_string_may_hold_tags():
    request = Request("qwen3_coder", [tool("f", {"properties": {"s": {}}})], tool_choice="required")
    for value in ["", "\n", "a </parameter>\n<parameter=s>\n</function>", "b</parameter>"]:
        assert request.read(xml("f", s=value))[2] == [("f", {"s": value})]


class Model(pydantic.BaseModel, extra="forbid"):
    """Its schema doesn't say that it forbids other keys."""

    model_config = pydantic.ConfigDict(json_schema_extra=lambda it: it.pop("additionalProperties"))


class Cat(Model):
    kind: Literal["cat"]
    size: Annotated[int, pydantic.Field(ge=-3, le=12)]


class Dog(Model):
    kind: Literal["dog"]
    size: str


class Order(Model):
    text: str
    code: Annotated[str, pydantic.Field(pattern=r"^[A-Z]{2}\d$|^x/y$")]
    short: Annotated[str, pydantic.Field(min_length=2, max_length=4)] | None
    flag: bool
    level: Literal[1, "1st", "None"] | None
    pet: Annotated[Cat | Dog, pydantic.Field(discriminator="kind")]
    either: str | list[bool]
    day: date | None = None
    time: datetime | None = None
    span: timedelta | None = None
    id: UUID | None = None
    parent: "Order | None" = None


@each_kind_of_tag
@pytest.mark.parametrize("name", [None, *PARSERS])
def test_whatever_the_grammar_allows_is_read_as_valid_calls(name, special):
    models = {"order": pydantic.TypeAdapter(Order), "pet": pydantic.TypeAdapter(Cat | Dog)}
    tools = [tool(key, model.json_schema(), strict=True) for key, model in models.items()]
    phrases = ["\n</parameter>", "</parameter>", "</think>", "null", "<function=", "<tool_call>"]
    phrases += ["<|python_tag|>", "[TOOL_CALLS]", '\n{"name": "pet", "arguments":', "2024"]
    phrases += ["<|tool_calls_section_begin|>", "<|tool_call_begin|>"] * (name == "kimi_k2")
    phrases += ["<TOOLCALL>", "</TOOLCALL>", "\n["] * (name == "nemotron_json")
    phrases += ["<|tool_call_start|>", "\n[pet(", "'"] * (name == "lfm2")
    called = set()
    for choice in ["required", "auto"] if name else ["required"]:
        request = Request(name, tools, "<think>", special=special, tool_choice=choice)
        for seed in range(6):
            _, content, calls = request.read(request.follower.walk(seed, phrases=phrases))
            assert choice == "auto" or (calls and not content)
            for key, arguments in calls:
                called.add(key)
                # Dates and durations have limits in Python that they don't have in JSON.
                try:
                    models[key].validate_json(json.dumps(arguments), strict=True)
                except pydantic.ValidationError as error:
                    assert {each["loc"][-1] for each in error.errors()} <= {"span", "time", "day"}
    assert called == set(models)


COPIES = {f"p{i}": {"anyOf": [{"$ref": "#/$defs/a"}, {"const": i}]} for i in range(999)}


def nested(depth):
    schema = {}
    for _ in range(depth):
        schema = {"properties": {"a": schema}}
    return schema


@pytest.mark.parametrize("name", [None, "hermes", "qwen3_coder", "lfm2"])
@pytest.mark.parametrize(
    ("schema", "cause"),
    [
        (
            {"allOf": [{"anyOf": [{"required": list(map(str, range(999)))}] * 2}] * 40},
            "too many combinations",
        ),
        ({"properties": {"a": {"$ref": "other.json"}}}, "in the same schema"),
        ({"properties": {"a": {"enum": ["a" * 2**18]}}}, "262,144"),
        ({"properties": COPIES, "$defs": {"a": {"const": "a" * 10**5}}}, "many parts|262,144"),
        ({"properties": {"a": {"const": {1j}}}}, "can't be written"),
        (nested(2000), "nested too deeply"),
    ],
)
def test_a_schema_past_a_limit_is_refused(name, schema, cause):
    parser = ReplyParser(name, None, [tool("f", schema)], tool_choice="required")
    with pytest.raises(InvalidArgumentError, match=cause):
        parser.structured_outputs()
