"""A scanner for text that is still arriving.

A parser is a generator that reads as if it had the whole reply, and is suspended whenever an answer
depends on text to come. So its result can't depend on where the chunks end.
"""

import re
from collections.abc import Callable, Generator
from typing import TypeVar

Result = TypeVar("Result")
Scan = Generator[None, None, Result]
Sink = Callable[[str], None]

_SPACE = re.compile(r"\s*")


class Scanner:
    """A cursor in the reply so far. Methods that return a `Scan` are called with `yield from`.

    Text that is read goes to a sink, or is kept until `claim` takes it. That way the markup of a
    call that turns out to be broken can still be returned as content.
    """

    def __init__(self) -> None:
        self.ended = False
        self.finish_reason: str | None = None
        self._text = ""
        self._position = 0
        self._unclaimed: list[str] = []

    def add(self, text: str) -> None:
        self._text, self._position = self._text[self._position :] + text, 0

    def claim(self) -> str:
        """Return what was read since the last claim, apart from the text that went to a sink."""
        text = "".join(self._unclaimed)
        self._unclaimed.clear()
        return text

    def peek(self) -> Scan[str]:
        """Return the next character without reading it, or "" at the end."""
        while self._position == len(self._text) and not self.ended:
            yield
        return self._text[self._position : self._position + 1]

    def take(self, sink: Sink | None = None) -> Scan[str]:
        """Read one character."""
        character = yield from self.peek()
        return self._advance(self._position + len(character), sink)

    def sees(self, *literals: str) -> Scan[bool]:
        """Return whether one of the literals comes next, without reading it."""
        while not self._text.startswith(literals, self._position):
            ahead = self._text[self._position : self._position + max(map(len, literals))]
            if self.ended or not any(literal.startswith(ahead) for literal in literals):
                return False
            yield
        return True

    def look_ahead(self, scan: Scan[Result]) -> Scan[Result]:
        """Return the result of a scan that claims nothing, and go back to where it began."""
        start = len(self._unclaimed)
        result = yield from scan
        text = "".join(self._unclaimed[start:])
        del self._unclaimed[start:]
        if len(text) <= self._position:
            self._position -= len(text)
        else:  # it began in an earlier chunk
            self._text, self._position = text + self._text[self._position :], 0
        return result

    def accept(self, literal: str) -> Scan[bool]:
        """Read `literal` if it comes next."""
        if found := (yield from self.sees(literal)):
            self._advance(self._position + len(literal), None)
        return found

    def accept_after_space(self, literal: str) -> Scan[bool]:
        yield from self.skip_space()
        return (yield from self.accept(literal))

    def skip_space(self) -> Scan[str]:
        return self.span(_SPACE)

    def span(self, pattern: re.Pattern[str], watch: Sink | None = None) -> Scan[str]:
        """Read all that `pattern` matches, which is a class of characters with a star.

        `watch` sees each piece as it comes. Unlike a sink, it leaves the text unclaimed.
        """
        pieces = []
        while True:
            match = pattern.match(self._text, self._position)
            assert match
            pieces.append(self._advance(match.end(), None))
            if watch:
                watch(pieces[-1])
            if self._position < len(self._text) or self.ended:
                return "".join(pieces)
            yield

    def until(self, markers: tuple[str, ...], sink: Sink) -> Scan[bool]:
        """Pass on the text before the first marker. Return False if the reply ends first."""
        pattern = re.compile("|".join(map(re.escape, markers)))
        while not (match := pattern.search(self._text, self._position)):
            if self.ended:
                self._advance(len(self._text), sink)
                return False
            self._advance(self._start_of_partial(markers), sink)
            yield
        self._advance(match.start(), sink)
        return True

    def rest(self, sink: Sink) -> Scan[None]:
        """Pass on all the remaining text."""
        while (yield from self.peek()):
            self._advance(len(self._text), sink)

    def _start_of_partial(self, markers: tuple[str, ...]) -> int:
        end = len(self._text)
        for start in range(max(self._position, end - max(map(len, markers))), end):
            if any(marker.startswith(self._text[start:]) for marker in markers):
                return start
        return end

    def _advance(self, end: int, sink: Sink | None) -> str:
        text, self._position = self._text[self._position : end], end
        if text:
            (sink or self._unclaimed.append)(text)
        return text
