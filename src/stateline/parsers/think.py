"""The think block at the start of a reply."""

import re

from stateline.parsers.reader import Reader, Reading
from stateline.parsers.writer import Writer
from stateline.structured_outputs import THINK_END, THINK_START, ThinkBlock

_LINE_BREAKS = re.compile(r"\n*")


def think_block_after(prompt_text: str) -> ThinkBlock | None:
    """Only the prompt's end counts: a user's message may mention the tags too."""
    end = prompt_text.rstrip()
    if end.endswith(THINK_END):  # how templates turn thinking off
        return None
    return "open" if end.endswith(THINK_START) else "optional"


def read_think_block(reader: Reader, writer: Writer, block: ThinkBlock) -> Reading[None]:
    """If there is none, the space that was read in looking for it is left unclaimed."""
    if (yield from reader.accept_after_space(THINK_START)):
        reader.claim()
    elif block == "open":
        writer.reasoning(reader.claim())
    else:
        return
    yield from reader.until((THINK_END,), writer.reasoning)
    yield from reader.accept(THINK_END)
    yield from reader.span(_LINE_BREAKS)
    reader.claim()
