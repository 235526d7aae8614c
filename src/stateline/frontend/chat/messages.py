"""Reads OpenAI's messages into the form that chat templates expect."""

import json
from collections.abc import Iterator, Mapping
from typing import Any

from stateline.config import checks
from stateline.errors import UnsupportedArgumentError
from stateline.frontend.chat.chat_size import MAX_NESTING, walk

Message = dict[str, Any]

_PARTS = {
    "text": '{"type": "text", "text": ...}',
    "input_text": '{"type": "input_text", "text": ...}',
    "output_text": '{"type": "output_text", "text": ...}',
    "refusal": '{"type": "refusal", "refusal": ...}',
    "thinking": '{"type": "thinking", "thinking": ...}',
    "image_url": '{"type": "image_url", "image_url": {"url": "data:..."}}',
    "image_pil": '{"type": "image_pil", "image_pil": image}',
    "image": '{"type": "image", "image": image}, with a PIL image and not a path or a URL',
}


def read_message(given: object, template: str) -> tuple[Message, list[object]]:
    """Return a copy of the message as the template takes it, and its images."""
    if not isinstance(given, Mapping):
        raise checks.invalid("A message", 'a dict with "role" and "content"', given)
    # Clients send a reply back as they got it, and templates ask only whether a key is there.
    message = {key: value for key, value in given.items() if not _is_empty(value)}
    role = checks.text("A message's role", message.get("role"))
    if role == "developer" and "developer" not in template:
        message["role"] = "system"  # OpenAI's older name for it
    if "reasoning" in message:
        message.setdefault("reasoning_content", message["reasoning"])
    if "function_call" in message and "function_call" not in template:  # the older form of a call
        call = {"type": "function", "function": message.pop("function_call")}
        message.setdefault("tool_calls", [call])
    if "tool_calls" in message:
        calls = checks.items("tool_calls", message["tool_calls"], "a list of calls")
        message["tool_calls"] = [_copy_call(call) for call in calls]

    content = given.get("content")
    if role in ("assistant", "tool", "function") and content in (None, "", []):
        content = message.get("refusal", "")
    if isinstance(content, str):
        return message | {"content": content}, []

    listed = checks.items("A message's content", content, "a string or a list of parts")
    parts = [_read_part(part) for part in listed]
    images = [part.pop("image") for part in parts if part["type"] == "image"]
    thoughts = [part["text"] for part in parts if part["type"] == "thinking"]
    if thoughts and role == "assistant" and "reasoning_content" in template:
        message.setdefault("reasoning_content", "\n".join(thoughts))
        parts = [part for part in parts if part["type"] != "thinking"]
    if images:  # only the templates that know images know parts
        parts = [part | {"type": "text"} if "text" in part else part for part in parts]
        return message | {"content": parts}, images
    return message | {"content": "\n".join(part["text"] for part in parts)}, []


def functions_called(messages: list[Message]) -> Iterator[dict[str, Any]]:
    """Yield the dict with the name and the arguments of each tool call."""
    return (_function(call) for message in messages for call in message.get("tool_calls", ()))


def parse_arguments(text: str) -> dict[str, Any] | str:
    """Return a call's arguments as a dict. Those that were cut off, or are no object, stay text."""
    try:
        arguments = json.loads(text.strip() or "{}")
        json.dumps(arguments, ensure_ascii=False).encode()  # "\ud800" parses, but isn't Unicode
    except (ValueError, RecursionError):
        return text
    if not isinstance(arguments, dict):
        return text
    return text if any(depth > MAX_NESTING for depth, _ in walk(arguments)) else arguments


def _is_empty(value: object) -> bool:
    return value is None or (isinstance(value, list) and not value)


def _function(call: dict[str, Any]) -> dict[str, Any]:
    return call.get("function", call)  # transformers' templates also take a call with no wrapper


def _copy_call(given: Any) -> dict[str, Any]:
    if hasattr(given, "model_dump"):  # as the openai package returns it
        given = given.model_dump()
    if not isinstance(given, Mapping) or not isinstance(given.get("function", given), Mapping):
        raise checks.invalid("A tool call", '{"function": {"name": ..., "arguments": ...}}', given)
    call = dict(given)
    if "function" in call:
        call["function"] = dict(call["function"])
    if _function(call).get("arguments") is None:
        _function(call)["arguments"] = {}
    return call


def _read_part(part: object) -> dict[str, Any]:
    match part:
        case (
            str(text)
            | {"type": "text" | "input_text" | "output_text", "text": str(text)}
            | {"type": "refusal", "refusal": str(text)}
        ):
            return {"type": "text", "text": text}
        case {"type": "thinking", "thinking": str(text)}:
            return {"type": "thinking", "text": text}
        case {"type": "image_url", "image_url": {"url": str(image)} | str(image)} | {
            "type": "image_pil",
            "image_pil": image,
        }:
            return {"type": "image", "image": image}
        case {"type": "image", "image": image} if not isinstance(image, str):  # transformers' form
            return {"type": "image", "image": image}
        case {"type": str(kind)} if kind not in _PARTS:
            raise UnsupportedArgumentError(
                f"Content of type {kind[:50]!r} isn't supported. Use one of {', '.join(_PARTS)}."
            )
        case {"type": str(kind)}:
            raise checks.invalid("A part of a message", _PARTS[kind], part)
    raise checks.invalid("A part of a message", _PARTS["text"], part)
