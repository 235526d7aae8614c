"""Writes one sequence's output as a reply's choice.

A stream asks for what is new many times, and a plain reply asks once, so the two can't differ.
"""

import uuid
from abc import ABC, abstractmethod
from typing import NamedTuple

from stateline.entrypoints.server.bodies import Chat, Completion, Generation, Object
from stateline.entrypoints.server.logprobs import CompletionLogprobs, Position, chat_logprobs
from stateline.frontend.request_state import RequestState
from stateline.frontend.tokenization.tokenizer import Tokenizer
from stateline.parsers import ContentDelta, Delta, ReasoningDelta, ReplyParser


def about_prompt(body: Generation, job: RequestState) -> Object:
    """As in vLLM, a completion has these in each choice, and a chat beside its choices."""
    fields: Object = {}
    if body.return_token_ids:
        fields["prompt_token_ids"] = job.output.prompt_token_ids
    if body.prompt_logprobs is not None:
        fields["prompt_logprobs"] = job.output.prompt_logprobs
    if isinstance(body, Chat) and body.return_prompt_text:
        fields["prompt_text"] = job.output.prompt
    return fields


class NewOutput(NamedTuple):
    """A copy of what a sequence has generated since it was last asked."""

    text: str
    token_ids: list[int]
    scores: list[Position] | None
    finish_reason: str | None
    stop_reason: int | str | None
    size: int  # the tokens that writing it goes through, with the prompt's if they are returned


class Choice(ABC):
    """One sequence's place in a reply. `take` reads the job, and `write` may run in a thread."""

    def __init__(self, body: Generation, job: RequestState, choice: int, index: int) -> None:
        self.tokens_taken = 0
        self._job, self._index = job, index
        self._completion = job.output.outputs[choice]
        self._characters_taken = 0
        returns_prompt = body.echo or about_prompt(body, job)
        self._prompt_size = len(job.output.prompt_token_ids) if returns_prompt else 0
        self._begun = False
        self._returns_ids = body.return_token_ids
        self._only_scores = body.max_tokens == 0  # the engine samples a token all the same

    @property
    def awaits_prompt_scores(self) -> bool:
        """The first choice scores the prompt for all, and a cache hit lets others overtake it."""
        output = self._job.output
        return output.prompt_logprobs is not None and not output.outputs[0].token_ids

    def take(self) -> NewOutput:
        """Return what has come since the last call."""
        completion = self._completion
        text = self._job.settled_text(completion.index)[self._characters_taken :]
        token_ids = completion.token_ids[self.tokens_taken :]
        scores = None if completion.logprobs is None else completion.logprobs[self.tokens_taken :]
        size = len(token_ids) + (0 if self._begun else self._prompt_size)
        if self._only_scores:
            return NewOutput("", [], scores and [], "length", None, size)
        self._characters_taken += len(text)
        self.tokens_taken += len(token_ids)
        reasons = completion.finish_reason, completion.stop_reason
        return NewOutput(text, token_ids, scores, *reasons, size)

    def write(self, new: NewOutput) -> Object:
        """Return the choice as a stream's chunk has it."""
        piece: Object = {
            "index": self._index,
            "logprobs": None,
            "finish_reason": new.finish_reason,
            "stop_reason": new.stop_reason,
        }
        self._write(piece, new.text, new.scores)
        if self._returns_ids:
            piece["token_ids"] = new.token_ids
        self._begun = True
        return piece

    def write_whole(self, new: NewOutput) -> Object:
        """Return the choice as a plain reply has it."""
        return self.write(new)

    @abstractmethod
    def _write(self, piece: Object, text: str, scores: list[Position] | None) -> None: ...


class TextChoice(Choice):
    """A completion's choice."""

    def __init__(
        self,
        body: Completion,
        job: RequestState,
        choice: int,
        index: int,
        tokenizer: Tokenizer | None,
    ) -> None:
        super().__init__(body, job, choice, index)
        self._body, self._logprobs = body, CompletionLogprobs(body, job, tokenizer)

    def _write(self, piece: Object, text: str, scores: list[Position] | None) -> None:
        if not self._begun:
            piece.update(about_prompt(self._body, self._job))
        echoes = self._body.echo and not self._begun
        piece["text"] = (self._job.output.prompt or "") + text if echoes else text
        if scores is not None:
            piece["logprobs"] = self._logprobs.write(scores, with_prompt=echoes)


class ChatChoice(Choice):
    """A chat's choice, whose text a parser splits into reasoning, content and tool calls."""

    def __init__(self, body: Chat, job: RequestState, choice: int, parser: ReplyParser) -> None:
        super().__init__(body, job, choice, choice)
        self._body, self._parser = body, parser
        self._has_calls = False

    def write_whole(self, new: NewOutput) -> Object:
        piece = self.write(new)
        message = {"reasoning": None, "tool_calls": []} | piece.pop("delta")
        for call in message["tool_calls"]:
            del call["index"]
        if message["tool_calls"] or message["reasoning"]:
            message["content"] = message["content"] or None
        return piece | {"message": message}

    def _write(self, piece: Object, text: str, scores: list[Position] | None) -> None:
        body = self._body
        deltas = self._parser.feed(text)
        if piece["finish_reason"]:
            deltas += self._parser.finish(piece["finish_reason"])
        if not body.include_reasoning:
            deltas = [each for each in deltas if not isinstance(each, ReasoningDelta)]
        delta = {} if self._begun else {"role": "assistant", "content": ""}
        piece["delta"] = _gather(deltas, delta)
        self._has_calls |= "tool_calls" in delta
        # OpenAI ends the call of a named function with "stop".
        named = isinstance(body.tool_choice, dict) and "function" in body.tool_choice
        if piece["finish_reason"] == "stop" and self._has_calls and not named:
            piece["finish_reason"] = "tool_calls"
        if scores is not None:
            piece["logprobs"] = chat_logprobs(scores, body, self._job)


def _gather(deltas: list[Delta], message: Object) -> Object:
    for delta in deltas:
        if isinstance(delta, ContentDelta | ReasoningDelta):
            key = "content" if isinstance(delta, ContentDelta) else "reasoning"
            message[key] = message.get(key, "") + delta.text
            continue
        calls = message.setdefault("tool_calls", [])
        if not calls or calls[-1]["index"] != delta.index:
            calls.append({"index": delta.index, "function": {"arguments": ""}})
        if delta.name is not None:
            # Mistral's templates take back only ids of nine letters or digits.
            calls[-1].update(id=uuid.uuid4().hex[:9], type="function")
            calls[-1]["function"]["name"] = delta.name
        calls[-1]["function"]["arguments"] += delta.arguments
    return message
