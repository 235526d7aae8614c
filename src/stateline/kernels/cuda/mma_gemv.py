"""Launches mma_gemv.cu, which gives one token the bits that a GEMM would give it among others."""

import math
import struct
from functools import cache
from typing import TYPE_CHECKING, Literal, NamedTuple

import torch
from torch import Tensor

from stateline.kernels.interface.basic import Activation
from stateline.kernels.interface.experts import ExpertWeights

if TYPE_CHECKING:
    from stateline.kernels.cuda.nvrtc import CudaKernel

_ARGUMENTS = struct.Struct("5Pq")  # the kernel's `Arguments`
_THREADS, _ROWS = 32, 16  # of a block
_SHORTEST_STEP, _LONGEST_STEP = 32, 256  # a stage's part of the depth
_FEWEST_STAGES, _MOST_STAGES = 3, 32
_RING_BYTES = 2**17  # of all the blocks on an SM, which leaves room for the next kernel's
_SMS, _SM_BYTES = 132, 228 * 1024  # an H100's
_RESERVED_BYTES = 1024  # of shared memory, by each block
_PIECE = 16  # bytes
_DEEPEST = 8192  # since each block copies the whole token
_MOST_ROWS = 16384  # more fill the card in a GEMM's wider tiles too, which are then faster


class GemvVariant(NamedTuple):
    """All that the kernel is compiled for."""

    dtype: torch.dtype
    out_dtype: torch.dtype
    depth: int
    outputs: int
    role: Literal["DENSE", "EXPERTS_UP", "EXPERTS_DOWN"] = "DENSE"
    chosen: int = 1  # experts to a token
    activation: Activation | None = None
    gated: bool = False

    def macros(self) -> dict[str, object]:
        bfloat16 = self.dtype == torch.bfloat16
        return {
            "DEPTH": self.depth,
            "OUTPUTS": self.outputs,
            "STEP": self.step,
            "STAGES": self.stages,
            "SHARED_BYTES": self.shared_bytes,
            "THREADS": _THREADS,
            "ROLE": self.role,
            "CHOICES_TO_A_ROW": self.chosen if self.role == "EXPERTS_UP" else 1,
            "ACTIVATION": self.activation or "identity",
            "GATED": int(self.gated),
            "FLOAT32_OUT": int(self.out_dtype == torch.float32),
            "BFLOAT16": int(bfloat16),
            "HALF": '"bf16"' if bfloat16 else '"f16"',
        }

    @property
    def blocks(self) -> int:
        """For one matrix."""
        return self.outputs * (1 + self.gated) // _ROWS

    @property
    def step(self) -> int:
        return math.gcd(self.depth, _LONGEST_STEP)

    @property
    def stages(self) -> int:
        """The fewer blocks share an SM, the longer are their rings."""
        sharing = math.ceil(self.blocks * self.chosen / _SMS)
        stages = _RING_BYTES // sharing // (_ROWS * self.step * 2)
        if self.role == "EXPERTS_UP":  # it can load nothing early, so it takes the whole SM
            room = _SM_BYTES // sharing - _RESERVED_BYTES - 2 * self.depth
            stages = room // self._stage_bytes
        return min(max(stages, _FEWEST_STAGES), _MOST_STAGES, self.depth // self.step)

    @property
    def shared_bytes(self) -> int:
        return self.stages * self._stage_bytes + 2 * self.depth

    @property
    def _stage_bytes(self) -> int:
        return _ROWS * (2 * self.step + _PIECE)


def suits_mma_gemv(x: Tensor, *matrices: Tensor) -> bool:
    """Whether all have aligned 16-bit rows, and the matrices are small, whole blocks and steps."""

    def fits(rows: int, depth: int) -> bool:
        is_whole = rows % _ROWS == depth % _SHORTEST_STEP == 0
        return is_whole and rows <= _MOST_ROWS and depth <= _DEEPEST

    return (
        x.itemsize == 2
        and x.stride(1) == 1
        and 2 * x.stride(0) % _PIECE == 0
        and all(it.data_ptr() % _PIECE == 0 for it in (x, *matrices))
        and all(it.is_contiguous() and fits(*it.shape[-2:]) for it in matrices)
    )


def mma_gemv(x: Tensor, weight: Tensor, bias: Tensor | None, dtype: torch.dtype) -> Tensor:
    """Under PDL it reads `weight` early, so no kernel of this step may have written that."""
    rows, depth = weight.shape
    return _launch(GemvVariant(x.dtype, dtype, depth, rows), x, weight, bias, None)


def experts_by_mma_gemvs(x: Tensor, experts: Tensor, weights: ExpertWeights) -> Tensor:
    """[choice, width]: each token's output from each of its `experts`, if this rank holds that."""
    up, down, chosen = weights.up, weights.down, experts.shape[1]
    assert isinstance(up, Tensor) and isinstance(down, Tensor)
    dtypes, (_, width, inner) = (x.dtype, x.dtype), down.shape
    first = GemvVariant(
        *dtypes, width, inner, "EXPERTS_UP", chosen, weights.activation, weights.gated
    )
    second = GemvVariant(*dtypes, inner, width, "EXPERTS_DOWN", chosen)
    return _launch(second, _launch(first, x, up, None, experts), down, None, experts)


def _launch(
    variant: GemvVariant, x: Tensor, matrices: Tensor, bias: Tensor | None, experts: Tensor | None
) -> Tensor:
    choices = 1 if experts is None else experts.numel()
    out = x.new_empty(choices, variant.outputs, dtype=variant.out_dtype)
    pointers = (0 if it is None else it.data_ptr() for it in (x, matrices, bias, experts, out))
    arguments = _ARGUMENTS.pack(*pointers, 2 * x.stride(0) // _PIECE)
    _kernel(variant, x.device).launch((variant.blocks, choices, 1), arguments)
    return out


@cache
def _kernel(variant: GemvVariant, device: torch.device) -> "CudaKernel":
    from stateline.kernels.cuda.nvrtc import CudaKernel  # its bindings are slow to import

    return CudaKernel("mma_gemv", variant.macros(), _THREADS, variant.shared_bytes)
