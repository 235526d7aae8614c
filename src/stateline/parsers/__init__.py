"""Splits a model's reply into reasoning, content and tool calls, as the text arrives."""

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
