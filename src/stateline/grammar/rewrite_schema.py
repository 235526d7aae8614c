"""Rewrites the keywords and patterns of a JSON schema that llguidance would refuse."""

import re
from typing import Any

from stateline.grammar.flatten_schema import Flattener, Schema

_LARGEST_BOUND = 2**63 - 1024  # llguidance takes a bound through a float64 to an int64
_NO_BOUND = 1e308  # a float64's own limit says nothing
_BOUNDS = {"minimum": -1, "exclusiveMinimum": -1, "maximum": 1, "exclusiveMaximum": 1}
_SUBSCHEMAS = ("items", "prefixItems", "additionalItems", "additionalProperties")
_COMBINATIONS = ("allOf", "anyOf", "oneOf")
_NAMED_SUBSCHEMAS = ("properties", "patternProperties", "$defs", "definitions")
# Given room for any amount of space, a model that wants to say something else fills it for ever.
_SPACED = {"whitespace_pattern": r"[ \t\r\n]{1,40}"}
_COMPACT = {"whitespace_flexible": False}
_PIECE = re.compile(r"\\.|\[(?:\\.|[^\]\\])*+\]?|\(\?<?[=!]|.", re.DOTALL)  # of a regex
_LOOK_AROUND = ("(?=", "(?!", "(?<=", "(?<!")


def rewrite_schema(schema: Schema, *, compact: bool = False) -> Schema:
    """Return the schema as llguidance takes it. Keywords that it can't enforce are ignored."""
    options = {"lenient": True, **(_COMPACT if compact else _SPACED)}
    return {**_rewritten(schema, schema, Flattener()), "x-guidance": options}


def _rewritten(node: Any, root: Schema, flattener: Flattener) -> Any:
    if isinstance(node, list):
        return [_rewritten(each, root, flattener) for each in node]
    if not isinstance(node, dict):
        return node
    if node.get("not") in ({}, True):  # nothing fits, which is how Zod writes "undefined"
        return {"allOf": [False]}
    schema, root = dict(node), node if "$id" in node else root
    for key in schema.keys() & {*_SUBSCHEMAS, *_COMBINATIONS}:
        schema[key] = _rewritten(schema[key], root, flattener)
    for key in _NAMED_SUBSCHEMAS:
        if isinstance(parts := schema.get(key), dict):
            schema[key] = {name: _rewritten(part, root, flattener) for name, part in parts.items()}
    if isinstance(schema.get("pattern"), str):
        schema["pattern"] = without_look_around(schema["pattern"])
    for key, sign in _BOUNDS.items():
        if isinstance(bound := schema.get(key), int | float) and sign * bound > _LARGEST_BOUND:
            schema[key] = sign * _LARGEST_BOUND
            if sign * bound >= _NO_BOUND:
                del schema[key]
    if "propertyNames" in schema:
        schema |= listed_properties(schema, flattener.alternatives(schema["propertyNames"], root))
    return schema


def listed_properties(schema: Schema, names: list[Schema]) -> Schema:
    """Express `propertyNames` as `properties`, if its alternatives, `names`, are all enums."""
    declared = schema.get("properties", {})
    if not (isinstance(declared, dict) and all("enum" in each for each in names)):
        return {}
    others = schema.get("additionalProperties", True)
    keys = (key for each in names for key in each["enum"] if isinstance(key, str))
    return {
        "properties": {key: declared.get(key, others) for key in keys},
        "additionalProperties": False,
    }


def without_look_around(pattern: str) -> str:
    """Leave out look-around and word boundaries. What matched before still matches."""
    kept, depth = [], 0
    for piece in _PIECE.findall(pattern):
        if depth or piece in _LOOK_AROUND:
            depth += _nesting(piece)
        elif piece not in (r"\b", r"\B"):
            kept.append(piece)
    return "".join(kept)


def as_whole_match(pattern: str) -> str:
    """Return a regex for the whole string. A pattern may match anywhere, unless it is anchored."""
    branches: list[list[str]] = [[]]
    depth = 0
    for piece in _PIECE.findall(without_look_around(pattern)):
        depth += _nesting(piece)
        if piece == "|" and not depth:
            branches.append([])
        else:
            branches[-1].append(piece)
    return "|".join(
        ("" if "^" in branch else "(?s:.*)")
        + "".join(piece for piece in branch if piece not in ("^", "$"))
        + ("" if "$" in branch else "(?s:.*)")
        for branch in branches
    )


def _nesting(piece: str) -> int:
    return piece.startswith("(") - (piece == ")")
