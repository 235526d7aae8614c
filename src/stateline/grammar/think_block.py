"""Finds where an output's think block ends, for stop strings and for the thinking budget."""

from stateline.config.structured_outputs import THINK_END, THINK_START


class ThinkTracker:
    """Tracks whether an output, fed in any pieces, is inside its think block.

    The block is open from the start if the prompt opened it, or if the output begins with its tag.
    """

    def __init__(self, *, is_open: bool) -> None:
        self.is_open = is_open
        self.answer_start: int | None = None  # the offset of the answer, once that is known
        self._length = 0
        self._tail = ""  # the end of the text, which may be the start of a tag

    def feed(self, piece: str) -> None:
        if self.answer_start is not None:
            return
        self._length += len(piece)
        text = self._tail + piece
        if not self.is_open:
            text = text.lstrip()
            self.is_open = text.startswith(THINK_START)
            if not (self.is_open or THINK_START.startswith(text)):
                self.answer_start = 0
        if self.is_open and (at := text.find(THINK_END)) >= 0:
            self.is_open = False
            self.answer_start = self._length - len(text) + at + len(THINK_END)
        self._tail = text[-len(THINK_END) :]
