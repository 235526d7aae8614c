"""Matrix products: cuBLAS's, except for a single token."""

import torch
import triton
import triton.language as tl
from torch import Tensor
from torch.nn import functional as F
from triton.language import constexpr, tensor

from stateline.kernels.triton.common import ceil_div, power_of_two

_WEIGHTS_TO_A_LOAD = 4096


def pack(weight: Tensor) -> Tensor:
    return weight


def linear(x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    if x.shape[0] == 1:
        return matrix_vector(x, weight, bias, x.dtype)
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
    out, columns = x.new_empty(1, rows, dtype=dtype), min(power_of_two(width), 2048)
    block = _WEIGHTS_TO_A_LOAD // columns
    _matrix_vector[(ceil_div(rows, block),)](x, weight, bias, out, rows, width, block, columns)
    return out


@triton.jit
def _matrix_vector(
    x: tensor, weight: tensor, bias: tensor, out: tensor,
    ROWS: constexpr, WIDTH: constexpr, BLOCK: constexpr, COLUMNS: constexpr,
) -> None:  # fmt: skip
    row = tl.program_id(0).to(tl.int64) * BLOCK + tl.arange(0, BLOCK)
    total = tl.zeros((BLOCK, COLUMNS), tl.float32)
    for first in tl.static_range(0, WIDTH, COLUMNS):
        column = tl.arange(0, COLUMNS)[None, :] + first
        at, real = weight + row[:, None] * WIDTH + column, (row < ROWS)[:, None] & (column < WIDTH)
        tile = tl.load(at, real, 0.0, eviction_policy="evict_first")
        total += tile.to(tl.float32) * tl.load(x + column, column < WIDTH, 0.0)
    y = tl.sum(total, 1)
    if bias is not None:
        y += tl.load(bias + row, row < ROWS)
    tl.store(out + row, y, row < ROWS)
