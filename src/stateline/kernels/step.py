"""The forward batch: what layers and kernels know about the step that they run in."""

from collections.abc import Callable
from dataclasses import dataclass, field, replace
from functools import cached_property
from itertools import pairwise
from typing import TYPE_CHECKING, Any, NamedTuple, TypeVar

import numpy as np
import torch
from torch import Tensor

from stateline.kernels.arena import Arena, Slots
from stateline.kernels.lora_batch import LoRA, LoRABatch
from stateline.kernels.transfer import upload

if TYPE_CHECKING:
    from stateline.kernels.interface import Kernels
    from stateline.kernels.interface.basic import Gemm

# A recurrent layer keeps its state as of an earlier position, and a ring of the tokens since. A
# decode step then only reads the state, and writes it (folds the ring in) once in FOLD tokens.
FOLD = 8  # the ring is folded when a multiple of this has been passed
UNDO = 1  # a span's newest token is not folded, so it can be taken back
SCAN_BLOCK = (
    16  # in place of FOLD for the batch-invariant kernels, which fold at its multiples only
)
SCAN_CHUNK = 64  # the chunked scan's chunks start at multiples of this; FOLD divides it

T = TypeVar("T")


class Span(NamedTuple):
    """One sequence's tokens in a step: a row of `Step.spans`. The device fills the last three."""

    row: int  # in the worker's persistent tables
    first_token: int
    size: int  # 0 for padding
    first_scan_chunk: int  # in `Step.scan_chunk_indices`
    settled: int  # how many of its tokens may be folded; -1: none, as drafts come before it
    start: int  # the position of the first token
    folded: int = 0  # the position that the stored state has reached; at 0 the state is zero
    fold_to: int = 0  # and the one that it reaches in this step


SPAN_OFFSET = Span(*range(len(Span._fields)))  # each field's column in `Step.spans`


class Segment(NamedTuple):
    """Neighbouring tokens of one sequence, and the keys that they attend to."""

    row: int
    tokens: range
    keys: range


class WindowSlots(NamedTuple):
    """Where the layers with a sliding window put each token's KV."""

    # As `Step.kv_slots`, in window pages. -1 too if the token's own span would overwrite it.
    kept: Tensor
    # A multi-token span may be longer than the window, so all of its step's KV is first staged
    # outside the arena, in these slots. None if the step has no such span.
    staged: Tensor | None

    @classmethod
    def unfilled(cls, step: "Step") -> "WindowSlots":
        like = step.kv_slots
        if not step.multi_token_spans:
            return cls(torch.full_like(like, -1), None)
        indices = torch.arange(len(like), dtype=like.dtype, device=like.device)
        return cls(torch.full_like(like, -1), indices)


class ImageTokens(NamedTuple):
    """A step's tokens that stand for parts of images, and all its tokens' M-RoPE positions."""

    indices: Tensor  # of those tokens, in the step
    slots: Slots  # of their features, in the encoder's memory
    rope_offsets: Tensor  # [token, axis], in place of the step's own
    previous_rope_offsets: Tensor  # those of the token before each, for a draft head


class Progress(NamedTuple):
    """Where one model stands in each row. It is on the device, as the host plans a step ahead."""

    lengths: Tensor
    last_token_ids: Tensor
    folded_tile: int = 0  # which tile of `Arena.folded` is this model's

    @classmethod
    def of(cls, arena: Arena, is_draft: bool = False) -> "Progress":
        table = arena.state_table
        return cls(table.new_zeros(len(table)), table.new_zeros(len(table)), int(is_draft))


@dataclass
class Context:
    """The kernel backend and the adapters: all that a layer without memory needs, or an encoder."""

    kernels: "Kernels"
    lora: LoRABatch | None = field(default=None, kw_only=True)

    @property
    def invariant_gemm(self) -> "Gemm | None":
        """The backend's GEMM if it is batch-invariant, for a quantized format's kernels."""
        return self.kernels.linear if self.kernels.batch_invariant else None

    def lora_for(self, weight: object) -> LoRA | None:
        """What the tokens' adapters add to a GEMM with `weight`, if any of them may."""
        if (batch := self.lora) and (weights := batch.weights.get((weight, batch.use))):
            return LoRA(weights, batch)
        return None

    def for_use(self, use: int) -> "Context":
        """The context for one use of a shared block, since each has adapters of its own."""
        return Context(self.kernels, lora=replace(self.lora, use=use)) if self.lora else self


