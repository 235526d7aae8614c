"""Helpers that build the Lark grammar for a request's tool calls."""

from collections.abc import Iterable

from stateline.config.structured_outputs import MAX_CHARACTERS
from stateline.errors import InvalidArgumentError
from stateline.grammar.flatten_schema import Definitions, Flattener, Schema
from stateline.grammar.lark import embedded_schema
from stateline.parsers.tool_formats import TAGS


class LarkRules:
    """Collects a Lark grammar's rules, within a limit on its size. Equal rules are written once."""

    def __init__(self) -> None:
        self.flattener = Flattener()
        self._lines: list[str] = []
        self._names: dict[tuple[str, str], str] = {}
        self._length = 0

    def define(self, name: str, body: str) -> None:
        self._lines.append(f"{name}: {body}")
        self._length += len(self._lines[-1])
        if self._length > MAX_CHARACTERS:
            raise InvalidArgumentError(
                f"The grammar for these tools has more than {MAX_CHARACTERS:,} characters. "
                "Offer fewer tools, or simplify their schemas."
            )

    def add(self, body: str, options: str = "") -> str:
        """Return the name of a rule with this body."""
        if (body, options) not in self._names:
            name = self._names[body, options] = f"r{len(self._names)}"
            self.define(name + options, body)
        return self._names[body, options]

    def lazy(self, terminals: str) -> str:
        """Return the name of a rule that ends as soon as it matches."""
        return self.add(terminals, "[lazy]")

    def json(self, schema: Schema, root: Schema) -> str:
        """Return the name of a rule for JSON that fits a part of `root`, with no invented keys."""
        definitions: Definitions = {}
        closed = self.flattener.closed(schema, root, definitions)
        return self.add(embedded_schema({"allOf": [closed], "$defs": definitions}))

    def text(self) -> str:
        return "\n".join(self._lines)


def tag(text: str) -> str:
    """Return the name of the rule for a tag: its special token if it has one, or else its text."""
    return f"tag_{TAGS.index(text)}"


def either(options: Iterable[str]) -> str:
    return f"({' | '.join(dict.fromkeys(options))})"
