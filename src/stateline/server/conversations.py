"""Takes OpenAI's messages to the form that chat templates expect, and renders them."""

from contextlib import suppress

from stateline.errors import InvalidArgumentError
from stateline.frontend.chat import render_conversations
from stateline.frontend.prompts import Prompt, Truncation, truncated
from stateline.frontend.tokenizer import Tokenizer, require_tokenizer
from stateline.server.bodies import Conversation, Object, read_json

# transformers would take these as orders, and not as a template's variables.
_RESERVED = {"chat_template", "conversation", "return_assistant_tokens_mask", "tokenize", "tools"}


def render(
    body: Conversation,
    tokenizer: Tokenizer | None,
    template: str | None,
    add_special_tokens: bool,
    truncation: Truncation | None = None,
) -> Prompt:
    if reserved := _RESERVED.intersection(body.chat_template_kwargs):
        raise InvalidArgumentError(f"chat_template_kwargs can't set {min(reserved)!r}.")
    tokenizer = require_tokenizer(tokenizer, "A chat")
    if template is None and not tokenizer.has_chat_template:
        raise InvalidArgumentError(
            "The tokenizer has no chat template, as is usual for a base model. "
            "Use /v1/completions, or start the server with --chat-template."
        )
    knows_developer = "developer" in str(template or tokenizer.pretrained.chat_template)
    opens_reply = body.add_generation_prompt
    (prompt,) = render_conversations(
        [_for_template(message, knows_developer) for message in body.messages],
        tokenizer,
        tools=body.tools or None,
        chat_template=template,
        chat_template_kwargs=body.chat_template_kwargs,
        add_generation_prompt=not body.continue_final_message
        if opens_reply is None
        else opens_reply,
        continue_final_message=body.continue_final_message,
    )
    if add_special_tokens and prompt.text:
        prompt = prompt._replace(token_ids=tokenizer.encode(prompt.text, add_special_tokens=True))
    return truncated(prompt, truncation, tokenizer)


def _for_template(given: Object, knows_developer: bool) -> Object:
    # Clients send a reply back as they got it, and templates ask only whether a key is there.
    message = {key: value for key, value in given.items() if value not in (None, [])}
    if message.get("role") in ("assistant", "tool"):
        message.setdefault("content", "")
    # OpenAI's newer name for it. Some templates silently leave out a role that they don't know.
    if message.get("role") == "developer" and not knows_developer:
        message["role"] = "system"
    if "reasoning" in message:
        message.setdefault("reasoning_content", message["reasoning"])
    calls = message.get("tool_calls")
    for call in calls if isinstance(calls, list) else ():
        match call:
            case {"function": {"arguments": str(text)} as function}:
                with suppress(InvalidArgumentError):  # a call that was cut short stays text
                    function["arguments"] = read_json(text or "{}")
    return message
