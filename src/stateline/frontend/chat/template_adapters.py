"""Adapts a valid chat to a template that would refuse it, or leave some of it out.

Templates differ in the orders of roles that they take. Each adapter here comes with a sample chat
that shows whether a template needs it. A template gets only those that it needs, so whatever it
renders by itself is left alone.
"""

import copy
import math
import re
from collections.abc import Callable
from functools import lru_cache, partial
from itertools import count, groupby, takewhile
from typing import Any

from stateline.config import checks
from stateline.errors import InvalidArgumentError
from stateline.frontend.chat.messages import Message, functions_called
from stateline.frontend.tokenization.tokenizer import Tokenizer

Adapter = Callable[[list[Message]], list[Message]]

_INSTRUCTIONS = ("system", "developer")
_ROLES = (*_INSTRUCTIONS, "user", "assistant", "tool", "function")
_NAME_IN_ID = 256  # characters; each result repeats its call's id, after the chat's size is checked


def adapt(messages: list[Message], tokenizer: Tokenizer, options: dict[str, Any]) -> list[Message]:
    """Apply the adapters that the template needs."""
    for adapter in _needed_by(tokenizer, options["chat_template"], bool(options["tools"])):
        messages = adapter(messages)
    return messages


def _wrap_unparsed_arguments(messages: list[Message]) -> list[Message]:
    """Wrap arguments that aren't a dict in one, for a template that iterates over them."""
    for function in functions_called(messages):
        if not isinstance(function["arguments"], dict):
            function["arguments"] = {"unparsed_arguments": function["arguments"]}
    return messages


def _put_names_into_ids(messages: list[Message]) -> list[Message]:
    """Give calls Kimi's ids, functions.name:index, for a template that shows only a call's id."""
    renamed, new_ids, indices = [], {}, count()
    for message in messages:
        calls = []
        for call in message.get("tool_calls", ()):
            name = str(call.get("function", call).get("name"))[:_NAME_IN_ID]
            new_id = f"functions.{name}:{next(indices)}"
            new_ids[str(call.get("id"))] = new_id
            calls.append(call | {"id": new_id})
        changes: Message = {"tool_calls": calls} if calls else {}
        if answered := new_ids.get(str(message.get("tool_call_id", ""))):
            changes["tool_call_id"] = answered
        renamed.append(message | changes)
    return renamed


def _rename(role: str, new_role: str) -> Adapter:
    return lambda messages: [
        each | {"role": new_role} if each["role"] == role else each for each in messages
    ]


def _merge_opening_instructions(messages: list[Message]) -> list[Message]:
    opening = _opening_instructions(messages)
    return [_merged(opening), *messages[len(opening) :]] if opening else messages


def _give_later_instructions_to_the_user(messages: list[Message]) -> list[Message]:
    """Turn later system messages into the user's. Moving them first would miss the prefix cache."""
    opening = _opening_instructions(messages)
    return opening + [
        each | {"role": "user"} if each["role"] in _INSTRUCTIONS else each
        for each in messages[len(opening) :]
    ]


def _add_a_user_if_there_is_none(messages: list[Message]) -> list[Message]:
    has_user = any(each["role"] == "user" for each in messages)
    return messages if has_user else _open_with_the_user(messages)


def _put_a_user_before_an_opening_call(messages: list[Message]) -> list[Message]:
    first = next((each for each in messages if each["role"] not in _INSTRUCTIONS), {})
    return _open_with_the_user(messages) if "tool_calls" in first else messages


def _open_with_the_user(messages: list[Message]) -> list[Message]:
    opening = _opening_instructions(messages)
    rest = messages[len(opening) :]
    if rest and rest[0]["role"] == "user":
        return messages
    return [*opening, {"role": "user", "content": ""}, *rest]


def _split_parallel_calls(messages: list[Message]) -> list[Message]:
    """Give each call a turn of its own, followed by its result."""
    split, at = [], 0
    while at < len(messages):
        message, first = messages[at], at + 1
        at = first
        if len(calls := message.get("tool_calls", ())) < 2:
            split.append(message)
            continue
        while at < len(messages) and messages[at]["role"] == "tool":
            at += 1
        turns = [[message | {"tool_calls": calls[:1]}]]
        turns += [[{"role": "assistant", "content": "", "tool_calls": [it]}] for it in calls[1:]]
        places = {str(call["id"]): place for place, call in enumerate(calls) if "id" in call}
        for place, result in enumerate(messages[first:at]):
            in_order = min(place, len(calls) - 1)
            turns[places.get(str(result.get("tool_call_id")), in_order)].append(result)
        split += [each for turn in turns for each in turn]
    return split


