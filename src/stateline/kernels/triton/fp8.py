"""GEMMs with FP8 matrices: cuBLAS's where it has one, our own elsewhere, and a GEMV."""

from math import gcd

import torch
import triton
import triton.language as tl
from torch import Tensor
from torch.torch_version import TorchVersion
from triton.language import constexpr, tensor

from stateline.kernels.interface import fp8
from stateline.kernels.interface.basic import Gemm
from stateline.kernels.interface.fp8 import FP8, Fp8Matrix
from stateline.kernels.triton.common import Tiling, ceil_div, is_hopper, power_of_two
from stateline.kernels.triton.experts import GroupedGemm
from stateline.kernels.triton.fp8_tiles import (
    depth_step,
    fp8_tile_gemm,
    kernel_values,
    quantizes_inputs,
    to_float16,
)
from stateline.kernels.triton.pdl import let_next_start, wait_for_inputs, with_pdl

FEW = Tiling(16, 32, 512, 4, 4)  # the work is to stream the matrix, in many small programs
SOME = Tiling(64, 64, 128, 4, 4)
MANY = Tiling(128, 128, 128, 8, 3)

_FP8_MAX, _MIN_SCALE = constexpr(fp8.FP8_MAX), constexpr(fp8.MIN_SCALE)
_WEIGHTS_TO_A_PROGRAM = 16384
_WIDEST_VECTOR = 32768  # a program holds whole rows in its registers
_COLUMNS_TO_A_THREAD = 8  # as many as one load brings of a 16-bit x
_CUBLAS_ALIGNMENT = 16
_TILE_GROUP = 8


