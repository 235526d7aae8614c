"""Chooses each GEMM's kernel: a GEMV for one token, our GEMMs for up to 8 and 64, else cuBLAS.

On an H100, a kernel of our own for 256 tokens gains little, and so does split-K beyond two parts.
"""

import torch
from torch import Tensor
from torch.nn import functional as F

from stateline.kernels.cuda.small_batch_gemm import small_batch_gemm, suits_small_batch_gemm
from stateline.kernels.interface.basic import SplitKPartials
from stateline.kernels.triton.common import is_hopper
from stateline.kernels.triton.gemv import gemv, gemv_add_residual, gemv_into
from stateline.kernels.triton.skinny_gemm import skinny_gemm, skinny_tiling

_WIDEST_VECTOR = 32768  # a program holds whole rows in its registers
_MOST_GEMV_TOKENS = 16  # for a few rows, which can be read again for each token
_MOST_ROUTER_ROWS = 512  # cuBLAS is slow to start on so few, and has no PDL
# Split-K: few outputs make too few tiles to fill the card, so each half of K gets tiles of its own.
_MOST_SPLIT_K_TOKENS = 480
_MOST_SPLIT_K_OUTPUTS = 384 * 4096
_MOST_SPLIT_K_ROWS = 8192  # so 128 tokens are split, and the warm-up compiles their norm
_FEWEST_SPLIT_K_INPUTS = 2048


def pack(weight: Tensor) -> Tensor:
    return weight


def linear(x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    if x.shape[0] == 1 and x.shape[1] <= _WIDEST_VECTOR:
        return gemv(x, weight, bias, x.dtype)
    if suits_small_batch_gemm(x, weight):
        return small_batch_gemm(x, weight, bias, x.dtype)
    if _is_tuned(x) and (tiling := skinny_tiling(x.shape[0], weight.shape[0])):
        return skinny_gemm(x, weight, bias, tiling)[0]
    return F.linear(x, weight, bias)


def linear_add(residual: Tensor, x: Tensor, weight: Tensor) -> SplitKPartials:
    return linear_add_before(residual, x, weight, None)


def linear_add_before(
    residual: Tensor, x: Tensor, weight: Tensor, upcoming: Tensor | None
) -> SplitKPartials:
    tokens, rows = x.shape[0], weight.shape[0]
    if tokens == 1 and x.shape[1] <= _WIDEST_VECTOR:
        gemv_add_residual(residual, x, weight, upcoming)
        parts = x.new_empty(0, *residual.shape)
    elif tokens == 1 or not _is_tuned(x) or suits_small_batch_gemm(x, weight):
        parts = linear(x, weight, None)[None]
    elif tiling := skinny_tiling(tokens, rows, may_split=True):
        parts = skinny_gemm(x, weight, None, tiling)
    elif _split_k_pays(tokens, *weight.shape):
        parts = split_k_gemm(x, weight)
    else:
        parts = gemm_add_residual(residual, x, weight)
    return SplitKPartials(parts)


def linear_into(y: Tensor, columns: Tensor, x: Tensor, weight: Tensor) -> None:
    if len(x) <= _MOST_GEMV_TOKENS and x.shape[1] <= _WIDEST_VECTOR:
        gemv_into(y, columns, x, weight)
    else:
        y.index_add_(1, columns, F.linear(x, weight))


def split_k_gemm(x: Tensor, weight: Tensor) -> Tensor:
    """Return two split-K partials, [part, token, row], from one batched cuBLAS call."""
    left, right = (matrix.unflatten(1, (2, -1)).transpose(0, 1) for matrix in (x, weight))
    return torch.bmm(left, right.mT)


def gemm_add_residual(residual: Tensor, x: Tensor, weight: Tensor) -> Tensor:
    """Fuse the residual add into cuBLAS's GEMM, so that the next norm moves half the bytes."""
    if residual.dtype == x.dtype:
        residual.addmm_(x, weight.T)
    else:
        torch.addmm(residual, x, weight.T, out_dtype=residual.dtype, out=residual)
    return x.new_empty(0, *residual.shape)


def logits(x: Tensor, weight: Tensor) -> Tensor:
    if x.shape[0] == 1:
        return gemv(x, weight, None, torch.float32)
    if len(x) <= _MOST_GEMV_TOKENS and len(weight) <= _MOST_ROUTER_ROWS and _is_tuned(x):
        out = x.new_empty(len(x), len(weight), dtype=torch.float32)
        gemv_into(out, None, x, weight)
        return out
    if suits_small_batch_gemm(x, weight):
        return small_batch_gemm(x, weight, None, torch.float32)
    if not x.is_cuda or x.dtype == torch.float32:
        return F.linear(x, weight).float()
    return torch.mm(x, weight.T, out_dtype=torch.float32)  # unrounded, so ties are rare


def _split_k_pays(tokens: int, rows: int, width: int) -> bool:
    few = tokens <= _MOST_SPLIT_K_TOKENS and tokens * rows <= _MOST_SPLIT_K_OUTPUTS
    return (
        few and rows <= _MOST_SPLIT_K_ROWS and width >= _FEWEST_SPLIT_K_INPUTS and width % 16 == 0
    )


def _is_tuned(x: Tensor) -> bool:
    return x.itemsize == 2 and is_hopper()
