"""Turns the bare text of an XML call's argument into JSON of the type that its schema names."""

import ast
import json
import warnings
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any

from stateline.errors import InvalidArgumentError
from stateline.grammar.flatten_schema import Flattener, Schema, type_of, types_of

_WORDS = {"true": True, "false": False, "null": None, "none": None}
_MAX_PYTHON_LENGTH = 2**16  # a syntax tree takes a hundred times its text's memory
_UNREADABLE = (ValueError, TypeError, SyntaxError, RecursionError, MemoryError)
_STEPS_PER_CALL = 50_000  # few, since a stream is parsed on the server's event loop


def is_free_text(alternatives: list[Schema]) -> bool:
    """Return whether the schemas allow only unrestricted strings, so no conversion is needed."""
    return all(types_of(each) == {"string"} and "enum" not in each for each in alternatives)


def typed_value(text: str, alternatives: list[Schema]) -> Any:
    """Convert text to a value that fits one of the schemas. If none fits, it stays a string."""
    listed = [value for each in alternatives for value in each.get("enum", ())]
    for spelling in (text, text.strip(), text.strip().strip("\"'")):
        if spelling in listed:
            return spelling
    types = set().union(*map(types_of, alternatives))
    takes_text = any("string" in types_of(each) and "enum" not in each for each in alternatives)
    with suppress(*_UNREADABLE):
        # Where a string will do, only an exact spelling makes it anything else.
        value = _exact(text) if takes_text else _loose(text)
        if isinstance(value, str) and not takes_text:  # a value in quotes
            value = _loose(value)
        if isinstance(value, float) and value.is_integer() and "number" not in types:
            value = text if takes_text else int(value)
        if "number" in types or ("integer" in types and not takes_text):
            types |= {"integer", "number"}
        if type_of(value) in types - {"string"}:
            json.dumps(value, allow_nan=False, ensure_ascii=False).encode()  # or it isn't JSON
            return value
    return text


def _exact(text: str) -> Any:
    """Read JSON, or the words that chat templates print for Python's constants."""
    if (word := text.strip()) in ("True", "False", "None"):
        return _WORDS[word.lower()]
    return json.loads(text, strict=False)


def _loose(text: str) -> Any:
    """Read JSON, or a Python literal with JSON's words in any case."""
    with suppress(ValueError):
        return _exact(text)
    if len(text) > _MAX_PYTHON_LENGTH:
        raise ValueError("too long for a Python literal")
    with warnings.catch_warnings(action="ignore", category=SyntaxWarning):
        tree = ast.parse(text.strip(), mode="eval")
    value = ast.literal_eval(_JsonWords().visit(tree))
    return json.loads(json.dumps(value))  # tuples become lists


class _JsonWords(ast.NodeTransformer):
    """Makes constants of the names true, false and null."""

    def visit_Name(self, node: ast.Name) -> ast.expr:
        word = node.id.lower()
        return ast.Constant(_WORDS[word]) if word in _WORDS else node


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
        """Return the plain schemas, of which the argument should fit one."""
        return [each for variant in self._variants for each in self._in_variant(variant, key)]

    def filter_variants(self, key: str, value: object) -> None:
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
