"""The GEMV, which multiplies one token.

Thousands of small programs keep the memory busier than cuBLAS does. Under PDL, each reads its
weights while the kernel before finishes. A small model's step is then mostly the wait between one
kernel and the next, so the GEMV can take in the norm before it and the operation after it.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor
from triton.language import constexpr, tensor

from stateline.kernels.interface.basic import Activation, NormWeights
from stateline.kernels.triton.common import activation_of, ceil_div, power_of_two
from stateline.kernels.triton.pdl import let_next_start, wait_for_inputs, with_pdl

_WEIGHTS_TO_A_PROGRAM = 8192
_NO_NORM = NormWeights(None, None, eps=0.0, offset=0.0, centred=False)


def gemv(x: Tensor, weight: Tensor, bias: Tensor | None, dtype: torch.dtype) -> Tensor:
    return _launch(x.new_empty(1, len(weight), dtype=dtype), x, weight, bias=bias)


def gemv_add_residual(residual: Tensor, x: Tensor, weight: Tensor) -> None:
    _launch(residual, x, weight, adds=True)


def norm_gemv(
    x: Tensor, norm: NormWeights, weight: Tensor, activation: Activation | None, gated: bool
) -> Tensor:
    out = weight.new_empty(1, len(weight) // (1 + gated))
    return _launch(out, x, weight, norm=norm, activation=activation, gated=gated)


def gemv_into(y: Tensor, columns: Tensor, x: Tensor, weight: Tensor) -> None:
    """Add a GEMV for each token to some columns of `y`. A program takes one row and one token."""
    rows, width = weight.shape
    _gemv_into[(rows, len(x))](
        y, columns, x, weight, y.stride(0), x.stride(0), width, power_of_two(width), **with_pdl()
    )


def _launch(
    out: Tensor,
    x: Tensor,
    weight: Tensor,
    *,
    bias: Tensor | None = None,
    norm: NormWeights = _NO_NORM,
    activation: Activation | None = None,
    gated: bool = False,
    adds: bool = False,
) -> Tensor:
    outputs, width, rows_to_an_output = out.shape[1], weight.shape[1], 1 + gated
    block = max(_WEIGHTS_TO_A_PROGRAM // power_of_two(width) // rows_to_an_output, 1)
    _gemv[(ceil_div(outputs, block),)](
        x, weight, bias, out, norm.weight, norm.eps, norm.offset, activation, gated, adds,
        outputs, width, block, min(power_of_two(width), 1024), **with_pdl(),
    )  # fmt: skip
    return out


@triton.jit
def _gemv(
    x: tensor, weight: tensor, bias: tensor, out: tensor,
    norm_weight: tensor, eps: tensor, OFFSET: constexpr,
    ACTIVATION: constexpr, GATED: constexpr, ADDS: constexpr,
    OUTPUTS: constexpr, WIDTH: constexpr, BLOCK: constexpr, COLUMNS: constexpr,
) -> None:  # fmt: skip
    """A program computes BLOCK outputs. If GATED, each has a row in both halves of the weight."""
    let_next_start()
    output = tl.program_id(0).to(tl.int64) * BLOCK + tl.arange(0, BLOCK)
    row, exists = output, output < OUTPUTS
    if GATED:
        member = tl.arange(0, 2 * BLOCK)
        row = tl.program_id(0).to(tl.int64) * BLOCK + member // 2
        row, exists = row + member % 2 * OUTPUTS, row < OUTPUTS
    column = tl.arange(0, COLUMNS)[None, :]
    tiles: tl.tuple = ()
    scales: tl.tuple = ()
    for first in tl.static_range(0, WIDTH, COLUMNS):
        at, inside = weight + row[:, None] * WIDTH + column + first, column + first < WIDTH
        tiles += (tl.load(at, exists[:, None] & inside, 0.0, eviction_policy="evict_first"),)
        if norm_weight is not None:
            scales += (tl.load(norm_weight + column + first, inside, 0.0),)
    wait_for_inputs()
    if ADDS:
        before = tl.load(out + output, output < OUTPUTS)
    total, squares = tl.zeros(tiles[0].shape, tl.float32), tl.zeros(column.shape, tl.float32)
    for index in tl.static_range(len(tiles)):
        part = column + index * COLUMNS
        inputs = tl.load(x + part, part < WIDTH, 0.0).to(tl.float32)
        if norm_weight is not None:
            squares += inputs * inputs
            inputs *= scales[index].to(tl.float32) + OFFSET
        total += tiles[index].to(tl.float32) * inputs
    y = tl.sum(total, 1)
    if norm_weight is not None:
        y *= tl.rsqrt(tl.sum(squares) / WIDTH + eps)
    if bias is not None:
        y += tl.load(bias + row, exists)
    if GATED:
        gate, up = tl.split(tl.reshape(y, (BLOCK, 2)))
        y = activation_of(gate, ACTIVATION) * up
    elif ACTIVATION is not None:
        y = activation_of(y, ACTIVATION)
    if ADDS:
        y += before
    tl.store(out + output, y, output < OUTPUTS)


@triton.jit
def _gemv_into(
    y: tensor, columns: tensor, x: tensor, weight: tensor,
    Y_STRIDE: constexpr, X_STRIDE: constexpr, WIDTH: constexpr, BLOCK: constexpr,
) -> None:  # fmt: skip
    let_next_start()
    row, token, depth = tl.program_id(0), tl.program_id(1), tl.arange(0, BLOCK)
    weights = tl.load(weight + row * WIDTH + depth, depth < WIDTH, 0.0)
    at = y + token * Y_STRIDE + tl.load(columns + row)
    wait_for_inputs()
    inputs, before = tl.load(x + token * X_STRIDE + depth, depth < WIDTH, 0.0), tl.load(at)
    tl.store(at, before + tl.sum(weights.to(tl.float32) * inputs))
