"""Validates a request's `tools` and `tool_choice`."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, Literal

from stateline.config import checks
from stateline.errors import InvalidArgumentError
from stateline.grammar.flatten_schema import Schema

_NO_PARAMETERS = {"type": "object", "additionalProperties": False}
_ALLOWED_TOOLS = '{"mode": "auto" or "required", "tools": [...]}'


@dataclass(frozen=True)
class Tools:
    """The tools that a reply may call, and how its calls are to be read."""

    schemas: Mapping[str, Schema]  # each function's parameters, by its name
    mode: Literal["none", "auto", "required", "named"]
    strict: frozenset[str]  # those whose arguments must fit their schemas
    is_subset: bool  # whether the prompt lists others, which may not be called
    parallel: bool
    constrained: bool = False  # whether a grammar forces the calls, so that only its syntax counts
    any_name: bool = True  # whether a call in its tags counts even if it names none of them

    @property
    def forced(self) -> bool:
        return self.mode in ("required", "named")

    def accepts(self, name: str) -> bool:
        return self.any_name or name in self.schemas


def read_tools(tools: object, tool_choice: object, parallel: bool) -> Tools:
    """Validate OpenAI's `tools` and `tool_choice`, and return the tools that may be called."""
    schemas, strict = {}, set()
    for tool in [] if tools is None else checks.items("tools", tools, "a list of tools"):
        match tool:
            case {"function": {"name": str(name)} as function} if name:
                parameters = function.get("parameters")
            case _:
                raise checks.invalid("A tool", '{"function": {"name": ...}}', tool)
        if not isinstance(parameters, Mapping | None):
            raise checks.invalid("A tool's parameters", "a JSON schema", parameters)
        schemas[name] = {**(parameters or _NO_PARAMETERS), "type": "object"}
        if function.get("strict") is not None and checks.flag("strict", function["strict"]):
            strict.add(name)
    mode, names = _read_choice(tool_choice, schemas)
    if mode == "required" and not names:
        raise InvalidArgumentError('tool_choice is "required", and there are no tools to call.')
    return Tools(
        {name: schemas[name] for name in names},
        mode if names else "none",
        frozenset(strict.intersection(names) if mode == "auto" else names),
        is_subset=len(set(names)) < len(schemas),
        parallel=parallel and mode != "named",
    )


def _read_choice(tool_choice: object, schemas: Mapping[str, Schema]) -> tuple[Any, list[str]]:
    """Return the mode, and the names that may be called."""
    match tool_choice:
        case "auto" | "none" | "required":
            return tool_choice, list(schemas)
        case {"function": _}:
            return "named", [_chosen_name(tool_choice, schemas)]
        case {"allowed_tools": {"mode": "auto" | "required" as mode, "tools": list(allowed)}}:
            return mode, [_chosen_name(tool, schemas) for tool in allowed]
        case {"allowed_tools": allowed}:
            raise checks.invalid("allowed_tools", _ALLOWED_TOOLS, allowed)
    wanted = '"auto", "none", "required", a function or allowed_tools'
    raise checks.invalid("tool_choice", wanted, tool_choice)


def _chosen_name(tool: object, schemas: Mapping[str, Schema]) -> str:
    match tool:
        case {"function": {"name": str(name)}}:
            if name not in schemas:
                raise checks.invalid("The name in tool_choice", "that of one of the tools", name)
            return name
    raise checks.invalid("A tool in tool_choice", '{"function": {"name": ...}}', tool)
