"""Matrix products: cuBLAS's, except for a few tokens."""

from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor
from torch.nn import functional as F
from triton.language import constexpr, tensor

from stateline.kernels.triton.common import ceil_div, dot, is_hopper, power_of_two
from stateline.kernels.triton.overlap import let_next_start, overlapped, wait_for_inputs

_WEIGHTS_TO_A_PROGRAM = 8192
_WIDEST_VECTOR = 32768  # a program holds whole rows in its registers
_ROWS_TO_A_PROGRAM = 64


class Tiling(NamedTuple):
    tokens: int
    step: int  # columns at a time
    stages: int


_FEW = Tiling(16, 256, 4)
# From 33 to 64 tokens, who is ahead depends on how a matrix's rows fill the card. With these
# shapes, those of the larger Mamba-2 models, we are by 4 to 9%.
_SOME = {
    (18560, 4096): Tiling(64, 64, 4),
    (16768, 4096): Tiling(64, 128, 3),
    (4096, 8192): Tiling(64, 128, 6),
}


def pack(weight: Tensor) -> Tensor:
    return weight


def linear(x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    if x.shape[0] == 1 and x.shape[1] <= _WIDEST_VECTOR:
        return matrix_vector(x, weight, bias, x.dtype)
    if x.itemsize == 2 and is_hopper() and (tiling := thin_tiling(x.shape[0], *weight.shape)):
        return thin_product(x, weight, bias, tiling)
    return F.linear(x, weight, bias)


def logits(x: Tensor, weight: Tensor) -> Tensor:
    if x.shape[0] == 1:
        return matrix_vector(x, weight, None, torch.float32)
    if not x.is_cuda or x.dtype == torch.float32:
        return F.linear(x, weight).float()
    return torch.mm(x, weight.T, out_dtype=torch.float32)  # unrounded, so ties are rare


def matrix_vector(x: Tensor, weight: Tensor, bias: Tensor | None, dtype: torch.dtype) -> Tensor:
    """Thousands of small programs keep the memory busier than cuBLAS's tiles do."""
    rows, width = weight.shape
    out, columns = x.new_empty(1, rows, dtype=dtype), min(power_of_two(width), 1024)
    block = max(_WEIGHTS_TO_A_PROGRAM // power_of_two(width), 1)
    _matrix_vector[(ceil_div(rows, block),)](
        x, weight, bias, out, rows, width, block, columns, **overlapped()
    )
    return out


def thin_tiling(tokens: int, rows: int, width: int) -> Tiling | None:
    if tokens <= _FEW.tokens:
        return _FEW
    return _SOME.get((rows, width)) if power_of_two(tokens) == 64 else None


def thin_product(x: Tensor, weight: Tensor, bias: Tensor | None, tiling: Tiling) -> Tensor:
    """Unlike cuBLAS's, it overlaps its start and its end with its neighbours."""
    (rows, width), out = weight.shape, x.new_empty(len(x), len(weight))
    _thin_product[(ceil_div(rows, _ROWS_TO_A_PROGRAM),)](
        x, weight, bias, out, len(x), x.stride(0), rows, width, tiling.tokens, _ROWS_TO_A_PROGRAM,
        tiling.step, num_stages=tiling.stages, **overlapped(),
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
    ROWS: constexpr, WIDTH: constexpr, TOKENS: constexpr, BLOCK: constexpr, STEP: constexpr,
) -> None:  # fmt: skip
    """Tokens run along the columns, where the tensor cores allow as few as 16."""
    let_next_start()
    row = (tl.program_id(0).to(tl.int64) * BLOCK + tl.arange(0, BLOCK))[:, None]
    token, depth = tl.arange(0, TOKENS)[None, :], tl.arange(0, STEP)
    left, right = weight + row * WIDTH + depth[None, :], x + token * X_STRIDE + depth[:, None]
    total = tl.zeros((BLOCK, TOKENS), tl.float32)
    wait_for_inputs()
    for done in range(0, WIDTH, STEP):
        in_left, in_right = row < ROWS, token < tokens
        if WIDTH % STEP:
            inside = depth + done < WIDTH
            in_left, in_right = in_left & inside[None, :], in_right & inside[:, None]
        weights = tl.load(left + done, in_left, 0.0, eviction_policy="evict_first")
        total = dot(weights, tl.load(right + done, in_right, 0.0), total)
    if bias is not None:
        total += tl.load(bias + row, row < ROWS)
    tl.store(out + token * ROWS + row, total, (row < ROWS) & (token < tokens))
