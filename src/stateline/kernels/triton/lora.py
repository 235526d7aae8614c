"""LoRA in two launches: `_shrink` multiplies by `a`, and `_expand` by `b`.

Tokens are sorted into tiles that share a slot, once for each forward pass and on the device, so a
graph can hold any mix of adapters. Among experts, the tiles are the grouped GEMM's, and a tile has
a program for each slot. Split-K partials are summed in a fixed order.
"""

from collections.abc import Callable
from math import gcd
from typing import Any, NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor
from triton.language import constexpr, tensor

from stateline.kernels.lora_batch import RANK_MULTIPLE, LoRA, LoRAWeights
from stateline.kernels.triton import gemm
from stateline.kernels.triton.common import (
    Tiling,
    ceil_div,
    dot,
    dot_width,
    power_of_two,
    stages_that_fit,
)
from stateline.kernels.triton.experts_routing import Choices, list_tiles, rows_of_tile
from stateline.kernels.triton.pdl import let_next_start, prefetch, wait_for_inputs, with_pdl
from stateline.kernels.triton.side_stream import start_beside

# Few tokens wait for memory, so they take many small programs, each with one round of loads.
FEW = Tiling(16, 256, 512, 4, 4, split_k=16)
MANY = Tiling(64, 128, 256, 4, 3, split_k=4)
_MOST_FEW_TOKENS = 512  # past all that leave split-K partials, so that the warm-up meets each case
_TOKENS_TO_A_SWEEP, _MOST_SWEEPS = 1024, 16  # of `columns` outputs, which share one read of x @ a.T
_SHRINK_RANKS, _EXPAND_RANKS = 64, 128  # the most that a program takes
_MOST_B_BYTES = 16384  # of a program's tile
_SORT_BLOCK = 1024
_RANK_MULTIPLE = constexpr(RANK_MULTIPLE)


class _WorkList(NamedTuple):
    """The tiles of one GEMM's rows. The first five fields are the kernels' `work`."""

    experts: Tensor | None  # these three are as in `Choices`
    members: Tensor | None
    tiles: Tensor | None
    slots: Tensor | None  # each token's, among experts. Elsewhere a tile's "expert" is its slot
    tokens: int
    tiling: Tiling
    chosen: int = 1  # rows of the result for each token
    choices_to_a_row: int = 1  # of the input

    def grid(self, weights: LoRAWeights) -> tuple[int, int]:
        tiles = self.tokens * self.chosen if self.tiles is None else len(self.tiles)
        return tiles, 1 if self.slots is None else len(weights.a)

    @property
    def launch_options(self) -> dict[str, Any]:
        """Experts' tiles are made by the kernel just before, which PDL would not wait for."""
        return {"num_warps": self.tiling.warps, **(with_pdl() if self.slots is None else {})}


def add_lora(y: Tensor, x: Tensor, lora: LoRA, invariant: bool = False) -> None:
    _multiply(y, x, lora.weights, _sorted_by_slot(lora, len(x), invariant))


def start_lora(x: Tensor, lora: LoRA, invariant: bool = False) -> Callable[[Tensor], None]:
    """The shrink needs only `x`, so it runs beside the GEMM. That halves a small batch's cost."""
    work = _sorted_by_slot(lora, len(x), invariant)
    shrunk = start_beside(lambda: _shrink(x, lora.weights, work))
    return lambda y: _expand_all(y, shrunk(), lora.weights, work)


def lora_linear(x: Tensor, weight: Tensor, lora: LoRA) -> Tensor:
    """With many tokens the adapters go first, and cuBLAS adds to their result as it writes its
    own. That saves a pass over the outputs, which is a third of the adapters' traffic."""
    if len(x) <= _MOST_FEW_TOKENS:
        add_to = start_lora(x, lora)
        y = gemm.linear(x, weight, None)
        add_to(y)
        return y
    y = x.new_empty(len(x), len(weight))
    _multiply(y, x, lora.weights, _sorted_by_slot(lora, len(x)), overwrites=True)
    return y.addmm_(x, weight.T)


