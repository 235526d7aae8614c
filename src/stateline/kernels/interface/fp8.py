"""What the FP8 kernels of both backends share. Only quantization/fp8.py calls them."""

from typing import NamedTuple, Protocol

import torch
from torch import Tensor

from stateline.kernels.interface.basic import Gemm

FP8 = torch.float8_e4m3fn
FP8_MAX = torch.finfo(FP8).max
MIN_SCALE = 1e-20  # a row of zeros must not be divided by zero


class Fp8Matrix(NamedTuple):
    """Each `group_size` columns of a row of `values` are multiplied by one of `scales`."""

    values: Tensor  # [..., row, column]
    scales: Tensor  # float32 [..., row, group]
    group_size: int
    quantize_inputs: bool = True  # whether a GEMM may round its other operand to FP8 too

    @property
    def shape(self) -> torch.Size:
        return self.values.shape


class Fp8Kernels(Protocol):
    def quantize(self, x: Tensor) -> tuple[Tensor, Tensor]:
        """Return `x` in FP8, and the scales [row, 1] that take each row's largest to `FP8_MAX`."""

    def linear(
        self, x: Tensor, matrix: Fp8Matrix, bias: Tensor | None, invariant: Gemm | None = None
    ) -> Tensor:
        """Return x @ matrix.T + bias. A 16-bit `x` is quantized where that is faster.

        Given a batch-invariant backend's GEMM as `invariant`, this is batch-invariant too.
        """
