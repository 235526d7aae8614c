"""GEMMs with FP8 matrices, which are dequantized a few rows at a time."""

import torch
from torch import Tensor

from stateline.kernels.interface.basic import Gemm
from stateline.kernels.interface.fp8 import FP8, FP8_MAX, MIN_SCALE, Fp8Matrix
from stateline.kernels.torch import gemm

_DEQUANTIZED_AT_ONCE = 1 << 20  # elements, which stay in a CPU's cache until they are multiplied


def quantize(x: Tensor, largest: Tensor | None = None) -> tuple[Tensor, Tensor]:
    """`largest` is each row's greatest magnitude, if `x` holds only some of its columns."""
    largest = x.abs().amax(-1, keepdim=True) if largest is None else largest
    scales = (largest.float() / FP8_MAX).clamp_(min=MIN_SCALE)
    return (x / scales).to(FP8), scales


def dequantize(matrix: Fp8Matrix, dtype: torch.dtype) -> Tensor:
    # Moved into a float16's places, the bits are 1/256 of the value. A cast is far slower on a CPU.
    bits = matrix.values.view(torch.int8).short().bitwise_left_shift_(7).bitwise_and_(~0x4000)
    scales = matrix.scales * 256
    if scales.shape[-1] > 1:
        scales = scales.repeat_interleave(matrix.group_size, -1)[..., : matrix.shape[-1]]
    return bits.view(torch.float16).float().mul_(scales).to(dtype)


def linear(
    x: Tensor, matrix: Fp8Matrix, bias: Tensor | None, invariant: Gemm | None = None
) -> Tensor:
    (rows, width), outputs = matrix.shape, []
    at_once = max(_DEQUANTIZED_AT_ONCE // width, len(x))
    for first in range(0, rows, at_once):
        own = slice(first, first + at_once)
        part = matrix._replace(values=matrix.values[own], scales=matrix.scales[own])
        weight = dequantize(part, x.dtype)
        outputs.append((invariant or gemm.linear)(x, weight, None if bias is None else bias[own]))
    return torch.cat(outputs, dim=1)
