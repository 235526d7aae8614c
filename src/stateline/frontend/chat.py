"""Turns conversations into prompts."""

from collections.abc import Mapping, Sequence
from functools import cache
from typing import Any

from stateline import checks
from stateline.console import logger
from stateline.errors import InvalidArgumentError, UnsupportedArgumentError
from stateline.frontend.boundaries import find_boundaries
from stateline.frontend.prompts import Prompt
from stateline.frontend.tokenizer import Tokenizer, require_tokenizer

Conversation = Sequence[Mapping[str, Any]]

_MESSAGES = 'a list of messages such as {"role": "user", "content": "Hello"}'
_PARTS = {
    "text": '{"type": "text", "text": ...}',
    "image_url": '{"type": "image_url", "image_url": {"url": "data:..."}}',
    "image_pil": '{"type": "image_pil", "image_pil": image}',
    "image": '{"type": "image", "image": image}, with a PIL image and not a path or a URL',
}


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
    if not isinstance(chat_template_kwargs, Mapping | None):
        raise checks.invalid("chat_template_kwargs", "a dict", chat_template_kwargs)
    options = {
        "tools": None if tools is None else checks.items("tools", tools, "a list of tools"),
        "chat_template": chat_template,
        "add_generation_prompt": checks.flag("add_generation_prompt", add_generation_prompt),
        "continue_final_message": checks.flag("continue_final_message", continue_final_message),
        **(chat_template_kwargs or {}),
    }
    tokenizer = require_chat_template(tokenizer, options["chat_template"])
    if options["add_generation_prompt"] and options["continue_final_message"]:
        raise InvalidArgumentError(
            "continue_final_message=True can't start a new message. "
            "Pass add_generation_prompt=False too."
        )

    listed = checks.items("messages", messages, _MESSAGES)
    conversations = listed if listed and isinstance(listed[0], list | tuple) else [listed]
    prompts = [_render(conversation, tokenizer, options) for conversation in conversations]
    if options["tools"]:
        _warn_if_tools_are_unused(tokenizer.template_source(options))
    return prompts


def require_chat_template(tokenizer: Tokenizer | None, given: object) -> Tokenizer:
    tokenizer = require_tokenizer(tokenizer, "A chat")
    if given is not None:
        _check_template(checks.text("chat_template", given), tokenizer)
    elif not tokenizer.has_chat_template:
        raise InvalidArgumentError(
            "The tokenizer has no chat template, as is usual for a base model. "
            "Use generate, an instruction-tuned model, or LLM.chat's chat_template."
        )
    return tokenizer


def _check_template(template: str, tokenizer: Tokenizer) -> None:
    """Plain text, such as a path, is a valid template that takes the conversation's place."""
    if (
        "{{" not in template
        and "{%" not in template
        and template not in tokenizer.chat_template_names
    ):
        raise checks.invalid("chat_template", "Jinja source (of a file, pass its text)", template)


@cache  # a server would otherwise repeat it for every request
def _warn_if_tools_are_unused(template: str) -> None:
    if "tools" not in template:
        logger.warning(
            "The chat template doesn't use tools, so the model isn't told of them. "
            "Use a model or a template that does."
        )


def _render(conversation: object, tokenizer: Tokenizer, options: Mapping[str, Any]) -> Prompt:
    messages = checks.items("A conversation", conversation, _MESSAGES)
    if not messages:
        raise InvalidArgumentError("A conversation is empty. Give it at least one message.")
    read = [_read_message(message) for message in messages]
    messages = [message for message, _ in read]
    text = tokenizer.render_chat(messages, options)
    token_ids = tokenizer.encode(text, add_special_tokens=False)  # a template writes its own BOS
    images = tuple(image for _, images in read for image in images)
    boundaries = find_boundaries(messages, text, token_ids, tokenizer, options)
    opens_message = not options["continue_final_message"]
    return Prompt(text, token_ids, images, boundaries=boundaries, opens_message=opens_message)


def _read_message(message: object) -> tuple[dict[str, Any], list[object]]:
    """Return the message as a template takes it, and its images."""
    if not isinstance(message, Mapping):
        raise checks.invalid("A message", 'a dict with "role" and "content"', message)
    checks.text("A message's role", message.get("role"))
    content, images = message.get("content"), []
    if content is None and message.get("tool_calls"):
        content = ""
    elif not isinstance(content, str):
        given = checks.items("A message's content", content, "a string or a list of parts")
        parts = [_read_part(part) for part in given]
        images = [part.pop("image") for part in parts if part["type"] == "image"]
        # Only the templates that know images know parts.
        content = parts if images else "\n".join(part["text"] for part in parts)
    return {**message, "content": content}, images


def _read_part(part: object) -> dict[str, Any]:
    match part:
        case str(text) | {"type": "text", "text": str(text)}:
            return {"type": "text", "text": text}
        case {"type": "image_url", "image_url": {"url": str(image)} | str(image)} | {
            "type": "image_pil",
            "image_pil": image,
        }:
            return {"type": "image", "image": image}
        case {"type": "image", "image": image} if not isinstance(image, str):  # transformers' form
            return {"type": "image", "image": image}
        case {"type": str(kind)} if kind not in _PARTS:
            raise UnsupportedArgumentError(
                f"Content of type {kind!r} isn't supported. Use one of {', '.join(_PARTS)}."
            )
        case {"type": str(kind)}:
            raise checks.invalid("A part of a message", _PARTS[kind], part)
    raise checks.invalid("A part of a message", _PARTS["text"], part)
