"""Products for so few tokens that their time is that of reading the matrix.

Unlike cuBLAS's, they overlap their start and their end with their neighbours.
"""

from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor
from triton.language import constexpr, tensor

from stateline.kernels.triton.common import ceil_div, dot, dot_width, power_of_two
from stateline.kernels.triton.pdl import let_next_start, overlapped, prefetch, wait_for_inputs

_WEIGHTS_TO_A_PROGRAM = 8192
_ROWS_IN_A_WAVE = 132 * 64  # with a program on each of an H100's SMs
_AHEAD = constexpr(256)  # columns that are fetched while the kernel before is finishing


class Tiling(NamedTuple):
    rows: int  # to a program
    step: int  # columns at a time
    stages: int
    warps: int
    parts: int = 1  # of the columns, each with programs and a result of its own


_FEW = Tiling(64, 256, 4, 4)  # for up to 16 tokens
# For up to 64 tokens, by the rows of all parts. Most are one wave of deep programs.
_SOME = {
    range(4096, _ROWS_IN_A_WAVE): Tiling(64, 128, 6, 4),
    range(_ROWS_IN_A_WAVE, 2 * _ROWS_IN_A_WAVE): Tiling(128, 128, 4, 8),
    range(2 * _ROWS_IN_A_WAVE, 20480): Tiling(64, 64, 4, 4),  # a wave would be half empty
    range(20480, 4 * _ROWS_IN_A_WAVE): Tiling(256, 64, 5, 8),
}


def matrix_vector(x: Tensor, weight: Tensor, bias: Tensor | None, dtype: torch.dtype) -> Tensor:
    """Thousands of small programs keep the memory busier than cuBLAS's tiles do."""
    rows, width = weight.shape
    out, columns = x.new_empty(1, rows, dtype=dtype), min(power_of_two(width), 1024)
    block = max(_WEIGHTS_TO_A_PROGRAM // power_of_two(width), 1)
    _matrix_vector[(ceil_div(rows, block),)](
        x, weight, bias, out, rows, width, block, columns, **overlapped()
    )
    return out


def thin_tiling(tokens: int, rows: int, may_halve: bool = False) -> Tiling | None:
    """For an H100. None where cuBLAS is faster."""
    if tokens > 64:
        return None
    parts = 2 if may_halve and 2 * rows < _ROWS_IN_A_WAVE else 1
    fitting = (tiling for heights, tiling in _SOME.items() if rows * parts in heights)
    tiling = _FEW if tokens <= 16 else next(fitting, None)
    return tiling._replace(parts=parts) if tiling else None


def thin_product(x: Tensor, weight: Tensor, bias: Tensor | None, tiling: Tiling) -> Tensor:
    """[part, token, row]. Each part has the bias."""
    (rows, width), tokens = weight.shape, len(x)
    out = x.new_empty(tiling.parts, tokens, rows)
    _thin_product[(ceil_div(rows, tiling.rows), tiling.parts)](
        x, weight, bias, out, tokens, x.stride(0), rows, width, tiling.parts,
        dot_width(tokens), tiling.rows, tiling.step,
        num_stages=tiling.stages, num_warps=tiling.warps, **overlapped(),
    )  # fmt: skip
    return out


@triton.jit
def _matrix_vector(
    x: tensor, weight: tensor, bias: tensor, out: tensor,
    ROWS: constexpr, WIDTH: constexpr, BLOCK: constexpr, COLUMNS: constexpr,
) -> None:  # fmt: skip
    let_next_start()
    row = tl.program_id(0).to(tl.int64) * BLOCK + tl.arange(0, BLOCK)
    column = tl.arange(0, COLUMNS)[None, :]
    tiles: tl.tuple = ()
    for first in tl.static_range(0, WIDTH, COLUMNS):
        real = (row < ROWS)[:, None] & (column + first < WIDTH)
        at = weight + row[:, None] * WIDTH + column + first
        tiles += (tl.load(at, real, 0.0, eviction_policy="evict_first"),)
    wait_for_inputs()
    total = tl.zeros((BLOCK, COLUMNS), tl.float32)
    for index in tl.static_range(len(tiles)):
        part = column + index * COLUMNS
        total += tiles[index].to(tl.float32) * tl.load(x + part, part < WIDTH, 0.0)
    y = tl.sum(total, 1)
    if bias is not None:
        y += tl.load(bias + row, row < ROWS)
    tl.store(out + row, y, row < ROWS)


@triton.jit(do_not_specialize=["tokens"])
def _thin_product(
    x: tensor, weight: tensor, bias: tensor, out: tensor, tokens: tensor, X_STRIDE: constexpr,
    ROWS: constexpr, WIDTH: constexpr, PARTS: constexpr,
    TOKENS: constexpr, BLOCK: constexpr, STEP: constexpr,
) -> None:  # fmt: skip
    """Tokens run along the columns, where the tensor cores allow as few as 16."""
    let_next_start()
    SHARE: constexpr = (WIDTH + PARTS * STEP - 1) // (PARTS * STEP) * STEP
    row = (tl.program_id(0).to(tl.int64) * BLOCK + tl.arange(0, BLOCK))[:, None]
    part, token = tl.program_id(1), tl.arange(0, TOKENS)[None, :]
    depth = part * SHARE + tl.arange(0, STEP)
    left, right = weight + row * WIDTH + depth[None, :], x + token * X_STRIDE + depth[:, None]
    line = tl.minimum(part * SHARE + tl.arange(0, _AHEAD // 64)[None, :] * 64, WIDTH - 1)
    prefetch(weight + tl.minimum(row, ROWS - 1) * WIDTH + line)
    total = tl.zeros((BLOCK, TOKENS), tl.float32)
    wait_for_inputs()
    for done in range(0, SHARE, STEP):
        in_left, in_right = row < ROWS, token < tokens
        if SHARE * PARTS > WIDTH:
            inside = depth + done < WIDTH
            in_left, in_right = in_left & inside[None, :], in_right & inside[:, None]
        weights = tl.load(left + done, in_left, 0.0, eviction_policy="evict_first")
        total = dot(weights, tl.load(right + done, in_right, 0.0), total)
    if bias is not None:
        total += tl.load(bias + row, row < ROWS)
    tl.store(out + (part * tokens + token) * ROWS + row, total, (row < ROWS) & (token < tokens))
