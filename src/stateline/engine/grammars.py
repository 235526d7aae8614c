"""The requests with a grammar or a budget for thinking, which are sampled under masks. They wait
here until their grammars are compiled."""

from collections import OrderedDict
from concurrent.futures import FIRST_COMPLETED, wait

from llguidance import LLMatcher

from stateline.config.structured_outputs import StructuredOutputsParams
from stateline.engine.sequence import Sequence
from stateline.grammar.compiler import Compilation, Compiler
from stateline.grammar.masks import Constraint, Masker
from stateline.grammar.thinking_budget import ThinkingBudget
from stateline.grammar.vocabulary import Vocabulary
from stateline.protocol.engine_messages import EngineOutput
from stateline.protocol.worker_messages import GrammarBitmask

KEPT_GRAMMARS = 32  # a client sends the same schema again and again
_WAIT_SECONDS = 0.005  # short, since the engine's caller may have new requests for it


class Grammars:
    def __init__(self, vocabulary: Vocabulary, vocab_size: int) -> None:
        self._compiler = Compiler(vocabulary, vocab_size)
        self._masker = Masker(self._compiler.tokenizer.vocab_size)
        self._compiled: OrderedDict[StructuredOutputsParams, Compilation] = OrderedDict()
        self._compiling: dict[StructuredOutputsParams, Compilation] = {}
        self._waiting: dict[Compilation, dict[int, Sequence]] = {}
        self._ready: dict[int, Sequence] = {}  # they have only a budget
        self.constraints: dict[int, Constraint] = {}  # by request, from compiled until finished

    @property
    def waiting(self) -> int:
        return sum(map(len, self._waiting.values())) + len(self._ready)

    def add(self, sequence: Sequence) -> None:
        if (params := sequence.request.params.structured_outputs) is None:
            self._ready[sequence.request.id] = self._constrain(sequence, None)
            return
        if params not in self._compiling:
            kept = self._compiled.pop(params, None)
            self._compiling[params] = kept or self._compiler.start(params)
        self._waiting.setdefault(self._compiling[params], {})[sequence.request.id] = sequence

    def abort(self, request_id: int) -> None:
        self.constraints.pop(request_id, None)
        self._ready.pop(request_id, None)
        for params, compilation in self._compiling.items():
            sequences = self._waiting[compilation]
            if sequences.pop(request_id, None) and not sequences:
                compilation.cancel()
                del self._waiting[compilation], self._compiling[params]
                return

    def clear(self) -> None:
        for compilation in self._compiling.values():
            compilation.cancel()
        self._compiling, self._waiting, self._ready, self.constraints = {}, {}, {}, {}

    def wait_briefly(self) -> None:
        wait(list(self._waiting), _WAIT_SECONDS, FIRST_COMPLETED)

    def take_compiled(self) -> tuple[list[Sequence], list[EngineOutput]]:
        """Return the sequences that may now run, and the errors of those that never will."""
        ready, failed, self._ready = list(self._ready.values()), [], {}
        for params in [params for params, each in self._compiling.items() if each.done()]:
            compilation = self._compiling.pop(params)
            sequences = self._waiting.pop(compilation)
            if error := compilation.exception():
                message = f"The grammar can't be compiled: {error}"
                failed += [EngineOutput.invalid(request_id, message) for request_id in sequences]
                continue
            ready += [self._constrain(seq, compilation.result()) for seq in sequences.values()]
            self._compiled[params] = compilation
            if len(self._compiled) > KEPT_GRAMMARS:
                self._compiled.popitem(last=False)
        return ready, failed

    def constrained(self, members: list[Sequence]) -> list[Sequence]:
        """Those of a step's sequences that sample a token under a grammar."""
        if not self.constraints:
            return []
        live = (seq for seq in members if seq.decoding and not seq.failed)
        return [seq for seq in live if seq.request.id in self.constraints]

    def masks(
        self, sequences: list[Sequence], drafts: dict[int, list[int]], width: int
    ) -> GrammarBitmask:
        constraints = [self.constraints[sequence.request.id] for sequence in sequences]
        ahead = [drafts.get(sequence.row, []) for sequence in sequences]
        bits = self._masker.masks_along(constraints, ahead, width)
        first_lines = {sequence.row: index * width for index, sequence in enumerate(sequences)}
        return GrammarBitmask(first_lines, bits.reshape(-1, bits.shape[2]))

    def advance(self, updates: list[EngineOutput]) -> list[int]:
        """Follow the new tokens. Return the requests that failed, whose updates now say why."""
        failed = []
        for update in updates if self.constraints else ():
            request_id = update.request_id
            if not (constraint := self.constraints.get(request_id)):
                continue
            if update.finish_reason != "stop":
                for token_id in update.token_ids:
                    constraint.advance(token_id)
            if error := constraint.error:
                update.finish_reason, update.error, update.is_callers_fault = "error", error, True
                failed.append(request_id)
            elif update.finish_reason or constraint.is_spent:
                del self.constraints[request_id]
        return failed

    def _constrain(self, sequence: Sequence, matcher: LLMatcher | None) -> Sequence:
        request, budget = sequence.request, None
        if (tokens := request.params.thinking_token_budget) is not None:
            budget = ThinkingBudget(self._compiler.tokenizer, request.prompt, tokens)
        self.constraints[request.id] = Constraint(matcher, sequence.stop_token_ids, budget)
        return sequence
