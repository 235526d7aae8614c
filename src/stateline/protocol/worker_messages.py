"""What the scheduler and the workers tell each other.

A running sequence is known to a worker by its row: its index in the tables that stay on the device.
"""

import hashlib
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np

from stateline.cache.page_pool import CachedEncoderOutput, PageCopies
from stateline.cache.transfers import PageTransfer
from stateline.protocol.adapters import Adapter, LoRATargets
from stateline.sampling_params import SamplingParams

MAX_LENGTH = 2**31 - 1  # positions are 32-bit


class TokenLogprobs(NamedTuple):
    """Log-probabilities at one position."""

    token_id: int
    logprob: float
    rank: int  # 1 is the likeliest
    top_token_ids: list[int]  # likeliest first; may include `token_id`
    top_logprobs: list[float]
    top_ranks: list[int] | None = None  # given if the request listed the tokens, in any order


@dataclass(frozen=True, slots=True, eq=False)
class EncoderInput:
    """One image or source text. Inputs that a position sees together must be neighbours."""

    data: dict[str, np.ndarray]  # only the model's encoder looks inside
    length: int  # the keys that it leaves in the cross-attention memory
    first_position: int = 0  # the first of the sequence's positions that sees it
    end_position: int | None = None  # the first that no longer does; None for never
    digest: bytes = b""  # of the data, which `of` works out
    # Of an inline image, whose features replace those positions' embeddings: the tokens in a row.
    columns: int = 0

    @classmethod
    def of(
        cls, data: dict[str, np.ndarray], length: int, first: int = 0, end: int | None = None
    ) -> "EncoderInput":
        digest = hashlib.sha256()
        for array in data.values():
            digest.update(repr(array.shape).encode())
            digest.update(np.ascontiguousarray(array).data)
        return cls(data, length, first, end, digest.digest())

    def is_needed_from(self, position: int) -> bool:
        """False for an inline image that a cached prefix covers, since no later token reads it."""
        return not self.columns or position < self.first_position + self.length


@dataclass(slots=True)
class NewSequence:
    """A sequence that takes over a row, new or resumed, and starts from `position`."""

    row: int
    state_pages: list[int]
    params: SamplingParams
    seed: int
    token_ids: list[int]  # the prompt, and after a preemption the output so far
    prompt_length: int
    stop_token_ids: frozenset[int]
    cross_pages: list[int] = field(default_factory=list)
    encoder_inputs: tuple[EncoderInput, ...] = ()
    cached_encoder_outputs: list[CachedEncoderOutput] = field(default_factory=list)
    position: int = 0
    max_length: int = MAX_LENGTH
    adapter_slot: int = 0  # 0 if it has no adapter
    adapter: Adapter | None = None  # to load into that slot first, unless it is there


@dataclass(slots=True)
class PrefillChunk:
    """A part of a prompt, or of a preempted sequence, to be computed from position `start`."""

    row: int
    start: int
    token_ids: list[int]
    samples: bool  # whether the sequence has caught up, so that a new token follows
    targets: list[int]  # prompt tokens to score; the first follows `token_ids[first_logits_index]`
    first_logits_index: int


class PageAssignment(NamedTuple):
    """New entries of one of a row's page tables."""

    row: int
    first_index: int
    pages: list[int]


@dataclass(slots=True)
class SchedulerOutput:
    """One step's work. It holds only changes, since the workers keep each row's state."""

    new_sequences: list[NewSequence] = field(default_factory=list)
    kv_pages: list[PageAssignment] = field(default_factory=list)
    state_pages: list[PageAssignment] = field(default_factory=list)  # as sliding windows fill
    # Rows that continue from their last sampled token, which the host may not have seen yet.
    decode_rows: list[int] = field(default_factory=list)
    # Each one's position and token. Only a pipeline needs them: its last stage alone samples.
    last_tokens: list[tuple[int, int]] = field(default_factory=list)
    query_len: int = 1  # the most tokens of each of those rows: its last one, and then drafts
    # A draft head is on a pipeline's last stage too, so its drafts travel as those tokens do.
    draft_token_ids: list[list[int]] = field(default_factory=list)  # that each row verifies
    drafts_next: bool = False  # whether to make each row's next drafts, after sampling
    chunks: list[PrefillChunk] = field(default_factory=list)
    restores: PageCopies = field(default_factory=list)  # of snapshots, before the forward pass
    saves: PageCopies = field(default_factory=list)  # of snapshots, after it
    transfers: list[PageTransfer] = field(default_factory=list)  # to start beside the step
    awaited_transfer: int = 0  # the ticket of the last that must end before it


