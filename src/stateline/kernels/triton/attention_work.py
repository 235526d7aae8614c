"""The work list of Hopper's attention. The device makes it, since a CUDA graph's lengths vary."""

import triton
import triton.language as tl
from torch import Tensor
from triton.language import constexpr, tensor

from stateline.kernels.step import Step
from stateline.kernels.triton.common import SCAN_CHUNK, ceil_div
from stateline.kernels.triton.spans import load_chunk, load_span

_BLOCK = 64


def list_chunks(step: Step) -> Tensor:
    """The multi-token spans' chunks, longest first, as prefill_attention.cu's `WorkList`."""
    count = len(step.scan_chunk_indices)
    work = step.spans.new_empty(1 + count, 4)
    _list_chunks[(ceil_div(count, _BLOCK),)](
        work, step.spans, step.scan_chunk_indices, count, _BLOCK
    )
    return work


@triton.jit
def _load_chunks(
    spans: tensor, scan_chunk_indices: tensor, index: tensor, count: tensor
) -> tl.tuple:
    """The fields of some `Chunk`s. Padding ends at 0."""
    span, ordinal = load_chunk(scan_chunk_indices, tl.minimum(index, count - 1))
    row, first_token, size, start = load_span(spans, span)
    end = tl.minimum((start // SCAN_CHUNK + ordinal + 1) * SCAN_CHUNK, start + size)
    return row, first_token - start, start, tl.where((index < count) & (size > 0), end, 0)


@triton.jit(do_not_specialize=["count"])
def _list_chunks(
    work: tensor, spans: tensor, scan_chunk_indices: tensor, count: tensor, BLOCK: constexpr
) -> None:
    """A chunk's place is the number of those that go before it."""
    index = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    fields = _load_chunks(spans, scan_chunk_indices, index, count)
    place, real = tl.zeros_like(index), 0
    for first in range(0, count, BLOCK):
        other = first + tl.arange(0, BLOCK)
        ends = _load_chunks(spans, scan_chunk_indices, other, count)[3]
        wins_ties = (other[None, :] < index[:, None]).to(tl.int32)
        place += tl.sum((ends[None, :] + wins_ties > fields[3][:, None]).to(tl.int32), 1)
        real += tl.sum((ends > 0).to(tl.int32))
    for field in tl.static_range(4):
        tl.store(work + (1 + place) * 4 + field, fields[field], index < count)
    tl.store(work, 0)
    tl.store(work + 1, real)