def quantize(x: Tensor) -> tuple[Tensor, Tensor]:
    tokens, width = x.shape
    values, scales = x.new_empty(x.shape, dtype=FP8), x.new_empty(tokens, 1, dtype=torch.float32)
    block = power_of_two(width)
    _quantize_rows[(tokens,)](
        x, values, scales, x.stride(0), width, block,
        num_warps=min(max(block // 1024, 1), 16), **with_pdl(),
    )  # fmt: skip
    return values, scales


def linear(
    x: Tensor, matrix: Fp8Matrix, bias: Tensor | None, invariant: Gemm | None = None
) -> Tensor:
    if x.shape[0] == 1 and x.shape[1] <= _WIDEST_VECTOR and not invariant:
        return _gemv(x, matrix, bias)
    inputs, scales = quantize(x) if quantizes_inputs(x, matrix) else (x, None)
    if invariant:  # FEW uses other instructions than the larger tilings, which round otherwise
        return _gemm(inputs, scales, matrix, bias, x.dtype, most_few_tokens=0)
    if scales is not None and x.is_cuda and _suits_cublas(matrix) and _torch_writes(x.dtype):
        return torch._scaled_mm(
            inputs, matrix.values.T, scales, matrix.scales.T, bias,
            out_dtype=x.dtype, use_fast_accum=True,
        )  # fmt: skip
    return _gemm(inputs, scales, matrix, bias, x.dtype)


def grouped_gemm(x: Tensor, matrices: Fp8Matrix, gemm: GroupedGemm) -> Tensor:
    x_scales = None
    if gemm.is_compute_bound and quantizes_inputs(x, matrices):
        x, x_scales = quantize(x)
    step = depth_step(matrices, gemm.tiling.depth_bytes // x.itemsize)
    values, scales = kernel_values(matrices), matrices.scales
    return gemm.launch(x, values, step, fp8_tile_gemm, x_scales, scales, matrices.group_size)


def _suits_cublas(matrix: Fp8Matrix) -> bool:
    return matrix.scales.shape[1] == 1 and gcd(*matrix.shape) % _CUBLAS_ALIGNMENT == 0


def _torch_writes(dtype: torch.dtype) -> bool:
    """Whether a row-wise `torch._scaled_mm` gives right results in `dtype`.

    It uses cuBLAS only on Hopper, from CUDA 12.9. Elsewhere it uses a CUTLASS kernel that may
    write bfloat16 bits into a float16 result (pytorch#187569).
    """
    return dtype == torch.bfloat16 or (is_hopper() and TorchVersion(torch.version.cuda) >= "12.9")


def _gemv(x: Tensor, matrix: Fp8Matrix, bias: Tensor | None) -> Tensor:
    """Multiply one token, unquantized. Reading the matrix is all the work."""
    rows, width = matrix.shape
    out, columns = x.new_empty(1, rows), min(power_of_two(width), 1024)
    together = max(_WEIGHTS_TO_A_PROGRAM // power_of_two(width), 1)
    _fp8_gemv[(ceil_div(rows, together),)](
        x, kernel_values(matrix), matrix.scales, bias, out, rows, width, matrix.group_size,
        together, columns, depth_step(matrix, _COLUMNS_TO_A_THREAD), **with_pdl(),
    )  # fmt: skip
    return out


def _gemm(
    x: Tensor,
    scales: Tensor | None,
    matrix: Fp8Matrix,
    bias: Tensor | None,
    dtype: torch.dtype,
    most_few_tokens: int = 32,
) -> Tensor:
    tokens, (rows, width) = len(x), matrix.shape
    # Float32 GEMMs don't group on tensor cores, and a larger tile would overflow the registers.
    tiling = (
        FEW if tokens <= most_few_tokens or x.itemsize == 4 else SOME if tokens <= 256 else MANY
    )
    out, tiles = x.new_empty(tokens, rows, dtype=dtype), ceil_div(tokens, tiling.tokens)
    # A group of tiles sweeps the columns together, so both operands are mostly in the cache.
    group = min(tiles, _TILE_GROUP)
    _fp8_gemm[(group, ceil_div(rows, tiling.columns), ceil_div(tiles, group))](
        x, scales, kernel_values(matrix), matrix.scales, bias, out, tokens,
        x.stride(0), rows, width, matrix.group_size, tiling.tokens, tiling.columns,
        depth_step(matrix, tiling.depth_bytes // x.itemsize),
        num_warps=tiling.warps, num_stages=tiling.stages,
    )  # fmt: skip
    return out


@triton.jit
def _quantize_rows(
    x: tensor, values: tensor, scales: tensor,
    X_STRIDE: constexpr, WIDTH: constexpr, BLOCK: constexpr,
) -> None:  # fmt: skip
    # No PDL for the next kernel: it may be cuBLAS's, and read the scales before it waits.
    wait_for_inputs()
    token, channel = tl.program_id(0).to(tl.int64), tl.arange(0, BLOCK)
    row = tl.load(x + token * X_STRIDE + channel, channel < WIDTH, 0.0).to(tl.float32)
    scale = tl.maximum(tl.max(tl.abs(row)) / _FP8_MAX, _MIN_SCALE)
    tl.store(scales + token, scale)
    tl.store(values + token * WIDTH + channel, row * (1 / scale), channel < WIDTH)


@triton.jit
def _fp8_gemv(
    x: tensor, values: tensor, scales: tensor, bias: tensor, out: tensor,
    ROWS: constexpr, WIDTH: constexpr, GROUP_SIZE: constexpr,
    TOGETHER: constexpr, COLUMNS: constexpr, STEP: constexpr,
) -> None:  # fmt: skip
    """A thread has the same STEP neighbouring columns of `x` and of each row."""
    let_next_start()
    GROUPS: constexpr = (WIDTH + GROUP_SIZE - 1) // GROUP_SIZE
    row = tl.program_id(0).to(tl.int64) * TOGETHER + tl.arange(0, TOGETHER)
    column = tl.max_contiguous(tl.arange(0, COLUMNS), STEP)[None, :]
    starts = tl.arange(0, COLUMNS // STEP)[None, :] * STEP
    tiles: tl.tuple = ()
    factors: tl.tuple = ()
    for first in tl.static_range(0, WIDTH, COLUMNS):
        real = (row < ROWS)[:, None] & (column + first < WIDTH)
        at = values + row[:, None] * WIDTH + column + first
        tiles += (tl.load(at, real, 0.0, eviction_policy="evict_first"),)
        if GROUPS > 1:
            scaled = (row < ROWS)[:, None] & (starts + first < WIDTH)
            group = row[:, None] * GROUPS + (starts + first) // GROUP_SIZE
            factors += (tl.load(scales + group, scaled, 0.0),)
    scale = tl.load(scales + row, row < ROWS) if GROUPS == 1 else 1.0
    wait_for_inputs()
    total = tl.zeros((TOGETHER, COLUMNS // STEP), tl.float32)
    for index in tl.static_range(len(tiles)):
        part = column + index * COLUMNS
        products = to_float16(tiles[index]).to(tl.float32) * tl.load(x + part, part < WIDTH, 0.0)
        sums = tl.sum(tl.reshape(products, (TOGETHER, COLUMNS // STEP, STEP)), 2)
        total += sums if GROUPS == 1 else sums * factors[index]
    y = tl.sum(total, 1) * scale
    if bias is not None:
        y += tl.load(bias + row, row < ROWS)
    tl.store(out + row, y, row < ROWS)


@triton.jit(do_not_specialize=["tokens"])
def _fp8_gemm(
    x: tensor, x_scales: tensor, values: tensor, scales: tensor, bias: tensor, out: tensor,
    tokens: tensor, X_STRIDE: constexpr, OUTPUTS: constexpr, DEPTH: constexpr,
    GROUP_SIZE: constexpr, TOKENS: constexpr, COLUMNS: constexpr, STEP: constexpr,
) -> None:  # fmt: skip
    first = (tl.program_id(2) * tl.num_programs(0) + tl.program_id(0)).to(tl.int64) * TOKENS
    if first >= tokens:
        return
    token = first + tl.arange(0, TOKENS)
    output = tl.program_id(1).to(tl.int64) * COLUMNS + tl.arange(0, COLUMNS)
    live, real = token < tokens, output < OUTPUTS
    y = fp8_tile_gemm(
        x, x_scales, token, live, values, scales, output, real, X_STRIDE, DEPTH, GROUP_SIZE, STEP
    )
    if bias is not None:
        y += tl.load(bias + output, real)[None, :]
    tl.store(out + token[:, None] * OUTPUTS + output[None, :], y, live[:, None] & real[None, :])
