"""Matrices of 4- and 8-bit codes, and the kernels that multiply 16-bit activations by them.

Every checkpoint of integers or of FP4 is loaded into this one form. Only quantization/ calls these.
"""

from typing import Literal, NamedTuple, Protocol

import torch
from torch import Tensor

from stateline.kernels.interface.basic import Gemm

Encoding = Literal["int4", "int8", "fp4"]

CODE_BITS: dict[Encoding, int] = {"int4": 4, "int8": 8, "fp4": 4}
FP4_VALUES = (0.0, 0.5, 1.0, 1.5, 2.0, 3.0, 4.0, 6.0)  # E2M1: a code's bit 3 is its sign
# An FP4 scale is one byte, E5M3: bits 7 to 14 of a positive, normal float16 (or of zero).
# Unlike E4M3 it needs no subnormals, so a shift turns it into either 16-bit float.
FP4_SCALE_SHIFT = 7
# A matrix is padded to whole fragments, the piece that a warp unpacks at once.
FRAGMENT_ROWS, FRAGMENT_COLUMNS = 16, 64
SMALLEST_GROUP = 16  # the depth of one tensor-core instruction
_DEQUANTIZED_AT_ONCE = 1 << 26  # elements, on a GPU


class PackedMatrix(NamedTuple):
    """A weight is its code's value, times its group's scale, times its row's scale.

    An integer's value is its code minus the group's zero point, which is 2 ** (bits - 1) if there
    are no `zeros`. Of two 4-bit codes in a byte, the even column has the low half.
    """

    encoding: Encoding
    group_size: int  # columns: a power of two, at least SMALLEST_GROUP. The last may be partial
    codes: Tensor  # uint8 [..., padded row, padded column * bits / 8]
    scales: Tensor  # [..., padded row, group]: in the model's dtype, or uint8 for FP4
    zeros: Tensor | None  # uint8, like `scales`
    row_scales: Tensor  # float32 [..., row], which gives the number of rows before padding


def rows_at_once(rows: int, columns: int) -> int:
    """The rows that a GPU dequantizes for one plain GEMM: equal parts, of whole cuBLAS tiles."""
    parts = -(-rows * columns // _DEQUANTIZED_AT_ONCE)
    return -(-rows // (parts * 256)) * 256


def scratch_bytes(rows: int, columns: int, itemsize: int) -> int:
    """The bytes of those rows. `plan` counts them, and runs where Triton isn't installed."""
    return min(rows_at_once(rows, columns), rows) * columns * itemsize


class PackedKernels(Protocol):
    def repack(self, matrix: PackedMatrix) -> None:
        """Reorder a loaded matrix, in place, into the layout that `linear` reads."""

    def undo_repack(self, matrix: PackedMatrix) -> None:
        """The inverse of `repack`, in place."""

    def linear(
        self,
        x: Tensor,
        matrix: PackedMatrix,
        bias: Tensor | None,
        dtype: torch.dtype,
        invariant: Gemm | None = None,
    ) -> Tensor:
        """Return x @ matrix.T + bias in `dtype`. `x` lacks the columns of padding.

        Given a batch-invariant backend's GEMM as `invariant`, this is batch-invariant too.
        """
