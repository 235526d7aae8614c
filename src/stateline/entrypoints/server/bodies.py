"""The bodies of requests. Types and sizes are checked here, and values by the frontend."""

import codecs
from typing import Annotated, Any, Literal, Self, TypeVar

import msgspec
from pydantic import (
    BaseModel,
    BeforeValidator,
    ConfigDict,
    Field,
    Strict,
    ValidationError,
    model_validator,
)

from stateline.config import checks
from stateline.entrypoints.server import json_checks, limits
from stateline.entrypoints.server.fields import refuse_unsupported
from stateline.entrypoints.server.refusals import FieldError
from stateline.errors import InvalidArgumentError
from stateline.sampling_params import MAX_LOGPROB_TOKEN_IDS

Object = dict[str, Any]
_Item = TypeVar("_Item")
Items = Annotated[list[_Item], Field(fail_fast=True)]  # or each wrong item would make an error
TokenId = Annotated[int, Strict()]
ReasoningEffort = Literal["none", "minimal", "low", "medium", "high", "xhigh", "max"]


def _few_biases(biases: object) -> object:
    """Count them first: pydantic checks every entry of a dict before its length."""
    if isinstance(biases, dict) and len(biases) > limits.LISTED_TOKEN_IDS:
        raise ValueError(f"it may have at most {limits.LISTED_TOKEN_IDS} entries")
    return biases


class Body(BaseModel):
    model_config = ConfigDict(extra="ignore")

    model: str | None = None


class Sampling(BaseModel):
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
    definition: Object | None = Field(None, alias="schema")


class ResponseFormat(BaseModel):
    type: Literal["text", "json_object", "json_schema"]
    json_schema: JsonSchema | None = None


class Generation(Body, Sampling):
    max_tokens: int | None = Field(None, ge=0)
    stream: bool = False
    stream_options: StreamOptions = StreamOptions()
    response_format: ResponseFormat | None = None
    structured_outputs: Object | None = None
    truncate_prompt_tokens: int | None = Field(None, ge=-1)
    truncation_side: Literal["left", "right"] = "left"
    return_token_ids: bool = False
    return_tokens_as_token_ids: bool = False
    cache_salt: str | None = Field(None, max_length=1024)
    request_id: str | None = Field(None, max_length=1024)
    echo: bool = False


class Completion(Generation):
    prompt: str | Items[TokenId] | Items[str] | Items[Items[TokenId]]
    logprobs: int | None = Field(None, ge=0)
    add_special_tokens: bool = True


class Conversation(Body):
    messages: Items[Object] = Field([], max_length=limits.MESSAGES)
    tools: Items[Object] = Field([], max_length=limits.TOOLS)
    chat_template_kwargs: Object = {}
    add_generation_prompt: bool | None = None
    continue_final_message: bool = False
    reasoning_effort: ReasoningEffort | None = None

    @model_validator(mode="after")
    def _give_effort_to_template(self) -> Self:
        """Most templates know only whether to think, which the request may also say itself."""
        if effort := self.reasoning_effort:
            self.chat_template_kwargs = {
                "enable_thinking": effort != "none",
                **self.chat_template_kwargs,
                "reasoning_effort": effort,
            }
        return self


class Chat(Generation, Conversation):
    max_completion_tokens: int | None = Field(None, ge=1)
    logprobs: bool = False
    top_logprobs: int = Field(0, ge=0)
    add_special_tokens: bool = False
    tool_choice: str | Object = "auto"
    parallel_tool_calls: bool = True
    include_reasoning: bool = True
    return_prompt_text: bool = False


class Tokenize(Conversation):
    prompt: str | None = None
    add_special_tokens: bool | None = None
    return_token_strs: bool = False


class Detokenize(Body):
    tokens: Items[TokenId] = Field(max_length=limits.DETOKENIZED_TOKENS)


AnyBody = TypeVar("AnyBody", bound=Body)


def read_json(data: bytes | str) -> Object:
    """Parse a JSON object, if it is within the limits on values and nesting."""
    if isinstance(data, str):
        data = data.encode(errors="surrogatepass")  # for the parser to refuse
    data = data.removeprefix(codecs.BOM_UTF8)
    json_checks.check_limits(data)
    try:
        value = msgspec.json.decode(data)
    except (msgspec.DecodeError, UnicodeError) as error:
        json_checks.check_surrogates(data)
        raise InvalidArgumentError(f"This isn't valid JSON in UTF-8: {error}.") from None
    if not isinstance(value, dict):
        raise checks.invalid("The JSON", "an object", value)
    return value


def read_body(kind: type[AnyBody], fields: Object) -> AnyBody:
    given = {name: value for name, value in fields.items() if value is not None}
    refuse_unsupported(given)
    try:
        return kind.model_validate(given)
    except ValidationError as error:
        problems = error.errors(include_input=False, include_url=False)[:4]
        lines = [f"{'.'.join(map(str, each['loc']))[:100]}: {each['msg']}." for each in problems]
        raise FieldError(str(problems[0]["loc"][0]), " ".join(lines)) from None
