"""The deltas that a reply is split into, and the writer through which parsers emit them."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from itertools import groupby


@dataclass(frozen=True, slots=True)
class ReasoningDelta:
    """New text of the think block."""

    text: str


@dataclass(frozen=True, slots=True)
class ContentDelta:
    """New text of the answer."""

    text: str


@dataclass(frozen=True, slots=True)
class ToolCallDelta:
    """A piece of a tool call. The first has only the name, and the rest are the arguments."""

    index: int
    name: str | None = None
    arguments: str = ""


Delta = ReasoningDelta | ContentDelta | ToolCallDelta


class DeltaWriter:
    """Collects what a parser finds as deltas, and drops the whitespace around tool calls."""

    def __init__(self, parallel_calls: bool = True) -> None:
        self.calls = 0  # begun so far
        self._parallel_calls = parallel_calls
        self._pieces: list[tuple[Callable[[str], Delta], str]] = []
        self._arguments_delta: Callable[[str], Delta] | None = None  # None: the call is dropped
        self._space: list[str] = []  # held back, since around calls it is only their layout
        self._has_content = False
        self._ends_with_call = False

    def reasoning(self, text: str) -> None:
        self._add(ReasoningDelta, text)

    def content(self, text: str) -> None:
        self._add(ContentDelta, text)

    def content_between_calls(self, text: str) -> None:
        """Write content, holding back its trailing whitespace in case a call follows."""
        if words := text.rstrip():
            spaced = "".join(self._space) + words
            self.content(spaced.lstrip() if self.calls and not self._has_content else spaced)
            self._space.clear()
            self._has_content, self._ends_with_call = True, False
        self._space.append(text[len(words) :])

    def begin_call(self, name: str) -> None:
        self._arguments_delta = None
        if self._parallel_calls or not self.calls:
            self._add(partial(ToolCallDelta, self.calls), name)
            self._arguments_delta = partial(ToolCallDelta, self.calls, None)
        self.calls += 1
        self._ends_with_call = True

    def arguments(self, text: str) -> None:
        self._add(self._arguments_delta, text)

    def replay(self, delta: Delta) -> None:
        """Write what another writer has collected."""
        if not isinstance(delta, ToolCallDelta):
            self.content_between_calls(delta.text)
        elif delta.name is not None:
            self.begin_call(delta.name)
        else:
            self.arguments(delta.arguments)

    def end(self) -> None:
        """Write the whitespace that was held back, unless the reply ended with a call."""
        if not self._ends_with_call:
            self.content("".join(self._space))

    def drain(self) -> list[Delta]:
        """Return the pieces since the last drain, with neighbours of one kind joined."""
        pieces, self._pieces = self._pieces, []
        return [
            make_delta("".join(text for _, text in group))
            for make_delta, group in groupby(pieces, key=lambda piece: piece[0])
        ]

    def _add(self, make_delta: Callable[[str], Delta] | None, text: str) -> None:
        if make_delta and text:
            self._pieces.append((make_delta, text))
