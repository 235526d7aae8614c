"""Writes each form of structured output in llguidance's notation."""

import json
import re
from collections.abc import Callable

from stateline.errors import InvalidArgumentError
from stateline.structured_outputs import THINK_END, THINK_START, StructuredOutputsParams

MAX_GBNF_RULES = 1000  # their conversion takes quadratic time

_GBNF_ROOT = re.compile(r"^[ \t]*root[ \t]*::=", re.MULTILINE)
# Given room for any amount of space, a model that wants to say something else fills it for ever.
_SPACED = {"whitespace_pattern": r"[ \t\r\n]{1,40}"}
_COMPACT = {"whitespace_flexible": False}


def as_lark(grammar: str) -> str:
    """Convert GBNF. That is slow Python, so the frontend does it, away from the step loop."""
    if not _GBNF_ROOT.search(grammar):
        return grammar
    from llguidance.gbnf_to_lark import gbnf_to_lark

    if (rules := grammar.count("::=")) > MAX_GBNF_RULES:
        raise InvalidArgumentError(
            f"The GBNF grammar has {rules:,} rules, and the limit is {MAX_GBNF_RULES:,}. "
            "Write it in Lark."
        )
    try:
        return gbnf_to_lark(grammar)
    except Exception as error:  # the converter raises bare Exceptions
        raise InvalidArgumentError(f"The GBNF grammar can't be read: {error}.") from None


def definition(params: StructuredOutputsParams, is_special: Callable[[str], bool]) -> str:
    """`is_special` says whether a tag is a special token, which no text in a grammar matches."""
    grammars = [{"name": "answer", **_answer(params)}]
    if params.think_block:
        tags = THINK_START, THINK_END
        lark = _after_thinking(params.think_block == "open", set(filter(is_special, tags)))
        grammars.insert(0, {"lark_grammar": lark})
    return json.dumps({"grammars": grammars})


def _answer(params: StructuredOutputsParams) -> dict[str, object]:
    from llguidance import regex_to_lark

    if params.regex:
        return {"lark_grammar": f"start: /{regex_to_lark(params.regex, 'dw')}/"}
    if params.choice:
        choices = (json.dumps(choice, ensure_ascii=False) for choice in params.choice)
        listed = " | ".join(choices).replace("\x7f", r"\u007f")  # JSON leaves it, and Lark refuses
        return {"lark_grammar": f"start: CHOICE\nCHOICE: {listed}"}
    if params.grammar:
        return {"lark_grammar": params.grammar}
    schema = json.loads(params.json) if params.json else {"type": "object"}
    spacing = _COMPACT if params.disable_any_whitespace else _SPACED
    return {"json_schema": {**schema, "x-guidance": spacing}}


def _after_thinking(is_open: bool, special_tags: set[str]) -> str:
    start = THINK_START if THINK_START in special_tags else f'"{THINK_START}"'
    spelt_end = f'ANY "{THINK_END}"'
    if THINK_END in special_tags:
        # A parser would take the tag's letters for the tag, so they are ruled out.
        thought = f"thought: TEXT {THINK_END}\nTEXT: ANY & ~({spelt_end} ANY)"
    else:
        thought = f"thought[lazy]: {spelt_end}"
    block = "thought BREAK?" if is_open else f"({start} thought BREAK?)?"
    return "\n".join([f"start: {block} @answer", thought, "ANY: /(?s:.*)/", r"BREAK: /\n\n?/"])
