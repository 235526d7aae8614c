"""The bodies of requests. Types and sizes are checked here, and values by the frontend."""

import codecs
from typing import Annotated, Any, Literal, TypeVar

import msgspec
from pydantic import BaseModel, ConfigDict, Field, Strict, ValidationError

from stateline import checks
from stateline.checks import Fixed
from stateline.errors import InvalidArgumentError
from stateline.server import limits

Object = dict[str, Any]
_Item = TypeVar("_Item")
Items = Annotated[list[_Item], Field(fail_fast=True)]  # or each wrong item would make an error
TokenId = Annotated[int, Strict()]

_USE_STRUCTURED_OUTPUTS = Fixed((), "structured_outputs has taken its place")
# Fields that would change the answer. Others that are unknown are ignored, as in vLLM.
_FIXED = {
    "allowed_token_ids": Fixed((), "only logit_bias steers single tokens"),
    "bad_words": Fixed(([],), "only logit_bias steers single tokens"),
    "best_of": Fixed((1,), "all n sequences are returned"),
    "chat_template": Fixed((), "only the operator's --chat-template sets the template"),
    "documents": Fixed(([],), "pass them in chat_template_kwargs"),
    "functions": Fixed(([],), "tools have taken their place"),
    "guided_choice": _USE_STRUCTURED_OUTPUTS,
    "guided_grammar": _USE_STRUCTURED_OUTPUTS,
    "guided_json": _USE_STRUCTURED_OUTPUTS,
    "guided_regex": _USE_STRUCTURED_OUTPUTS,
    "logits_processors": Fixed(([],), "there are no sampling plug-ins"),
    "priority": Fixed((0,), "requests run in the order that they come"),
    "prompt_embeds": Fixed((), "a prompt is text or token ids"),
    "suffix": Fixed(("",), "text is only ever continued"),
    "use_beam_search": Fixed((False,), "there is no beam search"),
}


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
    logit_bias: dict[int, float] = Field({}, max_length=limits.LISTED_TOKEN_IDS)
    prompt_logprobs: int | None = Field(None, ge=0)
    skip_special_tokens: bool | None = None
    include_stop_str_in_output: bool | None = None


class StreamOptions(BaseModel):
    include_usage: bool | None = None
    continuous_usage_stats: bool | None = None


class JsonSchema(BaseModel):
    definition: Object = Field(alias="schema")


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
    return_token_ids: bool = False
    return_tokens_as_token_ids: bool = False
    cache_salt: str | None = Field(None, max_length=1024)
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


class Chat(Generation, Conversation):
    max_completion_tokens: int | None = Field(None, ge=1)
    logprobs: bool = False
    top_logprobs: int = Field(0, ge=0)
    add_special_tokens: bool = False
    tool_choice: str | Object = "auto"
    parallel_tool_calls: bool = True


class Tokenize(Conversation):
    prompt: str | None = None
    add_special_tokens: bool | None = None
    return_token_strs: bool = False


class Detokenize(Body):
    tokens: Items[TokenId]


AnyBody = TypeVar("AnyBody", bound=Body)


def read_json(data: bytes | str) -> Object:
    try:
        value = msgspec.json.decode(
            data.removeprefix(codecs.BOM_UTF8) if isinstance(data, bytes) else data
        )
    except RecursionError:
        raise _too_deep() from None
    except (msgspec.DecodeError, UnicodeError) as error:
        raise InvalidArgumentError(f"This isn't valid JSON in UTF-8: {error}.") from None
    if not isinstance(value, dict):
        raise checks.invalid("The JSON", "an object", value)
    _check_nesting(value)
    return value


def read_body(kind: type[AnyBody], fields: Object) -> AnyBody:
    given = {name: value for name, value in fields.items() if value is not None}
    checks.other_arguments("A request", {k: given[k] for k in _FIXED if k in given}, _FIXED)
    try:
        return kind.model_validate(given)
    except ValidationError as error:
        problems = error.errors(include_input=False, include_url=False)[:4]
        lines = [f"{'.'.join(map(str, each['loc']))[:100]}: {each['msg']}." for each in problems]
        raise InvalidArgumentError(" ".join(lines)) from None


def _check_nesting(value: Object) -> None:
    level: list[Any] = [value]
    for _ in range(limits.JSON_NESTING):
        level = [
            child
            for node in level
            for child in (node.values() if isinstance(node, dict) else node)
            if isinstance(child, dict | list)
        ]
        if not level:
            return
    raise _too_deep()


def _too_deep() -> InvalidArgumentError:
    return InvalidArgumentError(f"The JSON is nested more than {limits.JSON_NESTING} deep.")
