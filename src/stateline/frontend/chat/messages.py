"""Reads OpenAI's messages into the form that chat templates expect.

A chat's size is limited here, since a template can't be interrupted once it runs.
"""

import json
import re
from collections.abc import Iterator, Mapping
from itertools import count, groupby
from typing import Any

from stateline.config import checks
from stateline.errors import InvalidArgumentError, UnsupportedArgumentError
from stateline.frontend.lengths import InputLimits, too_long
from stateline.frontend.tokenization.tokenizer import Tokenizer

Message = dict[str, Any]

MESSAGES = 'a list of messages such as {"role": "user", "content": "Hello"}'

_MAX_NESTING = 128  # templates recurse over tools and arguments
_JSON_STRING = re.compile(r'"(?:[^"\\]++|\\.)*+"?', re.DOTALL)
_INDENT = 4  # spaces for each level, in a template's `tojson(indent=4)`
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


def read_conversation(
    name: str, conversation: object, tokenizer: Tokenizer, options: Mapping[str, Any]
) -> tuple[list[Message], tuple[object, ...]]:
    """Return copies of the messages, with their calls' arguments parsed, and their images."""
    given = checks.items("A conversation", conversation, MESSAGES)
    if not given:
        raise InvalidArgumentError("A conversation is empty. Give it at least one message.")
    size = _ChatSize(name, tokenizer)
    size.add_values([given, options])
    read = [_read_message(message, options["chat_template"]) for message in given]
    if "tool_call_id" not in options["chat_template"]:
        read = [read[at] for at in _in_order_of_calls([message for message, _ in read])]
    messages = [message for message, _ in read]
    if r"\n</think>" in options["chat_template"]:
        _drop_last_line_breaks(messages)
    size.check_characters([messages, options])  # now that the images are out of them
    for function in functions_called(messages):
        if isinstance(text := function["arguments"], str):
            size.add_json(text)
            function["arguments"] = parse_arguments(text)
    return messages, tuple(image for _, images in read for image in images)


def _read_message(given: object, template: str) -> tuple[Message, list[object]]:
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


def _in_order_of_calls(messages: list[Message]) -> Iterator[int]:
    """Yield the messages' indices, with adjacent results in the order of their calls.

    Agents send results as they finish. Where a template shows no ids, only the order pairs them.
    """
    places: dict[str, int] = {}
    numbers = count()
    for role, group in groupby(range(len(messages)), key=lambda at: messages[at]["role"]):
        indices = list(group)
        if role == "tool":
            answers = {str(messages[at].get("tool_call_id")): at for at in indices}
            if len(answers) == len(indices) and answers.keys() <= places.keys():
                indices = [answers[call_id] for call_id in sorted(answers, key=places.__getitem__)]
        else:
            calls = (call for at in indices for call in messages[at].get("tool_calls", ()))
            places |= {str(call.get("id")): next(numbers) for call in calls}
        yield from indices


def _drop_last_line_breaks(messages: list[Message]) -> None:
    """Drop the line break that ends each thought, for a template that writes its own.

    With two, a turn would differ from what the model wrote, and miss the prefix cache.
    """
    for message in messages:
        if isinstance(thought := message.get("reasoning_content"), str):
            message["reasoning_content"] = thought.removesuffix("\n")


def functions_called(messages: list[Message]) -> Iterator[dict[str, Any]]:
    """Yield the dict with the name and the arguments of each tool call."""
    return (_function(call) for message in messages for call in message.get("tool_calls", ()))


def parse_arguments(text: str) -> dict[str, Any] | str:
    """Return a call's arguments as a dict. Those that were cut off, or are no object, stay text."""
    try:
        arguments = json.loads(text.strip() or "{}")
        # Python also parses NaN, which isn't JSON, and "\ud800", which isn't Unicode.
        json.dumps(arguments, ensure_ascii=False, allow_nan=False).encode()
    except (ValueError, RecursionError):
        return text
    if not isinstance(arguments, dict):
        return text
    return text if any(depth > _MAX_NESTING for depth, _ in _walk(arguments)) else arguments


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
        # Some templates print it whole. Models write the name first, and OpenAI's SDK puts it last.
        call["function"] = dict(sorted(call["function"].items(), key=lambda it: it[0] != "name"))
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


class _ChatSize:
    """Counts one chat's JSON values and characters against the limits. Errors call it `name`."""

    def __init__(self, name: str, tokenizer: Tokenizer) -> None:
        self._name, self._tokenizer = name, tokenizer
        self._is_limited = tokenizer.limits != InputLimits()
        self._values_left = tokenizer.limits.chat_values

    def add_values(self, value: object) -> None:
        for depth, _ in _walk(value):
            self._add(1)
            if depth > _MAX_NESTING:
                raise InvalidArgumentError(
                    f"{self._name} has a value nested more than {_MAX_NESTING} deep. Flatten it."
                )

    def add_json(self, text: str) -> None:
        """Count a JSON text's values by its punctuation, without building them."""
        if self._is_limited:
            structure = _JSON_STRING.sub("", text, count=2 * self._values_left + 1)
            self._add(sum(map(structure.count, ",[{")))

    def check_characters(self, value: object) -> None:
        if self._is_limited:
            length = sum(_INDENT * depth + _own_length(item) for depth, item in _walk(value))
            self._tokenizer.check_characters(self._name, length)

    def _add(self, values: int) -> None:
        self._values_left -= values
        if self._values_left < 0:
            raise too_long(
                self._tokenizer.context_length,
                f"{self._name} has over {self._tokenizer.limits.chat_values:,} JSON values in its "
                "messages, their calls' arguments and its tools",
            )


def _walk(value: object) -> Iterator[tuple[int, object]]:
    """Yield a JSON value and all the values in it, each with its depth."""
    stack: list[Iterator[object]] = [iter([value])]
    while stack:
        for item in stack[-1]:
            yield len(stack) - 1, item
            if isinstance(item, dict | list | tuple):
                stack.append(iter(item.values() if isinstance(item, dict) else item))
                break
        else:
            stack.pop()


def _own_length(value: object) -> int:
    """Return the characters in a string, or in a dict's keys."""
    if isinstance(value, dict):
        return sum(len(str(key)) for key in value)
    return len(value) if isinstance(value, str) else 0
