"""`/v1/responses`."""

import time
import uuid
from functools import cached_property
from itertools import count

from stateline.entrypoints.server.codecs.block_codec import BlockCodec, Events, ReplyBlock, joined
from stateline.entrypoints.server.codecs.custom_input import CustomInputReader
from stateline.entrypoints.server.codecs.openai_base import OpenAICodec
from stateline.entrypoints.server.codecs.request_body import read_body
from stateline.entrypoints.server.codecs.responses_input import offered_tools, read_chat
from stateline.entrypoints.server.codecs.responses_protocol import (
    CustomTool,
    ResponsesRequest,
    ToolMode,
    UnaskedTool,
)
from stateline.entrypoints.server.generation.events import Generation
from stateline.entrypoints.server.generation.request import GenerationRequest
from stateline.entrypoints.server.json_input import JsonObject
from stateline.errors import ContextLengthError, StatelineError

# For each type of item: what its events are named after, and the key of its whole text.
_STREAMED = {
    "reasoning": ("reasoning_text", "text"),
    "message": ("output_text", "text"),
    "function_call": ("function_call_arguments", "arguments"),
    "custom_tool_call": ("custom_tool_call_input", "input"),
}
_ID_PREFIXES = {"thought": "rs", "text": "msg", "call": "fc"}


