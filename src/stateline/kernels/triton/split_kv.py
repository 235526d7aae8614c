"""Split-KV: several programs share one sequence's keys, and a second kernel merges their partials.

Each row of a launch's grid has `splits` programs, and each single-token span has one row. A long
sequence among short ones would then finish long after them. So a large batch has half as many rows
again, which the device deals out by length: the host can't, as a CUDA graph's lengths vary.
"""

import triton
import triton.language as tl
from torch import Tensor
from triton.language import constexpr, tensor

from stateline.kernels.step import Step
from stateline.kernels.triton.common import ceil_div
from stateline.kernels.triton.pdl import let_next_start, wait_for_inputs
from stateline.kernels.triton.spans import load_span

PART_EXTRAS = constexpr(16)  # after a split's sum: its largest score, its mass, and alignment
MAX_SPLITS = constexpr(32)  # of a sequence with extra rows
_ROW_FIELDS = constexpr(4)
_BLOCK = 128


def deal_rows(step: Step) -> Tensor:
    """For each row: its span, which of that span's rows it is, their number, and the second one.

    A span gets an extra row for each time that it holds twice the mean length.
    """
    singles = step.single_token_spans
    rows = step.spans.new_empty(singles + ceil_div(singles, 2), _ROW_FIELDS.value)
    _deal_rows[(ceil_div(len(rows), 16),)](rows, step.spans, singles, len(rows), 16, _BLOCK)
    return rows


@triton.jit
def _load_lengths(spans: tensor, span: tensor, singles: tensor) -> tensor:
    _, _, size, start = load_span(spans, tl.minimum(span, singles - 1))
    return tl.where((span < singles) & (size > 0), start + size, 0).to(tl.int64)


@triton.jit(do_not_specialize=["singles", "count"])
def _deal_rows(
    rows: tensor, spans: tensor, singles: tensor, count: tensor, ROWS: constexpr, BLOCK: constexpr
) -> None:
    total = tl.zeros((), tl.int64)
    for first in range(0, singles, BLOCK):
        total += tl.sum(_load_lengths(spans, first + tl.arange(0, BLOCK), singles))

    row = tl.program_id(0) * ROWS + tl.arange(0, ROWS)
    owner, owned, second = tl.zeros_like(row), tl.zeros_like(row), tl.zeros_like(row)
    dealt = singles
    for first in range(0, singles, BLOCK):
        span = first + tl.arange(0, BLOCK)
        shares = _load_lengths(spans, span, singles) * (count - singles) // tl.maximum(total, 1)
        extras = tl.minimum(shares, MAX_SPLITS - 1).to(tl.int32)
        starts = dealt + tl.cumsum(extras, 0) - extras
        dealt += tl.sum(extras)
        is_extra = (starts <= row[:, None]) & (row[:, None] < starts + extras)
        owns = (span < singles) & (span == row[:, None]) | is_extra
        owner += tl.sum(tl.where(owns, span, 0), 1)
        owned += tl.sum(tl.where(owns, 1 + extras, 0), 1)  # 0 for a row that is left over
        second += tl.sum(tl.where(owns, starts, 0), 1)
    fields = owner, tl.where(row < singles, 0, 1 + row - second), owned, second
    for field in tl.static_range(_ROW_FIELDS):
        tl.store(rows + row * _ROW_FIELDS + field, fields[field], row < count)


@triton.jit
def load_row(rows: tensor, index: tensor, splits: tensor) -> tl.tuple:
    """A row's span, its first split, all that span's splits, and the span's second row."""
    row = rows + index * _ROW_FIELDS
    all_splits = tl.minimum(tl.load(row + 2) * splits, MAX_SPLITS)
    return tl.load(row), tl.load(row + 1) * splits, all_splits, tl.load(row + 3)


@triton.jit(do_not_specialize=["splits"])
def merge_splits(
    parts: tensor, out: tensor, spans: tensor, rows: tensor, splits: tensor,
    HEADS: constexpr, D: constexpr, BLOCK_D: constexpr, SPLITS: constexpr, QUERY_LEN: constexpr,
    HEADS_EACH: constexpr = 1,
) -> None:  # fmt: skip
    """Merge a token's partials for some heads. `parts` is [row, token, head, split, channel]."""
    let_next_start()
    first_head, token = tl.program_id(0) * HEADS_EACH, tl.program_id(1).to(tl.int64)
    span, offset = token // QUERY_LEN, token % QUERY_LEN
    _, _, size, _ = load_span(spans, span)
    split, d = tl.arange(0, SPLITS), tl.arange(0, BLOCK_D)
    row, all_splits, within = span, splits, split
    if rows is not None:
        _, _, all_splits, second = load_row(rows, span, splits)
        row, within = tl.where(split < splits, span, second + split // splits - 1), split % splits
    if size <= offset or all_splits == 1:  # a sequence that wasn't split is in `out` already
        if token == 0:
            wait_for_inputs()
        return
    first_place, real = (row * QUERY_LEN + offset) * HEADS, split < all_splits
    wait_for_inputs()
    for index in range(HEADS_EACH):
        head = first_head + index
        part = parts + ((first_place + head) * splits + within) * (D + PART_EXTRAS)
        means = tl.load(part[:, None] + d[None, :], real[:, None] & (d < D)[None, :], 0.0)
        largest = tl.load(part + D, real, -float("inf"))
        mass = tl.load(part + D + 1, real, 0.0) * tl.exp2(largest - tl.max(largest))
        joined = tl.sum(means * mass[:, None], 0) / tl.maximum(tl.sum(mass), 1e-30)
        tl.store(out + (token * HEADS + head) * D + d, joined, d < D)
