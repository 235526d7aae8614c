"""What the Responses and Messages APIs share: a reply is a list of blocks, written in turn."""

from abc import abstractmethod
from collections import deque
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from typing import Literal

from stateline.entrypoints.server.codecs.codec import BodyT, Codec
from stateline.entrypoints.server.codecs.json_output import typed_event
from stateline.entrypoints.server.generation.events import ChoiceDelta, Generation, new_call_id
from stateline.entrypoints.server.json_input import JsonObject
from stateline.errors import StatelineError
from stateline.parsers import ContentDelta, Delta, ReasoningDelta, ToolCallDelta

Events = Iterator[JsonObject]
BlockKind = Literal["thought", "text", "call"]

_KINDS: dict[type[Delta], BlockKind] = {
    ReasoningDelta: "thought",
    ContentDelta: "text",
    ToolCallDelta: "call",
}


@dataclass
class ReplyBlock:
    """A thought, a text or a tool call. Responses calls it an output item."""

    index: int
    kind: BlockKind
    name: str = ""  # of the tool
    call_id: str = field(default_factory=new_call_id)
    pieces: list[str] = field(default_factory=list)
    is_cut_off: bool = False

    @property
    def text(self) -> str:
        """Its text so far, which for a call is the JSON of its arguments."""
        return "".join(self.pieces)


class BlockCodec(Codec[BodyT]):
    """Groups one choice's deltas into blocks, and asks a subclass for each block's events.

    A plain reply is what those events add up to, so it can't differ from the stream.
    """

    shows_thought = True

    def __init__(self, body: BodyT, generation: Generation) -> None:
        super().__init__(body, generation)
        self.blocks: list[ReplyBlock] = []

    def reply(self, deltas: Iterator[ChoiceDelta]) -> JsonObject:
        deque(self._translate(deltas), maxlen=0)
        return self._whole_reply()

    def events(self, deltas: Iterator[ChoiceDelta], *, in_pieces: bool) -> Iterator[bytes]:
        for content in self._translate(deltas):
            yield from typed_event(content, in_pieces=in_pieces)

    def last_events(self, error: StatelineError | None) -> bytes:
        return joined(self._failure(error) if error else self._closing())

    def _translate(self, deltas: Iterator[ChoiceDelta]) -> Events:
        for delta in deltas:
            if delta.is_first:
                yield from self._opening()
            for part in delta.parsed:
                if self.shows_thought or not isinstance(part, ReasoningDelta):
                    yield from self._add(part)
            if delta.finish_reason and self.blocks:
                self.blocks[-1].is_cut_off = delta.finish_reason in ("length", "abort")
                yield from self._end_block(self.blocks[-1])

    def _add(self, part: Delta) -> Events:
        kind = _KINDS[type(part)]
        if isinstance(part, ToolCallDelta):
            name, text = part.name, part.arguments
        else:
            name, text = None, part.text
        if name or not self.blocks or self.blocks[-1].kind != kind:
            if self.blocks:
                yield from self._end_block(self.blocks[-1])
            self.blocks.append(ReplyBlock(len(self.blocks), kind, name or ""))
            yield from self._start_block(self.blocks[-1])
        if text:
            self.blocks[-1].pieces.append(text)
            yield from self._extend_block(self.blocks[-1], text)

    @abstractmethod
    def _opening(self) -> Events: ...

    @abstractmethod
    def _start_block(self, block: ReplyBlock) -> Events: ...

    @abstractmethod
    def _extend_block(self, block: ReplyBlock, text: str) -> Events: ...

    @abstractmethod
    def _end_block(self, block: ReplyBlock) -> Events: ...

    @abstractmethod
    def _closing(self) -> Events: ...

    @abstractmethod
    def _failure(self, error: StatelineError) -> Events: ...

    @abstractmethod
    def _whole_reply(self) -> JsonObject:
        """Return the plain reply, once every block has ended."""


def joined(events: Iterable[JsonObject]) -> bytes:
    return b"".join(piece for content in events for piece in typed_event(content))
