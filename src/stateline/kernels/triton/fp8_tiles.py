"""The FP8 GEMM of one tile, which the dense and the grouped kernels share."""

from functools import cache
from math import gcd

import torch
import triton
import triton.language as tl
from torch import Tensor
from triton.language import constexpr, target_info, tensor

from stateline.kernels.interface.fp8 import Fp8Matrix
from stateline.kernels.triton.common import dot, power_of_two

_LEAST_DEPTH = constexpr(32)  # of a dot of FP8 tiles


@cache
def has_fp8() -> bool:
    """Whether the card converts and multiplies FP8, as Ada and later ones do."""
    target = target_info.current_target()
    return target is not None and target.arch >= 89


def quantizes_inputs(x: Tensor, matrix: Fp8Matrix) -> bool:
    return matrix.quantize_inputs and x.itemsize == 2 and has_fp8()


def kernel_values(matrix: Fp8Matrix) -> Tensor:
    """The values, as bytes on a card without FP8, where Triton refuses the dtype."""
    return matrix.values if has_fp8() else matrix.values.view(torch.uint8)


def depth_step(matrix: Fp8Matrix, most: int) -> int:
    """Return how many columns `fp8_tile_gemm` takes at once. They must share a scale."""
    if matrix.scales.shape[-1] > 1:
        return gcd(matrix.group_size, most)
    return min(most, power_of_two(matrix.shape[-1]))


@triton.jit
def to_float16(values: tensor) -> tensor:
    if values.dtype == tl.uint8:
        # Moved into a float16's places, the bits are 1/256 of the value.
        bits = (values.to(tl.int8, bitcast=True).to(tl.int16) << 7) & ~0x4000
        half = bits.to(tl.float16, bitcast=True) * 256
    else:
        half = values.to(tl.float16)
    return half


@triton.jit
def fp8_tile_gemm(
    x: tensor, x_scales: tensor, x_row: tensor, live: tensor,
    values: tensor, scales: tensor, matrix_row: tensor, real: tensor,
    X_STRIDE: constexpr, DEPTH: constexpr, GROUP_SIZE: constexpr, STEP: constexpr,
) -> tensor:  # fmt: skip
    """[x_row, matrix_row] in float32. With no `x_scales`, the matrix is cast to x's dtype."""
    GROUPS: constexpr = (DEPTH + GROUP_SIZE - 1) // GROUP_SIZE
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
            weights = to_float16(weights).to(inputs.dtype)
        if GROUPS == 1:
            total = dot(inputs, weights, total)
        else:
            scale = tl.load(scales + matrix_row * GROUPS + done // GROUP_SIZE, real, 0.0)
            total += dot(inputs, weights) * scale[None, :]
    if GROUPS == 1:
        total *= tl.load(scales + matrix_row, real, 0.0)[None, :]
    if x_scales is not None:
        total *= tl.load(x_scales + x_row, live, 0.0)[:, None]
    return total
