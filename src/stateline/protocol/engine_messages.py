"""What goes into the engine, and what comes out of it."""

from collections.abc import Iterable
from dataclasses import dataclass, field
from itertools import zip_longest
from typing import Any, Literal, NamedTuple

from stateline.protocol.adapters import Adapter
from stateline.protocol.worker_messages import EncoderInput, TokenLogprobs
from stateline.sampling_params import SamplingParams

FinishReason = Literal["stop", "length", "error", "abort"]


@dataclass(frozen=True, slots=True)
class EngineRequest:
    """One prompt, already checked against the model. The engine makes `params.n` sequences."""

    id: int  # that of its first sequence
    prompt: list[int]
    params: SamplingParams
    eos_token_ids: frozenset[int] = frozenset()
    encoder_inputs: tuple[EncoderInput, ...] = ()
    cache_salt: str | None = None
    boundaries: tuple[int, ...] = ()  # positions up to which later prompts will likely agree
    first_scored: int = 1  # the first position that `params.prompt_logprobs` covers
    output_interval: int = 1  # tokens between outputs; the first and the last go at once
    call_id: int = 0  # the same for the requests of one call; calls share the engine fairly
    snapshot_interval: int | None = None  # tokens between snapshots of an output that may be cut
    priority: int = 0  # a lower number is admitted first, and preempted last
    data_parallel_rank: int | None = None  # the replica that the caller asks for
    adapter: Adapter | None = None

    @property
    def sequence_ids(self) -> range:
        return range(self.id, self.id + self.params.n)


@dataclass(slots=True)
class EngineOutput:
    """What a sequence has gained since its last output. The frontend finds stop strings."""

    sequence_id: int
    token_ids: list[int]
    logprobs: list[TokenLogprobs]  # one for each token, if asked for
    prompt_logprobs: list[TokenLogprobs]  # the next prompt tokens'; only a first choice has any
    first_scheduled_time: float
    finish_reason: FinishReason | None = None
    stop_token_id: int | None = None  # set for one of `stop_token_ids`, not for an EOS
    error: str | None = None  # the cause, if `finish_reason` is "error"
    is_callers_fault: bool = False  # whether that was the request's own grammar
    num_cached_tokens: int = 0  # of the prompt
    replica: int | None = None  # set by a relay, since only the first frontend routes
    steps: int = 1  # that gave its tokens; more if a busy frontend has joined outputs

    @classmethod
    def invalid(cls, sequence_id: int, error: str) -> "EngineOutput":
        """Return the only output of a sequence whose grammar can't be compiled."""
        return cls(sequence_id, [], [], [], 0.0, "error", error=error, is_callers_fault=True)

    @classmethod
    def failed(cls, sequence_id: int, error: str) -> "EngineOutput":
        """Return the last output of a sequence whose engine is lost."""
        return cls(sequence_id, [], [], [], 0.0, "error", error=error)


class EngineStatus(NamedTuple):
    """Whether an engine generates. If it doesn't, the sequences that it has wait."""

    is_paused: bool = False
    is_asleep: bool = False  # some of its memory is
    refusal: str | None = None  # why it takes no requests: it is asleep, or lacks weights
    was_updated: bool = False  # whether the last `collective_rpc` changed any worker's weights

    @classmethod
    def worst_of(cls, statuses: Iterable[Iterable[Any]]) -> "EngineStatus":
        """Join those of several engines, which may have crossed a process as lists."""
        is_paused, is_asleep, refusals, was_updated = zip(*statuses, strict=True)
        refusal = next(filter(None, refusals), None)
        return cls(any(is_paused), any(is_asleep), refusal, any(was_updated))

    @property
    def is_sleeping(self) -> bool:
        """vLLM counts a pause as level 0 of sleep."""
        return self.is_paused or self.is_asleep

    @property
    def can_generate(self) -> bool:
        return not (self.is_paused or self.refusal)


@dataclass(kw_only=True)
class EngineCounters:
    """Totals since the start. Those of prefix caching and speculation have their metrics' names."""

    preemptions: int = 0
    prefix_cache_queries: int = 0
    prefix_cache_hits: int = 0
    external_prefix_cache_queries: int = 0  # vLLM's name for the host tier
    external_prefix_cache_hits: int = 0
    spec_decode_num_drafts: int = 0
    spec_decode_num_draft_tokens: int = 0
    spec_decode_num_accepted_tokens: int = 0
    spec_decode_num_accepted_tokens_per_pos: list[int] = field(default_factory=list)

    def count_drafts(self, drafted: int, accepted: int) -> None:
        """Count one sequence's drafts in one step."""
        self.spec_decode_num_drafts += 1
        self.spec_decode_num_draft_tokens += drafted
        self.spec_decode_num_accepted_tokens += accepted
        for position in range(accepted):
            self.spec_decode_num_accepted_tokens_per_pos[position] += 1


@dataclass
class EngineStats(EngineCounters):
    """The counters, and the engine's present load."""

    running: int
    waiting: int
    arena_usage: float  # without the cached pages that can be evicted

    @classmethod
    def total(cls, replicas: "list[EngineStats]") -> "EngineStats":
        """Add up the replicas' stats. `arena_usage` is their mean."""
        totals: dict[str, Any] = {}
        for name, first in vars(replicas[0]).items():
            values = [getattr(stats, name) for stats in replicas]
            if isinstance(first, list):
                totals[name] = [sum(each) for each in zip_longest(*values, fillvalue=0)]
            else:
                totals[name] = sum(values)
        return cls(**totals | {"arena_usage": totals["arena_usage"] / len(replicas)})
