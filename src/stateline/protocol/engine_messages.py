"""What goes into the engine and what comes out of it."""

from dataclasses import dataclass
from typing import Literal

from stateline.protocol.worker_messages import EncoderInput, TokenLogprobs
from stateline.sampling_params import SamplingParams

FinishReason = Literal["stop", "length", "error"]


@dataclass(frozen=True, slots=True)
class EngineRequest:
    """One sequence to generate, already checked against the model's vocabulary and length."""

    id: int
    prompt: list[int]
    params: SamplingParams
    eos_token_ids: frozenset[int] = frozenset()
    choice: int = 0  # which of `params.n`; only the first has its prompt scored
    encoder_inputs: tuple[EncoderInput, ...] = ()
    cache_salt: str | None = None
    boundaries: tuple[int, ...] = ()  # positions up to which later prompts will likely agree
    first_scored: int = 1  # the first position that `params.prompt_logprobs` covers
    update_interval: int = 1  # tokens between updates; the first and the last go at once
    group: int = 0  # the sequences of one caller's request; groups take turns


@dataclass(slots=True)
class EngineOutput:
    """What a request has gained since its last update. Stop strings are the frontend's to find."""

    request_id: int
    token_ids: list[int]
    logprobs: list[TokenLogprobs]  # one for each token, if asked for
    prompt_logprobs: list[TokenLogprobs]  # the next prompt tokens', if asked for
    first_scheduled_time: float
    finish_reason: FinishReason | None = None
    stop_token_id: int | None = None  # set for one of `stop_token_ids`, not for an EOS
    error: str | None = None  # the cause, if `finish_reason` is "error"
    is_callers_fault: bool = False  # whether that was the request's own grammar
    cached_tokens: int = 0  # of the prompt

    @classmethod
    def invalid(cls, request_id: int, error: str) -> "EngineOutput":
        """The last update of a request whose grammar can't be compiled or followed."""
        return cls(request_id, [], [], [], 0.0, "error", error=error, is_callers_fault=True)


@dataclass(kw_only=True)
class EngineCounters:
    """Totals since the start. Those of reuse and speculation have the names of their metrics."""

    preemptions: int = 0
    prefix_cache_queries: int = 0
    prefix_cache_hits: int = 0
    spec_decode_num_drafts: int = 0
    spec_decode_num_draft_tokens: int = 0
    spec_decode_num_accepted_tokens: int = 0


@dataclass
class EngineStats(EngineCounters):
    running: int
    waiting: int
    arena_usage: float  # without the cached pages that would give way
