"""Translates the conversation of a request to the Messages API."""

import base64
from collections.abc import Iterable
from itertools import groupby

from stateline.entrypoints.server.codecs import anthropic_protocol as api
from stateline.entrypoints.server.codecs.chat_builder import (
    ChatBuilder,
    image_part,
    named_choice,
    text_part,
)
from stateline.entrypoints.server.generation.request import ChatPrompt
from stateline.entrypoints.server.http_errors import FieldError
from stateline.entrypoints.server.json_input import JsonObject

_SIGNATURE = "stateline:"
_MODES = {"auto": "auto", "any": "required", "none": "none"}


def read_chat(body: api.CountTokensRequest) -> ChatPrompt:
    chat = ChatBuilder("messages")
    for tool in body.tools:
        chat.add_tool(tool.name, tool.description, tool.input_schema, tool.strict)
    _add_system(chat, _parts(body.system))
    for turn in body.messages:
        _add_turn(chat, turn)

    effort, variables = body.output_config.effort, body.chat_template_kwargs
    if body.thinking and body.thinking.type in ("enabled", "adaptive"):
        variables = {"enable_thinking": True} | variables
    elif body.thinking:  # "between_tools" too, which no template can do
        effort = "none"
    choice = body.tool_choice
    return ChatPrompt(
        messages=chat.messages,
        tools=chat.tools,
        tool_choice=named_choice(choice.name) if choice.type == "tool" else _MODES[choice.type],
        parallel_tool_calls=not choice.disable_parallel_tool_use,
        reasoning_effort=effort,
        chat_template_kwargs=variables,
        continue_final_message=_is_prefilled(chat.messages),
    )


def signature(hidden_thought: str) -> str:
    """Return a thinking block's signature. Clients send it back, so it can carry the thought."""
    return _SIGNATURE + base64.b64encode(hidden_thought.encode()).decode()


def _thought(block: api.ThinkingBlock) -> str:
    if block.thinking or not (block.signature and block.signature.startswith(_SIGNATURE)):
        return block.thinking
    try:
        return base64.b64decode(block.signature.removeprefix(_SIGNATURE), validate=True).decode()
    except ValueError:
        message = "A thinking block's signature is damaged. Send it back as it came."
        raise FieldError("messages", message) from None


def _is_prefilled(messages: list[JsonObject]) -> bool:
    """Whether the last message is the start of the answer, which the model is to continue."""
    last = messages[-1] if messages else {}
    return last.get("role") == "assistant" and bool(last["content"]) and not last["tool_calls"]


def _add_turn(chat: ChatBuilder, turn: api.Turn) -> None:
    if turn.role == "user" and not turn.content:
        chat.add_message("user", [])
    for is_plain, group in groupby(turn.content, lambda it: isinstance(it, api.PlainBlock)):
        if not is_plain:
            for block in group:
                _add_block(chat, turn.role, block)
        elif turn.role == "system":
            _add_system(chat, _parts(group))
        elif (parts := _parts(group)) != [text_part("")] or turn.role == "user":
            chat.add_message(turn.role, parts)


def _add_block(chat: ChatBuilder, role: str, block: api.ContentBlock) -> None:
    match block:
        case api.ThinkingBlock() if role == "assistant":
            chat.add_thought(_thought(block))
        case api.ToolUseBlock() if role == "assistant":
            chat.add_call(block.id, block.name, block.input)
        case api.ToolResultBlock() if role == "user":
            mark = [text_part("Error:")] if block.is_error else []  # no template has a flag for it
            chat.add_result(block.tool_use_id, mark + _parts(block.content or ()))
        case _:
            raise FieldError("messages", f"The {role}'s message can't have a {block.type} block.")


def _add_system(chat: ChatBuilder, parts: list[JsonObject]) -> None:
    if kept := [part for part in parts if part != text_part("")]:
        chat.add_message("system", kept)


def _parts(blocks: Iterable[api.ContentBlock]) -> list[JsonObject]:
    parts = []
    for block in blocks:
        match block:
            case api.TextBlock(text=text) | api.ToolReferenceBlock(tool_name=text):
                parts.append(text_part(text))
            case api.DocumentBlock(title=title, context=context, source=source):
                parts += map(text_part, filter(None, (title, context, source.data)))
            case api.ImageBlock(source=api.Base64Source(data=data)):
                parts.append(image_part(f"data:image/*;base64,{data}"))
            case api.ImageBlock(source=api.UrlSource(url=url)):
                parts.append(image_part(url))
    return parts
