"""The JSON bodies of OpenAI's completions and chat completions, with vLLM's additions.

Each class's title and docstring are published in /openapi.json.
"""

from typing import Literal

from pydantic import BaseModel, Field

from stateline.config.structured_outputs import StructuredOutputsParams
from stateline.entrypoints.server import request_limits as limits
from stateline.entrypoints.server.codecs.request_body import (
    CommonFields,
    Items,
    ReasoningEffort,
    RequestBody,
    TokenId,
    json_format,
)
from stateline.entrypoints.server.http_errors import FieldError
from stateline.entrypoints.server.json_input import JsonObject
from stateline.sampling_params import MAX_LOGPROB_TOKEN_IDS


class StreamOptions(BaseModel):
    include_usage: bool | None = None
    continuous_usage_stats: bool | None = None


class JsonSchema(BaseModel):
    definition: JsonObject | None = Field(None, alias="schema")


class ResponseFormat(BaseModel):
    type: Literal["text", "json_object", "json_schema"]
    json_schema: JsonSchema | None = None


class GenerationFields(CommonFields):
    n: int = Field(1, ge=1, le=limits.CHOICES)
    max_tokens: int | None = Field(None, ge=0)
    prompt_logprobs: int | None = Field(None, ge=0)
    logprob_token_ids: Items[TokenId] = Field([], max_length=MAX_LOGPROB_TOKEN_IDS)
    stream_options: StreamOptions = StreamOptions()
    response_format: ResponseFormat | None = None
    truncate_prompt_tokens: int | None = Field(None, ge=-1)
    truncation_side: Literal["left", "right"] = "left"
    return_token_ids: bool = False
    return_tokens_as_token_ids: bool = False
    echo: bool = False

    def answer_format(self) -> StructuredOutputsParams | None:
        form = self.response_format
        if form is None or form.type == "text":
            return None
        if form.type == "json_object":
            return json_format(None)
        if form.json_schema is None:
            message = 'response_format needs "json_schema": {"schema": ...}.'
            raise FieldError("response_format", message)
        return json_format(form.json_schema.definition)


class CompletionRequest(GenerationFields, title="Completion"):
    prompt: str | Items[TokenId] | Items[str] | Items[Items[TokenId]]
    logprobs: int | None = Field(None, ge=0)
    add_special_tokens: bool = True


class ChatFields(RequestBody):
    messages: Items[JsonObject] = Field([], max_length=limits.MESSAGES)
    tools: Items[JsonObject] = Field([], max_length=limits.TOOLS)
    chat_template_kwargs: JsonObject = {}
    add_generation_prompt: bool | None = None
    continue_final_message: bool = False
    reasoning_effort: ReasoningEffort | None = None


class ChatCompletionRequest(GenerationFields, ChatFields, title="Chat"):
    max_completion_tokens: int | None = Field(None, ge=1)
    logprobs: bool = False
    top_logprobs: int = Field(0, ge=0)
    add_special_tokens: bool = False
    tool_choice: str | JsonObject = "auto"
    parallel_tool_calls: bool = True
    include_reasoning: bool = True
    return_prompt_text: bool = False


class TokenizeRequest(ChatFields, title="Tokenize"):
    prompt: str | None = None
    add_special_tokens: bool | None = None
    return_token_strs: bool = False


class DetokenizeRequest(RequestBody, title="Detokenize"):
    tokens: Items[TokenId] = Field(max_length=limits.DETOKENIZED_TOKENS)
