"""Operations that treat every token alike."""

import torch
import triton
import triton.language as tl
from torch import Tensor
from torch.nn import functional as F
from triton.language import constexpr, tensor

from stateline.kernels.triton.common import ceil_div, power_of_two, silu

_GATE_BLOCK = 1024


def linear(x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    return F.linear(x, weight, bias)


def logits(x: Tensor, weight: Tensor) -> Tensor:
    if x.is_cuda and x.dtype != torch.float32:
        return torch.mm(x, weight.T, out_dtype=torch.float32)  # unrounded, so ties are rare
    return F.linear(x, weight).float()


def add_rms_norm(x: Tensor, residual: Tensor, weight: Tensor, eps: float) -> Tensor:
    out, (tokens, width) = torch.empty_like(x), x.shape
    block = power_of_two(width)
    _add_rms_norm[(tokens,)](x, residual, weight, out, eps, width, block, num_warps=_warps(block))
    return out


def gated_rms_norm(
    x: Tensor, gate: Tensor, weight: Tensor | None, groups: int, eps: float, norm_before_gate: bool
) -> Tensor:
    if weight is None:
        return silu_gate(x, gate)
    out, (tokens, width) = x.new_empty(x.shape), x.shape
    block = power_of_two(width // groups)
    _gated_rms_norm[(tokens * groups,)](
        x, gate, weight, out, eps, x.stride(0), gate.stride(0),
        groups, width // groups, norm_before_gate, block, num_warps=_warps(block),
    )  # fmt: skip
    return out


def silu_gate(x: Tensor, gate: Tensor) -> Tensor:
    out, (tokens, width) = x.new_empty(x.shape), x.shape
    grid = (tokens * ceil_div(width, _GATE_BLOCK),)
    _silu_gate[grid](x, gate, out, x.stride(0), gate.stride(0), width, _GATE_BLOCK)
    return out


def _warps(block: int) -> int:
    return min(max(block // 256, 1), 16)


@triton.jit
def _add_rms_norm(
    x: tensor, residual: tensor, weight: tensor, out: tensor, eps: tensor,
    WIDTH: constexpr, BLOCK: constexpr,
) -> None:  # fmt: skip
    channel = tl.arange(0, BLOCK)
    at, real = tl.program_id(0).to(tl.int64) * WIDTH + channel, channel < WIDTH
    scale = tl.load(weight + channel, real)
    total = tl.load(x + at, real, 0.0).to(tl.float32) + tl.load(residual + at, real, 0.0)
    tl.store(residual + at, total, real)
    tl.store(out + at, total * tl.rsqrt(tl.sum(total * total) / WIDTH + eps) * scale, real)


@triton.jit
def _gated_rms_norm(
    x: tensor, gate: tensor, weight: tensor, out: tensor, eps: tensor,
    X_STRIDE: constexpr, GATE_STRIDE: constexpr,
    GROUPS: constexpr, WIDTH: constexpr, NORM_BEFORE_GATE: constexpr, BLOCK: constexpr,
) -> None:  # fmt: skip
    token, group = (tl.program_id(0) // GROUPS).to(tl.int64), tl.program_id(0) % GROUPS
    channel, real = group * WIDTH + tl.arange(0, BLOCK), tl.arange(0, BLOCK) < WIDTH
    scale = tl.load(weight + channel, real)
    y = tl.load(x + token * X_STRIDE + channel, real, 0.0).to(tl.float32)
    opening = silu(tl.load(gate + token * GATE_STRIDE + channel, real, 0.0).to(tl.float32))
    if not NORM_BEFORE_GATE:
        y *= opening
    y = y * tl.rsqrt(tl.sum(y * y) / WIDTH + eps) * scale
    if NORM_BEFORE_GATE:
        y *= opening
    tl.store(out + token * (GROUPS * WIDTH) + channel, y, real)


@triton.jit
def _silu_gate(
    x: tensor, gate: tensor, out: tensor,
    X_STRIDE: constexpr, GATE_STRIDE: constexpr, WIDTH: constexpr, BLOCK: constexpr,
) -> None:  # fmt: skip
    BLOCKS: constexpr = (WIDTH + BLOCK - 1) // BLOCK
    token = (tl.program_id(0) // BLOCKS).to(tl.int64)
    channel = tl.program_id(0) % BLOCKS * BLOCK + tl.arange(0, BLOCK)
    real = channel < WIDTH
    opening = silu(tl.load(gate + token * GATE_STRIDE + channel, real, 0.0).to(tl.float32))
    y = tl.load(x + token * X_STRIDE + channel, real, 0.0) * opening
    tl.store(out + token * WIDTH + channel, y, real)
