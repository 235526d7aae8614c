"""What OpenAI's completions and chat completions share: sampling fields, chunks, usage, errors."""

import time
import uuid
from abc import abstractmethod
from collections.abc import Iterator
from typing import Any, ClassVar, TypeVar

from stateline.entrypoints.server.codecs.codec import Codec
from stateline.entrypoints.server.codecs.json_output import event, event_pieces
from stateline.entrypoints.server.codecs.openai_protocol import GenerationFields
from stateline.entrypoints.server.generation.events import ChoiceDelta, Generation
from stateline.entrypoints.server.generation.request import GenerationRequest
from stateline.entrypoints.server.http_errors import FieldError, HTTPError, http_status
from stateline.entrypoints.server.json_input import JsonObject
from stateline.errors import ContextLengthError, StatelineError
from stateline.outputs import RequestOutput

BodyT = TypeVar("BodyT", bound=GenerationFields)

_END_OF_STREAM = b"data: [DONE]\n\n"
_ERROR_TYPES = {
    401: "authentication_error",
    404: "not_found_error",
    429: "rate_limit_error",
    500: "server_error",
    503: "service_unavailable_error",
}


class OpenAICodec(Codec[BodyT]):
    """Writes a reply as a head and its `choices`, and a stream as one such chunk for each delta."""

    id_prefix: ClassVar[str]
    reply_object: ClassVar[str]
    chunk_object: ClassVar[str]

    def __init__(self, body: BodyT, generation: Generation) -> None:
        super().__init__(body, generation)
        self.streams = body.stream
        self._chunk_head: JsonObject = {
            "id": f"{self.id_prefix}-{body.request_id or uuid.uuid4().hex}",
            "object": self.chunk_object,
            "created": int(time.time()),
            "model": generation.model,
        }
        self._said_once: JsonObject = {}  # beside the choices of a reply, or of its first chunk

    @staticmethod
    def error_body(error: StatelineError) -> JsonObject:
        kind = _ERROR_TYPES.get(http_status(error), "invalid_request_error")
        param = error.field if isinstance(error, FieldError) else None
        code = error.code if isinstance(error, HTTPError) else None
        if isinstance(error, ContextLengthError):
            code = "context_length_exceeded"
        return {"error": {"message": str(error), "type": kind, "param": param, "code": code}}

    def reply(self, deltas: Iterator[ChoiceDelta]) -> JsonObject:
        head = self._chunk_head | {"object": self.reply_object} | self._said_once
        return head | {"choices": map(self._whole_choice, deltas), "usage": self._usage()}

    def events(self, deltas: Iterator[ChoiceDelta], *, in_pieces: bool) -> Iterator[bytes]:
        has_usage = self.forces_usage or self.body.stream_options.continuous_usage_stats
        usage = {"usage": self._usage()} if has_usage else {}
        return self._chunks(deltas, usage, in_pieces)

    def last_events(self, error: StatelineError | None) -> bytes:
        if error:
            return event(self.error_body(error)) + _END_OF_STREAM
        if not (self.forces_usage or self.body.stream_options.include_usage):
            return _END_OF_STREAM
        return event(self._chunk_head | {"choices": [], "usage": self._usage()}) + _END_OF_STREAM

    def _chunks(
        self, deltas: Iterator[ChoiceDelta], usage: JsonObject, in_pieces: bool
    ) -> Iterator[bytes]:
        for delta in deltas:
            said_once, self._said_once = self._said_once, {}
            chunk = {**self._chunk_head, "choices": [self._choice(delta)], **said_once, **usage}
            if in_pieces:  # as an iterator's item, the choice is encoded in pieces too
                yield from event_pieces(chunk | {"choices": iter(chunk["choices"])})
            else:
                yield event(chunk)

    def _choice(self, delta: ChoiceDelta) -> JsonObject:
        """Return the choice as a stream's chunk has it."""
        choice: JsonObject = {
            "index": delta.index,
            "logprobs": None,
            "finish_reason": delta.finish_reason,
            "stop_reason": delta.stop_reason,
        }
        self._add_output(choice, delta)
        if self.body.return_token_ids:
            choice["token_ids"] = delta.token_ids
        return choice

    def _whole_choice(self, delta: ChoiceDelta) -> JsonObject:
        """Return the choice as a plain reply has it."""
        return self._choice(delta)

    @abstractmethod
    def _add_output(self, choice: JsonObject, delta: ChoiceDelta) -> None: ...

    def _usage(self) -> JsonObject:
        prompt, completion = self.generation.prompt_tokens, self.generation.completion_tokens
        return {
            "prompt_tokens": prompt,
            "completion_tokens": completion,
            "total_tokens": prompt + completion,
            "prompt_tokens_details": {"cached_tokens": self.generation.cached_tokens},
        }

    def _prompt_fields(self, output: RequestOutput) -> JsonObject:
        """Describe the prompt. As in vLLM, a completion does so in each choice, and a chat once."""
        fields: JsonObject = {}
        if self.body.return_token_ids:
            fields["prompt_token_ids"] = output.prompt_token_ids
        if self.body.prompt_logprobs is not None:
            fields["prompt_logprobs"] = output.prompt_logprobs
        return fields


def generation_request(body: GenerationFields, **own: Any) -> GenerationRequest:
    """Translate the fields that both APIs have. `own` are those that they spell differently."""
    return body.generation_request(
        {"prompt_logprobs": body.prompt_logprobs, "logprob_token_ids": body.logprob_token_ids},
        n=body.n,
        truncate_prompt_tokens=body.truncate_prompt_tokens,
        truncation_side=body.truncation_side,
        echo=body.echo,
        returns_prompt=body.echo or body.return_token_ids or body.prompt_logprobs is not None,
        **own,
    )
