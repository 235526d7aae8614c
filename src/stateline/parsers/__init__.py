"""Streaming tool-call and reasoning parsers, which split a reply into deltas as its text arrives.

Start at `reply_parser`. `tool_formats` has each model family's syntax, and `call_grammar` writes
the grammar that forces it.
"""

from stateline.parsers.deltas import ContentDelta, Delta, ReasoningDelta, ToolCallDelta
from stateline.parsers.reply_parser import REASONING_PARSERS, TOOL_PARSERS, ReplyParser
from stateline.parsers.tool_formats import TAGS

__all__ = [
    "REASONING_PARSERS",
    "TAGS",
    "TOOL_PARSERS",
    "ContentDelta",
    "Delta",
    "ReasoningDelta",
    "ReplyParser",
    "ToolCallDelta",
]