@dataclass
class Step(Context):
    """The forward batch: one step's tokens, and where each sequence's memory is.

    Single-token spans come first, and multi-token spans after them. They are not "decode" and
    "prefill", since a prompt may be one token. When drafts are verified, each single-token span has
    `query_len` places, for its token and its drafts, and may not fill them.
    """

    arena: Arena
    spans: Tensor  # [span, field of Span]
    single_token_spans: int
    query_len: int  # 1, unless drafts are verified
    # The multi-token spans' work list: (span, n) for the n-th of the chunks that a span touches.
    scan_chunk_indices: Tensor
    token_ids: Tensor  # -1 stands for the row's last sampled token, until `prepare_inputs` has run
    positions: Tensor
    rope_offsets: Tensor  # RoPE's position less `positions`: negative after an inline image
    kv_slots: Tensor  # the slot mapping: page * page_tokens + token in the page; -1 for padding
    cross_ranges: Tensor  # [token, (first, end)]: the encoder's keys that each token sees
    adapter_slots: Tensor  # [token]; layers reach them through `lora`
    # The host's copies. Here a span's start is known only if the host supplied its tokens.
    spans_cpu: np.ndarray
    cross_ranges_cpu: np.ndarray
    # The tokens whose final hidden states the decoder returns, in this order. None for all.
    logits_indices: Tensor | None = None
    reads_only_last_tokens: bool = False  # whether all of those, but for padding, end a span
    images: ImageTokens | None = None
    first_key: int = 0  # the first position that single-token spans attend to
    window_slots: WindowSlots | None = None  # `prepare_inputs` sets them, if a layer has a window
    # The decoder sets these two for its layers.
    embedded: Tensor | None = None
    rope_angles: Tensor | None = None  # [token, cosine or sine, frequency]
    _derived: dict[Callable[..., Any], Any] = field(default_factory=dict, init=False)

    @property
    def multi_token_spans(self) -> int:
        return self.spans.shape[0] - self.single_token_spans

    @property
    def ring_entries(self) -> int:
        """Position p is in entry p % this."""
        fold = SCAN_BLOCK if self.kernels.batch_invariant else FOLD
        return fold + UNDO + 2 * self.arena.layout.drafts

    @cached_property
    def host_spans(self) -> list[Span]:
        """The located spans, for the PyTorch backend only: on a GPU this synchronises."""
        return [Span(*fields) for fields in self.spans.tolist()]

    def causal_segments(self, first_span: int) -> list[Segment]:
        """Each span from `first_span` on, with all its sequence's keys so far."""
        return [
            Segment(
                span.row,
                range(span.first_token, span.first_token + span.size),
                range(span.start + span.size),
            )
            for span in map(Span._make, self.spans_cpu[first_span:].tolist())
        ]

    def cross_segments(self, first_span: int) -> list[Segment]:
        """Spans cut wherever the range of keys changes, without the tokens that see none."""
        segments, ranges = [], self.cross_ranges_cpu
        for row, tokens, _ in self.causal_segments(first_span):
            own = ranges[tokens.start : tokens.stop]
            changes = tokens.start + 1 + np.flatnonzero((own[1:] != own[:-1]).any(axis=1))
            for first, end in pairwise([tokens.start, *changes, tokens.stop]):
                segments.append(Segment(row, range(first, end), range(*ranges[first])))
        return [segment for segment in segments if segment.keys]

    def for_logits(self) -> "Step":
        """The step as a layer without memory sees it that runs only on `logits_indices`."""
        if not self.lora or self.logits_indices is None:
            return self
        slots = self.lora.slots[self.logits_indices]
        return replace(self, lora=LoRABatch(slots, self.lora.weights))

    def for_last_tokens(self) -> tuple[Tensor, "Step"]:
        """The index of each span's last token, and a step in which attention decodes just those."""
        spans, change = Span(*self.spans_cpu.T), np.zeros_like(self.spans_cpu)
        change[:, SPAN_OFFSET.first_token] = np.arange(len(change)) - spans.first_token
        change[:, SPAN_OFFSET.size] = 1 - spans.size
        change[:, SPAN_OFFSET.start] = spans.size - 1  # added, as the host may not know it
        last = upload(np.add(spans.first_token, spans.size) - 1, self.spans.device)
        return last, replace(
            self,
            spans=self.spans + upload(change, last.device, np.int32),
            spans_cpu=self.spans_cpu + change,
            single_token_spans=len(change),
            scan_chunk_indices=self.scan_chunk_indices[:0],
            token_ids=self.token_ids[last],
            positions=self.positions[last],
            kv_slots=self.kv_slots[last],
            rope_angles=None if self.rope_angles is None else self.rope_angles[last],
            lora=self.lora and LoRABatch(self.lora.slots[last], self.lora.weights),
        )

    def once(self, derive: Callable[["Step"], T]) -> T:
        """Compute `derive(self)` once, and share it among the step's layers."""
        if derive not in self._derived:
            self._derived[derive] = derive(self)
        return self._derived[derive]
