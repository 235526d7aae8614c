"""Finds the places in a chat's prompt up to which later prompts will likely be the same."""

from bisect import bisect_left

from stateline.frontend.chat.messages import Message
from stateline.frontend.chat.rendered_chat import RenderedChat


def find_boundaries(chat: RenderedChat) -> tuple[int, ...]:
    """Templates move and rewrite things, so this asks the template: it renders another question,
    and the next turn, and sees how much of the chat each one keeps."""
    messages, text = chat.messages, chat.rendering

    def kept(other: list[Message]) -> int:
        rendered = chat.render_other(other)
        return bisect_left(
            range(len(text)), True, key=lambda at: not rendered.startswith(text[: at + 1])
        )

    question = {"role": "user", "content": "\N{SECTION SIGN}"}
    roles = [message["role"] for message in messages]
    opening = kept([*messages[: roles.index("user")], question]) if "user" in roles else 0
    history = kept([*messages, {"role": "assistant", "content": question["content"]}, question])
    # Each is counted from its near end. A token may straddle it, so one more is left out.
    positions = (
        chat.count_tokens(0, opening) - 1,
        len(chat.token_ids) - chat.count_tokens(history, len(text)) - 1 if history else 0,
    )
    return tuple(position for position in positions if position > 0)
