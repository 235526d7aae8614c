"""Reads a tool's JSON schema as parameters, for the formats that write each argument by itself."""

from collections.abc import Callable, Collection, Mapping
from typing import NamedTuple

from stateline.errors import InvalidArgumentError
from stateline.grammar.flatten_schema import Schema
from stateline.grammar.lark import LarkRules, either
from stateline.grammar.rewrite_schema import listed_properties


class Signature(NamedTuple):
    """The parameters of one variant of a tool's schema, each with its own schema."""

    declared: Mapping[str, object]  # by key, in the schema's order
    required: Collection[str]
    others: list[tuple[str, object]]  # by a pattern that their keys match


def rule_for_signatures(
    rules: LarkRules, name: str, schema: Schema, write: Callable[[Signature], str | None]
) -> str:
    """Join what `write` gives for each variant of a tool's schema, which is None if none fits."""
    plains = rules.flattener.alternatives(schema, schema)
    variants = [write(_signature(rules, plain, schema)) for plain in plains]
    if not (possible := [each for each in variants if each is not None]):
        raise InvalidArgumentError(f"No arguments fit the schema of the tool {name[:200]!r}.")
    return either(map(rules.add, possible))


def _signature(rules: LarkRules, plain: Schema, root: Schema) -> Signature:
    if "propertyNames" in plain:
        names = rules.flattener.alternatives(plain["propertyNames"], root)
        plain = {**plain, **listed_properties(plain, names)}
    declared, required = dict(plain.get("properties", {})), dict.fromkeys(plain.get("required", ()))
    patterns = plain.get("patternProperties", {})
    others = plain.get("additionalProperties", not (declared or patterns))
    declared |= {
        key: plain.get("additionalProperties", True) for key in required if key not in declared
    }
    return Signature(declared, required, [*patterns.items(), ("", others)])
