"""A chat as its template renders it, and the tokens of that text."""

from collections.abc import Mapping
from itertools import islice
from typing import Any

from stateline.errors import InvalidArgumentError
from stateline.frontend.escaping import Escaper
from stateline.frontend.lengths import too_long
from stateline.frontend.messages import Message
from stateline.frontend.tokenizer import EncodeOptions, Tokenizer

_NOT_VARIABLES = ("chat_template", "add_generation_prompt", "continue_final_message")


class RenderedChat:
    """Renders a chat, and encodes it so that its users' text gives no special token.

    Nearly every chat is encoded as the plain text that it is. If a user's text does spell a special
    token, `messages` and `rendering` hold an `Escaper`'s markers, and `text` is without them.
    """

    def __init__(
        self, name: str, messages: list[Message], options: Mapping[str, Any], tokenizer: Tokenizer
    ) -> None:
        self._name, self._options, self._tokenizer = name, options, tokenizer
        self._escaper: Escaper | None = None
        self.messages = messages
        self.text = self.rendering = tokenizer.render_chat(messages, options)
        tokenizer.check_characters(name, len(self.text))
        self._found = self._find_special_tokens()
        if self._found:
            self._escape(only_if_needed=True)

    def encode(self, options: EncodeOptions) -> list[int]:
        token_ids = self._encode(self.rendering, options)
        if self._escaper is None and self._has_unspelt_special_tokens(token_ids, options):
            self._escape(only_if_needed=False)
            return self._encode(self.rendering, options)
        return token_ids

    def count_tokens(self, start: int, end: int) -> int:
        """Return how many tokens a part of `rendering` has by itself."""
        options = EncodeOptions(add_special_tokens=False, must_fit=False)
        return len(self._encode(self.rendering[start:end], options))

    def render_other(self, messages: list[Message]) -> str:
        """Render other messages in the same way, as a question. Return "" if they are refused."""
        options = {**self._options, "add_generation_prompt": True, "continue_final_message": False}
        try:
            return self._tokenizer.render_chat(messages, options)
        except InvalidArgumentError:
            return ""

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

    def _escape(self, *, only_if_needed: bool) -> None:
        specials, template = self._tokenizer.special_tokens, self._options["chat_template"]
        escaper = Escaper(specials, template, self.text, set(self._found))
        messages = [escaper.mark_message(message) for message in self.messages]
        options = {
            key: value if key in _NOT_VARIABLES else escaper.mark(value)
            for key, value in self._options.items()
        }
        rendering = self.text
        if escaper.has_marked:
            rendering = self._tokenizer.render_chat(messages, options)
        if only_if_needed and (not escaper.has_marked or escaper.genuine(rendering) == self._found):
            return
        self._escaper, self._options = escaper, options
        self.messages, self.rendering, self.text = messages, rendering, escaper.unmarked(rendering)

    def _has_unspelt_special_tokens(self, token_ids: list[int], options: EncodeOptions) -> bool:
        """A tokenizer that normalises text can make one of a look-alike, such as a wide "<"."""
        added = self._tokenizer.added_ids if options.add_special_tokens else ()
        is_special = self._tokenizer.special_tokens.ids.difference(added).__contains__
        return sum(map(is_special, token_ids)) > len(self._found)
