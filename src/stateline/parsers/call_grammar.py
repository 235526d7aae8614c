"""Writes the grammar that forces a reply's tool calls to fit their schemas and their format.

It must cover every opening that the parser reads as a call while `Tools.constrained` is set.
"""

from stateline.config.structured_outputs import (
    THINK_END,
    THINK_START,
    StructuredOutputsParams,
    ThinkBlock,
)
from stateline.errors import InvalidArgumentError
from stateline.grammar.flatten_schema import Definitions, Flattener, Schema
from stateline.grammar.lark import LarkRules, either, embedded, embedded_schema, literal, schema_of
from stateline.parsers import kimi_calls, python_calls, tool_formats
from stateline.parsers.python_grammar import arguments_rule, opening_of_call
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


def tool_call_grammar(
    tool_format: ToolFormat | None,
    tools: Tools,
    answer: StructuredOutputsParams | None,
    think_block: ThinkBlock | None,
) -> StructuredOutputsParams:
    """Return the structured output for a reply that calls tools, or gives `answer` if it may."""
    try:
        if tool_format is None:
            return StructuredOutputsParams(json=_plain_json(tools), think_block=think_block)
        grammar = _CallGrammar(tool_format, tools).write(answer, think_block)
    except RecursionError:
        raise InvalidArgumentError("A tool's schema is nested too deeply.") from None
    except TypeError as error:
        raise InvalidArgumentError(f"A tool's schema can't be written as JSON: {error}.") from None
    return StructuredOutputsParams(grammar=grammar, tags=tool_formats.TAGS)


def _tag(text: str) -> str:
    """Return the name of the rule for a tag: its special token if it has one, or else its text."""
    return f"tag_{tool_formats.TAGS.index(text)}"


