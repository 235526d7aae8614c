"""`StructuredOutputsParams`: the schema, regex, choices or grammar that an output must fit."""

import json as jsonlib
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, fields
from typing import Any, Literal, get_args

from stateline.config import checks
from stateline.config.checks import Fixed
from stateline.errors import InvalidArgumentError

MAX_CHARACTERS = 2**18  # of a schema, a regex, a grammar, or all the choices together
MAX_SCHEMA_NESTING = 64
MAX_CHOICES = 4096
MAX_TAGS = 16

THINK_START, THINK_END = "<think>", "</think>"
# "open": the prompt has begun one. "optional": the output may begin with one.
ThinkBlock = Literal["open", "optional"]

_FIXED = {
    "disable_additional_properties": Fixed((False,), "the schema's additionalProperties decides"),
    "disable_fallback": Fixed((False, True), "llguidance is the only backend"),
    "structural_tag": Fixed((None,), "a Lark grammar can say the same"),
    "whitespace_pattern": Fixed((None,), "only disable_any_whitespace changes JSON's spacing"),
}


@dataclass(frozen=True, init=False)
class StructuredOutputsParams:
    """Constrains an output by one of `json`, `regex`, `choice`, `grammar` and `json_object`.

    It is immutable and hashable, since it is the key of the cache of compiled grammars.
    """

    json: str | None  # a schema, kept as text
    regex: str | None
    choice: tuple[str, ...] | None
    grammar: str | None  # Lark or GBNF
    json_object: bool
    disable_any_whitespace: bool
    think_block: ThinkBlock | None  # free text that comes before the constrained part
    tags: tuple[str, ...]  # a Lark grammar's tag_0, tag_1, ...: special tokens, or else text

    def __init__(
        self,
        json: str | Mapping[str, Any] | None = None,
        regex: str | None = None,
        choice: Iterable[str] | None = None,
        grammar: str | None = None,
        json_object: bool | None = None,
        *,
        disable_any_whitespace: bool = False,
        think_block: ThinkBlock | None = None,
        tags: Iterable[str] = (),
        **others: object,
    ) -> None:
        known = [field.name for field in fields(self)]
        checks.other_arguments("StructuredOutputsParams", others, _FIXED, known)
        forms = {
            "json": None if json is None else _schema_text(json),
            "regex": None if regex is None else _bounded_text("regex", regex),
            "choice": None if choice is None else _texts("choice", choice, 1, MAX_CHOICES),
            "grammar": None if grammar is None else _bounded_text("grammar", grammar),
            "json_object": json_object is not None and checks.flag("json_object", json_object),
        }
        if len(given := [name for name, value in forms.items() if value]) != 1:
            raise InvalidArgumentError(
                f"Structured output takes exactly one of {', '.join(forms)}, "
                f"and was given {' and '.join(given) or 'none'}."
            )
        if think_block is not None:
            checks.one_of("think_block", think_block, get_args(ThinkBlock))
        checks.flag("disable_any_whitespace", disable_any_whitespace)
        vars(self).update(
            forms,
            disable_any_whitespace=disable_any_whitespace,
            think_block=think_block,
            tags=_texts("tags", tags, 0, MAX_TAGS if grammar else 0),
        )


def _bounded_text(name: str, value: object) -> str:
    text = checks.text(name, value).removeprefix("\ufeff")  # some editors begin a file with it
    if len(text) > MAX_CHARACTERS:
        raise InvalidArgumentError(
            f"{name} has {len(text):,} characters, and the limit is {MAX_CHARACTERS:,}. Shorten it."
        )
    return checks.valid_unicode(name, text)


def _texts(name: str, given: object, fewest: int, most: int) -> tuple[str, ...]:
    texts = checks.items(name, given, "a list of strings")
    checks.integer(f"The number of strings in {name}", len(texts), fewest, most)
    if texts:
        _bounded_text(name, "".join(checks.text(f"Each of {name}", each) for each in texts))
    return tuple(texts)


def _schema_text(given: object) -> str:
    schema = _parse_schema(given) if isinstance(given, str) else given
    if not isinstance(schema, dict):
        raise checks.invalid("json", "a JSON schema, as a dict or as text", given)
    _check_levels(schema)
    try:
        text = jsonlib.dumps(schema, ensure_ascii=False, allow_nan=False, separators=(",", ":"))
    except (TypeError, ValueError) as error:
        raise InvalidArgumentError(f"The schema can't be written as JSON: {error}.") from None
    return _bounded_text("The schema", text)


def _parse_schema(text: str) -> object:
    text = _bounded_text("The schema", text)
    try:
        return jsonlib.loads(text)
    except RecursionError:
        raise _too_deep() from None
    except ValueError as error:
        raise InvalidArgumentError(f"The schema isn't valid JSON: {error}.") from None


def _check_levels(schema: dict[str, Any]) -> None:
    """Check a schema's depth and references, level by level so that the stack can't overflow."""
    level: list[Any] = [schema]
    for _ in range(MAX_SCHEMA_NESTING):
        below = {}  # by identity, since a Python dict may hold one part many times, or itself
        for node in level:
            if isinstance(node, dict):
                _check_reference(node.get("$ref"))
            children = node.values() if isinstance(node, dict) else node
            below.update({id(x): x for x in children if isinstance(x, dict | list | tuple)})
        if not (level := list(below.values())):
            return
    raise _too_deep()


def _check_reference(reference: object) -> None:
    if isinstance(reference, str) and not reference.startswith("#"):
        raise checks.invalid("A $ref", 'a place in the same schema, such as "#/$defs/a"', reference)


def _too_deep() -> InvalidArgumentError:
    return InvalidArgumentError(
        f"The schema is nested more than {MAX_SCHEMA_NESTING} deep. Move parts of it to $defs."
    )
