"""LFM2's calls: Python's literals, and the ways in which models depart from them."""

import json

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from tests.formats.test_parsers import lfm2, parse

SCALARS = st.none() | st.booleans() | st.integers() | st.text()
VALUES = st.recursive(
    SCALARS | st.floats(allow_nan=False, allow_infinity=False),
    lambda inner: st.lists(inner) | st.dictionaries(st.text(), inner),
    max_leaves=6,
)


def arguments_of(call):
    text = lfm2(call)
    _, content, ((_, arguments),) = whole = parse([text], "lfm2")
    assert parse(list(text), "lfm2") == whole and not content
    return json.loads(arguments)


@settings(max_examples=60)
@given(VALUES, st.sampled_from([repr, ascii, json.dumps]))
def test_any_value_in_pythons_spelling_or_jsons(value, spell):
    assert arguments_of(f"f(a={spell(value)}, b=1)") == {"a": value, "b": 1}


@pytest.mark.parametrize(
    ("written", "value"),
    [
        ("(1, [2,], {'a': (True,),},)", [1, [2], {"a": [True]}]),
        ("{1: 2, -3 : {True: None}}", {"1": 2, "-3": {"true": None}}),
        ("[07, .5, 1_000, +2, 5.]", [7, 0.5, 1000, 2, 5.0]),
        ('"""a "b"\n"""', 'a "b"\n'),
        ("'sed -n '1,9p' a.py'", "sed -n '1,9p' a.py"),
        ('"print("a", "b")"', 'print("a", "b")'),
        (r"'\d \xZ \U99999999 C:\users'", r"\d \xZ \U99999999 C:\users"),
        ("'a]<|tool_call_end|>'", "a]<|tool_call_end|>"),
    ],
)
def test_loose_literals(written, value):
    assert arguments_of(f"f(from={written})") == {"from": value}


@pytest.mark.parametrize(
    ("call", "arguments"),
    [("f(n=1, 2)", '{"n": 1'), ("f(n=nan)", '{"n": '), ("f(n=1+x)", '{"n": ')],
)
def test_what_is_no_literal_is_never_guessed_and_spoils_no_later_call(call, arguments):
    assert parse([lfm2(call) + lfm2("g()")], "lfm2")[2] == [["f", arguments], ["g", "{}"]]


def test_a_list_that_is_repeated_after_its_closing_tag_is_called_once():
    assert parse([lfm2("g()") + "\n[g()]"], "lfm2") == ("", "[g()]", [["g", "{}"]])


def test_deep_nesting_needs_no_recursion():
    nested = "[" * 5000 + "]" * 5000
    assert parse([lfm2(f"f(n={nested})")], "lfm2")[2] == [["f", f'{{"n": {nested}}}']]