class ResponsesCodec(BlockCodec[ResponsesRequest]):
    """Writes a reply as OpenAI's response, with items of reasoning, text and tool calls."""

    body_type = ResponsesRequest
    error_body = staticmethod(OpenAICodec.error_body)

    def __init__(self, body: ResponsesRequest, generation: Generation) -> None:
        super().__init__(body, generation)
        self.streams, self.shows_thought = body.stream, body.include_reasoning
        self._tools = {each.flat_name: each for each in offered_tools(body)}
        self._sequence_numbers = count()
        self._output: list[JsonObject] = []  # the items that are done
        self._item: JsonObject = {}  # the one that is being written, as it was when it began
        self._pieces: list[str] = []  # of its text
        self._custom_input: CustomInputReader | None = None

    @classmethod
    def decode(cls, fields: JsonObject) -> tuple[ResponsesRequest, GenerationRequest]:
        body = read_body(ResponsesRequest, fields)
        chat = read_chat(body)
        return body, body.generation_request(prompt=chat, max_tokens=body.max_output_tokens)

    @classmethod
    def refusal_events(cls, fields: JsonObject, error: StatelineError) -> bytes | None:
        """Report an overflow inside a stream, as OpenAI does. Older Codex looks only there."""
        if not (isinstance(error, ContextLengthError) and fields.get("stream") is True):
            return None
        response = _new_response(fields.get("model") or "", uuid.uuid4().hex)
        events = [{"type": "response.created", "response": response}, *_failed(response, error)]
        return joined(each | {"sequence_number": at} for at, each in enumerate(events))

    def _opening(self) -> Events:
        yield self._event("created", response=self._response)
        yield self._event("in_progress", response=self._response)

    def _start_block(self, block: ReplyBlock) -> Events:
        item: JsonObject = {"id": f"{_ID_PREFIXES[block.kind]}_{uuid.uuid4().hex}"}
        if block.kind == "thought":
            item |= {"type": "reasoning", "summary": [], "content": []}
        elif block.kind == "text":
            item |= {"type": "message", "role": "assistant", "content": []}
        else:
            item |= self._call(block)
        self._item, self._pieces = item | {"status": "in_progress"}, []
        self._custom_input = CustomInputReader() if item["type"] == "custom_tool_call" else None
        yield self._event("output_item.added", output_index=block.index, item=self._item)
        if block.kind != "call":
            yield self._item_event(block, "content_part.added", part=_part(block, ""))

    def _extend_block(self, block: ReplyBlock, text: str) -> Events:
        return self._write(block, self._custom_input.feed(text) if self._custom_input else text)

    def _end_block(self, block: ReplyBlock) -> Events:
        if self._custom_input:
            yield from self._write(block, self._custom_input.finish())
        (name, key), text = _STREAMED[self._item["type"]], "".join(self._pieces)
        yield self._item_event(block, f"{name}.done", **{key: text})
        item = self._item | {"status": "incomplete" if block.is_cut_off else "completed"}
        if block.kind == "call":
            item[key] = text
        else:
            item["content"] = [_part(block, text)]
            yield self._item_event(block, "content_part.done", part=item["content"][0])
        self._output.append(item)
        yield self._event("output_item.done", output_index=block.index, item=item)

    def _closing(self) -> Events:
        response = self._whole_reply()
        yield self._event(response["status"], response=response)

    def _failure(self, error: StatelineError) -> Events:
        for event in _failed(self._response | {"output": self._output}, error):
            yield event | {"sequence_number": next(self._sequence_numbers)}

    def _whole_reply(self) -> JsonObject:
        generation = self.generation
        usage = {
            "input_tokens": generation.prompt_tokens,
            "input_tokens_details": {
                "cached_tokens": generation.cached_tokens,
                "cache_write_tokens": 0,
            },
            "output_tokens": generation.completion_tokens,
            "output_tokens_details": {"reasoning_tokens": generation.reasoning_tokens},
            "total_tokens": generation.prompt_tokens + generation.completion_tokens,
        }
        end: JsonObject = {"status": "completed"}
        if (ending := generation.requests[0].output.outputs[0].finish_reason) != "stop":
            reason = "max_output_tokens" if ending == "length" else None  # none fits an abort
            end = {"status": "incomplete", "incomplete_details": {"reason": reason}}
        return self._response | end | {"output": self._output, "usage": usage}

    @cached_property
    def _response(self) -> JsonObject:
        """The response before it has any output. It repeats the request's settings."""
        body, params = self.body, self.generation.requests[0].params
        choice = body.tool_choice
        tools = (it for it in body.tools if not isinstance(it, UnaskedTool))
        return _new_response(self.generation.model, body.request_id or uuid.uuid4().hex) | {
            "instructions": body.instructions,
            "max_output_tokens": body.max_output_tokens,
            "metadata": body.metadata,
            "parallel_tool_calls": body.parallel_tool_calls,
            "reasoning": body.reasoning.model_dump(),
            "temperature": params.temperature,
            "tool_choice": choice.type if isinstance(choice, ToolMode) else choice.model_dump(),
            "tools": [tool.model_dump(exclude_none=True) for tool in tools],
            "top_p": params.top_p,
        }

    def _call(self, block: ReplyBlock) -> JsonObject:
        """Return a call with no arguments yet, named as the request named its tool."""
        call = {"call_id": block.call_id, "name": block.name}
        if offered := self._tools.get(block.name):
            if offered.namespace:
                call |= {"name": offered.tool.name, "namespace": offered.namespace.name}
            if isinstance(offered.tool, CustomTool):
                return call | {"type": "custom_tool_call", "input": ""}
        return call | {"type": "function_call", "arguments": ""}

    def _write(self, block: ReplyBlock, text: str) -> Events:
        if text:
            self._pieces.append(text)
            yield self._item_event(block, f"{_STREAMED[self._item['type']][0]}.delta", delta=text)

    def _item_event(self, block: ReplyBlock, kind: str, **fields: object) -> JsonObject:
        if block.kind != "call":
            fields["content_index"] = 0
        if kind.startswith("output_text"):
            fields["logprobs"] = []
        return self._event(kind, item_id=self._item["id"], output_index=block.index, **fields)

    def _event(self, kind: str, **fields: object) -> JsonObject:
        number = next(self._sequence_numbers)
        return {"type": f"response.{kind}", "sequence_number": number, **fields}


def _new_response(model: str, unique: str) -> JsonObject:
    return {
        "id": f"resp_{unique}",
        "object": "response",
        "created_at": int(time.time()),
        "model": model,
        "status": "in_progress",
        "error": None,
        "incomplete_details": None,
        "output": [],
        "usage": None,
        "parallel_tool_calls": True,
        "tool_choice": "auto",
        "tools": [],
        "store": False,
    }


def _part(block: ReplyBlock, text: str) -> JsonObject:
    if block.kind == "thought":
        return {"type": "reasoning_text", "text": text}
    return {"type": "output_text", "text": text, "annotations": [], "logprobs": []}


def _failed(response: JsonObject, error: StatelineError) -> Events:
    """Yield both of a failure's events. OpenAI's SDK raises on the first, and Codex on the last."""
    details = OpenAICodec.error_body(error)["error"]
    yield details | {"type": "error", "error": details}
    cause = {"code": details["code"] or "server_error", "message": details["message"]}
    yield {"type": "response.failed", "response": response | {"status": "failed", "error": cause}}
