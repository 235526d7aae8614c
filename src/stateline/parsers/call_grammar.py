"""Writes the grammar that holds a reply's tool calls to their schemas, in the model's own form.

It must hold every opening that the parser reads as a call while `Tools.constrained` is set.
"""

from stateline.config.structured_outputs import (
    THINK_END,
    THINK_START,
    StructuredOutputsParams,
    ThinkBlock,
)
from stateline.errors import InvalidArgumentError
from stateline.grammar.flatten_schema import Definitions, Flattener, Schema
from stateline.grammar.lark import embedded, embedded_schema, literal, schema_of
from stateline.parsers import tool_formats
from stateline.parsers.lark_rules import LarkRules, either, tag
from stateline.parsers.tool_formats import ToolFormat
from stateline.parsers.tools import Tools
from stateline.parsers.xml_grammar import parameters_rule

_ANY_ARGUMENTS = {"type": "object"}
_TERMINALS = r"""
ANY: /(?s:.*)/
TEXT: /(?s:.+)/
BREAK: /\n\n?/
SPACE: /[ \t\r\n]{1,40}/
MENTION: /[^\n]/
NAME: /\{"name": ?/
GAP: /[\s\x1c-\x1f]*/
LOOSE_NAME: "{" GAP ("\"type\"" GAP ":" GAP "\"function\"" GAP "," GAP)? "\"name\"" GAP ":" GAP
LOOSE_KEY: GAP "," GAP ("\"arguments\"" | "\"parameters\"") GAP ":"
"""


def call_form(
    form: ToolFormat | None,
    tools: Tools,
    answer: StructuredOutputsParams | None,
    block: ThinkBlock | None,
) -> StructuredOutputsParams:
    """Return the form of a reply that calls tools. Unless that is forced, it may answer instead."""
    try:
        if form is None:
            return StructuredOutputsParams(json=_plain_json(tools), think_block=block)
        grammar = _CallGrammar(form, tools).write(answer, block)
    except RecursionError:
        raise InvalidArgumentError("A tool's schema is nested too deeply.") from None
    except TypeError as error:
        raise InvalidArgumentError(f"A tool's schema can't be written as JSON: {error}.") from None
    return StructuredOutputsParams(grammar=grammar, tags=tool_formats.TAGS)


def _parameters(tools: Tools) -> dict[str, Schema]:
    """A tool that isn't strict takes any arguments, so its schema can't fail a request."""
    return {k: v if k in tools.strict else _ANY_ARGUMENTS for k, v in tools.schemas.items()}


def _call_schemas(tools: Tools, key: str, definitions: Definitions) -> list[Schema]:
    """Return each tool's call as a JSON schema, with its arguments under `key`."""
    flattener = Flattener()
    return [
        {
            "type": "object",
            "properties": {
                "name": {"const": name},
                key: flattener.closed(schema, schema, definitions),
            },
            "required": ["name", key],
            "additionalProperties": False,
        }
        for name, schema in _parameters(tools).items()
    ]


def _plain_json(tools: Tools) -> Schema:
    """With no tool parser, force a named function's arguments, or a list of calls."""
    definitions: Definitions = {}
    calls = _call_schemas(tools, "arguments", definitions)
    if tools.mode == "named":
        return {"allOf": [calls[0]["properties"]["arguments"]], "$defs": definitions}
    schema = {"type": "array", "items": {"anyOf": calls}, "minItems": 1, "$defs": definitions}
    return schema if tools.parallel else {**schema, "maxItems": 1}


