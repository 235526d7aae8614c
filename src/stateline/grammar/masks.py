"""Follows each sequence through its grammar, and says which tokens may come next."""

from functools import cached_property

import numpy as np
from llguidance import LLExecutor, LLMatcher
from llguidance.numpy import allocate_token_bitmask, fill_next_token_bitmask_par

from stateline.grammar.compiler import error_of
from stateline.grammar.thinking_budget import ThinkingBudget


class Constraint:
    """One sequence's place in its grammar and in its budget for thinking. It may lack either.

    A preemption keeps the output, and so leaves this be.
    """

    def __init__(
        self,
        compiled: LLMatcher | None,
        stop_token_ids: frozenset[int],
        budget: ThinkingBudget | None = None,
    ) -> None:
        self._compiled = compiled
        self.stop_token_ids = stop_token_ids
        self.budget = budget

    @cached_property
    def matcher(self) -> LLMatcher | None:
        """Copied on first use, so that a long queue takes no memory."""
        return self._compiled and self._compiled.deep_copy()

    def fork(self) -> "Constraint":
        """Not every grammar can be rolled back, so drafts are tried on a copy."""
        return Constraint(self.matcher, self.stop_token_ids, self.budget and self.budget.fork())

    def advance(self, token_id: int) -> None:
        if self.matcher:
            self.matcher.consume_token(token_id)
        if self.budget:
            self.budget.advance(token_id)

    @property
    def is_spent(self) -> bool:
        """Whether it will allow every token from now on."""
        return not self._compiled and not (self.budget and not self.budget.is_over)

    @property
    def error(self) -> str | None:
        if not (self.matcher and self.matcher.is_error()):
            return None
        return f"The grammar can't be followed any further: {error_of(self.matcher)}"


class Masker:
    def __init__(self, tokens: int) -> None:
        self._tokens = tokens
        self._threads = LLExecutor()

    def masks(self, constraints: list[Constraint]) -> np.ndarray:
        """A row of bytes for each, in which bit t % 8 of byte t // 8 allows token t.

        A grammar that has failed allows only an EOS.
        """
        words = allocate_token_bitmask(len(constraints), self._tokens)
        matchers = [(each.matcher, index) for index, each in enumerate(constraints) if each.matcher]
        if matchers:
            fill_next_token_bitmask_par(self._threads, matchers, words)
        masks = words.view(np.uint8)
        for mask, constraint in zip(masks, constraints, strict=True):
            if constraint.matcher and constraint.matcher.is_accepting():
                for token_id in constraint.stop_token_ids:
                    mask[token_id // 8] |= 1 << token_id % 8
            forced = constraint.budget.forced_token if constraint.budget else None
            # A grammar may first need to finish a character.
            if forced is not None and _allows(mask, forced):
                mask[:] = 0
                mask[forced // 8] = 1 << forced % 8
        return masks

    def masks_along(
        self, constraints: list[Constraint], drafts: list[list[int]], width: int
    ) -> np.ndarray:
        """[constraint, drafts taken, byte]. Past a draft that can't be taken, all is allowed."""
        masks = self.masks(constraints)[:, None].repeat(width, axis=1)
        masks[:, 1:] = 0xFF
        following = dict(enumerate(constraints))
        for taken in range(width - 1):
            following = {
                index: constraint if taken else constraint.fork()
                for index, constraint in following.items()
                if taken < len(drafts[index])
                and (token_id := drafts[index][taken]) not in constraint.stop_token_ids
                and _allows(masks[index, taken], token_id)
            }
            if not following:
                break
            for index, constraint in following.items():
                constraint.advance(drafts[index][taken])
            masks[list(following), taken + 1] = self.masks(list(following.values()))
        return masks


def _allows(mask: np.ndarray, token_id: int) -> bool:
    return bool(mask[token_id // 8] >> token_id % 8 & 1)
