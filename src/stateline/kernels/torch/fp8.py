"""8-bit matrices, which are widened for use a few rows at a time."""

import torch
from torch import Tensor

from stateline.kernels.interface.fp8 import FP8, LARGEST, LEAST_SCALE, ScaledMatrix
from stateline.kernels.torch.gemm import linear

_WIDENED_AT_ONCE = 1 << 20  # elements, which stay in a CPU's cache until they are multiplied


def quantise(x: Tensor, largest: Tensor | None = None) -> tuple[Tensor, Tensor]:
    """`largest` is each row's greatest magnitude, if `x` holds only a part of the rows."""
    largest = x.abs().amax(-1, keepdim=True) if largest is None else largest
    scales = (largest.float() / LARGEST).clamp_(min=LEAST_SCALE)
    return (x / scales).to(FP8), scales


def widen(matrix: ScaledMatrix, dtype: torch.dtype) -> Tensor:
    # Moved into a float16's places, the bits are 1/256 of the value. A cast is far slower on a CPU.
    bits = matrix.values.view(torch.int8).short().bitwise_left_shift_(7).bitwise_and_(~0x4000)
    scales = matrix.scales * 256
    if scales.shape[-1] > 1:
        scales = scales.repeat_interleave(matrix.block, -1)[..., : matrix.shape[-1]]
    return bits.view(torch.float16).float().mul_(scales).to(dtype)


def scaled_linear(x: Tensor, matrix: ScaledMatrix, bias: Tensor | None) -> Tensor:
    (rows, width), parts = matrix.shape, []
    at_once = max(_WIDENED_AT_ONCE // width, len(x))
    for first in range(0, rows, at_once):
        part = slice(first, first + at_once)
        weight = widen(matrix.select(part), x.dtype)
        parts.append(linear(x, weight, None if bias is None else bias[part]))
    return torch.cat(parts, dim=1)
