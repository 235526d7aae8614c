"""Flattens a JSON schema's $ref, allOf, anyOf and oneOf into a list of plain schemas."""

import json
from collections.abc import Callable, Iterator, Mapping
from typing import Any
from urllib.parse import unquote

from stateline.config import checks
from stateline.errors import InvalidArgumentError

Schema = Mapping[str, Any]
Definitions = dict[str, Schema | bool]

MAX_STEPS = 200_000  # composition can be exponential
MAX_DEPTH = 64  # of references and combinations within each other

_COMPOSING = ("$ref", "allOf", "anyOf", "oneOf", "then", "else")
_LOWER_BOUNDS = ("minimum", "exclusiveMinimum", "minLength", "minItems", "minProperties")
_UPPER_BOUNDS = ("maximum", "exclusiveMaximum", "maxLength", "maxItems", "maxProperties")
# The keywords that a plain schema keeps, with the types of their values.
_KEYWORDS: dict[str, Any] = {
    **dict.fromkeys((*_LOWER_BOUNDS, *_UPPER_BOUNDS, "multipleOf"), int | float),
    **dict.fromkeys(("enum", "required", "prefixItems"), list | tuple),
    **dict.fromkeys(("properties", "patternProperties", "propertyNames"), Mapping),
    **dict.fromkeys(("items", "additionalProperties"), Mapping | bool),
    **dict.fromkeys(("pattern", "format"), str),
}
# Tools that were written for no validator use Python's names.
_TYPE_ALIASES = {
    "str": "string",
    "int": "integer",
    "float": "number",
    "bool": "boolean",
    "list": "array",
    "tuple": "array",
    "dict": "object",
}
_JSON_TYPES = {
    type(None): "null",
    bool: "boolean",
    int: "integer",
    float: "number",
    list: "array",
    dict: "object",
}


