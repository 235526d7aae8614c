"""Sums each token's experts in a fixed order, which atomic adds from the GEMM would not keep."""

import triton
import triton.language as tl
from torch import Tensor
from triton.language import constexpr, tensor

from stateline.kernels.interface.experts import AddAndNorm, SharedExpert
from stateline.kernels.triton.common import ceil_div, only_if, power_of_two
from stateline.kernels.triton.experts_routing import ELSEWHERE
from stateline.kernels.triton.pdl import issue_loads, let_next_start, wait_for_inputs, with_pdl

_BLOCK = 1024


def sum_choices(
    outputs: Tensor,
    shares: Tensor,
    experts: Tensor | None,
    shared: SharedExpert | None,
    x: Tensor,
    then: AddAndNorm | None,
) -> Tensor:
    """Return the sum, or with `then`, the norm of the residual that it is added to.

    `experts` is given if some are on other ranks.
    """
    out, (tokens, width) = x.new_empty(x.shape), x.shape
    whole = power_of_two(width)
    block, warps = (whole, 8) if then else (_BLOCK, 4)  # a norm needs all of a token
    norm = (then.residual, then.norm.weight, then.norm.eps, then.norm.offset) if then else None
    _sum_choices[(tokens * ceil_div(width, block),)](
        outputs, shares, experts, *(shared or (None, None)), x, out,
        *(norm or (None, None, 0.0, 0.0)), x.stride(0), shared.output.stride(0) if shared else 0,
        shares.shape[1], width, whole, block, num_warps=warps, **with_pdl(),
    )  # fmt: skip
    return out


@triton.jit
def _sum_choices(
    outputs: tensor, shares: tensor, experts: tensor, shared: tensor, gate: tensor,
    x: tensor, out: tensor, residual: tensor, norm: tensor, eps: tensor, OFFSET: constexpr,
    X_STRIDE: constexpr, SHARED_STRIDE: constexpr,
    CHOSEN: constexpr, WIDTH: constexpr, WHOLE: constexpr, BLOCK: constexpr,
) -> None:  # fmt: skip
    let_next_start()
    BLOCKS: constexpr = (WIDTH + BLOCK - 1) // BLOCK  # neighbours, so that the cache serves `x`
    token = (tl.program_id(0) // BLOCKS).to(tl.int64)
    channel = tl.program_id(0) % BLOCKS * BLOCK + tl.arange(0, BLOCK)
    total, real = tl.zeros((BLOCK,), tl.float32), channel < WIDTH
    every = tl.arange(0, WHOLE)
    # A decoding step waits on this kernel's latency, so all its loads come first.
    if gate is not None:
        gate_weights = tl.load(gate + every, every < WIDTH, 0.0)
    if residual is not None:
        scale = tl.load(norm + channel, real, 0.0)
    wait_for_inputs()
    if residual is not None:
        before = tl.load(residual + token * WIDTH + channel, real, 0.0)
    if shared is not None:
        common = tl.load(shared + token * SHARED_STRIDE + channel, real, 0.0)
    if gate is not None:
        inputs = tl.load(x + token * X_STRIDE + every, every < WIDTH, 0.0)
    terms: tl.tuple = ()
    for place in tl.static_range(CHOSEN):
        choice = token * CHOSEN + place
        held = real if experts is None else only_if(tl.load(experts + choice) != ELSEWHERE, real)
        output = tl.load(outputs + choice * WIDTH + channel, held, 0.0)
        terms += ((output, tl.load(shares + choice)),)
    issue_loads()

    for place in tl.static_range(CHOSEN):
        total += terms[place][0] * terms[place][1]
    if gate is not None:
        common *= tl.sigmoid(tl.sum(inputs.to(tl.float32) * gate_weights))
    if shared is not None:
        total += common
    if residual is not None:
        total += before
        tl.store(residual + token * WIDTH + channel, total, real)
        total *= tl.rsqrt(tl.sum(total * total) / WIDTH + eps) * (scale.to(tl.float32) + OFFSET)
    tl.store(out + token * WIDTH + channel, total, real)
