"""Limits a chat's size before its template runs, since a template can't be interrupted."""

import re
from collections.abc import Iterator

from stateline.errors import InvalidArgumentError
from stateline.frontend.lengths import InputLimits, too_long
from stateline.frontend.tokenization.tokenizer import Tokenizer

MAX_NESTING = 128  # templates recurse over tools and arguments

_JSON_STRING = re.compile(r'"(?:[^"\\]++|\\.)*+"?', re.DOTALL)
_INDENT = 4  # spaces for each level, in a template's `tojson(indent=4)`


class ChatSize:
    """Counts one chat's JSON values and characters against the limits. Errors call it `name`."""

    def __init__(self, name: str, tokenizer: Tokenizer) -> None:
        self._name, self._tokenizer = name, tokenizer
        self._is_limited = tokenizer.limits != InputLimits()
        self._values_left = tokenizer.limits.chat_values

    def add_values(self, value: object) -> None:
        for depth, _ in walk(value):
            self._add(1)
            if depth > MAX_NESTING:
                raise InvalidArgumentError(
                    f"{self._name} has a value nested more than {MAX_NESTING} deep. Flatten it."
                )

    def add_json(self, text: str) -> None:
        """Count a JSON text's values by its punctuation, without building them."""
        if self._is_limited:
            structure = _JSON_STRING.sub("", text, count=2 * self._values_left + 1)
            self._add(sum(map(structure.count, ",[{")))

    def check_characters(self, value: object) -> None:
        if self._is_limited:
            length = sum(_INDENT * depth + _own_length(item) for depth, item in walk(value))
            self._tokenizer.check_characters(self._name, length)

    def _add(self, values: int) -> None:
        self._values_left -= values
        if self._values_left < 0:
            raise too_long(
                self._tokenizer.context_length,
                f"{self._name} has over {self._tokenizer.limits.chat_values:,} JSON values in its "
                "messages, their calls' arguments and its tools",
            )


def walk(value: object) -> Iterator[tuple[int, object]]:
    """Yield a JSON value and all the values in it, each with its depth."""
    stack: list[Iterator[object]] = [iter([value])]
    while stack:
        for item in stack[-1]:
            yield len(stack) - 1, item
            if isinstance(item, dict | list | tuple):
                stack.append(iter(item.values() if isinstance(item, dict) else item))
                break
        else:
            stack.pop()


def _own_length(value: object) -> int:
    """Return the characters in a string, or in a dict's keys."""
    if isinstance(value, dict):
        return sum(len(str(key)) for key in value)
    return len(value) if isinstance(value, str) else 0
