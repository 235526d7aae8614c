"""What the products with 8-bit matrices share, for one matrix or for experts."""

from functools import cache
from math import gcd

import torch
import triton
import triton.language as tl
from torch import Tensor
from triton.language import constexpr, target_info, tensor

from stateline.kernels.interface.fp8 import ScaledMatrix
from stateline.kernels.triton.common import dot, power_of_two

_LEAST_DEPTH = constexpr(32)  # of a product of 8-bit tiles


@cache
def has_fp8() -> bool:
    """Ada and later cards convert and multiply 8-bit floats."""
    target = target_info.current_target()
    return target is not None and target.arch >= 89


def narrows(x: Tensor, matrix: ScaledMatrix) -> bool:
    return matrix.narrow_inputs and x.itemsize == 2 and has_fp8()


def stored(matrix: ScaledMatrix) -> Tensor:
    """For an older card, Triton refuses the very type."""
    return matrix.values if has_fp8() else matrix.values.view(torch.uint8)


def depth_step(matrix: ScaledMatrix, most: int) -> int:
    """The columns that `scaled_product` takes at once. They must share a scale."""
    if matrix.scales.shape[-1] > 1:
        return gcd(matrix.block, most)
    return min(most, power_of_two(matrix.shape[-1]))


@triton.jit
def widen(values: tensor) -> tensor:
    if values.dtype == tl.uint8:
        # Moved into a float16's places, the bits are 1/256 of the value.
        bits = (values.to(tl.int8, bitcast=True).to(tl.int16) << 7) & ~0x4000
        wide = bits.to(tl.float16, bitcast=True) * 256
    else:
        wide = values.to(tl.float16)
    return wide


@triton.jit
def scaled_product(
    x: tensor, x_scales: tensor, x_row: tensor, live: tensor,
    values: tensor, scales: tensor, matrix_row: tensor, real: tensor,
    X_STRIDE: constexpr, DEPTH: constexpr, BLOCK: constexpr, STEP: constexpr,
) -> tensor:  # fmt: skip
    """[x_row, matrix_row] in float32. With no `x_scales`, the matrix is widened to x's dtype."""
    RUNS: constexpr = (DEPTH + BLOCK - 1) // BLOCK
    depth = tl.arange(0, max(STEP, _LEAST_DEPTH))
    left = x + x_row[:, None] * X_STRIDE + depth[None, :]
    right = values + matrix_row[None, :] * DEPTH + depth[:, None]
    total = tl.zeros((x_row.shape[0], matrix_row.shape[0]), tl.float32)
    for done in range(0, DEPTH, STEP):
        in_left, in_right = live[:, None], real[None, :]
        if DEPTH % STEP or STEP < _LEAST_DEPTH:
            inside = (depth + done < DEPTH) & (depth < STEP)
            in_left, in_right = in_left & inside[None, :], in_right & inside[:, None]
        inputs, weights = tl.load(left + done, in_left, 0.0), tl.load(right + done, in_right, 0.0)
        if x_scales is None:
            weights = widen(weights).to(inputs.dtype)
        if RUNS == 1:
            total = dot(inputs, weights, total)
        else:
            scale = tl.load(scales + matrix_row * RUNS + done // BLOCK, real, 0.0)
            total += dot(inputs, weights) * scale[None, :]
    if RUNS == 1:
        total *= tl.load(scales + matrix_row, real, 0.0)[None, :]
    if x_scales is not None:
        total *= tl.load(x_scales + x_row, live, 0.0)[:, None]
    return total
