"""Packs a step's plan into one array, which reaches the device in one copy."""

from functools import cached_property
from itertools import accumulate
from math import prod
from typing import Generic, NamedTuple, TypeVar

import numpy as np
from torch import Tensor

from stateline.kernels import CHUNK, SPAN_OFFSET, Arena, Kernels, Span, Step
from stateline.kernels.transfer import upload
from stateline.protocol.worker_messages import PrefillChunk, SchedulerOutput
from stateline.worker.encoder_runner import EncoderRunner

Array = TypeVar("Array", np.ndarray, Tensor)


class Proposal(NamedTuple):
    """What the decoding rows verify. It is made on the device, so the host doesn't know it."""

    token_ids: Tensor  # [row, width]: the last token, and then the drafts
    drafts: Tensor  # [row]: how many of them are real


class BatchShape(NamedTuple):
    """The counts that a step's launches depend on."""

    tokens: int
    short: int
    long: int = 0
    blocks: int = 0

    def can_pad(self, real: "BatchShape") -> bool:
        """Spare blocks need an empty long span to belong to. And no launch may be all padding
        (kernels/triton/pdl.py), so a kind of span is in both shapes or in neither."""
        return (
            real.tokens <= self.tokens
            and real.blocks <= self.blocks
            and (0 < real.short <= self.short or real.short == self.short == 0)
            and (0 < real.long < self.long or real.long == self.long == 0)
        )


class Sections(NamedTuple, Generic[Array]):
    spans: Array
    chunk_indices: Array
    cross_ranges: Array
    token_ids: Array
    positions: Array
    kv_slots: Array


class PackedBatch:
    """The host's array. A copy of it on the device has the same sections."""

    def __init__(self, counts: BatchShape, query_len: int) -> None:
        tokens, self.short, long, blocks = counts
        self.query_len, spans = query_len, (self.short + long, len(Span._fields))
        self.shapes = [spans, (blocks, 2), (tokens, 2), *[(tokens,)] * 3]
        # Triton compiles anew for a pointer that is not aligned to 16 bytes.
        sizes = (prod(shape) + -prod(shape) % 4 for shape in self.shapes)
        self.offsets = list(accumulate(sizes, initial=0))
        self.array = np.zeros(self.offsets[-1], np.int32)
        self.sections = self._cut(self.array)

    def add_proposal(self, on_device: Tensor, proposal: Proposal | None) -> None:
        if proposal:
            sections, (token_ids, drafts) = self._cut(on_device), proposal
            sections.spans[: len(drafts), SPAN_OFFSET.size] = drafts + 1
            sections.token_ids[: token_ids.numel()] = token_ids.flatten()

    def step(self, on_device: Tensor, kernels: Kernels, arena: Arena) -> Step:
        return Step(
            kernels,
            arena,
            single_token_spans=self.short,
            query_len=self.query_len,
            spans_cpu=self.sections.spans,
            cross_ranges_cpu=self.sections.cross_ranges,
            **self._cut(on_device)._asdict(),
        )

    def _cut(self, array: Array) -> Sections[Array]:
        return Sections._make(
            array[offset : offset + prod(shape)].reshape(shape)
            for offset, shape in zip(self.offsets, self.shapes, strict=False)
        )


class InputBatch:
    """A step's tokens: `query_len` for each decoding row, then the chunks, shortest first.

    A draft model's rows are `guessing` when tokens that may yet be taken back come before theirs.
    """

    def __init__(
        self, plan: SchedulerOutput, cross: EncoderRunner | None = None, guessing: bool = False
    ) -> None:
        self.cross = cross
        self.guessing = guessing
        self.proposal: Proposal | None = None
        self.decode_rows, self.query_len = plan.decode_rows, plan.query_len
        self.chunks: list[tuple[PrefillChunk, int]] = []  # each with the index of its first token
        short, blocks = len(plan.decode_rows), 0
        tokens = short * self.query_len
        for chunk in sorted(plan.chunks, key=lambda chunk: len(chunk.token_ids)):
            self.chunks.append((chunk, tokens))
            tokens += len(chunk.token_ids)
            short += self._is_short(chunk)
            blocks += self._count_blocks(chunk)
        self.shape = BatchShape(
            tokens, short, len(plan.decode_rows) + len(plan.chunks) - short, blocks
        )

    @cached_property
    def logits_indices(self) -> list[int]:
        """The tokens that need logits, in the order in which the sampler takes them: the decoding
        rows' tokens, the last token of each chunk that samples, and the scored prompt tokens."""
        indices = list(range(len(self.decode_rows) * self.query_len))
        indices += [at + len(chunk.token_ids) - 1 for chunk, at in self.chunks if chunk.samples]
        for chunk, at in self.chunks:
            indices += range(at + chunk.first_scored, at + chunk.first_scored + len(chunk.targets))
        return indices

    def padded_logits_indices(self) -> list[int] | None:
        """`logits_indices` padded to a power of two, or None if that is no fewer than all tokens.

        The warm-up has loaded cuBLAS's kernels for those counts, and loading one drains the device.
        """
        indices = self.logits_indices
        count = 1 << max(len(indices) - 1, 0).bit_length()
        return indices + [0] * (count - len(indices)) if count < self.shape.tokens else None

    def select_for_logits(self, hidden: Tensor) -> Tensor:
        """The hidden states of `logits_indices`, perhaps followed by rows that nobody reads."""
        pruned = len(hidden) < self.shape.tokens  # the forward pass has already gathered them
        if pruned or not self.chunks:
            return hidden
        indices = self.logits_indices
        in_place = indices == list(range(len(indices)))
        return hidden if in_place else hidden[upload(indices, hidden.device)]

    def pack(self, padded: BatchShape | None = None) -> PackedBatch:
        """Padding adds empty spans after the real ones of each kind, and tokens after all."""
        decoding, query_len, shape = len(self.decode_rows), self.query_len, padded or self.shape
        packed = PackedBatch(shape, query_len)
        spans, blocks, cross_ranges, token_ids, _, kv_slots = packed.sections

        spans[:decoding, SPAN_OFFSET.row] = self.decode_rows
        spans[:decoding, SPAN_OFFSET.first_token] = np.arange(0, decoding * query_len, query_len)
        spans[:decoding, SPAN_OFFSET.size] = query_len
        spans[:decoding, SPAN_OFFSET.settled] = -self.guessing
        token_ids[: decoding * query_len] = -1
        kv_slots[:] = -1
        if self.cross:
            ranges = self.cross.generated_ranges[self.decode_rows]
            cross_ranges[: decoding * query_len] = ranges.repeat(query_len, axis=0)
        block, blocks[:, 0] = 0, len(spans) - 1
        for ordinal, (chunk, first) in enumerate(self.chunks, start=decoding):
            size, count = len(chunk.token_ids), self._count_blocks(chunk)
            index = ordinal + (shape.short - self.shape.short if count else 0)
            spans[index] = Span(chunk.row, first, size, block, settled=size - 1, start=chunk.start)
            token_ids[first : first + size] = chunk.token_ids
            blocks[block : block + count, 0] = index
            blocks[block : block + count, 1] = np.arange(count)
            block += count
            if self.cross:
                cross_ranges[first : first + size] = self.cross.ranges(chunk.row, chunk.start, size)
        return packed

    def _is_short(self, chunk: PrefillChunk) -> bool:
        return len(chunk.token_ids) == self.query_len == 1

    def _count_blocks(self, chunk: PrefillChunk) -> int:
        if self._is_short(chunk):
            return 0
        return -(-(chunk.start % CHUNK + len(chunk.token_ids)) // CHUNK)
