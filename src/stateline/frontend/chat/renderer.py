"""Turns conversations into prompts, for `LLM.chat`, the command line and the server alike."""

from collections.abc import Mapping, Sequence
from functools import cache
from typing import Any

from stateline.config import checks
from stateline.console import logger
from stateline.errors import InvalidArgumentError
from stateline.frontend.chat.messages import MESSAGES, read_conversation
from stateline.frontend.chat.rendered_chat import RenderedChat
from stateline.frontend.chat.template_adapters import adapt
from stateline.frontend.prompts import Prompt, prompt_name, truncated
from stateline.frontend.tokenization.tokenizer import EncodeOptions, Tokenizer, require_tokenizer
from stateline.frontend.tokenization.tokenizer_files import has_jinja

Conversation = Sequence[Mapping[str, Any]]

_AS_RENDERED = EncodeOptions(add_special_tokens=False)  # a template writes its own BOS


def render_conversations(
    messages: object,
    tokenizer: Tokenizer | None,
    *,
    tools: object = None,
    chat_template: str | None = None,
    chat_template_kwargs: object = None,
    add_generation_prompt: bool = True,
    continue_final_message: bool = False,
    encoding: EncodeOptions = _AS_RENDERED,
) -> list[Prompt]:
    """Render one conversation, or each of a list of them."""
    if not isinstance(chat_template_kwargs, Mapping | None):
        raise checks.invalid("chat_template_kwargs", "a dict", chat_template_kwargs)
    options = {
        "tools": None if tools is None else checks.items("tools", tools, "a list of tools") or None,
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
    options["chat_template"] = tokenizer.template_source(options)

    listed = checks.items("messages", messages, MESSAGES)
    conversations = listed if listed and isinstance(listed[0], list | tuple) else [listed]
    prompts = []
    for index, conversation in enumerate(conversations):
        name = prompt_name(index, len(conversations))
        read, images = read_conversation(name, conversation, tokenizer, options)
        chat = RenderedChat(name, adapt(read, tokenizer, options), options, tokenizer, encoding)
        opens_message = not options["continue_final_message"]
        prompt = Prompt(chat.text, chat.token_ids, images, opens_message=opens_message)
        if encoding.truncation and len(chat.token_ids) > encoding.truncation.tokens:
            prompts.append(truncated(prompt, encoding.truncation, tokenizer))
        else:
            prompts.append(prompt._replace(boundaries=chat.find_boundaries()))
    if options["tools"]:
        _warn_if_tools_are_unused(options["chat_template"])
    return prompts


def require_chat_template(tokenizer: Tokenizer | None, given: object) -> Tokenizer:
    """Return the tokenizer, once it has a chat template or a valid one is `given`."""
    tokenizer = require_tokenizer(tokenizer, "A chat")
    if given is not None:
        template = checks.text("chat_template", given)
        if not (has_jinja(template) or template in tokenizer.chat_template_names):
            raise checks.invalid("chat_template", "Jinja source (of a file, pass its text)", given)
    elif not tokenizer.has_chat_template:
        raise InvalidArgumentError(
            "The tokenizer has no chat template, as is usual for a base model. "
            "Use generate, an instruction-tuned model, or LLM.chat's chat_template."
        )
    return tokenizer


@cache  # a server would otherwise repeat it for every request
def _warn_if_tools_are_unused(template: str) -> None:
    if "tools" not in template:
        logger.warning(
            "The chat template doesn't use tools, so the model isn't told of them. "
            "Use a model or a template that does."
        )
