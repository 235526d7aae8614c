"""Writes a tool's JSON schema as a grammar for a Python call.

A value is JSON, or else one of the plain Python spellings that these models prefer.
"""

from functools import partial

from stateline.errors import InvalidArgumentError
from stateline.grammar.flatten_schema import Schema, types_of
from stateline.grammar.lark import LarkRules, either, literal, regex
from stateline.grammar.rewrite_schema import as_whole_match
from stateline.parsers.python_calls import IDENTIFIER
from stateline.parsers.signatures import Signature, rule_for_signatures

_KEY = "/[A-Za-z_][A-Za-z0-9_-]{0,200}/"
_COMMA = "/, ?/"
_SINGLE_QUOTED = r"""/'([^'\\\x00-\x1f]|\\['"\\nrt])*'/"""
_CONSTANTS: dict[str, list[object]] = {"boolean": [True, False], "null": [None]}
_STRING_LIMITS = {"pattern", "format", "minLength", "maxLength"}


def opening_of_call(name: str) -> str:
    return literal(f"{_checked(name)}(")


def arguments_rule(rules: LarkRules, name: str, schema: Schema) -> str:
    """Return the rule for all of a call after its opening."""
    return rule_for_signatures(rules, name, schema, partial(_variant, rules, schema))


def _variant(rules: LarkRules, root: Schema, signature: Signature) -> str | None:
    """Return the arguments in the schema's order, or None if none fit.

    It goes backwards, with two rules for what remains: one from the start, and one after an
    argument, which needs a comma.
    """
    declared, required, others = signature
    keys = f"{_KEY} & ~{either(map(literal, declared))}" if declared else _KEY
    more = [
        rules.lazy(f'({keys} & {regex(as_whole_match(pattern))}) "="') + f" {value}"
        for pattern, schema in others
        if (value := _value(rules, schema, root))
    ]
    first = later = '")"'
    if more:
        later = rules.add(f'({_COMMA} {either(more)})* ")"')
        first = rules.add(f'{either(more)} {later} | ")"')
    for key, schema in reversed(list(declared.items())):
        if value := _value(rules, schema, root):
            given = f"{literal(f'{_checked(key)}=')} {value} {later}"
            first = rules.add(given if key in required else f"{given} | {first}")
            later = rules.add(f"{_COMMA} {given}" + ("" if key in required else f" | {later}"))
        elif key in required:
            return None
    return first


def _value(rules: LarkRules, schema: object, root: Schema) -> str | None:
    """Return the rule for a value, or None if no value fits."""
    if not (plains := rules.flattener.alternatives(schema, root)):
        return None
    options = [rules.json({"allOf": [schema]}, root)]
    for plain in plains:
        constants = [each for kind in sorted(types_of(plain)) for each in _CONSTANTS.get(kind, ())]
        listed = plain.get("enum", constants)
        options += [literal(repr(each)) for each in listed if isinstance(each, bool | str | None)]
        if "string" in types_of(plain) and not ({"enum", *_STRING_LIMITS} & plain.keys()):
            options.append(_SINGLE_QUOTED)
    return rules.add(either(options))


def _checked(name: str) -> str:
    if not (name and IDENTIFIER.fullmatch(name)):
        raise InvalidArgumentError(
            f"The name {name[:200]!r} can't be written in this model's tool calls. "
            "Use one with no space, quote, bracket, comma, = or <."
        )
    return name
