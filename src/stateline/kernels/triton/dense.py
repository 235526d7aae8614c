"""Norms and activations.

An activation is not fused into the GEMM before it: on an H100 that gained under 2% of a prefill.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor
from triton.language import constexpr, tensor

from stateline.kernels.interface.basic import Activation, NormWeights, SplitKPartials, WiderGroups
from stateline.kernels.triton.common import (
    activation_of,
    ceil_div,
    dot,
    dot_width,
    power_of_two,
)
from stateline.kernels.triton.pdl import let_next_start, wait_for_inputs, with_pdl

_ACTIVATION_BLOCK = 1024
_NORM_BLOCK = 1024


def add_norm(
    x: Tensor | SplitKPartials, x_scale: float, residual: Tensor | None, weights: NormWeights
) -> Tensor:
    parts = 1
    if isinstance(x, SplitKPartials):
        assert residual is not None
        parts, x = x.parts.shape[0], x.parts
    tokens, width = x.shape[-2:]
    out, block = x.new_empty(tokens, width), power_of_two(width)
    _add_norm[(tokens,)](
        x, float(x_scale), residual, *weights, out, parts, x.stride(-2), width, block,
        num_warps=_warps(block), **with_pdl()
    )  # fmt: skip
    return out


def gated_rms_norm(
    x: Tensor,
    gate: Tensor | None,
    weight: Tensor | None,
    groups: int,
    eps: float,
    norm_before_gate: bool,
    wider: WiderGroups | None = None,
    activation: Activation = "silu",
) -> Tensor:
    if weight is None:
        assert gate is not None
        return activate(gate, activation, x)
    out, (tokens, width) = x.new_empty(x.shape), x.shape
    block, gate_stride = power_of_two(width // groups), 0 if gate is None else gate.stride(0)
    together = min(max(_NORM_BLOCK // block, 1), groups & -groups)  # narrow groups share a program

    def launch(result: Tensor | None, squares: Tensor | None) -> None:
        _gated_rms_norm[(tokens * groups // together,)](
            x, gate, weight, result, squares, eps, x.stride(0), gate_stride, groups,
            width // groups, wider.width if wider else width // groups, norm_before_gate,
            activation, together, block, num_warps=_warps(together * block), **with_pdl(),
        )  # fmt: skip

    if wider:
        squares = x.new_empty(tokens, groups, dtype=torch.float32)
        launch(None, squares)
        launch(out, wider.total(squares))
    else:
        launch(out, None)
    return out


def activate(x: Tensor, activation: Activation, factor: Tensor | None) -> Tensor:
    tokens, width = x.shape if factor is None else factor.shape
    out = x.new_empty(tokens, width)
    _activate[(tokens * ceil_div(width, _ACTIVATION_BLOCK),)](
        x, factor, out, x.stride(0), 0 if factor is None else factor.stride(0),
        width, width // x.shape[1], activation, _ACTIVATION_BLOCK, **with_pdl(),
    )  # fmt: skip
    return out


def adapted_gate(x: Tensor, low_rank: Tensor, lora_b: Tensor, activation: Activation) -> Tensor:
    """The low-rank adapter is fused in, which saves a pass over the inputs."""
    (tokens, rank), width = low_rank.shape, len(lora_b) // 2
    out, side = x.new_empty(tokens, width), 128 // x.itemsize
    _adapted_gate[(ceil_div(width, side), ceil_div(tokens, side))](
        x, low_rank, lora_b, out, tokens, x.stride(0), low_rank.stride(0), width, rank,
        dot_width(rank), activation, side, **with_pdl(),
    )  # fmt: skip
    return out


def _warps(block: int) -> int:
    return min(max(block // 256, 1), 16)


@triton.jit
def _add_norm(
    x: tensor, x_scale: tensor, residual: tensor, weight: tensor, bias: tensor, eps: tensor,
    OFFSET: constexpr, CENTRED: constexpr, out: tensor,
    PARTS: constexpr, X_STRIDE: constexpr, WIDTH: constexpr, BLOCK: constexpr,
) -> None:  # fmt: skip
    let_next_start()
    token, channel = tl.program_id(0).to(tl.int64), tl.arange(0, BLOCK)
    at, real = token * WIDTH + channel, channel < WIDTH
    if weight is not None:
        scale = tl.load(weight + channel, real).to(tl.float32) + OFFSET
    wait_for_inputs()
    total = tl.zeros((BLOCK,), tl.float32)
    for part in tl.static_range(PARTS):
        line = token + part * tl.num_programs(0)
        total += tl.load(x + line * X_STRIDE + channel, real, 0.0).to(tl.float32) * x_scale
    if residual is not None:
        total += tl.load(residual + at, real, 0.0)
        if PARTS:
            tl.store(residual + at, total, real)
    if CENTRED:
        total = tl.where(real, total - tl.sum(total) / WIDTH, 0.0)
    y = total if weight is None else total * tl.rsqrt(tl.sum(total * total) / WIDTH + eps) * scale
    if bias is not None:
        y += tl.load(bias + channel, real)
    tl.store(out + at, y, real)


@triton.jit
def _gated_rms_norm(
    x: tensor, gate: tensor, weight: tensor, out: tensor, squares: tensor, eps: tensor,
    X_STRIDE: constexpr, GATE_STRIDE: constexpr,
    GROUPS: constexpr, WIDTH: constexpr, WHOLE_WIDTH: constexpr, NORM_BEFORE_GATE: constexpr,
    ACTIVATION: constexpr, TOGETHER: constexpr, BLOCK: constexpr,
) -> None:  # fmt: skip
    """Without `out`, it only stores each group's sum in `squares`. With both, it uses those."""
    let_next_start()
    PROGRAMS: constexpr = GROUPS // TOGETHER
    token, within = (tl.program_id(0) // PROGRAMS).to(tl.int64), tl.arange(0, BLOCK)[None, :]
    group = tl.program_id(0) % PROGRAMS * TOGETHER + tl.arange(0, TOGETHER)[:, None]
    channel, real = group * WIDTH + within, within < WIDTH
    scale = tl.load(weight + channel, real)
    wait_for_inputs()
    y = tl.load(x + token * X_STRIDE + channel, real, 0.0).to(tl.float32)
    opening = 1.0
    if gate is not None:
        raw_gate = tl.load(gate + token * GATE_STRIDE + channel, real, 0.0)
        opening = activation_of(raw_gate.to(tl.float32), ACTIVATION)
    if not NORM_BEFORE_GATE:
        y *= opening
    total = tl.sum(y * y, 1, keep_dims=True)
    if out is None:
        tl.store(squares + token * GROUPS + group, total)
    else:
        if squares is not None:
            total = tl.load(squares + token * GROUPS + group)
        y = y * tl.rsqrt(total / WHOLE_WIDTH + eps) * scale
        if NORM_BEFORE_GATE:
            y *= opening
        tl.store(out + token * (GROUPS * WIDTH) + channel, y, real)


@triton.jit
def _activate(
    x: tensor, factor: tensor, out: tensor, X_STRIDE: constexpr, FACTOR_STRIDE: constexpr,
    WIDTH: constexpr, SHARING: constexpr, ACTIVATION: constexpr, BLOCK: constexpr,
) -> None:  # fmt: skip
    let_next_start()
    wait_for_inputs()
    BLOCKS: constexpr = (WIDTH + BLOCK - 1) // BLOCK
    token = (tl.program_id(0) // BLOCKS).to(tl.int64)
    channel = tl.program_id(0) % BLOCKS * BLOCK + tl.arange(0, BLOCK)
    real = channel < WIDTH
    own = channel if SHARING == 1 else channel // SHARING
    y = activation_of(tl.load(x + token * X_STRIDE + own, real, 0.0).to(tl.float32), ACTIVATION)
    if factor is not None:
        y *= tl.load(factor + token * FACTOR_STRIDE + channel, real, 0.0)
    tl.store(out + token * WIDTH + channel, y, real)


@triton.jit(do_not_specialize=["tokens"])
def _adapted_gate(
    x: tensor, low_rank: tensor, lora_b: tensor, out: tensor, tokens: tensor,
    X_STRIDE: constexpr, LOW_RANK_STRIDE: constexpr, WIDTH: constexpr, RANK: constexpr,
    BLOCK_RANK: constexpr, ACTIVATION: constexpr, SIDE: constexpr,
) -> None:  # fmt: skip
    let_next_start()
    channel = (tl.program_id(0) * SIDE + tl.arange(0, SIDE))[None, :]
    token = (tl.program_id(1).to(tl.int64) * SIDE + tl.arange(0, SIDE))[:, None]
    r, real = tl.arange(0, BLOCK_RANK), (token < tokens) & (channel < WIDTH)
    at, in_lora_b = lora_b + channel * RANK + r[:, None], (channel < WIDTH) & (r < RANK)[:, None]
    for_gate, for_up = tl.load(at, in_lora_b, 0.0), tl.load(at + WIDTH * RANK, in_lora_b, 0.0)
    wait_for_inputs()
    x += token * X_STRIDE + channel
    gate, up = tl.load(x, real, 0.0), tl.load(x + WIDTH, real, 0.0)
    reduced = tl.load(low_rank + token * LOW_RANK_STRIDE + r, (token < tokens) & (r < RANK), 0.0)
    opening = activation_of(dot(reduced, for_gate) + gate, ACTIVATION)
    tl.store(out + token * WIDTH + channel, opening * (dot(reduced, for_up) + up), real)
