"""Turns the bare text of an XML call's argument into JSON of the type that its schema names."""

import ast
import json
import warnings
from contextlib import suppress
from typing import Any

from stateline.grammar.flatten_schema import Schema, type_of, types_of

_WORDS = {"true": True, "false": False, "null": None, "none": None}
_MAX_PYTHON_LENGTH = 2**16  # a syntax tree takes a hundred times its text's memory
_UNREADABLE = (ValueError, TypeError, SyntaxError, RecursionError, MemoryError)


def is_free_text(alternatives: list[Schema]) -> bool:
    """Whether the value is its text, whatever that is."""
    return all(types_of(each) == {"string"} and "enum" not in each for each in alternatives)


def typed_value(text: str, alternatives: list[Schema]) -> Any:
    """Text that is no value of these types stays a string, so that none of it is lost."""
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
