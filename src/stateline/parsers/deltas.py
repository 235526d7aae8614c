"""The pieces that a reply is split into."""

from dataclasses import dataclass
from itertools import groupby


@dataclass(frozen=True, slots=True)
class ReasoningDelta:
    text: str


@dataclass(frozen=True, slots=True)
class ContentDelta:
    text: str


@dataclass(frozen=True, slots=True)
class ToolCallDelta:
    """A call's first piece has its name alone. The later ones, joined, are its arguments."""

    index: int
    name: str | None = None
    arguments: str = ""


Delta = ReasoningDelta | ContentDelta | ToolCallDelta


class DeltaWriter:
    """Turns what a parser finds into deltas, and drops the space around calls."""

    def __init__(self, several_calls: bool = True) -> None:
        self.calls = 0
        self._several_calls = several_calls
        self._pieces: list[tuple[str, int, str]] = []  # kind, call, text
        self._space: list[str] = []  # held back, since around calls it is only their layout
        self._has_content = False
        self._ends_with_call = False

    def reasoning(self, text: str) -> None:
        self._add("reasoning", text)

    def content(self, text: str) -> None:
        self._add("content", text)

    def content_between_calls(self, text: str) -> None:
        if words := text.rstrip():
            spaced = "".join(self._space) + words
            self.content(spaced.lstrip() if self.calls and not self._has_content else spaced)
            self._space.clear()
            self._has_content, self._ends_with_call = True, False
        self._space.append(text[len(words) :])

    def begin_call(self, name: str) -> None:
        self.calls += 1
        self._ends_with_call = True
        self._add_to_call("name", name)

    def arguments(self, text: str) -> None:
        self._add_to_call("arguments", text)

    def replay(self, delta: Delta) -> None:
        """Write what another writer has collected."""
        if not isinstance(delta, ToolCallDelta):
            self.content_between_calls(delta.text)
        elif delta.name is not None:
            self.begin_call(delta.name)
        else:
            self.arguments(delta.arguments)

    def end(self) -> None:
        if not self._ends_with_call:
            self.content("".join(self._space))

    def drain(self) -> list[Delta]:
        """Return the pieces since the last drain, with neighbours of one kind joined."""
        pieces, self._pieces = self._pieces, []
        return [
            _delta(kind, call, "".join(text for _, _, text in run))
            for (kind, call), run in groupby(pieces, key=lambda piece: piece[:2])
        ]

    def _add_to_call(self, kind: str, text: str) -> None:
        if self._several_calls or self.calls == 1:
            self._add(kind, text)

    def _add(self, kind: str, text: str) -> None:
        if text:
            self._pieces.append((kind, self.calls - 1, text))


def _delta(kind: str, call: int, text: str) -> Delta:
    match kind:
        case "reasoning":
            return ReasoningDelta(text)
        case "content":
            return ContentDelta(text)
        case "name":
            return ToolCallDelta(call, name=text)
    return ToolCallDelta(call, arguments=text)
