"""What `LLM` returns. The names are vLLM's."""

import time
from dataclasses import dataclass, field
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from stateline.inputs import LoRARequest
from typing import Literal

_MONOTONIC_ZERO = time.time() - time.monotonic()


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
    finish_reason: Literal["stop", "length", "error", "abort"] | None = None
    stop_reason: int | str | None = None  # the stop token or string, or an error's cause

    def finished(self) -> bool:
        return self.finish_reason is not None


@dataclass
class RequestMetrics:
    """When a request reached each stage, in seconds since the epoch.

    As in vLLM, the names that end in `_ts` are on `time.monotonic`'s clock, and 0 until then.
    """

    arrival_time: float
    first_scheduled_time: float | None = None
    first_token_time: float | None = None
    last_token_time: float | None = None
    time_in_queue: float | None = None
    finished_time: float | None = None
    num_generation_tokens: int = 0

    @property
    def queued_ts(self) -> float:
        return _monotonic(self.arrival_time)

    @property
    def scheduled_ts(self) -> float:
        return _monotonic(self.first_scheduled_time)

    @property
    def first_token_ts(self) -> float:
        return _monotonic(self.first_token_time)

    @property
    def last_token_ts(self) -> float:
        return _monotonic(self.last_token_time)

    @property
    def first_token_latency(self) -> float:
        return self.first_token_time - self.arrival_time if self.first_token_time else 0.0


def _monotonic(moment: float | None) -> float:
    return 0.0 if moment is None else moment - _MONOTONIC_ZERO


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
    lora_request: "LoRARequest | None" = None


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