class Flattener:
    """Resolves references and combinations in schemas, within one limit on the total work.

    A "plain" schema has none at its top level. `root` is the whole schema, where a $ref starts.
    """

    def __init__(self, steps: int = MAX_STEPS) -> None:
        self._steps_left = steps

    def alternatives(
        self, schema: object, root: Schema, within: tuple[int, ...] = ()
    ) -> list[Schema]:
        """Return plain schemas, of which a value must fit one. Their subschemas stay composed."""
        self._spend(len(schema) + 1 if isinstance(schema, Mapping) else 1)
        if not isinstance(schema, Mapping):
            return [] if schema is False else [{}]
        if id(schema) in within or schema.get("not") in ({}, True):
            return []
        if len(within) > MAX_DEPTH:
            raise InvalidArgumentError(
                f"A schema's references and combinations are more than {MAX_DEPTH} deep."
            )
        found, within = [_plain(schema)], (*within, id(schema))
        self._spend(_size(found[0]))
        for choices in self._choices(schema, root):
            others = [x for choice in choices for x in self.alternatives(choice, root, within)]
            merged = (self._both(first, second) for first in found for second in others)
            found = [each for each in merged if [] not in (each.get("type"), each.get("enum"))]
        return found

    def closed(self, schema: object, root: Schema, definitions: Definitions) -> Schema | bool:
        """Return the schema with no room for undeclared properties, at any depth.

        An object stays open if it asks to, or declares none. Composed parts go to `definitions`.
        """

        def close(part: object) -> Schema | bool:
            options = [_closed(each, refer) for each in self.alternatives(part, root)]
            return options[0] if len(options) == 1 else bool(options) and {"anyOf": options}

        def refer(part: object) -> Schema | bool:
            if not (isinstance(part, Mapping) and any(key in part for key in _COMPOSING)):
                return close(part)
            text = json.dumps({k: v for k, v in part.items() if k not in ("title", "description")})
            self._spend(len(text) // 16)
            if text not in names:  # by name, since it may contain itself
                names[text] = str(len(definitions))
                definitions[names[text]] = True
                pending.append((names[text], part))
            return {"$ref": f"#/$defs/{names[text]}"}

        names: dict[str, str] = {}
        pending: list[tuple[str, object]] = []
        result = close(schema)
        for name, part in pending:
            definitions[name] = close(part)
        return result

    def _choices(self, schema: Schema, root: Schema) -> Iterator[list[Any]]:
        """Yield lists of subschemas. A value must fit one from each list."""
        if isinstance(reference := schema.get("$ref"), str):
            yield [self._target(reference, root)]
        yield from ([part] for part in _listed(schema.get("allOf", [])))
        yield from (_listed(schema[key]) for key in ("anyOf", "oneOf") if key in schema)
        if "then" in schema or "else" in schema:
            yield [schema.get("then"), schema.get("else")]

    def _target(self, reference: str, root: Schema) -> object:
        anchor, *path = unquote(reference).split("/")
        node: object = root if anchor == "#" else self._anchored(anchor, root)
        for key in path:
            if isinstance(node, list):
                node = {str(index): item for index, item in enumerate(node)}
                self._spend(len(node))
            key = key.replace("~1", "/").replace("~0", "~")
            node = node.get(key) if isinstance(node, Mapping) else None
        if node is None:
            raise checks.invalid(
                "A $ref", 'a place in the same schema, such as "#/$defs/a"', reference
            )
        return node

    def _anchored(self, anchor: str, root: Schema) -> object:
        nodes: list[object] = [root]
        for node in nodes:
            self._spend(1)
            if isinstance(node, Mapping) and anchor == f"#{node.get('$anchor')}":
                return node
            if isinstance(node, Mapping | list):
                nodes += node.values() if isinstance(node, Mapping) else node
        return None

    def _both(self, first: Schema, second: Schema) -> Schema:
        """Return the intersection. Of two patterns or formats, only the first is kept."""
        self._spend(8 + _size(first) + _size(second))
        both = {**second, **first}
        for key in first.keys() & second.keys():
            ours, theirs = first[key], second[key]
            if key == "type":
                shared = _with_integer(ours) & _with_integer(theirs)
                both[key] = sorted(shared - {"integer"} if "number" in shared else shared)
            elif key == "enum":
                allowed = set(map(repr, theirs))
                both[key] = [value for value in ours if repr(value) in allowed]
            elif key == "required":
                both[key] = list(dict.fromkeys(ours + theirs))
            elif key in ("items", "additionalProperties"):
                both[key] = _all_of(ours, theirs)
            elif key in _LOWER_BOUNDS + _UPPER_BOUNDS:
                both[key] = (max if key in _LOWER_BOUNDS else min)(ours, theirs)
        if "properties" in both:
            both["properties"] = {
                key: _all_of(_declared(first, key), _declared(second, key))
                for key in {**first.get("properties", {}), **second.get("properties", {})}
            }
        return both

    def _spend(self, steps: int) -> None:
        self._steps_left -= steps
        if self._steps_left < 0:
            raise InvalidArgumentError(
                "The schemas have too many parts, or too many combinations of them. Simplify them."
            )


def type_of(value: object) -> str:
    return _JSON_TYPES.get(type(value), "string")


def types_of(plain: Schema) -> set[str]:
    """Return the JSON types that a plain schema names or implies. The default is a string."""
    if "enum" in plain:
        return set(map(type_of, plain["enum"]))
    if "type" in plain:
        return set(plain["type"])
    if "properties" in plain or "items" in plain:
        return {"object" if "properties" in plain else "array"}
    return {"string"}


def _plain(schema: Schema) -> Schema:
    """Keep the keywords that constrain a value, each in one spelling."""
    given = dict(schema)
    if "const" in given:
        given["enum"] = [given["const"]]
    if isinstance(given.get("items"), list):  # a tuple, as older drafts write it
        given["prefixItems"], given["items"] = given["items"], given.get("additionalItems")
    given.setdefault("additionalProperties", given.get("unevaluatedProperties"))
    plain = {k: v for k, v in given.items() if k in _KEYWORDS and isinstance(v, _KEYWORDS[k])}
    if "required" in plain:
        plain["required"] = list(map(str, plain["required"]))
    if "propertyNames" in plain:
        plain["propertyNames"] = {"allOf": [plain["propertyNames"], {"type": "string"}]}
    names = [str(name).lower() for name in _listed(given.get("type") or [])]
    if names and "any" not in names:
        names += ["null"] if given.get("nullable") is True else []  # OpenAPI's spelling
        plain["type"] = list(dict.fromkeys(_TYPE_ALIASES.get(name, name) for name in names))
    return plain


def _size(plain: Schema) -> int:
    """Estimate the steps that copying a plain schema costs, without its subschemas."""
    own = [plain.get(key) for key in ("type", "enum", "required", "pattern", "format")]
    return len(str([own, *plain.get("properties", ()), *plain.get("patternProperties", ())])) // 32


def _closed(plain: Schema, close: Callable[[object], Schema | bool]) -> Schema:
    """Forbid a plain schema's undeclared properties, and apply `close` to its subschemas."""
    result = dict(plain)
    if plain.get("properties") and "additionalProperties" not in plain:
        result["additionalProperties"] = False
        undeclared = [key for key in plain.get("required", ()) if key not in plain["properties"]]
        result["properties"] = {**plain["properties"], **dict.fromkeys(undeclared, True)}
    for key in sorted(result.keys() & {"properties", "patternProperties"}):
        result[key] = {name: close(part) for name, part in result[key].items()}
    for key in sorted(result.keys() & {"items", "additionalProperties", "propertyNames"}):
        result[key] = result[key] if isinstance(result[key], bool) else close(result[key])
    if "prefixItems" in result:
        result["prefixItems"] = list(map(close, result["prefixItems"]))
    return result


def _declared(plain: Schema, key: str) -> object:
    return plain.get("properties", {}).get(key, plain.get("additionalProperties", True))


def _all_of(first: object, second: object) -> object:
    if first is False or second is False:
        return False
    return second if first is True else first if second is True else {"allOf": [first, second]}


def _with_integer(types: list[str]) -> set[str]:
    return {*types, "integer"} if "number" in types else set(types)


def _listed(value: object) -> list[Any]:
    return list(value) if isinstance(value, list | tuple) else [value]
