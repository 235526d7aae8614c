"""All that the engine needs of llguidance, which is imported only if a request needs it."""

from llguidance import LLMatcher

from stateline.grammar.compiler import GrammarCompiler
from stateline.grammar.masks import Constraint, Masker
from stateline.grammar.thinking_budget import ThinkingBudget
from stateline.protocol.vocabulary import Vocabulary


class GrammarBackend:
    """The compiler and the maker of bitmasks, for one tokenizer."""

    def __init__(self, vocabulary: Vocabulary, vocab_size: int) -> None:
        self.compiler = GrammarCompiler(vocabulary, vocab_size)
        self.masker = Masker(self.compiler.tokenizer.vocab_size)

    def constraint(
        self,
        grammar: LLMatcher | None,
        stop_token_ids: frozenset[int],
        prompt: list[int],
        thinking_tokens: int | None,
    ) -> Constraint:
        """Return a new sequence's constraint: its grammar, its budget for thinking, or both."""
        budget = None
        if thinking_tokens is not None:
            budget = ThinkingBudget(self.compiler.tokenizer, prompt, thinking_tokens)
        return Constraint(grammar, stop_token_ids, budget)
