"""Launches packed_gemm.cu, in the shape that `packed_tilings` chooses."""

import struct
from functools import cache
from typing import TYPE_CHECKING, NamedTuple

import torch
from torch import Tensor
from torch.nn import functional as F

from stateline.kernels.cuda.packed_tilings import WarpTiling
from stateline.kernels.interface.basic import Activation
from stateline.kernels.interface.packed import (
    CODE_BITS,
    FRAGMENT_COLUMNS,
    FRAGMENT_ROWS,
    Encoding,
    PackedMatrix,
)
from stateline.kernels.triton.common import ceil_div, shared_memory
from stateline.kernels.triton.experts import GroupedGemm
from stateline.kernels.triton.experts_routing import TILE_GROUP

if TYPE_CHECKING:
    from stateline.kernels.cuda.nvrtc import CudaKernel

_ARGUMENTS = struct.Struct("10P8i")  # the kernel's `Arguments`
_COPIED_COLUMNS = 8  # x is copied 16 bytes at a time


class GemmVariant(NamedTuple):
    """All that the kernel is compiled for. A matrix's shape is no part of it."""

    tiling: WarpTiling
    encoding: Encoding
    group_size: int
    has_zeros: bool
    dtype: torch.dtype
    out_dtype: torch.dtype
    grouped: bool = False
    activation: Activation | None = None
    gated: bool = False

    def macros(self) -> dict[str, object]:
        tiling, bfloat16 = self.tiling, self.dtype == torch.bfloat16
        sums = range(tiling.tokens // 2)
        registers = [f"%{index}" for index in range(len(sums) + 5)]
        operands = f"{{{', '.join(registers[:-5])}}}, {{{', '.join(registers[-5:-1])}}}"
        return {
            **{name.upper(): int(value) for name, value in tiling._asdict().items()},
            "SHARED_BYTES": self.shared_bytes,
            "BITS": CODE_BITS[self.encoding],
            "FP4": int(self.encoding == "fp4"),
            "GROUP_SIZE": self.group_size,
            "HAS_ZEROS": int(self.has_zeros),
            "BFLOAT16": int(bfloat16),
            "HALF": '"bf16"' if bfloat16 else '"f16"',
            "FLOAT32_OUT": int(self.out_dtype == torch.float32),
            "GROUPED": int(self.grouped),
            "ACTIVATION": self.activation or "identity",
            "GATED": int(self.gated),
            # Inline PTX has no loop over its operands.
            "WGMMA_SHAPE": f'"m64n{tiling.tokens}k16"',
            "WGMMA_OPERANDS": f'"{operands}, {registers[-1]}"',
            "WGMMA_SUMS(mode, sums)": ", ".join(f"mode(sums[{index}])" for index in sums),
        }

    def fitted(self) -> "GemmVariant":
        """Cut the pipeline to the card's shared memory: its stages, and then their depth."""
        tiling = self.tiling
        stages = min(tiling.stages, shared_memory() // self._stage_bytes)
        if stages >= 2 + tiling.wgmma:
            return self._replace(tiling=tiling._replace(stages=stages))
        return self._replace(tiling=tiling._replace(depth_warps=tiling.depth_warps // 2)).fitted()

    @property
    def shared_bytes(self) -> int:
        tiling = self.tiling
        partials = tiling.depth_warps * tiling.tokens * (tiling.rows + 4) * 4
        return max(tiling.stages * self._stage_bytes, partials)

    @property
    def _stage_bytes(self) -> int:
        """The size of the kernel's `Stage`, which checks this."""
        tiling = self.tiling
        columns = tiling.depth_warps * tiling.fragments * FRAGMENT_COLUMNS
        groups = ceil_div(columns, self.group_size)
        row_bytes = columns * CODE_BITS[self.encoding] // 8 + (groups if self.has_zeros else 1)
        row_bytes += groups * (1 if self.encoding == "fp4" else 2)
        size = tiling.rows * row_bytes + tiling.tokens * columns * 2
        return size + -size % (1024 if tiling.wgmma else 128)


def packed_gemm(
    x: Tensor, matrix: PackedMatrix, bias: Tensor | None, dtype: torch.dtype, tiling: WarpTiling
) -> Tensor:
    out = x.new_empty(len(x), len(matrix.row_scales), dtype=dtype)
    tiles = ceil_div(len(x), tiling.tokens)
    variant = GemmVariant(tiling, *_format(matrix), x.dtype, dtype)
    _launch(variant, x, matrix, out, tiles, min(tiles, TILE_GROUP), len(x), bias)
    return out


def packed_grouped_gemm(
    x: Tensor, matrices: PackedMatrix, gemm: GroupedGemm, tiling: WarpTiling
) -> Tensor:
    """A gate and its partner must each be whole strips."""
    (tokens, chosen), tiles = gemm.choices.experts.shape, gemm.choices.tiles
    out = x.new_empty(tokens * chosen, matrices.row_scales.shape[1] // (1 + gemm.gated))
    variant = GemmVariant(
        tiling, *_format(matrices), x.dtype, x.dtype, True, gemm.activation, gemm.gated
    )
    count, group = (len(out), chosen) if tiles is None else (len(tiles), TILE_GROUP)
    routing = gemm.choices.experts, gemm.choices.members, tiles
    _launch(variant, x, matrices, out, count, group, tokens, None, routing, gemm.choices_to_a_row)
    return out


def _format(matrix: PackedMatrix) -> tuple[Encoding, int, bool]:
    return matrix.encoding, matrix.group_size, matrix.zeros is not None


def _launch(
    variant: GemmVariant,
    x: Tensor,
    matrix: PackedMatrix,
    out: Tensor,
    tiles: int,
    group: int,
    tokens: int,
    bias: Tensor | None,
    routing: tuple[Tensor | None, ...] = (None, None, None),
    choices_to_a_row: int = 1,
) -> None:
    width = x.shape[1]
    if any(size % _COPIED_COLUMNS for size in (width, x.stride(0), x.storage_offset())):
        x = F.pad(x, (0, -width % _COPIED_COLUMNS))
    rows, groups = matrix.scales.shape[-2:]
    tensors = x, matrix.codes, matrix.scales, matrix.zeros, matrix.row_scales, bias, out, *routing
    arguments = _ARGUMENTS.pack(
        *(0 if tensor is None else tensor.data_ptr() for tensor in tensors),
        tokens, choices_to_a_row, x.stride(0), width, out.shape[1],
        rows // FRAGMENT_ROWS, ceil_div(width, FRAGMENT_COLUMNS), groups,
    )  # fmt: skip
    # A group of tiles sweeps the rows together, so both operands are mostly in the cache.
    grid = group, ceil_div(rows, variant.tiling.rows), ceil_div(tiles, group)
    _kernel(variant, x.device).launch(grid, arguments)


@cache
def _kernel(variant: GemmVariant, device: torch.device) -> "CudaKernel":
    from stateline.kernels.cuda.nvrtc import CudaKernel  # its bindings are slow to import

    variant = variant.fitted()
    threads = 32 * variant.tiling.row_warps * variant.tiling.depth_warps
    return CudaKernel("packed_gemm", variant.macros(), threads, variant.shared_bytes)
