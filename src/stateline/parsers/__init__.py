"""Splits a model's reply into reasoning, content and tool calls, as the text arrives."""

from stateline.parsers.deltas import ContentDelta, Delta, ReasoningDelta, ToolCallDelta
from stateline.parsers.formats import TAGS
from stateline.parsers.reply import REASONING_PARSERS, TOOL_PARSERS, ReplyParser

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
