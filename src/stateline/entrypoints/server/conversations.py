"""Renders a request's conversation, by the same path as `LLM.chat`."""

from stateline.entrypoints.server.bodies import Conversation, Tokenize
from stateline.errors import InvalidArgumentError
from stateline.frontend.chat.renderer import render_conversations
from stateline.frontend.prompts import Prompt, Truncation
from stateline.frontend.tokenization.tokenizer import EncodeOptions, Tokenizer, require_tokenizer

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
    opens_reply = body.add_generation_prompt
    # Clients count a chat's tokens to learn by how much it is too long.
    must_fit = not isinstance(body, Tokenize)
    (prompt,) = render_conversations(
        body.messages,
        tokenizer,
        tools=body.tools,
        chat_template=template,
        chat_template_kwargs=body.chat_template_kwargs,
        add_generation_prompt=not body.continue_final_message
        if opens_reply is None
        else opens_reply,
        continue_final_message=body.continue_final_message,
        encoding=EncodeOptions(add_special_tokens, truncation, must_fit),
    )
    return prompt
