"""The engine's interface to llguidance: constraints for new sequences, and each step's bitmasks."""

import numpy as np
from llguidance import LLExecutor, LLMatcher
from llguidance.numpy import allocate_token_bitmask, fill_next_token_bitmask_par

from stateline.grammar.compiler import GrammarCompiler
from stateline.grammar.constraint import Constraint, ThinkingBudget
from stateline.protocol.vocabulary import Vocabulary
from stateline.sampling_params import SamplingParams


class GrammarBackend:
    """Compiles grammars and computes token bitmasks, for one tokenizer."""

    def __init__(self, vocabulary: Vocabulary, vocab_size: int) -> None:
        self.compiler = GrammarCompiler(vocabulary, vocab_size)
        self._vocab_size = self.compiler.tokenizer.vocab_size
        self._threads = LLExecutor()

    def constraint(
        self,
        grammar: LLMatcher | None,
        stop_token_ids: frozenset[int],
        prompt: list[int],
        params: SamplingParams,
    ) -> Constraint:
        """Return a new sequence's constraint: its grammar, its budget for thinking, or both."""
        budget = None
        if params.thinking_token_budget is not None:
            budget = ThinkingBudget(self.compiler.tokenizer, prompt, params)
        return Constraint(grammar, stop_token_ids, budget)

    def _next_token_masks(self, constraints: list[Constraint]) -> np.ndarray:
        """Return a row of bytes for each constraint: bit t % 8 of byte t // 8 allows token t.

        A grammar that has failed allows only an EOS.
        """
        words = allocate_token_bitmask(len(constraints), self._vocab_size)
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

    def bitmasks(
        self, constraints: list[Constraint], drafts: list[list[int]], query_len: int
    ) -> np.ndarray:
        """Return the masks after each prefix of the drafts, as [sequence, drafts accepted, byte].

        Past a draft that the grammar rejects, all tokens are allowed, since none is ever used.
        """
        masks = self._next_token_masks(constraints)[:, None].repeat(query_len, axis=1)
        masks[:, 1:] = 0xFF
        following = dict(enumerate(constraints))
        for taken in range(query_len - 1):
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
            masks[list(following), taken + 1] = self._next_token_masks(list(following.values()))
        return masks


def _allows(mask: np.ndarray, token_id: int) -> bool:
    return bool(mask[token_id // 8] >> token_id % 8 & 1)
