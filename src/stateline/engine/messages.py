"""What goes into the engine and what comes out of it."""

from dataclasses import dataclass
from typing import Literal

from stateline.plan import EncoderInput, Scores
from stateline.sampling_params import SamplingParams

FinishReason = Literal["stop", "length"]


@dataclass(frozen=True, slots=True)
class Request:
    """One sequence to generate, already checked against the model's vocabulary and length."""

    id: int
    prompt: list[int]
    params: SamplingParams
    eos_token_ids: frozenset[int] = frozenset()
    choice: int = 0  # which of `params.n`; only the first has its prompt scored
    encoder_inputs: tuple[EncoderInput, ...] = ()


@dataclass(slots=True)
class Update:
    """What one step added to a request. Stop strings are the frontend's: it aborts on one."""

    request_id: int
    token_ids: list[int]
    logprobs: list[Scores]  # one for each token, if asked for
    prompt_logprobs: list[Scores]  # the next prompt tokens', from the second on, if asked for
    first_scheduled_time: float
    finish_reason: FinishReason | None = None
    stop_token_id: int | None = None  # set for one of `stop_token_ids`, not for an EOS
    error: str | None = None  # why its grammar failed; the request has ended, with no finish_reason

    @classmethod
    def failure(cls, request_id: int, error: str) -> "Update":
        return cls(request_id, [], [], [], 0.0, error=error)


@dataclass(frozen=True, slots=True)
class EngineStats:
    running: int
    waiting: int
    arena_usage: float
    preemptions: int
