"""Launches small_batch_gemm.cu, Hopper's GEMM for two to eight tokens, with or without experts."""

import struct
from functools import cache
from math import ceil
from typing import TYPE_CHECKING, Literal, NamedTuple

import torch
from torch import Tensor

from stateline.kernels.cuda.card import on_hopper
from stateline.kernels.interface.basic import Activation
from stateline.kernels.interface.experts import ExpertWeights, SharedExpert, SharedMatrices

if TYPE_CHECKING:
    from stateline.kernels.cuda.nvrtc import CudaKernel

_ARGUMENTS = struct.Struct("3Pq3Pq2Pq")  # the kernel's `Arguments`
_MOST_TOKENS = 8  # an mma's columns. For 16 tokens, the skinny GEMM is faster
_PIECE, _STEP = 16, 32  # bytes, and columns
_FIELD_BYTES = 64  # of shared memory, beside the weights and the sums
_TILE_ROWS, _MOST_ROWS = 16, 32  # of an mma, and of a block
_ROUND_STEPS, _WARP_STEPS = 96, 12  # at most, so that two blocks fit on an SM
_SMS, _ONE_WAVE_BYTES = 132, 176 * 1024  # an H100's SMs, and the weights that each may hold


class MatrixSize(NamedTuple):
    outputs: int = 0
    depth: int = 0


class BlockShape(NamedTuple):
    rows: int
    warps: int
    warp_steps: int  # in each round


class SmallBatchVariant(NamedTuple):
    """All that the kernel is compiled for."""

    dtype: torch.dtype
    out_dtype: torch.dtype
    dense: MatrixSize
    routed: MatrixSize = MatrixSize()
    role: Literal["DENSE", "EXPERTS_UP", "EXPERTS_DOWN"] = "DENSE"
    chosen: int = 1  # experts to a token
    activation: Activation | None = None
    gated: bool = False

    def macros(self) -> dict[str, object]:
        bfloat16, block = self.dtype == torch.bfloat16, _block_shape(self)
        return {
            "DENSE_OUTPUTS": self.dense.outputs,
            "DENSE_DEPTH": self.dense.depth,
            "ROUTED_OUTPUTS": self.routed.outputs,
            "ROUTED_DEPTH": self.routed.depth,
            "ROWS": block.rows,
            "WARP_STEPS": block.warp_steps,
            "THREADS": self.threads,
            "SHARED_BYTES": self.shared_bytes,
            "ROLE": self.role,
            "CHOSEN": self.chosen,
            "ACTIVATION": self.activation or "identity",
            "GATED": int(self.gated),
            "FLOAT32_OUT": int(self.out_dtype == torch.float32),
            "BFLOAT16": int(bfloat16),
            "HALF": '"bf16"' if bfloat16 else '"f16"',
        }

    @property
    def threads(self) -> int:
        return 32 * _block_shape(self).warps

    @property
    def shared_bytes(self) -> int:
        rows, warps, warp_steps = _block_shape(self)
        weights = rows * (warps * warp_steps | 1) * 2 * _STEP
        return weights + ceil(rows / _TILE_ROWS) * self.threads * _PIECE + _FIELD_BYTES

    def blocks(self, tokens: int) -> int:
        outputs = _block_shape(self).rows // (1 + self.gated)
        dense, routed = (ceil(size.outputs / outputs) for size in (self.dense, self.routed))
        return dense + tokens * self.chosen * routed


def suits_small_batch_gemm(x: Tensor, *matrices: Tensor) -> bool:
    """Whether it is 2 to 8 tokens on Hopper, and all have aligned 16-bit rows of whole steps."""
    return (
        1 < len(x) <= _MOST_TOKENS
        and on_hopper(x.device)
        and x.itemsize == 2
        and x.stride(1) == 1
        and 2 * x.stride(0) % _PIECE == 0
        and all(it.data_ptr() % _PIECE == 0 and it.dtype == x.dtype for it in (x, *matrices))
        and all(it.is_contiguous() and it.shape[-1] % _STEP == 0 for it in matrices)
    )


