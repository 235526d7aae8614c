from typing import NamedTuple, Protocol

import torch
from torch import Tensor

FP8 = torch.float8_e4m3fn
LARGEST = torch.finfo(FP8).max
LEAST_SCALE = 1e-20  # a row of zeros must not be divided by zero


class ScaledMatrix(NamedTuple):
    """8-bit floats. Each run of `block` columns in a row has a scale that it is multiplied by."""

    values: Tensor  # [..., row, column]
    scales: Tensor  # float32 [..., row, run]
    block: int
    narrow_inputs: bool = True  # whether a product may round its other operand to 8 bits too

    @property
    def shape(self) -> torch.Size:
        return self.values.shape

    def select(self, rows: int | slice) -> "ScaledMatrix":
        return self._replace(values=self.values[rows], scales=self.scales[rows])


class Fp8Kernels(Protocol):
    def quantise(self, x: Tensor) -> tuple[Tensor, Tensor]:
        """`x` in 8 bits, and the scales [row, 1] that take each row's largest to `LARGEST`."""

    def scaled_linear(self, x: Tensor, matrix: ScaledMatrix, bias: Tensor | None) -> Tensor:
        """`linear`, which quantises a 16-bit `x` where the device has a faster product for that."""
