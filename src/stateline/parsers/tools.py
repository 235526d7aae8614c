"""Reads a request's tools and tool_choice, and answers what the parsers ask about them."""

from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any, Literal

from stateline.config import checks
from stateline.errors import InvalidArgumentError
from stateline.grammar.flatten_schema import Flattener, Schema

_NO_PARAMETERS = {"type": "object", "additionalProperties": False}
_STEPS_PER_CALL = 50_000  # few, since a stream is parsed on the server's event loop
_ALLOWED_TOOLS = '{"mode": "auto" or "required", "tools": [...]}'


@dataclass(frozen=True)
class Tools:
    """The tools that a reply may call, and how its calls are to be read."""

    schemas: Mapping[str, Schema]  # each function's parameters, by its name
    mode: Literal["none", "auto", "required", "named"]
    strict: frozenset[str]  # those whose arguments must fit their schemas
    is_subset: bool  # whether the prompt lists others, which may not be called
    parallel: bool
    constrained: bool = False  # whether a grammar holds the calls, so that only its forms count
    any_name: bool = True  # whether a call in its tags counts even if it names none of them

    @property
    def forced(self) -> bool:
        return self.mode in ("required", "named")

    def accepts(self, name: str) -> bool:
        return self.any_name or name in self.schemas


def read_tools(tools: object, tool_choice: object, parallel: bool) -> Tools:
    """Take OpenAI's `tools` and `tool_choice`."""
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


@dataclass
class Parameters:
    """Follows one call through its tool's schema, to say what each argument may be.

    A schema that can't be flattened says nothing, since no reply may make a parser raise.
    """

    schema: Schema
    given: set[str] = field(default_factory=set)

    def __post_init__(self) -> None:
        self._flattener = Flattener(_STEPS_PER_CALL)
        self._variants = self._flatten(self.schema)

    def awaits(self, key: str) -> bool:
        """Whether the tool takes this argument, and the call hasn't given it yet."""
        declared = [each["properties"] for each in self._variants if each.get("properties")]
        return key not in self.given and (not declared or any(key in each for each in declared))

    def alternatives(self, key: str) -> list[Schema]:
        """The plain schemas, of which the argument should fit one."""
        return [each for variant in self._variants for each in self._in_variant(variant, key)]

    def narrow(self, key: str, value: object) -> None:
        """Drop the variants of a union that this argument rules out, as a discriminator does."""
        if len(self._variants) < 2:
            return
        fitting = [
            variant
            for variant in self._variants
            if any(
                value in each.get("enum", [value])
                for each in self._in_variant(variant, key) or [{}]
            )
        ]
        self._variants = fitting or self._variants

    def _in_variant(self, variant: Schema, key: str) -> list[Schema]:
        if key in variant.get("properties", {}):
            return self._flatten(variant["properties"][key])
        # A pattern is never run here: a client could send one that takes for ever.
        others = [
            *variant.get("patternProperties", {}).values(),
            variant.get("additionalProperties"),
        ]
        return self._flatten({"anyOf": [each for each in others if isinstance(each, Mapping)]})

    def _flatten(self, schema: object) -> list[Schema]:
        with suppress(InvalidArgumentError):
            return self._flattener.alternatives(schema, self.schema)
        return []
