"""What restricts one sequence's next token: its grammar, its thinking budget, or both."""

from copy import copy
from dataclasses import dataclass
from functools import cached_property

from llguidance import LLMatcher, LLTokenizer

from stateline.config.structured_outputs import THINK_END, THINK_START
from stateline.grammar.compiler import error_of
from stateline.grammar.think_block import ThinkTracker
from stateline.sampling_params import SamplingParams

_PROMPT_END = 16  # tokens, enough to spell an opening tag and the space after it


class ThinkingBudget:
    """Counts the tokens in a sequence's think block, and forces `</think>` once they run out."""

    def __init__(self, tokenizer: LLTokenizer, prompt: list[int], params: SamplingParams) -> None:
        self._tokenizer = tokenizer
        self._left = params.thinking_token_budget or 0
        self._closing = tuple(tokenizer.tokenize_str(THINK_END, parse_special=True))
        self._closed = 0  # how many tokens of that tag the output ends with
        is_open = self._text(prompt[-_PROMPT_END:]).rstrip().endswith(THINK_START)
        self._tracker = ThinkTracker(params, is_open=is_open)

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


@dataclass
class Constraint:
    """Tracks one sequence's progress through its grammar and its thinking budget.

    It follows only the output, so a preemption leaves it as it is.
    """

    compiled: LLMatcher | None  # shared with other sequences, so never advanced
    stop_token_ids: frozenset[int]
    budget: ThinkingBudget | None

    @cached_property
    def matcher(self) -> LLMatcher | None:
        """This sequence's copy of the grammar. It is made late, so waiting takes no memory."""
        return self.compiled and self.compiled.deep_copy()

    def fork(self) -> "Constraint":
        """Return a copy on which to try drafts, since not every grammar can be rolled back."""
        return Constraint(self.matcher, self.stop_token_ids, self.budget and self.budget.fork())

    def advance(self, token_id: int) -> None:
        if self.matcher:
            self.matcher.consume_token(token_id)
        if self.budget:
            self.budget.advance(token_id)

    @property
    def is_spent(self) -> bool:
        """Whether it will allow every token from now on."""
        return not self.compiled and (self.budget is None or self.budget.is_over)

    @property
    def error(self) -> str | None:
        if not (self.matcher and self.matcher.is_error()):
            return None
        return f"The grammar can't be followed any further: {error_of(self.matcher)}"
