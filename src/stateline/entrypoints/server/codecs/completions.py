"""`/v1/completions`."""

from typing import Any

from stateline.entrypoints.server.codecs.openai_base import OpenAICodec, generation_request
from stateline.entrypoints.server.codecs.openai_logprobs import CompletionLogprobs
from stateline.entrypoints.server.codecs.openai_protocol import CompletionRequest
from stateline.entrypoints.server.codecs.request_body import read_body
from stateline.entrypoints.server.generation.events import ChoiceDelta, Generation
from stateline.entrypoints.server.generation.request import GenerationRequest
from stateline.entrypoints.server.json_input import JsonObject


class CompletionsCodec(OpenAICodec[CompletionRequest]):
    """Reads a batch of prompts, and writes each choice as text, after the prompt if it's echoed."""

    body_type = CompletionRequest
    id_prefix, reply_object, chunk_object = "cmpl", "text_completion", "text_completion"

    def __init__(self, body: CompletionRequest, generation: Generation) -> None:
        super().__init__(body, generation)
        self._logprobs: dict[int, CompletionLogprobs] = {}  # by choice

    @classmethod
    def decode(cls, fields: JsonObject) -> tuple[CompletionRequest, GenerationRequest]:
        body = read_body(CompletionRequest, fields)
        given: Any = body.prompt
        is_batch = isinstance(given, list) and given and not isinstance(given[0], int)
        return body, generation_request(
            body,
            prompt=given if is_batch else [given],
            max_tokens=body.max_tokens,
            logprobs=body.logprobs is not None,
            top_logprobs=body.logprobs or 0,
            add_special_tokens=body.add_special_tokens,
        )

    def _add_output(self, choice: JsonObject, delta: ChoiceDelta) -> None:
        request, echoes = delta.request, delta.is_first and self.body.echo
        if delta.is_first:
            choice.update(self._prompt_fields(request.output))
        choice["text"] = (request.output.prompt or "") + delta.text if echoes else delta.text
        if delta.logprobs is not None:
            if delta.is_first:
                tokenizer = self.generation.tokenizer
                self._logprobs[delta.index] = CompletionLogprobs(self.body, request, tokenizer)
            writer = self._logprobs[delta.index]
            choice["logprobs"] = writer.write(delta.logprobs, with_prompt=echoes)
