"""What the JSON bodies of all the APIs share, and how a body is validated."""

from collections.abc import Mapping
from functools import partial
from typing import Annotated, Any, ClassVar, Literal, TypeVar

from pydantic import BaseModel, BeforeValidator, Field, StrictInt, ValidationError
from pydantic_core import ErrorDetails

from stateline.config import checks
from stateline.config.structured_outputs import StructuredOutputsParams
from stateline.entrypoints.server import request_limits as limits
from stateline.entrypoints.server.codecs.unsupported_fields import REFUSED
from stateline.entrypoints.server.generation.request import GenerationRequest
from stateline.entrypoints.server.http_errors import FieldError
from stateline.entrypoints.server.json_input import JsonObject
from stateline.errors import InvalidArgumentError
from stateline.sampling_params import MAX_BAD_WORDS

_Item = TypeVar("_Item")
Items = Annotated[list[_Item], Field(fail_fast=True)]  # or each wrong item would make an error
TokenId = StrictInt
ReasoningEffort = Literal["none", "minimal", "low", "medium", "high", "xhigh", "max"]
BY_TYPE = Field(discriminator="type")


def or_text(kind: Any) -> BeforeValidator:
    """Let a string stand for a list of this `kind` with one text part."""

    def as_parts(given: object) -> object:
        return [{"type": "text", "text": given}] if isinstance(given, str) else given

    return BeforeValidator(as_parts, json_schema_input_type=str | kind)


def _few_biases(biases: object) -> object:
    """Refuse too many entries at once. pydantic would check each one before the length."""
    if isinstance(biases, dict) and len(biases) > limits.LISTED_TOKEN_IDS:
        raise ValueError(f"it may have at most {limits.LISTED_TOKEN_IDS} entries")
    return biases


class RequestBody(BaseModel):
    refused: ClassVar[Mapping[str, checks.Fixed]] = REFUSED

    model: str | None = None


class SamplingFields(BaseModel):
    """The fields that go to `SamplingParams` as they are."""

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
    allowed_token_ids: Items[TokenId] | None = Field(None, max_length=limits.ALLOWED_TOKEN_IDS)
    bad_words: Items[str] = Field([], max_length=MAX_BAD_WORDS)
    thinking_token_budget: int | None = None
    skip_special_tokens: bool | None = None
    include_stop_str_in_output: bool | None = None


class CommonFields(RequestBody, SamplingFields):
    """The fields that every API takes, whether they are its own or vLLM's."""

    stream: bool = False
    structured_outputs: JsonObject | None = None
    cache_salt: str | None = Field(None, max_length=1024)
    priority: StrictInt = 0
    request_id: str | None = Field(None, max_length=1024)

    def answer_format(self) -> StructuredOutputsParams | None:
        """Return the structured output that the API's own field asks for."""
        raise NotImplementedError

    def generation_request(
        self, sampling: Mapping[str, Any] | None = None, **own: Any
    ) -> GenerationRequest:
        """Translate these fields. `sampling` and `own` are what one API spells in its own way."""
        common = self.model_dump(include=set(SamplingFields.model_fields), exclude_none=True)
        given = {name: value for name, value in (sampling or {}).items() if value is not None}
        return GenerationRequest(
            model=self.model,
            sampling=common | given,
            structured_outputs=partial(_structured_outputs, self),
            cache_salt=self.cache_salt,
            priority=self.priority,
            **own,
        )


def json_format(schema: JsonObject | None) -> StructuredOutputsParams:
    """Return the structured output for a schema, or for any object if there is none."""
    if schema is None:
        return StructuredOutputsParams(json_object=True)
    return StructuredOutputsParams(json=schema)


def _structured_outputs(body: CommonFields) -> StructuredOutputsParams | None:
    own = body.answer_format()
    if body.structured_outputs is None:
        return own
    if own is not None:
        raise InvalidArgumentError("Give a response format or structured_outputs, but not both.")
    given = {key: value for key, value in body.structured_outputs.items() if value is not None}
    if "self" in given:  # which Python would take for the constructor's own argument
        raise InvalidArgumentError("structured_outputs doesn't take 'self'. Leave it out.")
    return StructuredOutputsParams(**given)


BodyT = TypeVar("BodyT", bound=RequestBody)


def read_body(kind: type[BodyT], fields: JsonObject) -> BodyT:
    """Validate a body. A null counts as a field left out."""
    given = {name: value for name, value in fields.items() if value is not None}
    for name in sorted(kind.refused.keys() & given.keys()):
        try:
            checks.other_arguments("A request", {name: given[name]}, kind.refused)
        except InvalidArgumentError as error:
            raise FieldError(name, str(error)) from None
    try:
        return kind.model_validate(given)
    except ValidationError as error:
        problems = error.errors(include_input=False, include_url=False)[:4]
        raise FieldError(str(problems[0]["loc"][0]), " ".join(map(_describe, problems))) from None


def _describe(problem: ErrorDetails) -> str:
    place, message = ".".join(map(str, problem["loc"]))[:100], problem["msg"]
    if problem["type"] == "union_tag_invalid":
        kind, known = problem["ctx"]["tag"][:50], problem["ctx"]["expected_tags"]
        message = f"The type {kind!r} isn't supported. Use one of {known}"
    return f"{place}: {message}."
