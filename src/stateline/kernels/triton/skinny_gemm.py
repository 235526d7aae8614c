"""The skinny GEMM, for so few tokens that its time is that of reading the weight.

Unlike cuBLAS's kernels it uses PDL, so it starts to read it while the kernel before finishes.
"""

import triton
import triton.language as tl
from torch import Tensor
from triton.language import constexpr, tensor

from stateline.kernels.triton.common import Tiling, ceil_div, dot, dot_width
from stateline.kernels.triton.pdl import let_next_start, prefetch, wait_for_inputs, with_pdl

_ROWS_IN_A_WAVE = 132 * 64  # with a program on each of an H100's SMs
# Columns that are prefetched while the kernel before is finishing. More gain nothing on an H100.
_AHEAD = constexpr(256)

_FEW = Tiling(16, 64, 512, 4, 4)  # for up to 16 tokens
# For up to 64 tokens, by the weight's rows times `split_k`. Most are one wave of deep programs.
_SOME = {
    range(4096, _ROWS_IN_A_WAVE): Tiling(64, 64, 256, 4, 6),
    range(_ROWS_IN_A_WAVE, 2 * _ROWS_IN_A_WAVE): Tiling(64, 128, 256, 8, 4),
    range(2 * _ROWS_IN_A_WAVE, 20480): Tiling(64, 64, 128, 4, 4),  # a wave would be half empty
    range(20480, 4 * _ROWS_IN_A_WAVE): Tiling(64, 256, 128, 8, 5),
}


def skinny_tiling(tokens: int, rows: int, may_split: bool = False) -> Tiling | None:
    """Choose a tiling for 16-bit operands on an H100, or None where cuBLAS is faster."""
    if tokens > 64:
        return None
    split_k = 2 if may_split and 2 * rows < _ROWS_IN_A_WAVE else 1
    fitting = (tiling for heights, tiling in _SOME.items() if rows * split_k in heights)
    tiling = _FEW if tokens <= 16 else next(fitting, None)
    return tiling._replace(tokens=dot_width(tokens), split_k=split_k) if tiling else None


def skinny_gemm(x: Tensor, weight: Tensor, bias: Tensor | None, tiling: Tiling) -> Tensor:
    """Return the split-K partials, [part, token, row]. The bias is added to each."""
    (rows, width), tokens = weight.shape, len(x)
    out = x.new_empty(tiling.split_k, tokens, rows)
    _skinny_gemm[(ceil_div(rows, tiling.columns), tiling.split_k)](
        x, weight, bias, out, tokens, x.stride(0), rows, width, tiling.split_k,
        tiling.tokens, tiling.columns, tiling.depth_bytes // x.itemsize,
        num_stages=tiling.stages, num_warps=tiling.warps, **with_pdl(),
    )  # fmt: skip
    return out


@triton.jit(do_not_specialize=["tokens"])
def _skinny_gemm(
    x: tensor, weight: tensor, bias: tensor, out: tensor, tokens: tensor, X_STRIDE: constexpr,
    ROWS: constexpr, WIDTH: constexpr, SPLIT_K: constexpr,
    TOKENS: constexpr, BLOCK: constexpr, STEP: constexpr,
) -> None:  # fmt: skip
    """Tokens run along the columns, where the tensor cores allow as few as 16."""
    let_next_start()
    SHARE: constexpr = (WIDTH + SPLIT_K * STEP - 1) // (SPLIT_K * STEP) * STEP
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
        if SHARE * SPLIT_K > WIDTH:
            inside = depth + done < WIDTH
            in_left, in_right = in_left & inside[None, :], in_right & inside[:, None]
        weights = tl.load(left + done, in_left, 0.0, eviction_policy="evict_first")
        total = dot(weights, tl.load(right + done, in_right, 0.0), total)
    if bias is not None:
        total += tl.load(bias + row, row < ROWS)
    tl.store(out + (part * tokens + token) * ROWS + row, total, (row < ROWS) & (token < tokens))
