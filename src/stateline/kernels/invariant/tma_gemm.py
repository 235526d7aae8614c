"""Hopper's GEMM for many tokens: persistent programs, whose tiles the TMA copies.

It is as fast as cuBLAS, and sums in the order of `gemm.py`'s portable kernel.
"""

from functools import cache

import torch
import triton
import triton.language as tl
from torch import Tensor
from triton.language import constexpr, tensor
from triton.tools.tensor_descriptor import TensorDescriptor

from stateline.kernels.triton.common import Tiling, ceil_div

TILE_GROUP = constexpr(8)  # tiles of tokens that sweep the weight together, and share it in L2
_ALIGNMENT = 16  # bytes


def suits_tma(*matrices: Tensor) -> bool:
    return all(
        it.dim() == 2
        and it.stride(1) == 1
        and it.stride(0) * it.itemsize % _ALIGNMENT == it.data_ptr() % _ALIGNMENT == 0
        for it in matrices
    )


def tma_gemm(out: Tensor, x: Tensor, weight: Tensor, bias: Tensor | None, tiling: Tiling) -> None:
    (tokens, rows), step = out.shape, tiling.depth_bytes // x.itemsize
    boxes = [tiling.tokens, step], [tiling.columns, step], [tiling.tokens, tiling.columns]
    tiles = ceil_div(tokens, tiling.tokens) * ceil_div(rows, tiling.columns)
    _tma_gemm[(min(tiles, _programs(x.device)),)](
        *map(TensorDescriptor.from_tensor, (x, weight, out), boxes), bias,
        tokens, rows, x.shape[1], tiling.tokens, tiling.columns, step,
        num_warps=tiling.warps, num_stages=tiling.stages,
    )  # fmt: skip


@cache
def _programs(device: torch.device) -> int:
    """One for each SM. The interpreter has none."""
    if device.type != "cuda":
        return 1
    return torch.cuda.get_device_properties(device).multi_processor_count


@triton.jit(do_not_specialize=["tokens"])
def _tma_gemm(
    x: tl.tensor_descriptor, weight: tl.tensor_descriptor, out: tl.tensor_descriptor, bias: tensor,
    tokens: tensor, rows: tensor, depth: tensor,
    TOKENS: constexpr, ROWS: constexpr, STEP: constexpr,
) -> None:  # fmt: skip
    down, across = tl.cdiv(tokens, TOKENS), tl.cdiv(rows, ROWS)
    # The store counts tiles by itself, so that the next tile's loads can overlap it.
    stored = tl.program_id(0) - tl.num_programs(0)
    for tile in tl.range(tl.program_id(0), down * across, tl.num_programs(0), flatten=True):
        i, j = tl.swizzle2d(tile // across, tile % across, down, across, TILE_GROUP)
        total = tl.zeros((TOKENS, ROWS), tl.float32)
        for turn in range(tl.cdiv(depth, STEP)):
            inputs = x.load([i * TOKENS, turn * STEP])
            total = tl.dot(inputs, weight.load([j * ROWS, turn * STEP]).T, total)
        stored += tl.num_programs(0)
        m, n = tl.swizzle2d(stored // across, stored % across, down, across, TILE_GROUP)
        if bias is not None:
            row = n * ROWS + tl.arange(0, ROWS)
            total += tl.load(bias + row, row < rows)[None, :]
        out.store([m * TOKENS, n * ROWS], total.to(out.dtype))
