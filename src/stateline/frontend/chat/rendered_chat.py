"""A chat as its template renders it, and the tokens of that text."""

from bisect import bisect_left
from collections.abc import Mapping
from itertools import islice
from operator import eq
from typing import Any

from stateline.errors import InvalidArgumentError
from stateline.frontend.chat.escaping import Escaper
from stateline.frontend.chat.messages import Message
from stateline.frontend.lengths import too_long
from stateline.frontend.tokenization.tokenizer import EncodeOptions, Tokenizer

_NOT_VARIABLES = ("chat_template", "add_generation_prompt", "continue_final_message")
_QUESTION = {"role": "user", "content": "\N{SECTION SIGN}"}
_NEXT_TURN = (_QUESTION | {"role": "assistant"}, _QUESTION)


class RenderedChat:
    """Renders a chat, and encodes it so that its users' text gives no special token.

    Nearly every chat is encoded as the plain text that it is. If a user's text does spell a special
    token, `messages` and `rendering` hold an `Escaper`'s markers, and `text` is without them.
    """

    def __init__(
        self,
        name: str,
        messages: list[Message],
        options: Mapping[str, Any],
        tokenizer: Tokenizer,
        encoding: EncodeOptions,
    ) -> None:
        self._name, self._options, self._tokenizer = name, options, tokenizer
        self._escaper: Escaper | None = None
        self._counting = encoding._replace(truncation=None, must_fit=False)
        self.messages = messages
        self.text = self.rendering = tokenizer.render_chat(messages, options)
        # This comes first, so that a chat that is too long is refused before more is spent on it.
        self.token_ids = self._encode(self.text, encoding)
        self._escape_if_needed(encoding)

    def find_boundaries(self) -> tuple[int, ...]:
        """Return the token positions at which later prompts will likely diverge from this one.

        The prefix cache takes state snapshots there. Templates move and rewrite things, so this
        renders another first question, and a next turn, and sees how much of the chat each keeps.
        """
        roles = [message["role"] for message in self.messages]
        opening = 0
        if "user" in roles:
            opening = self._common_prefix([*self.messages[: roles.index("user")], _QUESTION])
        history = self._kept_by_next_turn()
        # A token may straddle a boundary, so one more is left out.
        positions = (self._tokens_before(offset) - 1 for offset in (opening, history))
        return tuple(position for position in positions if position > 0)

    def _kept_by_next_turn(self) -> int:
        """Return how many characters of `rendering` stay when the user speaks again."""
        messages, first_result = self.messages, len(self.messages)
        for at, message in reversed(list(enumerate(messages))):
            if message["role"] == "user":
                break
            if message["role"] == "tool":
                first_result = at
        # Most templates then rewrite a loop of calls from its start, so a long one needn't be
        # rendered to its end.
        if 4 * len(start := messages[: first_result + 1]) < len(messages):
            kept = self._common_prefix([*start, *_NEXT_TURN])
            if kept < self._common_prefix(start, opens_reply=False):
                return kept
        return self._common_prefix([*messages, *_NEXT_TURN])

    def _common_prefix(self, messages: list[Message], *, opens_reply: bool = True) -> int:
        """Render other messages, and return how many characters they share with `rendering`."""
        ending = {"add_generation_prompt": opens_reply, "continue_final_message": False}
        options = {**self._options, **ending}
        try:
            other, text = self._tokenizer.render_chat(messages, options), self.rendering
        except InvalidArgumentError:
            return 0
        ends = range(1, len(text) + 1)
        return bisect_left(ends, True, key=lambda end: not other.startswith(text[:end]))

    def _tokens_before(self, offset: int) -> int:
        """Count the tokens before a character of `rendering`, from whichever end is nearer."""
        if offset > len(self.rendering) // 2:
            rest = self._counting._replace(add_special_tokens=False)
            return len(self.token_ids) - len(self._encode(self.rendering[offset:], rest))
        # A token that is cut, as <think> is where <tool_call> replaces it, may become several.
        start = self._encode(self.rendering[:offset], self._counting)
        return [*map(eq, start, self.token_ids), False].index(False)

    def _encode(self, text: str, options: EncodeOptions) -> list[int]:
        if self._escaper is None:
            return self._tokenizer.encode_prompt(self._name, text, options)
        text = self._escaper.with_aliases(text)
        return self._tokenizer.encode_prompt(self._name, text, options, has_aliases=True)

    def _find_special_tokens(self) -> list[str]:
        most = self._tokenizer.limits.chat_values
        matches = self._tokenizer.special_tokens.pattern.finditer(self.text)
        found = [match[0] for match in islice(matches, most)]
        if next(matches, None):
            finding = f"{self._name} spells out over {most:,} special tokens"
            raise too_long(self._tokenizer.context_length, finding)
        return found

    def _escape_if_needed(self, encoding: EncodeOptions) -> None:
        """Encode the chat again, escaped, if a user's text has become a special token."""
        tokenizer, found = self._tokenizer, self._find_special_tokens()
        template = self._options["chat_template"]
        escaper = Escaper(tokenizer.special_tokens, template, self.text, set(found))
        tokenizer.check_characters(f"{self._name}, once escaped,", escaper.marked_length)
        messages = [escaper.mark_message(message) for message in self.messages]
        options = {
            key: value if key in _NOT_VARIABLES else escaper.mark(value)
            for key, value in self._options.items()
        }
        rendering = tokenizer.render_chat(messages, options) if escaper.has_marked else self.text
        is_forged = escaper.has_marked and escaper.genuine(rendering) != found
        # A tokenizer that normalises text can make a special token of a look-alike, as a wide "<".
        if is_forged or self._count_special_ids(encoding) > len(found):
            self._escaper, self._options, self.messages = escaper, options, messages
            self.rendering, self.text = rendering, escaper.unmarked(rendering)
            self.token_ids = self._encode(rendering, encoding)

    def _count_special_ids(self, encoding: EncodeOptions) -> int:
        added = self._tokenizer.added_ids if encoding.add_special_tokens else ()
        special_ids = self._tokenizer.special_tokens.ids.difference(added)
        return sum(map(special_ids.__contains__, self.token_ids))
