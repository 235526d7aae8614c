"""The reasoning parser, which reads the think block at the start of a reply."""

import json
import re
from dataclasses import replace
from itertools import groupby

from stateline.config.structured_outputs import THINK_END, THINK_START, ThinkBlock
from stateline.parsers.deltas import ContentDelta, Delta, DeltaWriter, ToolCallDelta
from stateline.parsers.scanner import Scan, Scanner
from stateline.parsers.tool_formats import ToolFormat
from stateline.parsers.tools import Tools

_LINE_BREAKS = re.compile(r"\n*")


def think_block_after(prompt_text: str) -> ThinkBlock | None:
    """Return whether a prompt has opened a think block, allows one, or has turned thinking off.

    Only the prompt's end counts, since a user's message may mention the tags too.
    """
    end = prompt_text.rstrip()
    if end.endswith(THINK_END):  # how templates turn thinking off
        return None
    return "open" if end.endswith(THINK_START) else "optional"


def read_think_block(
    scanner: Scanner,
    writer: DeltaWriter,
    think_block: ThinkBlock,
    tool_format: ToolFormat | None,
    tools: Tools,
) -> Scan[None]:
    """Write the think block as reasoning. If there is none, leading space is left unclaimed."""
    has_tag = yield from scanner.accept_after_space(THINK_START)
    if not has_tag and think_block != "open":
        return
    space = scanner.claim()
    start = "" if has_tag else space
    if tool_format and not tools.constrained:
        yield from _read_thought_with_calls(scanner, writer, start, tool_format, tools)
        return
    # Under a grammar, a call that opens is made, so it ends the thought at once.
    ends = (THINK_END, tool_format.tag + tool_format.after_tag) if tool_format else (THINK_END,)
    writer.reasoning(start)
    yield from scanner.until(ends, writer.reasoning)
    yield from _close(scanner)


def _close(scanner: Scanner) -> Scan[bool]:
    is_closed = yield from scanner.accept(THINK_END)
    yield from scanner.span(_LINE_BREAKS)
    scanner.claim()
    return is_closed


def _read_thought_with_calls(
    scanner: Scanner, writer: DeltaWriter, start: str, tool_format: ToolFormat, tools: Tools
) -> Scan[None]:
    """Read a think block that may hold tool calls, since models forget to close it.

    Such calls are reasoning if an answer follows, and real calls if none does. So the text is held
    back from the first call until that is known.
    """
    thought = Scanner()
    found = DeltaWriter()
    scan = tool_format.read(thought, found, replace(tools, any_name=False))
    pieces: list[str] = []
    held: list[Delta] = []
    passed = 0  # characters

    def feed(text: str) -> None:
        nonlocal passed
        pieces.append(text)
        thought.add(text)
        next(scan, None)
        for delta in found.drain():
            if isinstance(delta, ContentDelta) and not held:
                writer.reasoning(delta.text)
                passed += len(delta.text)
            else:
                held.append(delta)

    feed(start)
    yield from scanner.until((THINK_END,), feed)
    is_closed = yield from _close(scanner)
    thought.ended, thought.finish_reason = True, None if is_closed else scanner.finish_reason
    feed("")
    is_cut_off = not is_closed and scanner.finish_reason in ("length", "abort")
    whole = _whole_calls(held)
    if whole and (all(whole) or (whole[0] and is_cut_off)):
        yield from scanner.skip_space()
        is_last = not (yield from scanner.peek())
        ends_with_call = isinstance(held[-1], ToolCallDelta)
        if is_last and (ends_with_call or not (is_closed or is_cut_off)):
            for delta in held:
                writer.replay(delta)
            return
    writer.reasoning("".join(pieces)[passed:])


def _whole_calls(deltas: list[Delta]) -> list[bool]:
    """Return, for each call, whether its arguments are complete JSON."""
    calls = (delta for delta in deltas if isinstance(delta, ToolCallDelta))
    by_call = groupby(calls, key=lambda delta: delta.index)
    return [_is_json("".join(delta.arguments for delta in call)) for _, call in by_call]


def _is_json(text: str) -> bool:
    try:
        json.loads(text)
    except (ValueError, RecursionError):
        return False
    return True
