"""Packs a step's plan into one array, which reaches the device in one copy."""

from typing import NamedTuple

import numpy as np
from torch import Tensor

from stateline.kernels import CHUNK, Arena, Kernels, Span, Step
from stateline.plan import Chunk, StepPlan

_SPAN_FIELDS = len(Span._fields)


class BatchShape(NamedTuple):
    """Where the sections lie in the array: spans, blocks, token ids, positions, KV slots."""

    singles: int
    spans: int
    blocks: int
    tokens: int

    @property
    def size(self) -> int:
        return self.sections()[-1].stop

    def sections(self) -> list[slice]:
        sections, offset = [], 0
        for size in (self.spans * _SPAN_FIELDS, self.blocks * 2, *[self.tokens] * 3):
            sections.append(slice(offset, offset + size))
            offset += size + -size % 4  # Triton compiles anew for a pointer that is not aligned
        return sections

    def unpack(self, packed: Tensor, kernels: Kernels, arena: Arena) -> Step:
        spans, blocks, token_ids, positions, kv_slots = (packed[part] for part in self.sections())
        spans, blocks = spans.view(self.spans, _SPAN_FIELDS), blocks.view(self.blocks, 2)
        return Step(
            kernels, arena, spans, self.singles, blocks, token_ids, positions, kv_slots, kv_slots
        )


class Batch:
    """The order of a step's tokens: the decoding rows, then the chunks, shortest first."""

    def __init__(self, plan: StepPlan) -> None:
        self.decode_rows = plan.decode_rows
        self.chunks: list[tuple[Chunk, int]] = []  # each with the index of its first token
        self.tokens = self.singles = len(plan.decode_rows)
        for chunk in sorted(plan.chunks, key=lambda chunk: len(chunk.token_ids)):
            self.chunks.append((chunk, self.tokens))
            self.tokens += len(chunk.token_ids)
            self.singles += len(chunk.token_ids) == 1

    def pack(self, padding: int = 0) -> tuple[BatchShape, np.ndarray]:
        """Only a batch of single tokens can take `padding`, a number of empty spans."""
        decoding = len(self.decode_rows)
        block_counts = [_count_blocks(chunk) for chunk, _ in self.chunks]
        span_count = decoding + len(self.chunks) + padding
        shape = BatchShape(
            self.singles + padding, span_count, sum(block_counts), self.tokens + padding
        )
        packed = np.zeros(shape.size, np.int32)
        spans, blocks, token_ids, _, kv_slots = (packed[part] for part in shape.sections())
        spans, blocks = spans.reshape(-1, _SPAN_FIELDS), blocks.reshape(-1, 2)

        spans[:decoding, 0] = self.decode_rows
        spans[:decoding, 1] = np.arange(decoding)
        spans[:decoding, 2] = 1
        token_ids[:decoding] = -1
        kv_slots[self.tokens :] = -1
        block = 0
        for index, ((chunk, first), count) in enumerate(
            zip(self.chunks, block_counts, strict=True), start=decoding
        ):
            size = len(chunk.token_ids)
            spans[index, :4] = chunk.row, first, size, block
            token_ids[first : first + size] = chunk.token_ids
            blocks[block : block + count, 0] = index
            blocks[block : block + count, 1] = np.arange(count)
            block += count
        return shape, packed


def _count_blocks(chunk: Chunk) -> int:
    size = len(chunk.token_ids)
    return 0 if size == 1 else -(-(chunk.start % CHUNK + size) // CHUNK)
