"""Packs a step's plan into one array, which reaches the device in one copy."""

from itertools import accumulate
from math import prod
from typing import Generic, NamedTuple, TypeVar

import numpy as np
from torch import Tensor

from stateline.kernels import CHUNK, Arena, Kernels, Span, Step
from stateline.plan import Chunk, StepPlan
from stateline.worker.cross_memory import CrossMemory

Array = TypeVar("Array", np.ndarray, Tensor)


class Proposal(NamedTuple):
    """What the decoding rows verify. It is made on the device, so the host doesn't know it."""

    token_ids: Tensor  # [row, width]: the last token, and then the drafts
    drafts: Tensor  # [row]: how many of them are real


class Sections(NamedTuple, Generic[Array]):
    spans: Array
    blocks: Array
    cross_ranges: Array
    token_ids: Array
    positions: Array
    kv_slots: Array


class Packed:
    """The host's array. A copy of it on the device has the same sections."""

    def __init__(self, short: int, width: int, spans: int, blocks: int, tokens: int) -> None:
        self.short, self.width = short, width
        self.shapes = [(spans, len(Span._fields)), (blocks, 2), (tokens, 2), *[(tokens,)] * 3]
        # Triton compiles anew for a pointer that is not aligned to 16 bytes.
        sizes = (prod(shape) + -prod(shape) % 4 for shape in self.shapes)
        self.offsets = list(accumulate(sizes, initial=0))
        self.array = np.zeros(self.offsets[-1], np.int32)
        self.sections = self._cut(self.array)

    def add_proposal(self, on_device: Tensor, proposal: Proposal | None) -> None:
        if proposal:
            sections, (token_ids, drafts) = self._cut(on_device), proposal
            sections.spans[: len(drafts), Span._fields.index("size")] = drafts + 1
            sections.token_ids[: token_ids.numel()] = token_ids.flatten()

    def step(self, on_device: Tensor, kernels: Kernels, arena: Arena) -> Step:
        return Step(
            kernels,
            arena,
            short_count=self.short,
            width=self.width,
            planned_spans=self.sections.spans,
            planned_ranges=self.sections.cross_ranges,
            **self._cut(on_device)._asdict(),
        )

    def _cut(self, array: Array) -> Sections[Array]:
        return Sections._make(
            array[offset : offset + prod(shape)].reshape(shape)
            for offset, shape in zip(self.offsets, self.shapes, strict=False)
        )


class Batch:
    """The order of a step's tokens: `width` for each decoding row, then the chunks, shortest first.

    A draft model's rows are `guessing` when tokens that may yet be taken back come before theirs.
    """

    def __init__(
        self, plan: StepPlan, cross: CrossMemory | None = None, guessing: bool = False
    ) -> None:
        self.cross = cross
        self.guessing = guessing
        self.proposal: Proposal | None = None
        self.decode_rows, self.width = plan.decode_rows, plan.width
        self.chunks: list[tuple[Chunk, int]] = []  # each with the index of its first token
        self.short = len(plan.decode_rows)
        self.tokens = self.short * self.width
        for chunk in sorted(plan.chunks, key=lambda chunk: len(chunk.token_ids)):
            self.chunks.append((chunk, self.tokens))
            self.tokens += len(chunk.token_ids)
            self.short += self._is_short(chunk)

    @property
    def all_short(self) -> bool:
        return self.tokens == self.short * self.width

    def pack(self, padding: int = 0) -> Packed:
        """Only a batch that is `all_short` can take `padding`, a number of empty spans."""
        decoding, width = len(self.decode_rows), self.width
        block_counts = [self._count_blocks(chunk) for chunk, _ in self.chunks]
        span_count, tokens = decoding + len(self.chunks) + padding, self.tokens + padding * width
        packed = Packed(self.short + padding, width, span_count, sum(block_counts), tokens)
        spans, blocks, cross_ranges, token_ids, _, kv_slots = packed.sections

        spans[:decoding, 0] = self.decode_rows
        spans[:decoding, 1] = np.arange(0, decoding * width, width)
        spans[:decoding, 2:5] = width, 0, -self.guessing
        token_ids[: decoding * width] = -1
        kv_slots[:] = -1
        if self.cross:
            ranges = self.cross.generated_ranges[self.decode_rows]
            cross_ranges[: decoding * width] = ranges.repeat(width, axis=0)
        block = 0
        for index, ((chunk, first), count) in enumerate(
            zip(self.chunks, block_counts, strict=True), start=decoding
        ):
            size = len(chunk.token_ids)
            spans[index, :6] = chunk.row, first, size, block, size - 1, chunk.start
            token_ids[first : first + size] = chunk.token_ids
            blocks[block : block + count, 0] = index
            blocks[block : block + count, 1] = np.arange(count)
            block += count
            if self.cross:
                cross_ranges[first : first + size] = self.cross.ranges(chunk.row, chunk.start, size)
        return packed

    def _is_short(self, chunk: Chunk) -> bool:
        return len(chunk.token_ids) == self.width == 1

    def _count_blocks(self, chunk: Chunk) -> int:
        if self._is_short(chunk):
            return 0
        return -(-(chunk.start % CHUNK + len(chunk.token_ids)) // CHUNK)
