"""What `LLM` returns. The names are vLLM's."""

from dataclasses import dataclass, field
from typing import Literal


@dataclass(slots=True)
class Logprob:
    """A token's log-probability under the model, before temperature and penalties."""

    logprob: float
    rank: int  # 1 is the likeliest
    decoded_token: str | None  # None when nothing is detokenised


@dataclass
class CompletionOutput:
    """One of a request's `n` sequences."""

    index: int
    text: str = ""
    token_ids: list[int] = field(default_factory=list)
    logprobs: list[dict[int, Logprob]] | None = None
    cumulative_logprob: float | None = None  # None unless `logprobs` were asked for
    finish_reason: Literal["stop", "length", "error"] | None = None
    stop_reason: int | str | None = None  # the stop token or string, or an error's cause

    def finished(self) -> bool:
        return self.finish_reason is not None


@dataclass
class RequestMetrics:
    """When a request reached each stage, in seconds since the epoch."""

    arrival_time: float
    first_scheduled_time: float | None = None
    first_token_time: float | None = None
    last_token_time: float | None = None
    time_in_queue: float | None = None
    finished_time: float | None = None


@dataclass
class RequestOutput:
    """Everything generated for one prompt."""

    request_id: str
    prompt: str | None  # None for a prompt given as token ids
    prompt_token_ids: list[int]
    prompt_logprobs: list[dict[int, Logprob] | None] | None  # None for the first token
    outputs: list[CompletionOutput]
    metrics: RequestMetrics
    finished: bool = False
    num_cached_tokens: int = 0
    # For an encoder-decoder, whose `prompt` and `prompt_token_ids` are the decoder's.
    encoder_prompt: str | None = None
    encoder_prompt_token_ids: list[int] | None = None


@dataclass(frozen=True)
class Metric:
    """One reading from `LLM.get_metrics`."""

    name: str
    value: float
    labels: dict[str, str]


class Counter(Metric):
    """A total since the `LLM` was made."""


@dataclass(frozen=True)
class Vector(Metric):
    """A total for each position, in `values`. Its `value` is their sum."""

    values: list[int]


class Gauge(Metric):
    """A reading taken now."""
