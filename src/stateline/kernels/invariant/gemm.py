"""The GPU's GEMM. Each output is one sum, in the order of the depth, with no split-K.

Tensor cores add 16 products at a time to a running sum, whatever the tile's shape and whichever
operand comes first. So the tiling may follow the batch, and `require_equal_tilings` checks that.
On Hopper one token takes `cuda/mma_gemv.cu`, which keeps the same order.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor
from triton.language import constexpr, tensor

from stateline.errors import InvalidArgumentError
from stateline.kernels.cuda.mma_gemv import mma_gemv, suits_mma_gemv
from stateline.kernels.interface.basic import SplitKPartials
from stateline.kernels.invariant.tma_gemm import TILE_GROUP, suits_tma, tma_gemm
from stateline.kernels.triton.common import (
    Tiling,
    ceil_div,
    dot,
    is_hopper,
    power_of_two,
    stages_that_fit,
)
from stateline.kernels.triton.pdl import let_next_start, prefetch, wait_for_inputs, with_pdl

_AHEAD = constexpr(256)  # columns that are prefetched under PDL. On an H200, more were slower

# By the most tokens that they serve. The first that makes enough tiles is taken, or else the last.
# They were chosen on an H200, and benchmarks/invariant_gemm.py times them.
TILINGS = {
    16: (Tiling(16, 64, 256, 4, 8),),
    64: (Tiling(64, 128, 128, 4, 4), Tiling(64, 64, 256, 4, 6), Tiling(64, 32, 256, 4, 8)),
    2**31: (
        Tiling(128, 128, 128, 4, 5),
        Tiling(128, 64, 128, 4, 6),
        Tiling(64, 64, 256, 4, 6),
        Tiling(64, 32, 256, 4, 8),
    ),
}
_ENOUGH_TILES = 96
# Its result must have 16 bits to fit in shared memory, and it pays only over several waves.
LARGEST, _ENOUGH_LARGEST_TILES = Tiling(128, 256, 128, 8, 3), 512
_SMALLEST = Tiling(16, 32, 256, 4, 4)  # like the experts' for a few tokens
_FLOAT32 = Tiling(32, 64, 128, 4, 3)  # not on tensor cores, so more would overflow the registers


def linear(x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    return _project(x, weight, bias, x.dtype)


def linear_add(residual: Tensor, x: Tensor, weight: Tensor) -> SplitKPartials:
    return SplitKPartials(linear(x, weight, None)[None])


def linear_into(y: Tensor, columns: Tensor, x: Tensor, weight: Tensor) -> None:
    y.index_add_(1, columns, linear(x, weight, None))


def linear_by_head(x: Tensor, weights: Tensor) -> Tensor:
    tiling = choose_tiling(x, len(weights) * weights.shape[1], x.dtype)
    return multiply(x, weights, None, x.dtype, tiling)


def logits(x: Tensor, weight: Tensor) -> Tensor:
    return _project(x, weight, None, torch.float32)


def _project(x: Tensor, weight: Tensor, bias: Tensor | None, dtype: torch.dtype) -> Tensor:
    if len(x) == 1 and x.is_cuda and is_hopper() and suits_mma_gemv(x, weight):
        return mma_gemv(x, weight, bias, dtype)
    return multiply(x, weight, bias, dtype, choose_tiling(x, len(weight), dtype))


def choose_tiling(x: Tensor, rows: int, dtype: torch.dtype) -> Tiling:
    """The choice is that of a power of two of tokens, so that the warm-up compiles every one."""
    if x.itemsize == 4:
        return _FLOAT32
    tokens = power_of_two(len(x))

    def tiles(tiling: Tiling) -> int:
        return ceil_div(tokens, tiling.tokens) * ceil_div(rows, tiling.columns)

    if tokens >= LARGEST.tokens and dtype == x.dtype and tiles(LARGEST) >= _ENOUGH_LARGEST_TILES:
        return LARGEST
    tilings = next(tilings for most, tilings in TILINGS.items() if tokens <= most)
    return next((it for it in tilings if tiles(it) >= _ENOUGH_TILES), tilings[-1])


def multiply(
    x: Tensor, weight: Tensor, bias: Tensor | None, dtype: torch.dtype, tiling: Tiling
) -> Tensor:
    """[token, depth] times [row, depth], or [token, head, depth] times [head, row, depth]."""
    tokens, (rows, depth) = len(x), weight.shape[-2:]
    out, step = x.new_empty(*x.shape[:-1], rows, dtype=dtype), tiling.depth_bytes // x.itemsize
    if tiling.tokens == LARGEST.tokens and is_hopper() and suits_tma(x, weight, out):
        tma_gemm(out, x, weight, bias, tiling)
        return out
    heads, by_head = (len(weight), (x.stride(1), weight.stride(0))) if x.dim() == 3 else (1, (0, 0))
    stages = stages_that_fit(tiling.stages, (tiling.tokens + tiling.columns) * tiling.depth_bytes)
    _gemm[(ceil_div(tokens, tiling.tokens) * ceil_div(rows, tiling.columns), heads)](
        x, weight, bias, out, tokens, rows, depth, x.stride(0), x.stride(-1), *weight.stride()[-2:],
        *by_head, tiling.tokens, tiling.columns, step, depth % step == 0,
        num_warps=tiling.warps, num_stages=stages, **with_pdl(),
    )  # fmt: skip
    return out


def require_equal_tilings(device: torch.device, dtype: torch.dtype) -> None:
    """Refuse a card whose instructions for small tiles and for large ones round differently."""
    generator = torch.Generator(device).manual_seed(0)
    x, weight = torch.randn(2, 256, 1024, generator=generator, device=device, dtype=dtype)
    first, last = (
        multiply(x, weight, None, torch.float32, tiling)
        for tiling in (_SMALLEST, TILINGS[2**31][0])
    )
    if not torch.equal(first, last):
        raise InvalidArgumentError(
            f"batch_invariant can't hold in {dtype} on the {torch.cuda.get_device_name(device)}, "
            "whose tensor cores round small and large tiles differently. Use dtype='float32'."
        )


@triton.jit(do_not_specialize=["tokens"])
def _gemm(
    x: tensor, weight: tensor, bias: tensor, out: tensor, tokens: tensor, rows: tensor,
    depth: tensor, token_stride: tensor, x_stride: tensor, row_stride: tensor,
    weight_stride: tensor, x_head_stride: tensor, weight_head_stride: tensor,
    TOKENS: constexpr, ROWS: constexpr, STEP: constexpr, WHOLE_STEPS: constexpr,
) -> None:  # fmt: skip
    let_next_start()
    down, across = tl.cdiv(tokens, TOKENS), tl.cdiv(rows, ROWS)
    tile, head = tl.program_id(0), tl.program_id(1).to(tl.int64)
    token_tile, row_tile = tl.swizzle2d(tile // across, tile % across, down, across, TILE_GROUP)
    token = token_tile.to(tl.int64) * TOKENS + tl.arange(0, TOKENS)
    row = row_tile.to(tl.int64) * ROWS + tl.arange(0, ROWS)
    x += head * x_head_stride + token * token_stride
    weight += head * weight_head_stride + tl.minimum(row, rows - 1) * row_stride
    line = tl.minimum(tl.arange(0, _AHEAD // 64) * 64, depth - 1)
    prefetch(weight[:, None] + line[None, :] * weight_stride)

    # Few tokens run along the columns, where the tensor cores allow as few as 16.
    FEW: constexpr = TOKENS < 64 or (TOKENS == 64 and ROWS == 64)
    total = tl.zeros((ROWS, TOKENS) if FEW else (TOKENS, ROWS), tl.float32)
    inner = tl.arange(0, STEP)[None, :]
    x, weight = x[:, None] + inner * x_stride, weight[:, None] + inner * weight_stride
    wait_for_inputs()
    for done in range(0, depth, STEP):
        if WHOLE_STEPS:
            inputs, weights = tl.load(x, (token < tokens)[:, None], 0.0), tl.load(weight)
        else:
            inside = inner < depth - done
            inputs = tl.load(x, (token < tokens)[:, None] & inside, 0.0)
            weights = tl.load(weight, inside, 0.0)
        if FEW:
            total = dot(weights, tl.trans(inputs), total)
        else:
            total = dot(inputs, tl.trans(weights), total)
        x, weight = x + STEP * x_stride, weight + STEP * weight_stride
    if FEW:
        total = tl.trans(total)
    if bias is not None:
        total += tl.load(bias + row, row < rows)[None, :]
    at = out + (token[:, None] * tl.num_programs(1) + head) * rows + row[None, :]
    tl.store(at, total, (token < tokens)[:, None] & (row < rows)[None, :])
