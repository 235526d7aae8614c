"""Schemas as libraries write them are accepted, and hold what they can."""

import enum
import json
from decimal import Decimal
from pathlib import Path
from typing import Annotated, Literal

import pytest

from stateline import StructuredOutputsParams as Form

pytest.importorskip("llguidance")
pydantic = pytest.importorskip("pydantic")

from tests.formats.following import Follower  # noqa: E402
from tests.formats.test_call_grammars import Request, tool, written  # noqa: E402

Colour = enum.Enum("Colour", {"RED": "red"})
INT64 = {"type": "integer", "minimum": -(2**63), "maximum": 2**63 - 1}


@pytest.mark.parametrize(
    ("kind", "fits", "misfit"),
    [
        (set[str], ["a", "b"], [1]),
        (Path, "/a", 1),
        (bytes, "a", 1),
        (pydantic.SecretStr, "a", 1),
        (Decimal, "-1.5", []),
        (dict[Literal["a", "b"], int], {"a": 1, "b": 2}, {"c": 1}),
        (dict[Colour, int], {"red": 1}, {"blue": 1}),
        (Annotated[float, pydantic.Field(ge=-3.4e38, le=3.4e38)], -2.5, 10**39),
        (Annotated[float, pydantic.Field(ge=0, le=1.7976931348623157e308)], 10**30, -1),
        (INT64, -(2**62), -(2**63) - 1),
        (INT64, 2**62, 2**63),
        ({"oneOf": [{"type": "integer"}, {"type": "number", "minimum": 0}]}, -1, "a"),
        ({"anyOf": [{"not": {}}, {"type": "string"}]}, "a", 1),
        ({"type": "string", "pattern": r"^(?!\.(a|[)]))\b[a-z.]+$"}, "a.b", "A"),
        (
            {"properties": {"pattern": {"const": {"pattern": r"\b"}}}},
            {},
            {"pattern": {"pattern": ""}},
        ),
    ],
)
def test_ordinary_schemas(kind, fits, misfit):
    schema = kind if isinstance(kind, dict) else pydantic.TypeAdapter(kind).json_schema()
    follower = Follower(Form(json=schema))
    assert follower.accepts(json.dumps(fits)) and not follower.accepts(json.dumps(misfit))

    definitions = schema.get("$defs", {})
    tools = [tool("f", {"properties": {"v": schema}, "$defs": definitions})]
    for name in ("hermes", "qwen3_coder", "lfm2"):
        request = Request(name, tools, tool_choice="required")
        value = json.dumps(fits) if name == "qwen3_coder" and not isinstance(fits, str) else fits
        assert json.dumps(fits).strip('"') in json.dumps(request.read(written(name, "f", v=value)))


def test_keywords_that_are_not_enforced_are_accepted():
    schema = {"contains": {"const": 1}, "not": {"const": []}, "unevaluatedItems": False}
    schema |= {"if": {"minItems": 0}, "then": False, "unevaluatedProperties": False}
    schema |= {"dependentRequired": {"a": ["b"]}, "dependentSchemas": {"a": False}}
    follower = Follower(Form(json=schema))
    assert follower.accepts("[]") and follower.accepts('{"a": 1}')
