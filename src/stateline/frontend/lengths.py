"""The limit on a prompt's length: truncating to it, and refusing what passes it."""

from typing import Literal, NamedTuple

from stateline.errors import ContextLengthError


class Truncation(NamedTuple):
    """Cuts a prompt to `tokens` tokens. Side "left" drops its start, and "right" its end."""

    tokens: int
    side: Literal["left", "right"] = "left"

    def apply(self, token_ids: list[int]) -> list[int]:
        return token_ids[-self.tokens :] if self.side == "left" else token_ids[: self.tokens]


def too_long(limit: int, finding: str, remedy: str = "Shorten it") -> ContextLengthError:
    """Word an overflow so that clients recognise it, and can trim their history.

    LiteLLM looks for "This model's maximum context length is", and LangChain for "prompt is too
    long".
    """
    return ContextLengthError(
        f"This model's maximum context length is {limit} tokens, and the prompt is too long. "
        f"{finding}. {remedy}."
    )
