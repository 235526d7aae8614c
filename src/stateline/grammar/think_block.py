"""Finds where an output's think block ends, for stop strings and for the thinking budget."""

from stateline.config.structured_outputs import THINK_END, THINK_START
from stateline.sampling_params import SamplingParams

_CALL_STARTS = ("<tool_call>\n", "<|python_tag|>", "[TOOL_CALLS]")
_LONGEST_TAG = max(map(len, (THINK_END, *_CALL_STARTS)))


class ThinkTracker:
    """Tracks whether an output, fed in any pieces, is inside its think block.

    The block is open from the start if the prompt opened it, or if the output begins with its tag.
    Under a grammar for tool calls, a call that opens is made, so it ends the block too.
    """

    def __init__(self, params: SamplingParams, *, is_open: bool) -> None:
        tags = params.structured_outputs.tags if params.structured_outputs else ()
        self._ends = (THINK_END, *(start for start in _CALL_STARTS if start.strip() in tags))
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
        found = [(text.index(end), end) for end in self._ends if end in text]
        if self.is_open and found:
            at, end = min(found)
            self.is_open = False
            self.answer_start = self._length - len(text) + at + len(end) * (end == THINK_END)
        self._tail = text[-_LONGEST_TAG:]
