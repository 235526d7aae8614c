"""Products with 8-bit matrices: cuBLAS's where it has one, and never for a single token."""

from math import gcd

import torch
import triton
import triton.language as tl
from torch import Tensor
from torch.torch_version import TorchVersion
from triton.language import constexpr, tensor

from stateline.kernels.interface import fp8
from stateline.kernels.interface.fp8 import FP8, ScaledMatrix
from stateline.kernels.triton.common import Tiling, ceil_div, is_hopper, power_of_two
from stateline.kernels.triton.fp8_tiles import depth_step, narrows, scaled_product, stored, widen
from stateline.kernels.triton.pdl import let_next_start, wait_for_inputs, with_pdl

FEW = Tiling(16, 32, 512, 4, 4)  # the work is to stream the matrix, in many small programs
SOME = Tiling(64, 64, 128, 4, 4)
MANY = Tiling(128, 128, 128, 8, 3)

_LARGEST, _LEAST_SCALE = constexpr(fp8.LARGEST), constexpr(fp8.LEAST_SCALE)
_WEIGHTS_TO_A_PROGRAM = 16384
_WIDEST_VECTOR = 32768  # a program holds whole rows in its registers
_COLUMNS_TO_A_THREAD = 8  # as many as one load brings of a 16-bit x
_CUBLAS_ALIGNMENT = 16
_TILE_GROUP = 8