def add_grouped_lora(
    y: Tensor, x: Tensor, lora: LoRA, choices: Choices, tile_rows: int, choices_to_a_row: int
) -> None:
    """As `add_lora`, for a grouped GEMM's result."""
    (tokens, chosen), tiling = choices.experts.shape, MANY._replace(tokens=tile_rows, split_k=1)
    lists = choices.experts, choices.members, choices.tiles, lora.batch.slots
    _multiply(y, x, lora.weights, _WorkList(*lists, tokens, tiling, chosen, choices_to_a_row))


def _sorted_by_slot(lora: LoRA, tokens: int, invariant: bool = False) -> _WorkList:
    if known := lora.batch.sorted_tokens.get(tokens):
        return known
    slots, count = lora.batch.slots.expand(tokens), len(lora.weights.ranks)
    tiling = FEW if tokens <= _MOST_FEW_TOKENS and not invariant else MANY
    members, counts = slots.new_empty(count, tokens), slots.new_empty(count)
    _list_members[(count,)](slots, members, counts, tokens, slots.stride(0), _SORT_BLOCK)
    tiles = list_tiles(counts, tokens, tiling.tokens)
    counts.zero_()  # a launch without PDL, after which the lists may be read ahead of the wait
    work = lora.batch.sorted_tokens[tokens] = _WorkList(None, members, tiles, None, tokens, tiling)
    return work


def _multiply(
    y: Tensor, x: Tensor, weights: LoRAWeights, work: _WorkList, overwrites: bool = False
) -> None:
    _expand_all(y, _shrink(x, weights, work), weights, work, overwrites)


def _expand_all(
    y: Tensor, low_rank: Tensor, weights: LoRAWeights, work: _WorkList, overwrites: bool = False
) -> None:
    for first_rank in range(0, weights.b.shape[3], _EXPAND_RANKS):
        _expand(y, low_rank, weights, work, first_rank, overwrites and not first_rank)


