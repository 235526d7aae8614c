"""The stream of events that every API's reply is written from.

A streamed reply takes deltas many times, and a plain reply takes them once, so the two agree.
"""

import uuid
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from stateline.entrypoints.async_engine import OutputStream
from stateline.entrypoints.server.generation.request import GenerationRequest
from stateline.frontend.request_state import RequestState
from stateline.frontend.tokenization.tokenizer import Tokenizer
from stateline.outputs import Logprob
from stateline.parsers import Delta, ReplyParser

PositionLogprobs = dict[int, Logprob]  # by token id, with the actual token first


@dataclass(slots=True)
class ChoiceDelta:
    """A copy of what one choice has generated since its last delta."""

    index: int  # among the choices of all the request's prompts
    request: RequestState
    is_first: bool
    text: str
    token_ids: list[int]
    logprobs: list[PositionLogprobs] | None
    finish_reason: str | None
    stop_reason: int | str | None
    parsed: Sequence[Delta] = ()  # a chat's text, split into reasoning, content and tool calls


def new_call_id() -> str:
    """Return an id for a tool call. Mistral's templates take back only nine letters or digits."""
    return uuid.uuid4().hex[:9]


class _ChoiceReader:
    """Remembers how much of one choice's output has been taken."""

    def __init__(self, request: RequestState, choice: int, index: int, only_scores: bool) -> None:
        self.request, self.tokens_taken = request, 0
        self._completion, self._index = request.output.outputs[choice], index
        self._characters_taken = 0
        self._is_first = True
        self._only_scores = only_scores  # the engine samples a token all the same

    @property
    def awaits_prompt_logprobs(self) -> bool:
        """Whether the first choice, which scores the prompt for all, is still doing so."""
        first = self.request.output.outputs[0]
        return not (first.token_ids or first.finish_reason)

    def take(self) -> ChoiceDelta:
        completion, start = self._completion, self.tokens_taken
        head = self._index, self.request, self._is_first
        self._is_first = False
        logprobs = None if completion.logprobs is None else completion.logprobs[start:]
        if self._only_scores:
            reason = "length" if completion.token_ids else completion.finish_reason
            return ChoiceDelta(*head, "", [], logprobs and [], reason, None)
        text = self.request.settled_text(completion.index)[self._characters_taken :]
        token_ids = completion.token_ids[start:]
        self._characters_taken += len(text)
        self.tokens_taken += len(token_ids)
        reasons = completion.finish_reason, completion.stop_reason
        return ChoiceDelta(*head, text, token_ids, logprobs, *reasons)


class Generation:
    """A checked request: the engine's `requests` for its prompts, and their deltas and usage.

    Deltas are copied on the event loop, where the outputs change. They are parsed as they are
    iterated, so that a thread can parse and write the large ones.
    """

    def __init__(
        self,
        asked: GenerationRequest,
        model: str,
        requests: list[RequestState],
        tokenizer: Tokenizer | None,
        parser: ReplyParser | None = None,
    ) -> None:
        self.model, self.requests, self.tokenizer = model, requests, tokenizer
        self.prompt_tokens = sum(request.num_prompt_tokens for request in requests)
        self._readers = [
            _ChoiceReader(request, choice, place * asked.n + choice, asked.max_tokens == 0)
            for place, request in enumerate(requests)
            for choice in range(asked.n)
        ]
        self._parsers = [parser.fork() for _ in self._readers] if parser else []
        self._returns_prompt = asked.returns_prompt
        self._scores_prompt = requests[0].output.prompt_logprobs is not None
        self._held: set[int] = set()

    @property
    def completion_tokens(self) -> int:
        """The tokens of the deltas that have been taken."""
        return sum(reader.tokens_taken for reader in self._readers)

    @property
    def cached_tokens(self) -> int:
        return sum(request.output.num_cached_tokens for request in self.requests)

    @property
    def reasoning_tokens(self) -> int:
        return sum(map(self.requests[0].reasoning_tokens, range(len(self._parsers))))

    def take(self, changed: list[int]) -> tuple[int, Iterator[ChoiceDelta]]:
        """Return how many tokens the changed choices' deltas describe, and the deltas."""
        if self._scores_prompt:  # a cache hit lets other choices overtake the first, so they wait
            waiting = self._held.union(changed)
            self._held = {at for at in waiting if self._readers[at].awaits_prompt_logprobs}
            changed = sorted(waiting - self._held)
        tokens, deltas = 0, []
        for index in changed:
            deltas.append(delta := self._readers[index].take())
            tokens += len(delta.token_ids)
            if delta.is_first and self._returns_prompt:
                tokens += len(delta.request.output.prompt_token_ids)
        return tokens, map(self._parse, deltas) if self._parsers else iter(deltas)

    async def take_all(self, stream: OutputStream) -> Iterator[ChoiceDelta]:
        """Wait for the end, and return one delta for each choice."""
        async for _ in stream:
            pass
        deltas = [reader.take() for reader in self._readers]
        return map(self._parse, deltas) if self._parsers else iter(deltas)

    def _parse(self, delta: ChoiceDelta) -> ChoiceDelta:
        parser = self._parsers[delta.index]
        delta.parsed = parsed = parser.feed(delta.text)
        if delta.finish_reason:
            parsed += parser.finish(delta.finish_reason)
        return delta