def quantise(x: Tensor) -> tuple[Tensor, Tensor]:
    tokens, width = x.shape
    values, scales = x.new_empty(x.shape, dtype=FP8), x.new_empty(tokens, 1, dtype=torch.float32)
    block = power_of_two(width)
    _quantise[(tokens,)](
        x, values, scales, x.stride(0), width, block,
        num_warps=min(max(block // 1024, 1), 16), **with_pdl(),
    )  # fmt: skip
    return values, scales


def scaled_linear(x: Tensor, matrix: ScaledMatrix, bias: Tensor | None) -> Tensor:
    if x.shape[0] == 1 and x.shape[1] <= _WIDEST_VECTOR:
        return _times_vector(x, matrix, bias)
    inputs, scales = quantise(x) if narrows(x, matrix) else (x, None)
    if scales is not None and x.is_cuda and _suits_cublas(matrix) and _torch_writes(x.dtype):
        return torch._scaled_mm(
            inputs, matrix.values.T, scales, matrix.scales.T, bias,
            out_dtype=x.dtype, use_fast_accum=True,
        )  # fmt: skip
    return _times_matrix(inputs, scales, matrix, bias, x.dtype)


def _suits_cublas(matrix: ScaledMatrix) -> bool:
    return matrix.scales.shape[1] == 1 and gcd(*matrix.shape) % _CUBLAS_ALIGNMENT == 0


def _torch_writes(dtype: torch.dtype) -> bool:
    """Whether a row-wise `torch._scaled_mm` gives right results in `dtype`.

    It uses cuBLAS only on Hopper, from CUDA 12.9. Elsewhere it uses a CUTLASS kernel that may
    write bfloat16 bits into a float16 result (pytorch#187569).
    """
    return dtype == torch.bfloat16 or (is_hopper() and TorchVersion(torch.version.cuda) >= "12.9")


def _times_vector(x: Tensor, matrix: ScaledMatrix, bias: Tensor | None) -> Tensor:
    """Reading the matrix is all the work, so rounding `x` would gain nothing."""
    rows, width = matrix.shape
    out, columns = x.new_empty(1, rows), min(power_of_two(width), 1024)
    together = max(_WEIGHTS_TO_A_PROGRAM // power_of_two(width), 1)
    _scaled_matrix_vector[(ceil_div(rows, together),)](
        x, stored(matrix), matrix.scales, bias, out, rows, width, matrix.block,
        together, columns, depth_step(matrix, _COLUMNS_TO_A_THREAD), **with_pdl(),
    )  # fmt: skip
    return out


def _times_matrix(
    x: Tensor, scales: Tensor | None, matrix: ScaledMatrix, bias: Tensor | None, dtype: torch.dtype
) -> Tensor:
    tokens, (rows, width) = len(x), matrix.shape
    # Float32 products don't run on tensor cores, and a larger tile would overflow the registers.
    tiling = FEW if tokens <= 32 or x.itemsize == 4 else SOME if tokens <= 256 else MANY
    out, tiles = x.new_empty(tokens, rows, dtype=dtype), ceil_div(tokens, tiling.tokens)
    # A group of tiles sweeps the columns together, so both operands are mostly in the cache.
    group = min(tiles, _TILE_GROUP)
    _scaled_matrix_product[(group, ceil_div(rows, tiling.columns), ceil_div(tiles, group))](
        x, scales, stored(matrix), matrix.scales, bias, out, tokens,
        x.stride(0), rows, width, matrix.block, tiling.tokens, tiling.columns,
        depth_step(matrix, tiling.depth_bytes // x.itemsize),
        num_warps=tiling.warps, num_stages=tiling.stages,
    )  # fmt: skip
    return out


@triton.jit
def _quantise(
    x: tensor, values: tensor, scales: tensor,
    X_STRIDE: constexpr, WIDTH: constexpr, BLOCK: constexpr,
) -> None:  # fmt: skip
    # The next kernel gets no early start: it may be cuBLAS's, and take the scales for constants.
    wait_for_inputs()
    token, channel = tl.program_id(0).to(tl.int64), tl.arange(0, BLOCK)
    row = tl.load(x + token * X_STRIDE + channel, channel < WIDTH, 0.0).to(tl.float32)
    scale = tl.maximum(tl.max(tl.abs(row)) / _LARGEST, _LEAST_SCALE)
    tl.store(scales + token, scale)
    tl.store(values + token * WIDTH + channel, row * (1 / scale), channel < WIDTH)


@triton.jit
def _scaled_matrix_vector(
    x: tensor, values: tensor, scales: tensor, bias: tensor, out: tensor,
    ROWS: constexpr, WIDTH: constexpr, BLOCK: constexpr,
    TOGETHER: constexpr, COLUMNS: constexpr, STEP: constexpr,
) -> None:  # fmt: skip
    """A thread has the same STEP neighbouring columns of `x` and of each row."""
    let_next_start()
    RUNS: constexpr = (WIDTH + BLOCK - 1) // BLOCK
    row = tl.program_id(0).to(tl.int64) * TOGETHER + tl.arange(0, TOGETHER)
    column = tl.max_contiguous(tl.arange(0, COLUMNS), STEP)[None, :]
    starts = tl.arange(0, COLUMNS // STEP)[None, :] * STEP
    tiles: tl.tuple = ()
    factors: tl.tuple = ()
    for first in tl.static_range(0, WIDTH, COLUMNS):
        real = (row < ROWS)[:, None] & (column + first < WIDTH)
        at = values + row[:, None] * WIDTH + column + first
        tiles += (tl.load(at, real, 0.0, eviction_policy="evict_first"),)
        if RUNS > 1:
            scaled = (row < ROWS)[:, None] & (starts + first < WIDTH)
            run = row[:, None] * RUNS + (starts + first) // BLOCK
            factors += (tl.load(scales + run, scaled, 0.0),)
    scale = tl.load(scales + row, row < ROWS) if RUNS == 1 else 1.0
    wait_for_inputs()
    total = tl.zeros((TOGETHER, COLUMNS // STEP), tl.float32)
    for index in tl.static_range(len(tiles)):
        part = column + index * COLUMNS
        terms = widen(tiles[index]).to(tl.float32) * tl.load(x + part, part < WIDTH, 0.0)
        sums = tl.sum(tl.reshape(terms, (TOGETHER, COLUMNS // STEP, STEP)), 2)
        total += sums if RUNS == 1 else sums * factors[index]
    y = tl.sum(total, 1) * scale
    if bias is not None:
        y += tl.load(bias + row, row < ROWS)
    tl.store(out + row, y, row < ROWS)


@triton.jit(do_not_specialize=["tokens"])
def _scaled_matrix_product(
    x: tensor, x_scales: tensor, values: tensor, scales: tensor, bias: tensor, out: tensor,
    tokens: tensor, X_STRIDE: constexpr, OUTPUTS: constexpr, DEPTH: constexpr, BLOCK: constexpr,
    TOKENS: constexpr, COLUMNS: constexpr, STEP: constexpr,
) -> None:  # fmt: skip
    first = (tl.program_id(2) * tl.num_programs(0) + tl.program_id(0)).to(tl.int64) * TOKENS
    if first >= tokens:
        return
    token = first + tl.arange(0, TOKENS)
    output = tl.program_id(1).to(tl.int64) * COLUMNS + tl.arange(0, COLUMNS)
    live, real = token < tokens, output < OUTPUTS
    y = scaled_product(
        x, x_scales, token, live, values, scales, output, real, X_STRIDE, DEPTH, BLOCK, STEP
    )
    if bias is not None:
        y += tl.load(bias + output, real)[None, :]
    tl.store(out + token[:, None] * OUTPUTS + output[None, :], y, live[:, None] & real[None, :])
