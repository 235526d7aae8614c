"""Closes a think block once it has had its budget of tokens."""

from copy import copy

from llguidance import LLTokenizer

from stateline.config.structured_outputs import THINK_END, THINK_START
from stateline.grammar.think_block import ThinkTracker

_PROMPT_END = 16  # tokens, enough to spell an opening tag and the space after it


class ThinkingBudget:
    """Counts one sequence's tokens of thought, and then names those of the closing tag."""

    def __init__(self, tokenizer: LLTokenizer, prompt: list[int], tokens: int) -> None:
        self._tokenizer = tokenizer
        self._left = tokens
        self._closing = tuple(tokenizer.tokenize_str(THINK_END, parse_special=True))
        self._closed = 0  # how many tokens of that tag the output ends with
        is_open = self._text(prompt[-_PROMPT_END:]).rstrip().endswith(THINK_START)
        self._tracker = ThinkTracker(is_open=is_open)

    @property
    def is_over(self) -> bool:
        return self._tracker.answer_start is not None

    @property
    def forced_token(self) -> int | None:
        return self._closing[self._closed] if self._tracker.is_open and self._left <= 0 else None

    def advance(self, token_id: int) -> None:
        self._left -= self._tracker.is_open
        follows = token_id == self._closing[self._closed]
        self._closed = (self._closed + 1) % len(self._closing) if follows else 0
        self._tracker.feed(self._text([token_id]))

    def fork(self) -> "ThinkingBudget":
        forked = copy(self)
        forked._tracker = copy(self._tracker)
        return forked

    def _text(self, token_ids: list[int]) -> str:
        # The tags are ASCII, so a part of a character needn't be joined to the rest.
        known = [each for each in token_ids if each < self._tokenizer.vocab_size]
        return self._tokenizer.decode_bytes(known).decode(errors="replace")
