"""GEMMs with packed matrices: their layout on a GPU, and the choice of kernel.

kernels/cuda/packed_gemm.cu unpacks in registers. For a step with very many tokens, in float32 and
in the interpreter, the matrix is dequantized for a plain GEMM instead.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor
from triton.language import constexpr, tensor

from stateline.kernels.cuda.packed_gemm import packed_gemm, packed_grouped_gemm
from stateline.kernels.cuda.packed_tilings import dense_tiling, grouped_tiling, invariant_tiling
from stateline.kernels.interface import packed
from stateline.kernels.interface.basic import Gemm
from stateline.kernels.interface.packed import CODE_BITS, FRAGMENT_ROWS, PackedMatrix
from stateline.kernels.triton.common import ceil_div
from stateline.kernels.triton.dense import activate
from stateline.kernels.triton.experts import GroupedGemm

_FP4_SCALE_SHIFT = constexpr(packed.FP4_SCALE_SHIFT)
_REPACKED_AT_ONCE = 1 << 24  # bytes
_COLUMNS_TO_A_PROGRAM = 256


def repack(matrix: PackedMatrix) -> None:
    """Reorder each strip of 16 rows, so that a warp reads its operands in one piece.

    Codes become [fragment, plane, lane, step, nibble]; unpack.cuh says what those are. Scales and
    zero points become [group, row % 8, row // 8].
    """
    strips = matrix.codes.view(-1, FRAGMENT_ROWS * matrix.codes.shape[-1])
    planes = CODE_BITS[matrix.encoding] // 4
    for part in strips.split(ceil_div(_REPACKED_AT_ONCE, strips.shape[1])):
        codes = part.to(matrix.scales.device)  # offloaded codes are on the host
        # A row is 8 * lower + lane // 4, and a column 16 * step + 8 * right + 2 * (lane % 4) + odd.
        nibbles = torch.stack((codes & 15, codes >> 4), -1)
        nibbles = nibbles.view(len(part), 2, 8, -1, 4, 2, 4, 2, planes)
        upper, lower = nibbles.permute(1, 0, 3, 8, 2, 6, 4, 7, 5)
        part.copy_((upper | lower << 4).reshape(part.shape))
    for values in (matrix.scales, matrix.zeros):
        if values is not None:
            by_group = values.view(-1, 2, 8, values.shape[-1]).permute(0, 3, 2, 1)
            values.copy_(by_group.clone(memory_format=torch.contiguous_format).view(values.shape))


def undo_repack(matrix: PackedMatrix) -> None:
    strips = matrix.codes.view(-1, FRAGMENT_ROWS * matrix.codes.shape[-1])
    planes = CODE_BITS[matrix.encoding] // 4
    for part in strips.split(ceil_div(_REPACKED_AT_ONCE, strips.shape[1])):
        codes = part.to(matrix.scales.device)
        nibbles = torch.stack((codes & 15, codes >> 4))
        nibbles = nibbles.view(2, len(part), -1, planes, 8, 4, 4, 2, 2)
        pairs = nibbles.permute(1, 0, 4, 2, 6, 8, 5, 7, 3).reshape(*part.shape, 2)
        part.copy_(pairs[..., 0] | pairs[..., 1] << 4)
    for values in (matrix.scales, matrix.zeros):
        if values is not None:
            by_row = values.view(-1, values.shape[-1], 8, 2).permute(0, 3, 2, 1)
            values.copy_(by_row.clone(memory_format=torch.contiguous_format).view(values.shape))


def linear(
    x: Tensor,
    matrix: PackedMatrix,
    bias: Tensor | None,
    dtype: torch.dtype,
    invariant: Gemm | None = None,
) -> Tensor:
    rows, width = len(matrix.row_scales), x.shape[1]
    tiling = invariant_tiling(len(x)) if invariant else dense_tiling(len(x), rows)
    if tiling and _unpacks_in_registers(x.device, x.dtype):
        return packed_gemm(x, matrix, bias, dtype, tiling)
    out, at_once = x.new_empty(len(x), rows, dtype=dtype), packed.rows_at_once(rows, width)
    for first in range(0, rows, at_once):
        own = range(first, min(first + at_once, rows))
        _plain_gemm(x, dequantize(matrix, own, width, x.dtype), out[:, first : own.stop], invariant)
    return out if bias is None else out.add_(bias)


def grouped_gemm(x: Tensor, matrices: PackedMatrix, gemm: GroupedGemm) -> Tensor:
    rows = matrices.row_scales.shape[1]
    if not _unpacks_in_registers(x.device, x.dtype):
        return gemm.multiply(x, dequantize(matrices, range(rows), x.shape[1], x.dtype))
    if gemm.activation and gemm.gated and rows % (2 * FRAGMENT_ROWS):  # a strip spans both halves
        gate, up = grouped_gemm(x, matrices, gemm._replace(activation=None, gated=False)).chunk(
            2, 1
        )
        return activate(gate, gemm.activation, up)
    tokens = 1 if gemm.choices.tiles is None else gemm.tiling.tokens
    return packed_grouped_gemm(x, matrices, gemm, grouped_tiling(tokens))


def describe(device: torch.device, dtype: torch.dtype) -> str:
    if _unpacks_in_registers(device, dtype):
        return "unpacked in registers"
    return "dequantized for use, since the fast kernels need a GPU and a 16-bit dtype"


def dequantize(matrix: PackedMatrix, rows: range, width: int, dtype: torch.dtype) -> Tensor:
    """Return some rows of a repacked matrix, or of each of a stack. They start with a strip."""
    *stack, all_rows = matrix.row_scales.shape
    out = matrix.codes.new_empty(*stack, len(rows), width, dtype=dtype)
    grid = ceil_div(width, _COLUMNS_TO_A_PROGRAM), ceil_div(len(rows), FRAGMENT_ROWS), *stack
    _dequantize[grid](
        matrix.codes.view(torch.int32), matrix.scales, matrix.zeros, matrix.row_scales, out,
        rows.start, len(rows), all_rows, width, matrix.scales.shape[-1], matrix.group_size,
        CODE_BITS[matrix.encoding], matrix.encoding == "fp4", _COLUMNS_TO_A_PROGRAM,
    )  # fmt: skip
    return out


def _unpacks_in_registers(device: torch.device, dtype: torch.dtype) -> bool:
    return device.type == "cuda" and dtype != torch.float32


def _plain_gemm(x: Tensor, weight: Tensor, out: Tensor, invariant: Gemm | None) -> None:
    if invariant:
        out.copy_(invariant(x, weight, None))
    elif out.dtype == x.dtype:
        torch.mm(x, weight.T, out=out)
    elif x.is_cuda:
        out.copy_(torch.mm(x, weight.T, out_dtype=out.dtype))
    else:
        out.copy_(x @ weight.T)


@triton.jit(do_not_specialize=["first_row", "rows"])
def _dequantize(
    codes: tensor, scales: tensor, zeros: tensor, row_scales: tensor, out: tensor,
    first_row: tensor, rows: tensor, ALL_ROWS: constexpr, WIDTH: constexpr, GROUPS: constexpr,
    GROUP_SIZE: constexpr, BITS: constexpr, FP4: constexpr, COLUMNS: constexpr,
) -> None:  # fmt: skip
    """A program takes COLUMNS columns of a strip, as [row, eighth of a fragment, lane % 4, odd]."""
    FRAGMENT_WORDS: constexpr = 32 * BITS
    expert, first = tl.program_id(2).to(tl.int64), tl.program_id(1) * 16
    strip = expert * ((ALL_ROWS + 15) // 16) + (first_row + first) // 16
    row = tl.arange(0, 16)[:, None, None, None]
    eighth = tl.program_id(0) * (COLUMNS // 8) + tl.arange(0, COLUMNS // 8)[None, :, None, None]
    quad, odd = tl.arange(0, 4)[None, None, :, None], tl.arange(0, 2)[None, None, None, :]
    inside = eighth * 8 < WIDTH

    words = codes + strip * ((WIDTH + 63) // 64 * FRAGMENT_WORDS)
    words += eighth // 8 * FRAGMENT_WORDS + (row % 8 * 4 + quad) * 4 + eighth % 8 // 2
    shift = 4 * (odd * 4 + eighth % 2 * 2 + row // 8)
    code = tl.load(words, inside, 0) >> shift & 15
    if BITS == 8:
        code += (tl.load(words + 128, inside, 0) >> shift & 15) << 4

    group = (strip * GROUPS + eighth * 8 // GROUP_SIZE) * 16 + row % 8 * 2 + row // 8
    scale = tl.load(scales + group, inside, 0)
    if FP4:  # in a float16's places, a code's bits are 2**-14 of its value
        value = _float16_of((code & 8) << 12 | (code & 7) << 9)
        scale = _float16_of(scale.to(tl.int32) << _FP4_SCALE_SHIFT) * 2.0**14
    else:
        zero = 1 << (BITS - 1) if zeros is None else tl.load(zeros + group, inside, 0).to(tl.int32)
        value = (code - zero).to(tl.float32)
    row_scale = tl.load(
        row_scales + expert * ALL_ROWS + first_row + first + row, first + row < rows
    )
    weights = tl.reshape(value * (scale * row_scale), (16, COLUMNS))

    own, column = (
        first + tl.arange(0, 16)[:, None],
        tl.program_id(0) * COLUMNS + tl.arange(0, COLUMNS),
    )
    at = out + (expert * rows + own) * WIDTH + column[None, :]
    tl.store(at, weights, (own < rows) & (column < WIDTH)[None, :])


@triton.jit
def _float16_of(bits: tensor) -> tensor:
    return bits.to(tl.uint16).to(tl.float16, bitcast=True).to(tl.float32)