def _shrink(x: Tensor, weights: LoRAWeights, work: _WorkList) -> Tensor:
    """Return the split-K partials of x @ a.T, in float32 [split, row, part * rank]."""
    a, tiling = weights.a, work.tiling
    (width, depth), rank = a.shape[2:], weights.b.shape[3]
    block = min(dot_width(width), _SHRINK_RANKS)
    step = min(tiling.depth_bytes // x.itemsize, dot_width(depth))
    share = ceil_div(depth, tiling.split_k * step) * step
    splits, stage_bytes = ceil_div(depth, share), (tiling.tokens + block) * step * x.itemsize
    low_rank = x.new_empty(splits, work.tokens * work.chosen, width, dtype=torch.float32)
    _lora_shrink[(*work.grid(weights), splits * ceil_div(width, block))](
        x, a, low_rank, weights.ranks, *work[:5], x.stride(0), a.stride(0), a.stride(1),
        work.chosen, work.choices_to_a_row, width, rank, depth, share, splits,
        tiling.tokens, block, step, power_of_two(ceil_div(share * x.itemsize, 128)),
        num_stages=stages_that_fit(tiling.stages, stage_bytes), **work.launch_options,
    )  # fmt: skip
    return low_rank


def _expand(
    y: Tensor,
    low_rank: Tensor,
    weights: LoRAWeights,
    work: _WorkList,
    first_rank: int,
    overwrites: bool,
) -> None:
    b, runs, (splits, rows, width) = weights.b, weights.runs_cpu, low_rank.shape
    block = min(dot_width(b.shape[3]), _EXPAND_RANKS)
    columns = min(work.tiling.columns, _MOST_B_BYTES // (block * b.itemsize))
    sweeps = min(ceil_div(rows, _TOKENS_TO_A_SWEEP), _MOST_SWEEPS)
    programs = sum(ceil_div(end - first, sweeps * columns) for _, first, end in runs)
    _lora_expand[(*work.grid(weights), programs)](
        y, b, low_rank, weights.ranks, weights.runs, sweeps, *work[:5],
        y.stride(0), b.stride(0), b.stride(1), work.chosen, width, b.shape[3], first_rank, splits,
        len(runs), power_of_two(len(runs), least=2), gcd(16, *(run.end for run in runs)),
        overwrites, work.tiling.tokens, block, columns, num_stages=2, **work.launch_options,
    )  # fmt: skip


@triton.jit(do_not_specialize=["tokens", "stride"])
def _list_members(
    slots: tensor, members: tensor, counts: tensor, tokens: tensor, stride: tensor,
    BLOCK: constexpr,
) -> None:  # fmt: skip
    """A program lists one slot's tokens, in order."""
    slot, count = tl.program_id(0), 0
    for done in range(0, tokens, BLOCK):
        token = done + tl.arange(0, BLOCK)
        own = (tl.load(slots + token * stride, token < tokens, -1) == slot).to(tl.int32)
        tl.store(members + slot * tokens + count + tl.cumsum(own, 0) - 1, token, own != 0)
        count += tl.sum(own)
    tl.store(counts + slot, count)


@triton.jit(do_not_specialize=["tokens"])
def _lora_shrink(
    x: tensor, a: tensor, low_rank: tensor, ranks: tensor,
    experts: tensor, members: tensor, tiles: tensor, slots: tensor, tokens: tensor,
    X_STRIDE: constexpr, SLOT_STRIDE: constexpr, EXPERT_STRIDE: constexpr,
    CHOSEN: constexpr, CHOICES_TO_A_ROW: constexpr,
    WIDTH: constexpr, RANK: constexpr, DEPTH: constexpr, SHARE: constexpr, SPLITS: constexpr,
    ROWS: constexpr, BLOCK: constexpr, STEP: constexpr, LINES: constexpr,
) -> None:  # fmt: skip
    let_next_start()
    slot, expert, row, live = _find_work(experts, members, tiles, slots, tokens, CHOSEN, ROWS)
    rank = tl.load(ranks + slot)
    if rank * tl.max(live.to(tl.int32)) == 0:
        _leave_early()
        return

    split = tl.program_id(2) % SPLITS
    column = tl.program_id(2) // SPLITS * BLOCK + tl.arange(0, BLOCK)
    used, depth = (column < WIDTH) & (column % RANK < rank), split * SHARE + tl.arange(0, STEP)
    a += (slot - 1) * SLOT_STRIDE + expert * EXPERT_STRIDE
    line = split * SHARE + tl.arange(0, LINES) * (1024 // x.dtype.element_ty.primitive_bitwidth)
    prefetch(a + tl.where(used, column, 0)[:, None] * DEPTH + tl.minimum(line, DEPTH - 1)[None, :])
    left = x + (row // CHOICES_TO_A_ROW)[:, None] * X_STRIDE + depth[None, :]
    right = a + column[None, :] * DEPTH + depth[:, None]
    total = tl.zeros((ROWS, BLOCK), tl.float32)
    wait_for_inputs()
    for done in range(0, SHARE, STEP):
        in_left, in_right = live[:, None], used[None, :]
        if SHARE * SPLITS > DEPTH:
            inside = depth + done < DEPTH
            in_left, in_right = in_left & inside[None, :], in_right & inside[:, None]
        total = dot(tl.load(left + done, in_left, 0.0), tl.load(right + done, in_right, 0.0), total)
    at = low_rank + (row + split * tokens * CHOSEN)[:, None] * WIDTH + column[None, :]
    tl.store(at, total, live[:, None] & (column < WIDTH)[None, :])


@triton.jit(do_not_specialize=["sweeps", "tokens"])
def _lora_expand(
    y: tensor, b: tensor, low_rank: tensor, ranks: tensor, runs: tensor, sweeps: tensor,
    experts: tensor, members: tensor, tiles: tensor, slots: tensor, tokens: tensor,
    Y_STRIDE: constexpr, SLOT_STRIDE: constexpr, EXPERT_STRIDE: constexpr, CHOSEN: constexpr,
    WIDTH: constexpr, RANK: constexpr, FIRST_RANK: constexpr, SPLITS: constexpr,
    RUNS: constexpr, RUN_BLOCK: constexpr, ALIGNMENT: constexpr, OVERWRITES: constexpr,
    ROWS: constexpr, BLOCK: constexpr, COLUMNS: constexpr,
) -> None:  # fmt: skip
    """If it `OVERWRITES`, a token without an adapter gets zeros."""
    let_next_start()
    slot, expert, row, live = _find_work(experts, members, tiles, slots, tokens, CHOSEN, ROWS)
    rank, has_work = (
        tl.load(ranks + slot) // _RANK_MULTIPLE * _RANK_MULTIPLE,
        tl.max(live.to(tl.int32)),
    )
    if not OVERWRITES:
        has_work *= (rank > FIRST_RANK).to(tl.int32)
    if has_work == 0:
        _leave_early()
        return

    part, first, end = _find_outputs(runs, sweeps * COLUMNS, RUNS, RUN_BLOCK, ALIGNMENT)
    inner, output = FIRST_RANK + tl.arange(0, BLOCK), first + tl.arange(0, COLUMNS)
    b += tl.maximum(slot - 1, 0) * SLOT_STRIDE + expert * EXPERT_STRIDE
    prefetch(b + tl.minimum(output, end - 1) * RANK + FIRST_RANK)
    partials, used = low_rank + row[:, None] * WIDTH + part * RANK + inner[None, :], inner < rank
    total = tl.zeros((ROWS, BLOCK), tl.float32)
    wait_for_inputs()
    for _ in tl.static_range(SPLITS):
        total += tl.load(partials, live[:, None] & used[None, :], 0.0)
        partials += tokens.to(tl.int64) * CHOSEN * WIDTH
    left = total.to(b.dtype.element_ty)
    for done in range(0, end - first, COLUMNS):
        column = (output + done)[None, :]
        at, real = y + row[:, None] * Y_STRIDE + column, live[:, None] & (column < end)
        right = tl.load(b + column * RANK + inner[:, None], used[:, None] & (column < end), 0.0)
        if OVERWRITES:
            tl.store(at, dot(left, right), real)
        else:
            tl.store(at, tl.load(at, real, 0.0).to(tl.float32) + dot(left, right), real)


@triton.jit
def _find_work(
    experts: tensor, members: tensor, tiles: tensor, slots: tensor, tokens: tensor,
    CHOSEN: constexpr, ROWS: constexpr,
) -> tl.tuple:  # fmt: skip
    """Return the program's slot, its expert, its rows of the result, and which of them are real."""
    owner, row, live = rows_of_tile(tl.program_id(0), experts, members, tiles, tokens, ROWS)
    if slots is None:
        slot, expert = owner, 0
    else:
        slot, expert = tl.program_id(1).to(tl.int64) + 1, owner
        live = tl.load(slots + row // CHOSEN, live, 0) == slot
    return slot, expert, row.to(tl.int64), live


@triton.jit
def _find_outputs(
    runs: tensor, most: tensor, RUNS: constexpr, BLOCK: constexpr, ALIGNMENT: constexpr
) -> tl.tuple:
    """Cut each run into pieces of `most` outputs. Return this program's, as a run."""
    run = tl.arange(0, BLOCK)
    fields, real = runs + run * 3, run < RUNS
    firsts, ends = tl.load(fields + 1, real, 0), tl.load(fields + 2, real, 0)
    needed = tl.cdiv(ends - firsts, most)
    piece = tl.program_id(2) - (tl.cumsum(needed, 0) - needed)
    owns = (piece >= 0) & (piece < needed)
    first = tl.sum(tl.where(owns, firsts + piece * most, 0))
    end = tl.minimum(tl.sum(tl.where(owns, ends, 0)), first + most)
    part = tl.sum(tl.where(owns, tl.load(fields, real, 0), 0))
    # The rounding changes nothing, but lets the compiler widen the loads.
    return part, first // ALIGNMENT * ALIGNMENT, end // ALIGNMENT * ALIGNMENT


@triton.jit
def _leave_early() -> None:
    """No program may have work, but under PDL one must wait all the same."""
    if tl.program_id(0) + tl.program_id(1) + tl.program_id(2) == 0:
        wait_for_inputs()