class GrammarBitmask(NamedTuple):
    """The tokens that grammars allow. It follows its step, as it needs the last step's tokens."""

    first_indices: dict[int, int]  # by row, into `bits`; a decoding row has `query_len` masks
    bits: np.ndarray  # [mask, byte]: bit t % 8 of byte t // 8 allows token t


@dataclass(slots=True)
class ModelRunnerOutput:
    """One step's results, keyed by row."""

    token_ids: dict[int, list[int]]  # the accepted drafts, and then one more
    logprobs: dict[int, list[TokenLogprobs]] = field(default_factory=dict)
    prompt_logprobs: dict[int, list[TokenLogprobs]] = field(default_factory=dict)
    num_drafts: dict[int, int] = field(default_factory=dict)  # proposed, even if that is 0
    next_drafts: dict[int, list[int]] = field(default_factory=dict)  # if `drafts_next` asked
    failed: set[int] = field(default_factory=set)  # their logits had a NaN or an infinity
    seconds: float | None = None  # the step's time, if adaptive speculation needs it
    ended_transfer: int = 0  # the ticket of the latest that has ended on this rank


class WorkerStatus(NamedTuple):
    """What sleep and new weights have done to a worker."""

    weights_epoch: int  # rises whenever a weight changes
    sleeping_tags: Sequence[str]
    missing_weights: str | None  # their number and some names, if it lacks any
    was_updated: bool  # whether a weight has changed since the last `collective_rpc` began


@dataclass(frozen=True, slots=True)
class ModelFacts:
    """What start-up chose, and the model's sizes. Users see it as `LLM.facts`."""

    architecture: str
    device: str  # "cpu", or "cuda:0"
    device_name: str
    dtype: str
    state_dtype: str
    vocab_size: int
    max_model_len: int | None  # None: no limit
    max_num_seqs: int
    max_num_batched_tokens: int
    weight_bytes: int
    # The parameters of the blocks, with a shared one counted for each use, and every expert.
    block_parameters: int
    head_parameters: int
    block_bytes: int  # of those parameters, as they are held
    head_bytes: int
    state_bytes: int  # one sequence's recurrent state, without its ring
    kv_bytes_per_token: int  # of the layers without a sliding window
    attention_width: int  # query heads times head size, summed over those layers
    ring_bytes: int = 0  # one sequence's rings and convolution windows
    expert_parameters: int = 0  # the routed experts' part of `block_parameters`
    expert_bytes: int = 0
    # Of the last blocks, which a prompt's tokens may skip. Only a token's own experts count.
    pruned_parameters: int = 0
    pruned_attention_width: int = 0
    has_fp8_weights: bool = False
    max_encoder_inputs: int = 0  # images or source texts in one request
    sliding_window: int = 0  # the longest, in tokens
    window_bytes_per_token: int = 0  # as `kv_bytes_per_token`, of the layers that have a window
    window_attention_width: int = 0
    uses_graphs: bool = False
    pages: int = 0  # in the arena
    page_tokens: int = 0  # of KV in each; 0 without attention
    host_pages: int = 0  # in the prefix cache's host tier
    kv_cache_dtype: str = "auto"  # the model's dtype, or "fp8"
    preprocessor: str | None = None  # the model's own for its prompts, as "module:class"
    text_only_because: str | None = None  # why a model with a vision tower runs without it
    # What the frontend checks adapters against. None if LoRA is off.
    lora_targets: LoRATargets | None = field(default=None, repr=False, compare=False)
