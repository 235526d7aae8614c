"""Structured output in the engine: sequences wait for their grammars, and then get bitmasks."""

from collections import OrderedDict
from concurrent.futures import FIRST_COMPLETED, wait
from functools import cached_property
from typing import TYPE_CHECKING

from stateline.config.structured_outputs import StructuredOutputsParams
from stateline.engine.sequence import Sequence
from stateline.errors import InvalidArgumentError
from stateline.protocol.engine_messages import EngineOutput
from stateline.protocol.vocabulary import Vocabulary
from stateline.protocol.worker_messages import GrammarBitmask

if TYPE_CHECKING:
    from llguidance import LLMatcher

    from stateline.grammar.backend import GrammarBackend
    from stateline.grammar.compiler import Compilation
    from stateline.grammar.constraint import Constraint

# A client sends the same schema again and again.
CACHED_GRAMMARS, CACHED_BYTES = 32, 64 * 2**20
_WAIT_SECONDS = 0.005  # short, since new requests may be arriving


class GrammarManager:
    """Tracks the sequences that have a grammar or a budget for thinking."""

    def __init__(self, vocabulary: Vocabulary | None, vocab_size: int) -> None:
        self._vocabulary, self._vocab_size = vocabulary, vocab_size
        self._cache: OrderedDict[StructuredOutputsParams, Compilation] = OrderedDict()
        self._compiling: dict[StructuredOutputsParams, Compilation] = {}
        self._waiting: dict[Compilation, dict[int, Sequence]] = {}
        self._ready: dict[int, Sequence] = {}
        self._failures: dict[int, EngineOutput] = {}
        self.constraints: dict[int, Constraint] = {}  # by sequence, from compiled until finished

    @cached_property
    def backend(self) -> "GrammarBackend":
        """Built on first use. That indexes the vocabulary, which can take a second."""
        if not (self._vocabulary and self._vocabulary.eos_token_ids):
            raise InvalidArgumentError(
                "Structured output, or a budget for thinking, needs a tokenizer with an EOS."
            )
        from stateline.grammar.backend import GrammarBackend

        return GrammarBackend(self._vocabulary, self._vocab_size)

    @property
    def num_waiting(self) -> int:
        """How many sequences `take_compiled` has yet to return."""
        return sum(map(len, self._waiting.values())) + len(self._ready) + len(self._failures)

    def add(self, sequence: Sequence) -> None:
        try:
            compiler = self.backend.compiler
        except InvalidArgumentError as error:
            self._failures[sequence.id] = EngineOutput.invalid(sequence.id, str(error))
            return
        if (params := sequence.request.params.structured_outputs) is None:
            self._make_ready(sequence, None)
            return
        if params not in self._compiling:
            cached = self._cache.pop(params, None)
            self._compiling[params] = cached or compiler.start(params)
        self._waiting.setdefault(self._compiling[params], {})[sequence.id] = sequence

    def abort(self, sequence_id: int) -> None:
        for by_id in (self.constraints, self._ready, self._failures):
            by_id.pop(sequence_id, None)
        for params, compilation in self._compiling.items():
            sequences = self._waiting[compilation]
            if sequences.pop(sequence_id, None) and not sequences:
                compilation.cancel()
                del self._waiting[compilation], self._compiling[params]
                return

    def clear(self) -> None:
        for compilation in self._compiling.values():
            compilation.cancel()
        self._compiling, self._waiting, self._ready, self._failures = {}, {}, {}, {}
        self.constraints = {}

    def take_compiled(self, *, block: bool) -> tuple[list[Sequence], list[EngineOutput]]:
        """Return the sequences that may now run, and the errors of those that never will.

        With `block`, first wait a moment for a grammar, so that an idle engine doesn't spin.
        """
        if block:
            wait(list(self._waiting), _WAIT_SECONDS, FIRST_COMPLETED)
        for params in [params for params, each in self._compiling.items() if each.done()]:
            self._finish_compiling(params)
        ready, failures = list(self._ready.values()), list(self._failures.values())
        self._ready, self._failures = {}, {}
        return ready, failures

    def constrained(self, batch: list[Sequence]) -> list[Sequence]:
        """Return those of a step's sequences that sample under a bitmask."""
        if not self.constraints:
            return []
        return [
            seq for seq in batch if seq.decoding and not seq.failed and seq.id in self.constraints
        ]

    def bitmask(
        self, sequences: list[Sequence], drafts: dict[int, list[int]], query_len: int
    ) -> GrammarBitmask:
        constraints = [self.constraints[sequence.id] for sequence in sequences]
        ahead = [drafts.get(sequence.row, []) for sequence in sequences]
        bits = self.backend.bitmasks(constraints, ahead, query_len)
        firsts = {sequence.row: index * query_len for index, sequence in enumerate(sequences)}
        return GrammarBitmask(firsts, bits.reshape(-1, bits.shape[2]))

    def advance(self, outputs: list[EngineOutput]) -> list[int]:
        """Feed new tokens to the grammars. Return the sequences that failed, and mark their
        outputs with the cause."""
        failed = []
        for output in outputs if self.constraints else ():
            if not (constraint := self.constraints.get(output.sequence_id)):
                continue
            if output.finish_reason != "stop":
                for token_id in output.token_ids:
                    constraint.advance(token_id)
            if error := constraint.error:
                output.finish_reason, output.error, output.is_callers_fault = "error", error, True
                failed.append(output.sequence_id)
            elif output.finish_reason or constraint.is_spent:
                del self.constraints[output.sequence_id]
        return failed

    def _finish_compiling(self, params: StructuredOutputsParams) -> None:
        compilation = self._compiling.pop(params)
        sequences = self._waiting.pop(compilation)
        if error := compilation.exception():
            message = f"The grammar can't be compiled: {error}"
            self._failures |= {id_: EngineOutput.invalid(id_, message) for id_ in sequences}
            return
        for sequence in sequences.values():
            self._make_ready(sequence, compilation.result())
        self._cache[params] = compilation
        cached = self._cache.values()
        while len(cached) > CACHED_GRAMMARS or sum(it.memory_bytes for it in cached) > CACHED_BYTES:
            self._cache.popitem(last=False)

    def _make_ready(self, sequence: Sequence, grammar: "LLMatcher | None") -> None:
        request = sequence.request
        self.constraints[sequence.id] = self.backend.constraint(
            grammar, sequence.stop_token_ids, request.prompt, request.params
        )
        self._ready[sequence.id] = sequence
