"""GEMMs with packed matrices, which are dequantized a few rows at a time."""

from collections.abc import Callable

import torch
from torch import Tensor
from torch.nn import functional as F

from stateline.kernels.interface.basic import Gemm
from stateline.kernels.interface.packed import CODE_BITS, FP4_SCALE_SHIFT, PackedMatrix
from stateline.kernels.torch import gemm

_DEQUANTIZED_AT_ONCE = 1 << 20  # elements, which stay in a CPU's cache until they are multiplied
# In these bits of a float16, an E2M1 code's sign and magnitude are 2**-14 of its value.
_FP4_BITS, _FP4_FACTOR = 0x8E00 - 0x10000, 2.0**14


def repack(matrix: PackedMatrix) -> None:
    """`linear` reads a matrix as it is loaded."""


def undo_repack(matrix: PackedMatrix) -> None:
    """There is nothing to undo."""


def linear(
    x: Tensor,
    matrix: PackedMatrix,
    bias: Tensor | None,
    dtype: torch.dtype,
    invariant: Gemm | None = None,
) -> Tensor:
    per_byte, rows = 8 // CODE_BITS[matrix.encoding], len(matrix.row_scales)
    width = matrix.codes.shape[1] * per_byte
    # Reordering the inputs as the planes are costs far less than interleaving the weights.
    x = F.pad(x, (0, width - x.shape[1])).unflatten(1, (-1, per_byte)).mT.flatten(1)
    at_once = max(_DEQUANTIZED_AT_ONCE // width, len(x))
    y = x.new_empty(len(x), rows, dtype=dtype)
    for first in range(0, rows, at_once):
        own = slice(first, min(first + at_once, rows))
        weight = _planes(matrix, own).flatten(1).to(x.dtype)
        y[:, own] = (invariant or gemm.linear)(x, weight, None if bias is None else bias[own])
    return y


def dequantize(matrix: PackedMatrix, dtype: torch.dtype) -> Tensor:
    """Return the plain matrix, with any columns of padding. It must not have been repacked."""
    *stack, rows = matrix.row_scales.shape
    width = matrix.codes.shape[-1] * 8 // CODE_BITS[matrix.encoding]
    plain = matrix.codes.new_empty(*stack, rows, width, dtype=dtype)
    at_once = _DEQUANTIZED_AT_ONCE * rows // plain.numel() or 1
    for first in range(0, rows, at_once):
        own = slice(first, min(first + at_once, rows))
        plain[..., own, :] = _planes(matrix, own).mT.flatten(-2)
    return plain


def _planes(matrix: PackedMatrix, rows: slice) -> Tensor:
    """Dequantize to float32 [..., row, plane, byte]. 4-bit codes have an even and an odd plane."""
    codes, scales = matrix.codes[..., rows, :], matrix.scales[..., rows, :]
    row_scales, bits = matrix.row_scales[..., rows, None], CODE_BITS[matrix.encoding]
    group_bytes = matrix.group_size * bits // 8
    if matrix.encoding == "fp4":
        signed = codes.view(torch.int8).short()
        halves = torch.stack([(signed << 12) >> 3, signed << 5], -2).bitwise_and_(_FP4_BITS)
        values = halves.view(torch.float16).float()
        scales = (scales.short() << FP4_SCALE_SHIFT).view(torch.float16).float() * _FP4_FACTOR
    else:
        planes = torch.stack([codes & 15, codes >> 4], -2) if bits == 4 else codes[..., None, :]
        if matrix.zeros is None:
            values = (planes - 2 ** (bits - 1)).view(torch.int8).float()
        else:
            values = planes.float()
            _by_group(Tensor.sub_, values, matrix.zeros[..., rows, :].float(), group_bytes)
    _by_group(Tensor.mul_, values, scales * row_scales, group_bytes)
    return values


def _by_group(operation: Callable[..., Tensor], planes: Tensor, each: Tensor, size: int) -> None:
    """Apply an in-place operation to each group's `size` bytes, with its value in `each`."""
    whole, rest = divmod(planes.shape[-1], size)
    groups = planes[..., : whole * size].unflatten(-1, (whole, size))
    operation(groups, each[..., None, :whole, None])
    if rest:
        operation(planes[..., -rest:], each[..., None, whole, None])
