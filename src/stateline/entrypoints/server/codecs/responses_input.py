"""Translates the conversation of a request to the Responses API.

Chat templates know only functions. A custom tool becomes a function of one string, and a tool in a
namespace is called `namespace__name`.
"""

from collections.abc import Iterable, Iterator
from typing import NamedTuple

from stateline.config import checks
from stateline.entrypoints.server import request_limits as limits
from stateline.entrypoints.server.codecs import responses_protocol as api
from stateline.entrypoints.server.codecs.chat_builder import (
    ChatBuilder,
    image_part,
    named_choice,
    text_part,
)
from stateline.entrypoints.server.generation.request import ChatPrompt
from stateline.entrypoints.server.json_input import JsonObject

_CUSTOM_PARAMETERS = {
    "type": "object",
    "properties": {"input": {"type": "string"}},
    "required": ["input"],
}
_KEEP_THOUGHTS = {"preserve_thinking": True, "truncate_history_thinking": False}  # Qwen, Nemotron


class OfferedTool(NamedTuple):
    """A tool that the model may call, with the namespace that it came in."""

    tool: api.FunctionTool | api.CustomTool
    namespace: api.NamespaceTool | None = None

    @property
    def flat_name(self) -> str:
        return _flat_name(self.tool.name, self.namespace.name if self.namespace else None)


def offered_tools(body: api.ResponsesRequest) -> Iterator[OfferedTool]:
    added = (item.tools for item in body.input if isinstance(item, api.AdditionalToolsItem))
    for tool in (tool for listed in (body.tools, *added) for tool in listed):
        if isinstance(tool, api.NamespaceTool):
            yield from (OfferedTool(member, tool) for member in tool.tools)
        elif not isinstance(tool, api.UnaskedTool):
            yield OfferedTool(tool)


def read_chat(body: api.ResponsesRequest) -> ChatPrompt:
    chat, offered = ChatBuilder("input"), list(offered_tools(body))
    checks.integer("The number of tools", len(offered), high=limits.TOOLS)
    for each in offered:
        _add_tool(chat, each)
    if body.instructions:
        chat.add_message("system", [text_part(body.instructions)])
    for item in body.input:
        _add_item(chat, item)
    keeps = _KEEP_THOUGHTS if body.reasoning.context == "all_turns" else {}
    return ChatPrompt(
        messages=chat.messages,
        tools=chat.tools,
        tool_choice=_tool_choice(body.tool_choice),
        parallel_tool_calls=body.parallel_tool_calls,
        reasoning_effort=body.reasoning.effort,
        chat_template_kwargs=keeps | body.chat_template_kwargs,
    )


def _add_tool(chat: ChatBuilder, offered: OfferedTool) -> None:
    tool, namespace = offered
    # A namespace's description may be long, so only its first tool has it.
    opening = namespace.description if namespace and tool is namespace.tools[0] else None
    paragraphs = [opening, tool.description]
    if isinstance(tool, api.CustomTool) and isinstance(form := tool.format, api.GrammarInput):
        paragraphs.append(f"The input must follow this {form.syntax} grammar:\n{form.definition}")
    description = "\n\n".join(filter(None, paragraphs)) or tool.description
    if isinstance(tool, api.CustomTool):
        chat.add_tool(offered.flat_name, description, _CUSTOM_PARAMETERS, strict=False)
    else:
        chat.add_tool(offered.flat_name, description, tool.parameters, tool.strict)


def _add_item(chat: ChatBuilder, item: api.InputItem) -> None:
    match item:
        case api.MessageItem():
            chat.add_message(item.role, _parts(item.content))
        case api.AgentMessageItem():
            chat.add_message("user", _parts(item.content))
        case api.ReasoningItem():
            chat.add_thought("\n".join(part.text for part in item.content or item.summary or ()))
        case api.FunctionCallItem():
            chat.add_call(item.call_id, _flat_name(item.name, item.namespace), item.arguments)
        case api.CustomCallItem():
            name = _flat_name(item.name, item.namespace)
            chat.add_call(item.call_id, name, {"input": item.input})
        case api.CallOutputItem():
            chat.add_result(item.call_id, _parts(item.output))


def _parts(content: Iterable[api.Part]) -> list[JsonObject]:
    parts = []
    for part in content:
        match part:
            case api.ImagePart(image_url=url):
                parts.append(image_part(url))
            case (
                api.TextPart(text=text)
                | api.RefusalPart(refusal=text)
                | api.AgentPart(encrypted_content=text)
            ):
                parts.append(text_part(text))
    return parts


def _tool_choice(choice: api.ToolMode | api.NamedTool | api.AllowedTools) -> str | JsonObject:
    if isinstance(choice, api.ToolMode):
        return choice.type
    if isinstance(choice, api.NamedTool):
        return named_choice(_flat_name(choice.name, choice.namespace))
    allowed = {"mode": choice.mode, "tools": list(map(_tool_choice, choice.tools))}
    return {"type": "allowed_tools", "allowed_tools": allowed}


def _flat_name(name: str, namespace: str | None) -> str:
    return f"{namespace}__{name}" if namespace else name
