"""The JSON bodies of OpenAI's requests, with vLLM's additions. Types and sizes are checked here.

Each class's title and docstring are published in /openapi.json.
"""

from typing import Annotated, Literal, TypeVar

from pydantic import BaseModel, BeforeValidator, Field, StrictInt, ValidationError

from stateline.config import checks
from stateline.entrypoints.server import request_limits as limits
from stateline.entrypoints.server.codecs.unsupported_fields import REFUSED
from stateline.entrypoints.server.http_errors import FieldError
from stateline.entrypoints.server.json_input import JsonObject
from stateline.errors import InvalidArgumentError
from stateline.sampling_params import MAX_LOGPROB_TOKEN_IDS

_Item = TypeVar("_Item")
Items = Annotated[list[_Item], Field(fail_fast=True)]  # or each wrong item would make an error
TokenId = StrictInt
ReasoningEffort = Literal["none", "minimal", "low", "medium", "high", "xhigh", "max"]


def _few_biases(biases: object) -> object:
    """Refuse too many entries at once. pydantic would check each one before the length."""
    if isinstance(biases, dict) and len(biases) > limits.LISTED_TOKEN_IDS:
        raise ValueError(f"it may have at most {limits.LISTED_TOKEN_IDS} entries")
    return biases


class RequestBody(BaseModel):
    model: str | None = None


class SamplingFields(BaseModel):
    """The fields that go to `SamplingParams` as they are."""

    n: int = Field(1, ge=1, le=limits.CHOICES)
    temperature: float | None = None
    top_p: float | None = None
    top_k: int | None = None
    min_p: float | None = None
    seed: int | None = None
    min_tokens: int | None = None
    stop: str | Annotated[Items[str], Field(max_length=limits.STOP_STRINGS)] | None = None
    stop_token_ids: Items[TokenId] = Field([], max_length=limits.LISTED_TOKEN_IDS)
    ignore_eos: bool | None = None
    presence_penalty: float | None = None
    frequency_penalty: float | None = None
    repetition_penalty: float | None = None
    logit_bias: Annotated[dict[int, float], BeforeValidator(_few_biases)] = {}
    prompt_logprobs: int | None = Field(None, ge=0)
    logprob_token_ids: Items[TokenId] = Field([], max_length=MAX_LOGPROB_TOKEN_IDS)
    thinking_token_budget: int | None = None
    skip_special_tokens: bool | None = None
    include_stop_str_in_output: bool | None = None


class StreamOptions(BaseModel):
    include_usage: bool | None = None
    continuous_usage_stats: bool | None = None


class JsonSchema(BaseModel):
    definition: JsonObject | None = Field(None, alias="schema")


class ResponseFormat(BaseModel):
    type: Literal["text", "json_object", "json_schema"]
    json_schema: JsonSchema | None = None


class GenerationFields(RequestBody, SamplingFields):
    max_tokens: int | None = Field(None, ge=0)
    stream: bool = False
    stream_options: StreamOptions = StreamOptions()
    response_format: ResponseFormat | None = None
    structured_outputs: JsonObject | None = None
    truncate_prompt_tokens: int | None = Field(None, ge=-1)
    truncation_side: Literal["left", "right"] = "left"
    return_token_ids: bool = False
    return_tokens_as_token_ids: bool = False
    cache_salt: str | None = Field(None, max_length=1024)
    request_id: str | None = Field(None, max_length=1024)
    echo: bool = False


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


BodyT = TypeVar("BodyT", bound=RequestBody)


def read_body(kind: type[BodyT], fields: JsonObject) -> BodyT:
    """Validate a body. A null counts as a field left out."""
    given = {name: value for name, value in fields.items() if value is not None}
    for name in sorted(REFUSED.keys() & given.keys()):
        try:
            checks.other_arguments("A request", {name: given[name]}, REFUSED)
        except InvalidArgumentError as error:
            raise FieldError(name, str(error)) from None
    try:
        return kind.model_validate(given)
    except ValidationError as error:
        problems = error.errors(include_input=False, include_url=False)[:4]
        lines = [f"{'.'.join(map(str, each['loc']))[:100]}: {each['msg']}." for each in problems]
        raise FieldError(str(problems[0]["loc"][0]), " ".join(lines)) from None
