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
from stateline.kernels.triton.pdl import (
    bytes_to_prefetch,
    issue_loads,
    let_next_start,
    prefetch_weights,
    wait_for_inputs,
    with_pdl,
)

_WEIGHTS_TO_A_PROGRAM = 8192
_PREFETCHED_BYTES = 2**21  # on an H100, 6 MiB are slower than none
_PREFETCHERS = constexpr(128)  # programs
# Up to this width, a residual is loaded early, which costs registers. On an H100, Qwen3.5-0.8B
# gains 3%. Among wider models, Bamba-9B would gain 2%, but Falcon-H1 7B would lose as much.
_NARROW_RESIDUAL = constexpr(1024)
_NO_NORM = NormWeights(None, None, eps=0.0, offset=0.0, centred=False)


def gemv(x: Tensor, weight: Tensor, bias: Tensor | None, dtype: torch.dtype) -> Tensor:
    return _launch(x.new_empty(1, len(weight), dtype=dtype), x, weight, bias=bias)


def gemv_add_residual(
    residual: Tensor, x: Tensor, weight: Tensor, upcoming: Tensor | None = None
) -> None:
    _launch(residual, x, weight, upcoming, adds=True)


def norm_gemv(
    x: Tensor,
    norm: NormWeights,
    weight: Tensor,
    activation: Activation | None,
    gated: bool,
    upcoming: Tensor | None = None,
) -> Tensor:
    out = weight.new_empty(1, len(weight) // (1 + gated))
    return _launch(out, x, weight, upcoming, norm=norm, activation=activation, gated=gated)


def gemv_into(y: Tensor, columns: Tensor | None, x: Tensor, weight: Tensor) -> None:
    """Add a GEMV for each token to some `columns` of `y`, or without them write all of `y`.

    A program takes one row and one token.
    """
    rows, width = weight.shape
    _gemv_into[(rows, len(x))](
        y, columns, x, weight, y.stride(0), x.stride(0), width, power_of_two(width), **with_pdl()
    )


def _launch(
    out: Tensor,
    x: Tensor,
    weight: Tensor,
    upcoming: Tensor | None = None,
    *,
    bias: Tensor | None = None,
    norm: NormWeights = _NO_NORM,
    activation: Activation | None = None,
    gated: bool = False,
    adds: bool = False,
) -> Tensor:
    outputs, width, rows_to_an_output = out.shape[1], weight.shape[1], 1 + gated
    block = max(_WEIGHTS_TO_A_PROGRAM // power_of_two(width) // rows_to_an_output, 1)
    prefetched = bytes_to_prefetch(upcoming, _PREFETCHED_BYTES)
    _gemv[(ceil_div(outputs, block) + bool(prefetched) * _PREFETCHERS.value,)](
        x, weight, bias, out, upcoming if prefetched else None, prefetched,
        norm.weight, norm.eps, norm.offset, activation, gated, adds,
        outputs, width, block, min(power_of_two(width), 1024), **with_pdl(),
    )  # fmt: skip
    return out


@triton.jit(do_not_specialize=["prefetched"])
def _gemv(
    x: tensor, weight: tensor, bias: tensor, out: tensor, upcoming: tensor, prefetched: tensor,
    norm_weight: tensor, eps: tensor, OFFSET: constexpr,
    ACTIVATION: constexpr, GATED: constexpr, ADDS: constexpr,
    OUTPUTS: constexpr, WIDTH: constexpr, BLOCK: constexpr, COLUMNS: constexpr,
) -> None:  # fmt: skip
    """A program computes BLOCK outputs. If GATED, each has a row in both halves of the weight.

    After those programs come some that only prefetch the start of any `upcoming` matrix.
    """
    let_next_start()
    program = tl.program_id(0)
    if upcoming is not None:
        prefetcher = program - (OUTPUTS + BLOCK - 1) // BLOCK
        if prefetcher >= 0:
            prefetch_weights(upcoming, prefetched, prefetcher, _PREFETCHERS)
            return
    output = program.to(tl.int64) * BLOCK + tl.arange(0, BLOCK)
    row, exists = output, output < OUTPUTS
    if GATED:
        member = tl.arange(0, 2 * BLOCK)
        row = program.to(tl.int64) * BLOCK + member // 2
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
        if OUTPUTS <= _NARROW_RESIDUAL:
            issue_loads()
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
    at = y + token * Y_STRIDE + (row if columns is None else tl.load(columns + row))
    wait_for_inputs()
    inputs = tl.load(x + token * X_STRIDE + depth, depth < WIDTH, 0.0)
    before = 0.0 if columns is None else tl.load(at)
    tl.store(at, before + tl.sum(weights.to(tl.float32) * inputs))