def _parameters(tools: Tools) -> dict[str, Schema]:
    """Return each tool's schema to enforce. One that isn't strict takes any arguments."""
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

    def __init__(self, tool_format: ToolFormat, tools: Tools) -> None:
        self._format, self._tools, self._rules = tool_format, tools, LarkRules()

    def write(self, answer: StructuredOutputsParams | None, think_block: ThinkBlock | None) -> str:
        rules, tool_format = self._rules, self._format
        if tool_format is tool_formats.XML:
            self._define_xml_calls()
        elif tool_format is tool_formats.KIMI:
            self._define_kimi_calls()
        elif tool_format is tool_formats.LFM2:
            self._define_python_calls()
        else:
            self._define_json_calls()
        rules.define("opening", self._text_until(tool_format.tag))
        if answer or self._tools.forced:
            self._define_calls_or(answer)
        else:
            self._define_text_and_calls()
        if think_block:
            self._define_thought(has_text=not (answer or self._tools.forced))
        opens = f"({_tag(THINK_START)} | {rules.lazy(literal(THINK_START))})"
        starts = {
            None: "answer",
            "open": f"{opens}? thought",
            "optional": f"{opens} thought | answer",
        }
        rules.define("start", starts[think_block])
        return rules.text() + _TERMINALS

    def _text_until(self, text: str) -> str:
        """Match any text up to a tag, as a special token or spelt out: a parser sees both alike."""
        return f"(TEXT? {_tag(text)} | {self._rules.lazy(f'ANY {literal(text)}')})"

    def _define_thought(self, has_text: bool) -> None:
        """Define the think block. A call ends it too, since models forget to close it."""
        closed = f"{self._text_until(THINK_END)} {'' if has_text else 'BREAK?'} answer"
        if after_tag := self._format.after_tag:
            call = f"opening ({literal(after_tag)} body after_call | MENTION thought)"
        else:
            call = "opening SPACE? body after_call"
        self._rules.define("thought", f"{closed} | {call}")

    def _define_text_and_calls(self) -> None:
        """Define an answer in which free text and calls may alternate."""
        rules, call = self._rules, "(opening SPACE? body | untagged)"
        # A call that has dropped its opening tag may still have the closing one.
        closing = f"TEXT? {_tag(self._format.closing_tag)}"
        if self._tools.parallel:
            rules.define("answer", f"({call} | {closing})* TEXT?")
            rules.define("after_call", "answer")
        else:
            rules.define("answer", f"{call} after_call | TEXT?")
            rules.define("after_call", "BREAK?")

    def _define_calls_or(self, answer: StructuredOutputsParams | None) -> None:
        """Define an answer that is only calls, or else the structured `answer` if there is one."""
        rules, is_llama = self._rules, self._format is tool_formats.LLAMA
        tagged = f"{_tag(self._format.tag)} SPACE? body after_call"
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
        rules.define("body", f'"<function=" function "\\n" {_tag("</tool_call>")}')
        rules.define("untagged", rules.lazy('ANY "<function="') + " function")

    def _define_kimi_calls(self) -> None:
        rules, functions = self._rules, []
        for name, schema in _parameters(self._tools).items():
            if not kimi_calls.ID.fullmatch(name):
                raise InvalidArgumentError(
                    f"The name {name[:200]!r} can't be written in this model's tool calls. "
                    "Use one with no <, { or space."
                )
            call_id = f"{literal(f'functions.{name}:')} /[0-9]{{1,6}}/"
            functions.append(f"{call_id} {_tag(kimi_calls.ARGUMENTS)} {rules.json(schema, schema)}")
        start, end = _tag(kimi_calls.CALL_START), _tag(kimi_calls.SECTION_END)
        rules.define("function", f"({either(functions)}) {_tag(kimi_calls.CALL_END)}")
        more = f"({start} function)*" if self._tools.parallel else ""
        rules.define("calls", f"function {more} {end}")
        rules.define("body", f"{start} calls")
        rules.define("untagged", f"{self._text_until(kimi_calls.CALL_START)} calls")

    def _define_python_calls(self) -> None:
        rules, calls, untagged = self._rules, [], []
        for name, schema in _parameters(self._tools).items():
            opening, arguments = opening_of_call(name), arguments_rule(rules, name, schema)
            calls.append(f"{opening} {arguments}")
            untagged.append(rules.lazy(f'ANY "[" GAP {opening}') + f" {arguments}")
        rules.define("call", either(calls))
        rules.define("more_calls", '(/, ?/ call)* "]"' if self._tools.parallel else '"]"')
        rules.define("body", f'"[" call more_calls {_tag(python_calls.END)}')
        rules.define("untagged", f"{either(untagged)} more_calls")

    def _define_json_calls(self) -> None:
        rules, tool_format = self._rules, self._format
        key = "parameters" if tool_format is tool_formats.LLAMA else "arguments"
        calls, untagged, named = [], [], []
        for name, schema in _parameters(self._tools).items():
            arguments, quoted = rules.json(schema, schema), literal(name)
            calls.append(f'NAME {literal(quoted)} /, ?"{key}": ?/ {arguments} "}}"')
            opening = rules.lazy(f"ANY LOOSE_NAME {literal(quoted)} LOOSE_KEY")
            untagged.append(f'{opening} SPACE? {arguments} SPACE? "}}"')
            if tool_formats.MISTRAL_NAME.fullmatch(name):
                named.append(f"{quoted} call_id? {_tag('[ARGS]')} {arguments}")
        rules.define("call", either(calls))
        rules.define("untagged", either(untagged))
        listed = '"[" call (/, ?/ call)* "]"' if self._tools.parallel else '"[" call "]"'
        if tool_format is tool_formats.NEMOTRON:
            rules.define("body", f"{listed} {_tag(tool_format.closing_tag)}")
        elif (
            tool_format is tool_formats.MISTRAL
        ):  # older models write a list, and newer ones a name
            rules.define("call_id", f"{_tag('[CALL_ID]')} /[a-zA-Z0-9]{{9}}/")
            rules.define("body", either([listed, *named]))
        elif tool_format is tool_formats.HERMES:
            rules.define("body", f'call "\\n"? {_tag("</tool_call>")}')
        else:
            rules.define("body", "call")
