"""Writes a tool's JSON schema as a grammar for an XML call, whose strings have no quotes."""

import json
from functools import partial

from stateline.errors import InvalidArgumentError
from stateline.grammar.flatten_schema import Schema, types_of
from stateline.grammar.lark import LarkRules, either, literal, regex
from stateline.grammar.rewrite_schema import as_whole_match
from stateline.parsers.signatures import Signature, rule_for_signatures
from stateline.parsers.xml_calls import NAME

_END = literal("\n</parameter>")
_UP_TO_END = r"/(?s:(.*\n)?)<\/parameter>/"
_KEY = r"/[^<>\s]([^<>\n]{0,200}[^<>\s])?/"
_WORDS: dict[str, list[object]] = {"boolean": [True, False], "null": [None]}

_DATE = (
    r"\d{4}-((0[1-9]|1[0-2])-(0[1-9]|1\d|2[0-8])|(0[13-9]|1[0-2])-(29|30)|(0[13578]|1[02])-31)"
    r"|(\d\d(0[48]|[2468][048]|[13579][26])|([02468][048]|[13579][26])00)-02-29"
)
_TIME = r"([01]\d|2[0-3]):[0-5]\d:[0-5]\d(\.\d+)?(Z|[+-]([01]\d|2[0-3]):[0-5]\d)"
_DURATION_DATE = r"(\d+Y(\d+M)?(\d+D)?|\d+M(\d+D)?|\d+D)"
_DURATION_TIME = r"T(\d+H(\d+M)?(\d+S)?|\d+M(\d+S)?|\d+S)"
_HOSTNAME = r"[a-zA-Z0-9]+([-.][a-zA-Z0-9]+|--+[a-zA-Z0-9]+)*"
_OCTET = r"(25[0-5]|2[0-4]\d|1\d\d|[1-9]?\d)"
_FORMATS = {
    "date": _DATE,
    "time": _TIME,
    "date-time": f"({_DATE})T{_TIME}",
    "duration": rf"P(\d+W|{_DURATION_TIME}|{_DURATION_DATE}({_DURATION_TIME})?)",
    "email": rf"[\w%+'-]+(\.[\w%+'-]+)*@{_HOSTNAME}",
    "hostname": _HOSTNAME,
    "ipv4": rf"({_OCTET}\.){{3}}{_OCTET}",
    "uri": r"[a-zA-Z][a-zA-Z0-9+.-]*:[!#-;=?-\[\]_a-z~]*",
    "uuid": r"[0-9a-fA-F]{8}(-[0-9a-fA-F]{4}){3}-[0-9a-fA-F]{12}",
}


def parameters_rule(rules: LarkRules, name: str, schema: Schema) -> str:
    """Return the rule for all of a call from its name to </function>."""
    variants = rule_for_signatures(rules, name, schema, partial(_variant, rules, schema))
    return f"{_rest_of_tag(name)} {variants}"


def _variant(rules: LarkRules, root: Schema, signature: Signature) -> str | None:
    """Return the parameters in the schema's order, or None if no arguments fit."""
    declared, required, others = signature
    parts = []
    for key, schema in declared.items():
        if value := _value(rules, schema, root):
            parameter = f'"<parameter=" {_rest_of_tag(key)} {value} "\\n"'
            parts.append(parameter if key in required else f"({parameter})?")
        elif key in required:
            return None
    keys = f"{_KEY} & ~{either(map(literal, declared))}" if declared else _KEY
    more = []
    for pattern, schema in others:
        if value := _value(rules, schema, root):
            key = rules.lazy(f'({keys} & {regex(as_whole_match(pattern))}) ">\\n"')
            more.append(f'"<parameter=" {key} {value} "\\n"')
    return " ".join([*parts, f"{either(more)}*" if more else "", '"</function>"'])


def _rest_of_tag(name: str) -> str:
    if not (name and NAME.fullmatch(name) and name == name.strip()):
        raise InvalidArgumentError(
            f"The name {name[:200]!r} can't be written in this model's tool calls. "
            "Use one with no <, >, line break or outer space."
        )
    return literal(f"{name}>\n")


def _value(rules: LarkRules, schema: object, root: Schema) -> str | None:
    """Return the rule for a value and its closing tag, or None if no value fits."""
    words: list[object] = []
    texts, in_json = [], []
    for plain in rules.flattener.alternatives(schema, root):
        if "enum" in plain:
            words += plain["enum"]
            continue
        types = types_of(plain)
        words += [word for kind in sorted(types) for word in _WORDS.get(kind, ())]
        if "string" in types:
            texts.append(_string_conditions(plain))
        if others := sorted(types - {"string", *_WORDS}):
            in_json.append({**plain, "type": others})
    options = [rules.lazy(f"{either(_spellings(words))} {_END}")] if words else []
    if in_json:
        options.append(f"{rules.json({'anyOf': in_json}, root)} {_END}")
    # The parser would read such a string as an array or an object.
    is_ambiguous = any({"array", "object"} & set(each["type"]) for each in in_json)
    for conditions in texts:
        conditions += [r"~/\s*[\[{](?s:.*)/"] if is_ambiguous else []
        text = " & ".join(["ANY", *conditions, f"~({_UP_TO_END} ANY)"])
        options.append(rules.lazy(f"({text}) {_END}" if conditions else _UP_TO_END))
    return rules.add(either(options)) if options else None


def _spellings(values: list[object]) -> list[str]:
    """Return each value as a literal. Some chat templates print Python's True, False and None."""
    texts = [x if isinstance(x, str) else json.dumps(x, ensure_ascii=False) for x in values]
    texts += [str(value) for value in values if isinstance(value, bool | None)]
    return list(map(literal, texts))


def _string_conditions(plain: Schema) -> list[str]:
    """Return the regexes that a string must match, for its pattern, format and length."""
    patterns = [as_whole_match(plain["pattern"])] if "pattern" in plain else []
    if plain.get("format") in _FORMATS:
        patterns.append(_FORMATS[plain["format"]])
    if plain.get("minLength") or "maxLength" in plain:
        longest = f"{plain['maxLength']:.0f}" if "maxLength" in plain else ""
        patterns.append(f"(?s:.{{{plain.get('minLength', 0):.0f},{longest}}})")
    return list(map(regex, patterns))
