"""Reads `Step.spans` and `Step.chunk_indices` inside a kernel."""

import triton
import triton.language as tl
from triton.language import constexpr, tensor

from stateline.kernels.step import SPAN_OFFSET

SPAN_FIELDS = constexpr(len(SPAN_OFFSET))
ROW = constexpr(SPAN_OFFSET.row)
FIRST_TOKEN = constexpr(SPAN_OFFSET.first_token)
SIZE = constexpr(SPAN_OFFSET.size)
FIRST_CHUNK = constexpr(SPAN_OFFSET.first_chunk)
SETTLED = constexpr(SPAN_OFFSET.settled)
START = constexpr(SPAN_OFFSET.start)
FOLDED = constexpr(SPAN_OFFSET.folded)
FOLD_TO = constexpr(SPAN_OFFSET.fold_to)


@triton.jit
def load_span(spans: tensor, index: tensor) -> tuple[tensor, tensor, tensor, tensor]:
    """A span's row, first token, size and start. The first two are 64-bit, as they make offsets."""
    span = spans + index * SPAN_FIELDS
    row, first_token = tl.load(span + ROW).to(tl.int64), tl.load(span + FIRST_TOKEN).to(tl.int64)
    return row, first_token, tl.load(span + SIZE), tl.load(span + START)


@triton.jit
def load_folds(spans: tensor, index: tensor) -> tuple[tensor, tensor]:
    """The position of a span's stored state before this step, and after it."""
    span = spans + index * SPAN_FIELDS
    return tl.load(span + FOLDED), tl.load(span + FOLD_TO)


@triton.jit
def load_first_chunk(spans: tensor, index: tensor) -> tensor:
    return tl.load(spans + index * SPAN_FIELDS + FIRST_CHUNK).to(tl.int64)


@triton.jit
def load_chunk(chunk_indices: tensor, index: tensor) -> tuple[tensor, tensor]:
    """A work item's span, and which of that span's chunks it is."""
    return tl.load(chunk_indices + 2 * index), tl.load(chunk_indices + 2 * index + 1)