def small_batch_gemm(x: Tensor, weight: Tensor, bias: Tensor | None, dtype: torch.dtype) -> Tensor:
    """Under PDL it reads `weight` early, so no kernel of this step may have written that."""
    variant = SmallBatchVariant(x.dtype, dtype, MatrixSize(*weight.shape))
    bias = None if bias is None else bias.to(x.dtype).contiguous()
    dense = _Product(x, weight, x.new_empty(len(x), len(weight), dtype=dtype))
    _launch(variant, len(x), dense, None, bias, None)
    return dense.out


def small_batch_experts(
    x: Tensor, experts: Tensor, weights: ExpertWeights, shared: SharedMatrices | None
) -> tuple[Tensor, SharedExpert | None]:
    """Return the output of each choice whose expert this rank holds, and the shared expert's."""
    up, down, (tokens, chosen) = weights.up, weights.down, experts.shape
    assert isinstance(up, Tensor) and isinstance(down, Tensor)
    routed_up, routed_down = _two_products(x, up, down, tokens * chosen)
    dense_up, dense_down = _two_products(x, *shared[:2], tokens) if shared else (None, None)
    first = SmallBatchVariant(
        x.dtype, x.dtype, _size(dense_up), _size(routed_up), "EXPERTS_UP", chosen,
        weights.activation, weights.gated,
    )  # fmt: skip
    second = SmallBatchVariant(
        x.dtype, x.dtype, _size(dense_down), _size(routed_down), "EXPERTS_DOWN", chosen
    )
    _launch(first, tokens, dense_up, routed_up, None, experts)
    _launch(second, tokens, dense_down, routed_down, None, experts)
    output = SharedExpert(dense_down.out, shared.gate) if shared and dense_down else None
    return routed_down.out, output


class _Product(NamedTuple):
    x: Tensor
    weight: Tensor
    out: Tensor


def _two_products(x: Tensor, up: Tensor, down: Tensor, rows: int) -> tuple[_Product, _Product]:
    width, inner = down.shape[-2:]
    hidden = x.new_empty(rows, inner)
    return _Product(x, up, hidden), _Product(hidden, down, x.new_empty(rows, width))


def _size(product: _Product | None) -> MatrixSize:
    return MatrixSize(product.out.shape[1], product.x.shape[1]) if product else MatrixSize()


@cache
def _block_shape(variant: SmallBatchVariant) -> BlockShape:
    """If a dense matrix fits in the SMs, each takes one block, and loads it all before the wait."""
    outputs, depth = variant.dense if variant.role == "DENSE" else variant.routed
    rows, steps = max(ceil(outputs / _SMS), _TILE_ROWS), depth // _STEP
    if variant.role != "DENSE" or rows > _MOST_ROWS or 2 * rows * depth > _ONE_WAVE_BYTES:
        rows, steps = _TILE_ROWS, ceil(steps / ceil(steps / _ROUND_STEPS))
    warps = ceil(steps / _WARP_STEPS)
    return BlockShape(rows, warps, ceil(steps / warps))


def _launch(
    variant: SmallBatchVariant, tokens: int, dense: _Product | None, routed: _Product | None,
    bias: Tensor | None, experts: Tensor | None,
) -> None:  # fmt: skip
    fields: list[int] = []
    for product in (dense, routed):
        stride = 2 * product.x.stride(0) // _PIECE if product else 0
        fields += (*map(_address, product or (None, None, None)), stride)
    arguments = _ARGUMENTS.pack(*fields, _address(bias), _address(experts), tokens)
    device = next(it.x.device for it in (dense, routed) if it)
    _kernel(variant, device).launch((variant.blocks(tokens), 1, 1), arguments)


def _address(tensor: Tensor | None) -> int:
    return 0 if tensor is None else tensor.data_ptr()


@cache
def _kernel(variant: SmallBatchVariant, device: torch.device) -> "CudaKernel":
    from stateline.kernels.cuda.nvrtc import CudaKernel  # its bindings are slow to import

    return CudaKernel("small_batch_gemm", variant.macros(), variant.threads, variant.shared_bytes)
