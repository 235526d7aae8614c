"""`/v1/messages`."""

import uuid

import msgspec

from stateline.entrypoints.server.codecs.anthropic_input import read_chat, signature
from stateline.entrypoints.server.codecs.anthropic_protocol import (
    CountTokensRequest,
    MessagesRequest,
)
from stateline.entrypoints.server.codecs.block_codec import BlockCodec, Events, ReplyBlock
from stateline.entrypoints.server.codecs.request_body import read_body
from stateline.entrypoints.server.generation.events import Generation
from stateline.entrypoints.server.generation.request import GenerationRequest
from stateline.entrypoints.server.http_errors import FieldError, http_status
from stateline.entrypoints.server.json_input import JsonObject
from stateline.errors import ContextLengthError, StatelineError
from stateline.frontend.chat.messages import parse_arguments

_ERROR_TYPES = {
    401: "authentication_error",
    404: "not_found_error",
    408: "timeout_error",
    413: "request_too_large",
    429: "rate_limit_error",
    500: "api_error",
    503: "overloaded_error",
}


class MessagesCodec(BlockCodec[MessagesRequest]):
    """Writes a reply as Anthropic's message, with blocks of thinking, text and tool use."""

    body_type = MessagesRequest

    def __init__(self, body: MessagesRequest, generation: Generation) -> None:
        super().__init__(body, generation)
        self.streams = body.stream
        self._id = f"msg_{body.request_id or uuid.uuid4().hex}"
        self._hides_thought = body.thinking is not None and body.thinking.display == "omitted"
        self._eager_tools = {tool.name for tool in body.tools if tool.eager_input_streaming}

    @classmethod
    def decode(cls, fields: JsonObject) -> tuple[MessagesRequest, GenerationRequest]:
        body = read_body(MessagesRequest, fields)
        budget = body.thinking.budget_tokens if body.thinking else None
        if body.stop and body.stop_sequences:
            raise FieldError("stop", "Give stop_sequences or stop, but not both.")
        return body, body.generation_request(
            {"stop": body.stop_sequences or None, "thinking_token_budget": budget},
            prompt=read_chat(body),
            max_tokens=body.max_tokens,
            max_tokens_must_fit=False,  # Claude Code asks for 32,000, however long its prompt
        )

    @staticmethod
    def decode_count(fields: JsonObject) -> GenerationRequest:
        """Read a request to `/v1/messages/count_tokens`."""
        body = read_body(CountTokensRequest, fields)
        return body.generation_request(prompt=read_chat(body))

    @staticmethod
    def error_body(error: StatelineError) -> JsonObject:
        message = str(error)
        if isinstance(error, ContextLengthError) and error.tokens_and_limit:
            # Claude Code reads these numbers, to know how much of its history must go.
            tokens, limit = error.tokens_and_limit
            message = f"prompt is too long: {tokens} tokens > {limit} maximum"
        kind = _ERROR_TYPES.get(http_status(error), "invalid_request_error")
        return {"type": "error", "error": {"type": kind, "message": message}}

    def _opening(self) -> Events:
        unfinished: JsonObject = {"content": [], "stop_reason": None, "stop_sequence": None}
        usage = self._input_usage() | {"output_tokens": 0}
        yield {"type": "message_start", "message": self._head() | unfinished | {"usage": usage}}

    def _start_block(self, block: ReplyBlock) -> Events:
        empty: JsonObject = {"type": "text", "text": ""}
        if block.kind == "thought":
            empty = {"type": "thinking", "thinking": "", "signature": ""}
        elif block.kind == "call":
            empty = {"type": "tool_use", "id": block.call_id, "name": block.name, "input": {}}
        yield {"type": "content_block_start", "index": block.index, "content_block": empty}

    def _extend_block(self, block: ReplyBlock, text: str) -> Events:
        """What is held back goes as an empty delta, since clients give up on a silent stream."""
        if block.kind == "text":
            yield _delta(block, "text_delta", text=text)
        elif block.kind == "thought":
            yield _delta(block, "thinking_delta", thinking="" if self._hides_thought else text)
        else:  # clients raise on input that isn't JSON, so it waits until it is known to be
            is_eager = block.name in self._eager_tools
            yield _delta(block, "input_json_delta", partial_json=text if is_eager else "")

    def _end_block(self, block: ReplyBlock) -> Events:
        if block.kind == "thought":
            yield _delta(block, "signature_delta", signature=self._content(block)["signature"])
        elif block.kind == "call" and block.name not in self._eager_tools:
            whole = msgspec.json.encode(self._content(block)["input"]).decode()
            yield _delta(block, "input_json_delta", partial_json=whole)
        yield {"type": "content_block_stop", "index": block.index}

    def _closing(self) -> Events:
        yield {"type": "message_delta", "delta": self._stop(), "usage": self._usage()}
        yield {"type": "message_stop"}

    def _failure(self, error: StatelineError) -> Events:
        yield self.error_body(error)

    def _whole_reply(self) -> JsonObject:
        content = list(map(self._content, self.blocks))
        return self._head() | {"content": content} | self._stop() | {"usage": self._usage()}

    def _head(self) -> JsonObject:
        model = self.generation.model
        return {"id": self._id, "type": "message", "role": "assistant", "model": model}

    def _content(self, block: ReplyBlock) -> JsonObject:
        if block.kind == "text":
            return {"type": "text", "text": block.text}
        if block.kind == "thought":
            shown, hidden = ("", block.text) if self._hides_thought else (block.text, "")
            return {"type": "thinking", "thinking": shown, "signature": signature(hidden)}
        # Broken arguments are never completed by guessing. The tool's own check turns them down.
        parsed = parse_arguments(block.text) if block.text or not block.is_cut_off else ""
        arguments = parsed if isinstance(parsed, dict) else {"unparsed_arguments": parsed}
        return {"type": "tool_use", "id": block.call_id, "name": block.name, "input": arguments}

    def _stop(self) -> JsonObject:
        (request,) = self.generation.requests
        (output,) = request.output.outputs
        if output.finish_reason == "stop" and isinstance(output.stop_reason, str):
            return {"stop_reason": "stop_sequence", "stop_sequence": output.stop_reason}
        limit = request.params.max_tokens or 0  # the request's, or the server's if that is lower
        if output.finish_reason == "abort":  # the engine was paused
            reason = "pause_turn"
        elif output.finish_reason != "length":
            reason = "tool_use" if any(it.kind == "call" for it in self.blocks) else "end_turn"
        elif len(output.token_ids) < limit:
            reason = "model_context_window_exceeded"
        else:
            reason = "max_tokens"
        return {"stop_reason": reason, "stop_sequence": None}

    def _input_usage(self) -> JsonObject:
        cached = self.generation.cached_tokens
        return {
            "input_tokens": self.generation.prompt_tokens - cached,
            "cache_creation_input_tokens": 0,
            "cache_read_input_tokens": cached,
        }

    def _usage(self) -> JsonObject:
        return self._input_usage() | {
            "output_tokens": self.generation.completion_tokens,
            "output_tokens_details": {"thinking_tokens": self.generation.reasoning_tokens},
        }


def _delta(block: ReplyBlock, kind: str, **fields: str) -> JsonObject:
    return {"type": "content_block_delta", "index": block.index, "delta": {"type": kind, **fields}}