class _CallGrammar:
    """Builds one request's Lark grammar.

    Each format defines the rules `body`, which follows its tag, and `untagged`, which is text and
    then a call without the tag. A lazy rule ends free text as soon as it matches.
    """

    def __init__(self, form: ToolFormat, tools: Tools) -> None:
        self._form, self._tools, self._rules = form, tools, LarkRules()

    def write(self, answer: StructuredOutputsParams | None, block: ThinkBlock | None) -> str:
        rules, form = self._rules, self._form
        if form is tool_formats.XML:
            self._define_xml_calls()
        else:
            self._define_json_calls()
        rules.define("opening", self._text_until(form.tag))
        if answer or self._tools.forced:
            self._define_calls_or(answer)
        else:
            self._define_text_and_calls()
        if block:
            self._define_thought(has_text=not (answer or self._tools.forced))
        opens = f"({tag(THINK_START)} | {rules.lazy(literal(THINK_START))})"
        starts = {
            None: "answer",
            "open": f"{opens}? thought",
            "optional": f"{opens} thought | answer",
        }
        rules.define("start", starts[block])
        return rules.text() + _TERMINALS

    def _text_until(self, text: str) -> str:
        """A parser can't tell a special token from its letters, so both count."""
        return f"(TEXT? {tag(text)} | {self._rules.lazy(f'ANY {literal(text)}')})"

    def _define_thought(self, has_text: bool) -> None:
        """A call ends the thought too, since models forget to close it."""
        closed = f"{self._text_until(THINK_END)} {'' if has_text else 'BREAK?'} answer"
        if after_tag := self._form.after_tag:
            call = f"opening ({literal(after_tag)} body after_call | MENTION thought)"
        else:
            call = "opening SPACE? body after_call"
        self._rules.define("thought", f"{closed} | {call}")

    def _define_text_and_calls(self) -> None:
        rules, call = self._rules, "(opening SPACE? body | untagged)"
        # A call that has dropped its opening tag may still have the closing one.
        closing = f"TEXT? {tag('</tool_call>')}"
        if self._tools.parallel:
            rules.define("answer", f"({call} | {closing})* TEXT?")
            rules.define("after_call", "answer")
        else:
            rules.define("answer", f"{call} after_call | TEXT?")
            rules.define("after_call", "BREAK?")

    def _define_calls_or(self, answer: StructuredOutputsParams | None) -> None:
        rules, is_llama = self._rules, self._form is tool_formats.LLAMA
        tagged = f"{tag(self._form.tag)} SPACE? body after_call"
        another = '"; " body after_call' if is_llama else f"BREAK? {tagged}"
        rules.define("after_call", f"BREAK? | {another}" if self._tools.parallel else "BREAK?")
        if answer and is_llama and (answer.json or answer.json_object):
            # Both begin with a brace, and llguidance's lexer can follow both only in one schema.
            definitions: Definitions = {}
            options = _call_schemas(self._tools, "parameters", definitions)
            options.append({**schema_of(answer), "$id": "answer"})  # where its references start
            schema = {"anyOf": options, "$defs": definitions}
            others = [embedded_schema(schema, compact=answer.disable_any_whitespace)]
        else:
            others = [embedded(answer)] if answer else []
            others += ["body after_call"] if is_llama else []
        rules.define("answer", either([tagged, *map(rules.add, others)]))

    def _define_xml_calls(self) -> None:
        rules = self._rules
        functions = [
            parameters_rule(rules, name, schema)
            for name, schema in _parameters(self._tools).items()
        ]
        rules.define("function", either(functions))
        rules.define("body", f'"<function=" function "\\n" {tag("</tool_call>")}')
        rules.define("untagged", rules.lazy('ANY "<function="') + " function")

    def _define_json_calls(self) -> None:
        rules, form = self._rules, self._form
        key = "parameters" if form is tool_formats.LLAMA else "arguments"
        calls, untagged, named = [], [], []
        for name, schema in _parameters(self._tools).items():
            arguments, quoted = rules.json(schema, schema), literal(name)
            calls.append(f'NAME {literal(quoted)} /, ?"{key}": ?/ {arguments} "}}"')
            opening = rules.lazy(f"ANY LOOSE_NAME {literal(quoted)} LOOSE_KEY")
            untagged.append(f'{opening} SPACE? {arguments} SPACE? "}}"')
            if tool_formats.MISTRAL_NAME.fullmatch(name):
                named.append(f"{quoted} call_id? {tag('[ARGS]')} {arguments}")
        rules.define("call", either(calls))
        rules.define("untagged", either(untagged))
        if form is tool_formats.MISTRAL:  # older models write a list, and newer ones a name
            listed = '"[" call (/, ?/ call)* "]"' if self._tools.parallel else '"[" call "]"'
            rules.define("call_id", f"{tag('[CALL_ID]')} /[a-zA-Z0-9]{{9}}/")
            rules.define("body", either([listed, *named]))
        elif form is tool_formats.HERMES:
            rules.define("body", f'call "\\n"? {tag("</tool_call>")}')
        else:
            rules.define("body", "call")
