"""What is refused before a token is generated."""

import json

import pytest

from stateline import InvalidArgumentError, SamplingParams, StructuredOutputsParams
from tests.frontend.tiny_model import llm_in
from tests.frontend.tiny_tokenizers import write_byte_tokenizer

MAX_CHARACTERS, MAX_CHOICES, MAX_GBNF_RULES = 2**18, 4096, 1000


def nested(depth):
    schema = {}
    for _ in range(depth - 1):
        schema = {"items": schema}
    return schema


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        ({}, "given none"),
        ({"regex": "a", "json_object": True}, "regex and json_object"),
        ({"json": "{"}, "isn't valid JSON"),
        ({"json": "[]"}, "a JSON schema"),
        ({"json": {"const": float("nan")}}, "can't be written"),
        ({"json": nested(65)}, "more than 64 deep"),
        ({"json": "[" * 10**5}, "more than 64 deep"),
        ({"json": {"title": "a" * MAX_CHARACTERS}}, "the limit is"),
        ({"json": {"items": {"$ref": "other.json"}}}, "in the same schema"),
        ({"regex": "\ud800"}, "Unicode"),
        ({"choice": "ab"}, "a list of strings"),
        ({"choice": []}, "at least 1"),
        ({"choice": ["a"] * (MAX_CHOICES + 1)}, "at most 4096"),
        ({"choice": ["a" * MAX_CHARACTERS, "b"]}, "the limit is"),
        ({"regexp": "a"}, "Did you mean 'regex'"),
    ],
)
def test_refusals_name_the_cause(arguments, cause):
    with pytest.raises(InvalidArgumentError, match=cause):
        StructuredOutputsParams(**arguments)


def test_a_schema_from_a_windows_file_is_the_same_schema():
    text = "\ufeff" + json.dumps(nested(64), indent=1).replace("\n", "\r\n")
    assert StructuredOutputsParams(json=text) == StructuredOutputsParams(json=nested(64))


@pytest.mark.parametrize(
    ("grammar", "cause"),
    [
        ("root ::= missing", "'missing' not found"),
        ('root ::= "a"\n' * (MAX_GBNF_RULES + 1), "Write it in Lark"),
    ],
    ids=["missing", "long"],
)
def test_bad_gbnf(tmp_path, grammar, cause):
    pytest.importorskip("llguidance")
    llm = llm_in(write_byte_tokenizer(tmp_path))
    with pytest.raises(InvalidArgumentError, match=cause):
        llm.generate(
            "a", SamplingParams(structured_outputs=StructuredOutputsParams(grammar=grammar))
        )


def test_the_parameters_cross_processes():
    msgpack = pytest.importorskip("msgspec.msgpack")
    form = StructuredOutputsParams(choice=["a", "b"], think_block="open")
    params = SamplingParams(structured_outputs=form)
    received = msgpack.decode(msgpack.encode(params), type=SamplingParams)
    assert received == params and hash(received.structured_outputs) == hash(form)
