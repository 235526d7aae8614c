"""Keeps users' text from becoming special tokens in a chat's prompt.

A template joins its own text and its users' into one string, and may trim, quote or edit theirs on
the way. So a chat is rendered a second time, with markers in the users' strings wherever a special
token could overlap them. The special tokens that are still whole are the template's, and those in
the assistant's content. All the others are encoded as text.
"""

import json
import re
from collections.abc import Mapping
from functools import lru_cache
from itertools import islice
from typing import Any

from stateline.errors import InvalidArgumentError
from stateline.frontend.chat.messages import Message
from stateline.frontend.tokenization.special_tokens import SpecialTokens, any_of

# Rare ideographs. They are printable and have no case, so no filter of Jinja's changes them.
_MARKERS = range(0x20000, 0x2A6D7)
# As itself, or as the escape that `tojson(ensure_ascii=True)` writes.
_MARKER_SPELLING = re.compile(r"[\U00020000-\U0002a6d6]|\\ud8[4-6][0-9a-f]\\ud[0-9a-f]{3}")
# Templates compare these with other strings, or build tokens of them: '<|' + role + '|>'.
_LABELS = ("role", "id", "tool_call_id")


class Escaper:
    """Puts markers into one chat's strings, to tell its template's special tokens from users'.

    `text` is the chat's plain rendering, and `found` are the special tokens in it.
    """

    def __init__(self, specials: SpecialTokens, template: str, text: str, found: set[str]) -> None:
        self._specials = specials
        self._rules = _rules_for(template, frozenset(found))
        used = {match[0] for match in _MARKER_SPELLING.finditer(text)}
        unused = (it for it in map(chr, _MARKERS) if used.isdisjoint((it, _as_json(it))))
        markers = list(islice(unused, 2))
        if len(markers) < 2:
            raise InvalidArgumentError("A chat can't hold every CJK ideograph. Leave some out.")
        # One follows each character that could begin a special token. The other precedes a string
        # that could continue one.
        self._after, self._before = markers
        self._markers = [*markers, *map(_as_json, markers)]
        self.has_marked = False
        self.marked_length = len(text) + sum(map(text.count, self._rules.openers))  # roughly

    def mark_message(self, message: Message) -> Message:
        """Return a marked copy. Thoughts and calls are marked too, since they quote users."""
        marked = self._mark_fields({key: it for key, it in message.items() if key != "tool_calls"})
        if "tool_calls" in message:
            marked["tool_calls"] = list(map(self._mark_fields, message["tool_calls"]))
        if self._is_models_own(message):
            marked["content"] = message["content"]
        return marked

    def mark(self, value: Any, *, is_label: bool = False) -> Any:
        """Return a copy of a JSON value with its strings marked, and its keys too."""
        if isinstance(value, str):
            return self._mark_string(value, is_label)
        if isinstance(value, Mapping):
            return {self.mark(key): self.mark(item) for key, item in value.items()}
        if isinstance(value, list | tuple):
            return [self.mark(item) for item in value]
        return value

    def genuine(self, marked_text: str) -> list[str]:
        """Return the special tokens of a marked rendering in which no user's text has a part."""
        matches = self._specials.pattern.finditer(marked_text)
        return [match[0] for match in matches if self._is_genuine(match)]

    def with_aliases(self, marked_text: str) -> str:
        """Return a marked rendering as `SpecialTokens.backend` takes it."""

        def alias(match: re.Match[str]) -> str:
            return self._specials.aliases[match[0]] if self._is_genuine(match) else match[0]

        return self.unmarked(self._specials.pattern.sub(alias, marked_text))

    def unmarked(self, text: str) -> str:
        for marker in self._markers:
            text = text.replace(marker, "")
        return text

    def _mark_fields(self, fields: Mapping[str, Any]) -> dict[str, Any]:
        """Mark a message or a call, either of which has labels."""
        return {
            self.mark(key, is_label=True): self.mark(value, is_label=key in _LABELS)
            for key, value in fields.items()
        }

    def _is_models_own(self, message: Message) -> bool:
        """Whether a message's content may hold special tokens that the model sampled."""
        content = message["content"]
        if message["role"] != "assistant" or not isinstance(content, str):
            return False
        return not any(token in content for token in self._specials.never_in_answers)

    def _is_genuine(self, match: re.Match[str]) -> bool:
        # A marker breaks a special token in two, unless that has only one character.
        return not match.string.startswith(self._after, match.end())

    def _mark_string(self, text: str, is_label: bool) -> str:
        rules, marked = self._rules, text
        if text in rules.names:
            return text
        if not is_label and rules.could_continue(stripped := text.strip()):
            marked = text.replace(stripped, self._before + stripped, 1)  # `trim` must still work
        for opener in rules.openers:
            marked = marked.replace(opener, opener + self._after)
        if "<" in rules.openers and "<" in text:
            for tag in rules.tags:
                marked = marked.replace("<" + self._after + tag[1:], tag)
        self.has_marked |= marked != text
        return marked


class _MarkingRules:
    """Says where a string needs markers, given the special tokens `found` in the chat.

    Names and tags that the template looks for must stay unmarked, or it would render differently.
    """

    def __init__(self, template: str, found: frozenset[str]) -> None:
        self.openers = {token[0] for token in found}
        self._endings = any_of(token[at:] for token in found for at in range(1, len(token)))
        self._middles = "\0".join(token[1:] for token in found)

        def harmless(pattern: str) -> set[str]:
            return {
                each
                for each in set(re.findall(pattern, template))
                if not any(token in each or token.startswith(each) for token in found)
            }

        self.names = harmless(r"""[.'"](\w+)""")  # as in tool.function, or part.type == 'image'
        self.tags = harmless(r"</?\w+>")  # as in content.startswith('<tool_response>')

    def could_continue(self, text: str) -> bool:
        return bool(text) and (text in self._middles or self._endings.match(text) is not None)


_rules_for = lru_cache(maxsize=32)(_MarkingRules)


def _as_json(character: str) -> str:
    return json.dumps(character)[1:-1]
