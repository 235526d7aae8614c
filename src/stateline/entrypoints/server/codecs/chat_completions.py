"""`/v1/chat/completions`."""

from collections.abc import Sequence

from stateline.entrypoints.server.codecs.openai_base import OpenAICodec, generation_request
from stateline.entrypoints.server.codecs.openai_logprobs import chat_logprobs
from stateline.entrypoints.server.codecs.openai_protocol import (
    ChatCompletionRequest,
    ChatFields,
)
from stateline.entrypoints.server.codecs.request_body import read_body
from stateline.entrypoints.server.generation.events import ChoiceDelta, Generation, new_call_id
from stateline.entrypoints.server.generation.request import ChatPrompt, GenerationRequest
from stateline.entrypoints.server.json_input import JsonObject
from stateline.parsers import ContentDelta, Delta, ReasoningDelta


class ChatCompletionsCodec(OpenAICodec[ChatCompletionRequest]):
    """Reads a conversation, and writes each choice as reasoning, content and tool calls."""

    body_type = ChatCompletionRequest
    id_prefix, reply_object, chunk_object = "chatcmpl", "chat.completion", "chat.completion.chunk"

    def __init__(self, body: ChatCompletionRequest, generation: Generation) -> None:
        super().__init__(body, generation)
        output = generation.requests[0].output
        self._said_once = self._prompt_fields(output)
        if body.return_prompt_text:
            self._said_once["prompt_text"] = output.prompt
        self._choices_with_calls: set[int] = set()

    @classmethod
    def decode(cls, fields: JsonObject) -> tuple[ChatCompletionRequest, GenerationRequest]:
        body = read_body(ChatCompletionRequest, fields)
        request = generation_request(
            body,
            prompt=chat_prompt(body),
            max_tokens=body.max_completion_tokens or body.max_tokens,
            logprobs=body.logprobs,
            top_logprobs=body.top_logprobs,
            add_special_tokens=body.add_special_tokens,
        )
        request.returns_prompt |= body.return_prompt_text
        return body, request

    def _add_output(self, choice: JsonObject, delta: ChoiceDelta) -> None:
        body, parsed = self.body, delta.parsed
        if not body.include_reasoning:
            parsed = [each for each in parsed if not isinstance(each, ReasoningDelta)]
        message = {"role": "assistant", "content": ""} if delta.is_first else {}
        choice["delta"] = _merge(parsed, message)
        if "tool_calls" in message:
            self._choices_with_calls.add(delta.index)
        if delta.finish_reason == "stop" and delta.index in self._choices_with_calls:
            # OpenAI ends the call of a named function with "stop".
            is_named = isinstance(body.tool_choice, dict) and "function" in body.tool_choice
            choice["finish_reason"] = "stop" if is_named else "tool_calls"
        if delta.logprobs is not None:
            choice["logprobs"] = chat_logprobs(delta.logprobs, body, delta.request)

    def _whole_choice(self, delta: ChoiceDelta) -> JsonObject:
        choice = self._choice(delta)
        message = {"reasoning": None, "tool_calls": []} | choice.pop("delta")
        for call in message["tool_calls"]:
            del call["index"]
        if message["tool_calls"] or message["reasoning"]:
            message["content"] = message["content"] or None
        return choice | {"message": message}

    def _usage(self) -> JsonObject:
        details = {"reasoning_tokens": self.generation.reasoning_tokens}
        return super()._usage() | {"completion_tokens_details": details}


def chat_prompt(body: ChatFields) -> ChatPrompt:
    """Return a body's conversation. `ChatPrompt`'s fields have OpenAI's names."""
    return ChatPrompt(**{name: value for name, value in body if name in ChatPrompt.__annotations__})


def _merge(parsed: Sequence[Delta], message: JsonObject) -> JsonObject:
    for part in parsed:
        if isinstance(part, ContentDelta | ReasoningDelta):
            key = "content" if isinstance(part, ContentDelta) else "reasoning"
            message[key] = message.get(key, "") + part.text
            continue
        calls = message.setdefault("tool_calls", [])
        if not calls or calls[-1]["index"] != part.index:
            calls.append({"index": part.index, "function": {"arguments": ""}})
        if part.name is not None:
            calls[-1].update(id=new_call_id(), type="function")
            calls[-1]["function"]["name"] = part.name
        calls[-1]["function"]["arguments"] += part.arguments
    return message
