"""Turns a request's fields into sampling parameters."""

from typing import Any

from stateline.config import checks
from stateline.config.structured_outputs import StructuredOutputsParams
from stateline.entrypoints.server import limits
from stateline.entrypoints.server.bodies import Generation, Sampling
from stateline.entrypoints.server.refusals import FieldError
from stateline.errors import InvalidArgumentError
from stateline.frontend.generation_config import over_defaults
from stateline.sampling_params import SamplingParams

_FIELDS = set(Sampling.model_fields)


def sampling_params(
    body: Generation, defaults: SamplingParams, max_logprobs: int, **chosen: Any
) -> SamplingParams:
    """`chosen` has the parameters that each route works out in its own way."""
    if body.logprob_token_ids and chosen["logprobs"] is None:
        raise FieldError("logprob_token_ids", "logprob_token_ids needs logprobs too.")
    given = body.model_dump(include=_FIELDS, exclude_none=True)
    params = over_defaults(defaults, **(given | chosen))
    for count in (params.logprobs, params.prompt_logprobs):
        checks.integer("The number of log-probabilities", count or 0, high=max_logprobs)
    stop_length = sum(map(len, params.stop))
    checks.integer("The stop strings' total length", stop_length, high=limits.STOP_CHARACTERS)
    return params


def requested_form(body: Generation) -> StructuredOutputsParams | None:
    form = body.response_format
    if form is None or form.type == "text":
        if body.structured_outputs is None:
            return None
        given = {key: value for key, value in body.structured_outputs.items() if value is not None}
        if "self" in given:  # which Python would take for the constructor's own argument
            raise InvalidArgumentError("structured_outputs doesn't take 'self'. Leave it out.")
        return StructuredOutputsParams(**given)
    if body.structured_outputs is not None:
        raise InvalidArgumentError("Give response_format or structured_outputs, but not both.")
    if form.type == "json_object":
        return StructuredOutputsParams(json_object=True)
    if form.json_schema is None:
        raise FieldError("response_format", 'response_format needs "json_schema": {"schema": ...}.')
    if form.json_schema.definition is None:
        return StructuredOutputsParams(json_object=True)
    return StructuredOutputsParams(json=form.json_schema.definition)
