"""Turns conversations into prompts."""

from collections.abc import Mapping, Sequence
from typing import Any

from stateline import checks
from stateline.errors import InvalidArgumentError, UnsupportedArgumentError
from stateline.frontend.prompts import Prompt
from stateline.frontend.tokenizer import Tokenizer, require_tokenizer

Conversation = Sequence[Mapping[str, Any]]

_MESSAGES = 'a list of messages such as {"role": "user", "content": "Hello"}'


def render_conversations(
    messages: object,
    tokenizer: Tokenizer | None,
    *,
    tools: object = None,
    chat_template: str | None = None,
    chat_template_kwargs: object = None,
    add_generation_prompt: bool = True,
    continue_final_message: bool = False,
) -> list[Prompt]:
    """Render one conversation, or each of a list of them."""
    tokenizer = require_chat_template(tokenizer, chat_template)
    if not isinstance(chat_template_kwargs, Mapping | None):
        raise checks.invalid("chat_template_kwargs", "a dict", chat_template_kwargs)
    options = {
        "tools": None if tools is None else checks.items("tools", tools, "a list of tools"),
        "chat_template": chat_template,
        "add_generation_prompt": checks.flag("add_generation_prompt", add_generation_prompt),
        "continue_final_message": checks.flag("continue_final_message", continue_final_message),
        **(chat_template_kwargs or {}),
    }
    if options["add_generation_prompt"] and options["continue_final_message"]:
        raise InvalidArgumentError(
            "continue_final_message=True can't start a new message. "
            "Pass add_generation_prompt=False too."
        )

    listed = checks.items("messages", messages, _MESSAGES)
    conversations = listed if listed and isinstance(listed[0], list | tuple) else [listed]
    texts = [tokenizer.render_chat(_read_messages(each), options) for each in conversations]
    # A template writes its own BOS.
    return [Prompt(text, tokenizer.encode(text, add_special_tokens=False)) for text in texts]


def require_chat_template(tokenizer: Tokenizer | None, given: str | None) -> Tokenizer:
    tokenizer = require_tokenizer(tokenizer, "A chat")
    if given is not None:
        checks.text("chat_template", given)
    elif not tokenizer.has_chat_template:
        raise InvalidArgumentError(
            "The tokenizer has no chat template, as is usual for a base model. "
            "Use generate, an instruction-tuned model, or LLM.chat's chat_template."
        )
    return tokenizer


def _read_messages(conversation: object) -> list[dict[str, Any]]:
    messages = checks.items("A conversation", conversation, _MESSAGES)
    if not messages:
        raise InvalidArgumentError("A conversation is empty. Give it at least one message.")
    return [_read_message(message) for message in messages]


def _read_message(message: object) -> dict[str, Any]:
    if not isinstance(message, Mapping):
        raise checks.invalid("A message", 'a dict with "role" and "content"', message)
    checks.text("A message's role", message.get("role"))
    content = message.get("content")
    if content is None and message.get("tool_calls"):
        content = ""
    elif not isinstance(content, str):
        parts = checks.items("A message's content", content, "a string or a list of parts")
        content = "\n".join(map(_read_part, parts))
    return {**message, "content": content}


def _read_part(part: object) -> str:
    match part:
        case str(text) | {"type": "text", "text": str(text)}:
            return text
        case {"type": str(kind)} if kind != "text":
            raise UnsupportedArgumentError(
                f"Content of type {kind!r} isn't supported: prompts are text only. Leave it out."
            )
    raise checks.invalid("A part of a message", '{"type": "text", "text": ...}', part)