def _merge_neighbours(messages: list[Message]) -> list[Message]:
    """Join adjacent messages of one role, for a template in which roles must alternate."""
    merged = []
    for role, group in groupby(messages, key=lambda each: each["role"]):
        adjacent = list(group)
        merged += [_merged(adjacent)] if role in ("user", "assistant") else adjacent
    return merged


def _refuse_unknown_roles(template: str, messages: list[Message]) -> list[Message]:
    for role in {each["role"] for each in messages}.difference(_ROLES):
        if f"'{role}'" not in template and f'"{role}"' not in template:
            raise checks.invalid("A message's role", f"one of {', '.join(_ROLES)}", role)
    return messages


def _opening_instructions(messages: list[Message]) -> list[Message]:
    return list(takewhile(lambda each: each["role"] in _INSTRUCTIONS, messages))


def _merged(messages: list[Message]) -> Message:
    merged = {key: value for each in messages for key, value in each.items()}
    if "tool_calls" in merged:
        merged["tool_calls"] = [call for each in messages for call in each.get("tool_calls", ())]
    contents = [each["content"] for each in messages if each["content"]]
    if all(isinstance(content, str) for content in contents):
        return merged | {"content": "\n\n".join(contents)}
    parts: list[Any] = []
    for content in contents:
        if parts:
            parts.append({"type": "text", "text": "\n\n"})
        parts += [{"type": "text", "text": content}] if isinstance(content, str) else content
    return merged | {"content": parts}


def _sample(*turns: str | list[object]) -> list[Message]:
    """Make a chat of roles. A list stands for the assistant's calls, with those arguments."""
    messages: list[Message] = []
    for at, turn in enumerate(turns):
        if isinstance(turn, str):
            messages.append({"role": turn, "content": f"sample{at}"})
            if turn == "tool":
                messages[-1]["tool_call_id"] = f"call{turns[:at].count('tool'):05}"
            continue
        calls = [
            {
                "id": f"call{place:05}",  # Mistral's template takes only ids of nine characters
                "type": "function",
                "function": {"name": f"sample{at}x{place}", "arguments": arguments},
            }
            for place, arguments in enumerate(turn)
        ]
        messages.append({"role": "assistant", "content": "", "tool_calls": calls})
    return messages


# In the order in which they apply. An adapter may rely on those that follow it.
_ADAPTERS: list[tuple[Adapter, list[Message]]] = [
    (_wrap_unparsed_arguments, _sample("user", ['{"cut": "sample99'], "tool")),
    (_rename("function", "tool"), _sample("user", [{}], "function")),
    (_rename("developer", "system"), _sample("developer", "user")),
    (_merge_opening_instructions, _sample("system", "system", "user")),
    (_give_later_instructions_to_the_user, _sample("user", "assistant", "system", "user")),
    (_add_a_user_if_there_is_none, _sample("system")),
    (_open_with_the_user, _sample("assistant", "user")),
    (_put_a_user_before_an_opening_call, _sample([{}], "tool", "user")),
    (_split_parallel_calls, _sample("user", [{}, {}], "tool", "tool")),
    (_rename("tool", "user"), _sample("user", [{}], "tool")),
    (_rename("system", "user"), _sample("system", "user")),
    (_merge_neighbours, _sample("user", "user")),
    (_put_names_into_ids, _sample("user", [{}], "tool")),
]
_SAMPLE_TOOL = {
    "type": "function",
    "function": {
        "name": "tool",
        "description": "A tool.",
        "parameters": {"type": "object", "properties": {}},
    },
}


@lru_cache(maxsize=8)
def _needed_by(tokenizer: Tokenizer, template: str, has_tools: bool) -> list[Adapter]:
    """Return the adapters with which the template renders more of their sample chats."""
    options = {
        "chat_template": template,
        "tools": [_SAMPLE_TOOL] if has_tools else None,
        "add_generation_prompt": True,
    }

    def loss(sample: list[Message], adapters: list[Adapter]) -> float:
        """Count the sample's words that aren't rendered. A refusal is worse than any number."""
        messages = copy.deepcopy(sample)
        for adapter in adapters:
            messages = adapter(messages)
        try:
            text = tokenizer.render_chat(messages, options)
        except InvalidArgumentError:
            return math.inf
        return sum(word not in text for word in re.findall(r"sample\w+", repr(sample)))

    needed: list[Adapter] = []
    for adapter, sample in reversed(_ADAPTERS):
        if loss(sample, [adapter, *needed]) < loss(sample, needed):
            needed.insert(0, adapter)
    if 0 < loss(_sample("user", "narrator", "user"), []) < math.inf:
        needed.insert(0, partial(_refuse_unknown_roles, template))
    return needed
