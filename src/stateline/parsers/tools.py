"""What the tools' schemas say: the types of arguments, and the form of a forced call."""

import json
from collections.abc import Mapping
from typing import Any

from stateline import checks
from stateline.errors import InvalidArgumentError

Schema = Mapping[str, Any]
Tools = Mapping[str, Schema]  # each function's parameters, by its name

_NO_PARAMETERS = {"type": "object", "additionalProperties": False}
_PYTHON_WORDS = {"True": "true", "False": "false", "None": "null"}  # as chat templates print them
_TYPE_NAMES = {
    type(None): "null",
    bool: "boolean",
    int: "number",
    float: "number",
    str: "string",
    list: "array",
    dict: "object",
}


def read_tools(tools: object) -> Tools:
    """Take OpenAI's list of tools."""
    found = {}
    for tool in [] if tools is None else checks.items("tools", tools, "a list of tools"):
        match tool:
            case {"function": {"name": str(name)} as function} if name:
                parameters = function.get("parameters")
            case _:
                raise checks.invalid("A tool", '{"function": {"name": ...}}', tool)
        if not isinstance(parameters, Mapping | None):
            raise checks.invalid("A tool's parameters", "a JSON schema", parameters)
        found[name] = {"type": "object", **(parameters or _NO_PARAMETERS)}
    return found


def chosen_name(tool_choice: object, tools: Tools) -> str | None:
    """Check OpenAI's `tool_choice`, and return the function that it names, if any."""
    match tool_choice:
        case "required" if not tools:
            raise InvalidArgumentError('tool_choice is "required", and there are no tools.')
        case "auto" | "none" | "required":
            return None
        case {"function": {"name": str(name)}}:
            if name not in tools:
                raise checks.invalid("The name in tool_choice", "that of one of the tools", name)
            return name
    raise checks.invalid("tool_choice", '"auto", "none", "required" or a function', tool_choice)


def call_list_schema(tools: Tools, several: bool) -> Schema:
    calls = [
        {
            "type": "object",
            # With an $id, references such as "#/$defs/a" still start from the tool's own schema.
            "properties": {"name": {"const": name}, "arguments": {**schema, "$id": f"tool{index}"}},
            "required": ["name", "arguments"],
            "additionalProperties": False,
        }
        for index, (name, schema) in enumerate(tools.items())
    ]
    schema = {"type": "array", "items": {"anyOf": calls}, "minItems": 1}
    return schema if several else {**schema, "maxItems": 1}


def parameter_types(parameters: Schema, key: str) -> set[str]:
    """The JSON types that an argument may have. It is a string if the schema doesn't say."""
    types: set[str] = set()
    schemas, seen = [_member(parameters, "properties", key)], set()
    while schemas:
        schema = schemas.pop()
        if not isinstance(schema, Mapping) or id(schema) in seen:
            continue
        seen.add(id(schema))
        types.update(str(name) for name in _listed(schema, "type"))
        values = [*_listed(schema, "enum"), *([schema["const"]] if "const" in schema else [])]
        types.update(_TYPE_NAMES.get(type(value), "string") for value in values)
        for keyword in ("anyOf", "oneOf", "allOf"):
            schemas += _listed(schema, keyword)
        if isinstance(reference := schema.get("$ref"), str):
            schemas.append(_member(parameters, *reference.split("/")[1:]))
    return {"number" if name == "integer" else name for name in types} or {"string"}


def value_as_json(text: str, types: set[str]) -> str:
    """Text that is no value of these types becomes a string, so that none of it is lost."""
    literal = _PYTHON_WORDS.get(text.strip(), text.strip())
    try:
        kind = _TYPE_NAMES[type(json.loads(literal, parse_constant=_refuse))]
    except (ValueError, RecursionError):
        kind = "string"
    return literal if kind in types - {"string"} else json.dumps(text, ensure_ascii=False)


def _refuse(constant: str) -> None:
    raise ValueError(f"{constant} is Python's, not JSON's")


def _member(node: object, *path: str) -> object:
    for key in path:
        node = node.get(key) if isinstance(node, Mapping) else None
    return node


def _listed(schema: Schema, keyword: str) -> list[Any]:
    value = schema.get(keyword, [])
    return value if isinstance(value, list) else [value]
