"""Writes schemas, regexes, choices and GBNF in llguidance's dialect of Lark."""

import json
import re
from collections.abc import Callable, Iterable

from stateline.config.structured_outputs import (
    MAX_CHARACTERS,
    THINK_END,
    THINK_START,
    StructuredOutputsParams,
)
from stateline.errors import InvalidArgumentError
from stateline.grammar.flatten_schema import Definitions, Flattener, Schema
from stateline.grammar.rewrite_schema import rewrite_schema

MAX_GBNF_RULES = 1000  # their conversion takes quadratic time

_GBNF_ROOT = re.compile(r"^[ \t]*root[ \t]*::=", re.MULTILINE)


def as_lark(grammar: str) -> str:
    """Convert a GBNF grammar to Lark. That is slow, so the frontend does it, off the step loop."""
    if not _GBNF_ROOT.search(grammar):
        return grammar
    from llguidance.gbnf_to_lark import gbnf_to_lark

    if (rules := grammar.count("::=")) > MAX_GBNF_RULES:
        raise InvalidArgumentError(
            f"The GBNF grammar has {rules:,} rules, and the limit is {MAX_GBNF_RULES:,}. "
            "Write it in Lark."
        )
    try:
        return gbnf_to_lark(grammar)
    except Exception as error:  # the converter raises bare Exceptions
        raise InvalidArgumentError(f"The GBNF grammar can't be read: {error}.") from None


def grammar_definition(
    params: StructuredOutputsParams, special_id: Callable[[str], int | None]
) -> str:
    """Return the JSON that llguidance compiles for a request.

    `special_id` gives a tag's id if the tag is a special token, which no text can match.
    """
    if params.json or params.json_object:
        schema = rewrite_schema(schema_of(params), compact=params.disable_any_whitespace)
        answer: dict[str, object] = {"json_schema": schema}
    else:
        rules = [_lark(params)]
        for index, tag in enumerate(params.tags):
            token_id = special_id(tag)
            rules.append(f"tag_{index}: {literal(tag) if token_id is None else f'<[{token_id}]>'}")
        answer = {"lark_grammar": "\n".join(rules)}
    grammars = [{"name": "answer", **answer}]
    if params.think_block:
        special = {tag for tag in (THINK_START, THINK_END) if special_id(tag) is not None}
        grammars.insert(0, {"lark_grammar": _after_thinking(params.think_block == "open", special)})
    return json.dumps({"grammars": grammars})


def literal(text: str) -> str:
    """Quote text for a Lark grammar."""
    quoted = json.dumps(text, ensure_ascii=False)
    return quoted.replace("\x7f", r"\u007f")  # JSON leaves it, and Lark refuses


def regex(pattern: str) -> str:
    """Quote a regex for a Lark grammar. Its \\d and \\w become ASCII."""
    from llguidance import regex_to_lark

    return f"/{regex_to_lark(pattern, 'dw')}/"


def either(options: Iterable[str]) -> str:
    return f"({' | '.join(dict.fromkeys(options))})"


def embedded(params: StructuredOutputsParams) -> str:
    """Write a structured output as the body of a rule in a larger Lark grammar."""
    if params.json or params.json_object:
        return embedded_schema(schema_of(params), compact=params.disable_any_whitespace)
    return f"%lark {{\n{as_lark(_lark(params))}\n}}"


def embedded_schema(schema: Schema, *, compact: bool = False) -> str:
    """Write a JSON schema as the body of a rule in a Lark grammar."""
    rewritten = rewrite_schema(schema, compact=compact)
    return "%json " + json.dumps(rewritten, ensure_ascii=False, separators=(",", ":"))


def schema_of(params: StructuredOutputsParams) -> Schema:
    return json.loads(params.json) if params.json else {"type": "object"}


class LarkRules:
    """Collects the rules of a grammar for tools, up to a size. Equal rules are written once."""

    def __init__(self) -> None:
        self.flattener = Flattener()
        self._lines: list[str] = []
        self._names: dict[tuple[str, str], str] = {}
        self._length = 0

    def define(self, name: str, body: str) -> None:
        self._lines.append(f"{name}: {body}")
        self._length += len(self._lines[-1])
        if self._length > MAX_CHARACTERS:
            raise InvalidArgumentError(
                f"The grammar for these tools has more than {MAX_CHARACTERS:,} characters. "
                "Offer fewer tools, or simplify their schemas."
            )

    def add(self, body: str, options: str = "") -> str:
        """Return the name of a rule with this body."""
        if (body, options) not in self._names:
            name = self._names[body, options] = f"r{len(self._names)}"
            self.define(name + options, body)
        return self._names[body, options]

    def lazy(self, terminals: str) -> str:
        """Return the name of a rule that ends as soon as it matches."""
        return self.add(terminals, "[lazy]")

    def json(self, schema: Schema, root: Schema) -> str:
        """Return the name of a rule for JSON that fits a part of `root`, with no invented keys."""
        definitions: Definitions = {}
        closed = self.flattener.closed(schema, root, definitions)
        return self.add(embedded_schema({"allOf": [closed], "$defs": definitions}))

    def text(self) -> str:
        return "\n".join(self._lines)


def _lark(params: StructuredOutputsParams) -> str:
    if params.regex:
        return f"start: {regex(params.regex)}"
    if params.choice:
        return f"start: CHOICE\nCHOICE: {' | '.join(map(literal, params.choice))}"
    assert params.grammar
    return params.grammar


def _after_thinking(is_open: bool, special_tags: set[str]) -> str:
    """Return the grammar of a free think block, followed by the constrained answer."""
    start = THINK_START if THINK_START in special_tags else f'"{THINK_START}"'
    spelt_end = f'ANY "{THINK_END}"'
    if THINK_END in special_tags:
        # A parser would take the tag's letters for the tag, so they are ruled out.
        thought = f"thought: TEXT {THINK_END}\nTEXT: ANY & ~({spelt_end} ANY)"
    else:
        thought = f"thought[lazy]: {spelt_end}"
    block = "thought BREAK?" if is_open else f"({start} thought BREAK?)?"
    return "\n".join([f"start: {block} @answer", thought, "ANY: /(?s:.*)/", r"BREAK: /\n\n?/"])
