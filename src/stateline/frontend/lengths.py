"""Limits on a prompt's length, truncation to them, and the error for exceeding them."""

import sys
from typing import Literal, NamedTuple

from stateline.errors import ContextLengthError


class InputLimits(NamedTuple):
    """Bounds the tokenising that one request can cause, whatever the model's context length."""

    characters: int = sys.maxsize  # in a prompt's text
    tokens: int = sys.maxsize  # that a prompt's text encodes to
    batch_tokens: int = sys.maxsize  # likewise, over all the prompts of a request
    chat_values: int = sys.maxsize  # JSON values in a chat; and special tokens that it spells out


SERVER_LIMITS = InputLimits(characters=2**23, tokens=2**21, batch_tokens=2**22, chat_values=2**18)


class Truncation(NamedTuple):
    """Cuts a prompt to `tokens` tokens. Side "left" drops its start, and "right" its end."""

    tokens: int
    side: Literal["left", "right"] = "left"


def too_long(
    context_length: int | None,
    finding: str,
    remedy: str = "Shorten it",
    tokens_and_limit: tuple[int, int] | None = None,
) -> ContextLengthError:
    """Return the error for a prompt that is too long, worded so that clients recognise it.

    LiteLLM looks for "This model's maximum context length is" or "prompt is too long", and
    LangChain for the latter. They then trim their history.
    """
    opening = "The"
    if context_length is not None:
        opening = f"This model's maximum context length is {context_length} tokens, and the"
    error = ContextLengthError(f"{opening} prompt is too long. {finding}. {remedy}.")
    error.tokens_and_limit = tokens_and_limit
    return error
