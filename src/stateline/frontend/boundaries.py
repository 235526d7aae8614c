"""Finds the places in a chat's prompt up to which later prompts will likely be the same."""

from bisect import bisect_left
from collections.abc import Mapping
from typing import Any

from stateline.errors import InvalidArgumentError
from stateline.frontend.tokenizer import Tokenizer


def find_boundaries(
    messages: list[dict[str, Any]],
    text: str,
    token_ids: list[int],
    tokenizer: Tokenizer,
    options: Mapping[str, Any],
) -> tuple[int, ...]:
    """Templates move and rewrite things, so this asks the template: it renders another question,
    and the next turn, and sees how much of `text` each one keeps."""

    def kept(other: list[dict[str, Any]]) -> int:
        plain = {**options, "add_generation_prompt": True, "continue_final_message": False}
        try:
            rendered = tokenizer.render_chat(other, plain)
        except InvalidArgumentError:  # the made-up conversation may break one of its rules
            return 0
        return bisect_left(
            range(len(text)), True, key=lambda at: rendered[: at + 1] != text[: at + 1]
        )

    def encode(part: str) -> list[int]:
        return tokenizer.encode(part, add_special_tokens=False)

    question = {"role": "user", "content": "\N{SECTION SIGN}"}
    roles = [message["role"] for message in messages]
    opening = kept([*messages[: roles.index("user")], question]) if "user" in roles else 0
    history = kept([*messages, {"role": "assistant", "content": question["content"]}, question])
    # Each is counted from its near end. A token may straddle it, so one more is left out.
    positions = len(encode(text[:opening])) - 1, len(token_ids) - len(encode(text[history:])) - 1
    return tuple(position for position in positions if position > 0)
