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


class Sections(NamedTuple, Generic[Array]):
    spans: Array
    blocks: Array
    cross_ranges: Array
    token_ids: Array
    positions: Array
    kv_slots: Array


class Packed:
    """The host's array. A copy of it on the device has the same sections."""

    def __init__(self, singles: int, spans: int, blocks: int, tokens: int) -> None:
        self.singles = singles
        self.shapes = [(spans, len(Span._fields)), (blocks, 2), (tokens, 2), *[(tokens,)] * 3]
        # Triton compiles anew for a pointer that is not aligned to 16 bytes.
        sizes = (prod(shape) + -prod(shape) % 4 for shape in self.shapes)
        self.offsets = list(accumulate(sizes, initial=0))
        self.array = np.zeros(self.offsets[-1], np.int32)
        self.sections = self._cut(self.array)

    def step(self, on_device: Tensor, kernels: Kernels, arena: Arena) -> Step:
        return Step(
            kernels,
            arena,
            single_count=self.singles,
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
    """The order of a step's tokens: the decoding rows, then the chunks, shortest first."""

    def __init__(self, plan: StepPlan, cross: CrossMemory | None = None) -> None:
        self.cross = cross
        self.decode_rows = plan.decode_rows
        self.chunks: list[tuple[Chunk, int]] = []  # each with the index of its first token
        self.tokens = self.singles = len(plan.decode_rows)
        for chunk in sorted(plan.chunks, key=lambda chunk: len(chunk.token_ids)):
            self.chunks.append((chunk, self.tokens))
            self.tokens += len(chunk.token_ids)
            self.singles += len(chunk.token_ids) == 1

    def pack(self, padding: int = 0) -> Packed:
        """Only a batch of single tokens can take `padding`, a number of empty spans."""
        decoding = len(self.decode_rows)
        block_counts = [_count_blocks(chunk) for chunk, _ in self.chunks]
        span_count = decoding + len(self.chunks) + padding
        packed = Packed(
            self.singles + padding, span_count, sum(block_counts), self.tokens + padding
        )
        spans, blocks, cross_ranges, token_ids, _, kv_slots = packed.sections

        spans[:decoding, 0] = self.decode_rows
        spans[:decoding, 1] = np.arange(decoding)
        spans[:decoding, 2] = 1
        token_ids[:decoding] = -1
        kv_slots[self.tokens :] = -1
        if self.cross:
            cross_ranges[:decoding] = self.cross.generated_ranges[self.decode_rows]
        block = 0
        for index, ((chunk, first), count) in enumerate(
            zip(self.chunks, block_counts, strict=True), start=decoding
        ):
            size = len(chunk.token_ids)
            spans[index, :5] = chunk.row, first, size, block, chunk.start
            token_ids[first : first + size] = chunk.token_ids
            blocks[block : block + count, 0] = index
            blocks[block : block + count, 1] = np.arange(count)
            block += count
            if self.cross:
                cross_ranges[first : first + size] = self.cross.ranges(chunk.row, chunk.start, size)
        return packed


def _count_blocks(chunk: Chunk) -> int:
    size = len(chunk.token_ids)
    return 0 if size == 1 else -(-(chunk.start % CHUNK + size) // CHUNK)
