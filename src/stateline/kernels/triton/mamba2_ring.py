"""The parts of the Mamba-2 recurrence that decoding and prefill share.

H heads in G groups each keep a state of P channels by N.
"""

import triton
import triton.language as tl
from triton.language import constexpr, tensor

from stateline.kernels.triton.common import LOG2_E, RING_BLOCK, dot, softplus


@triton.jit
def time_step(raw: tensor, bias: tensor, low: tensor, high: tensor) -> tensor:
    return tl.minimum(tl.maximum(softplus(raw.to(tl.float32) + bias), low), high)


@triton.jit
def decay_rate(a_log: tensor) -> tensor:
    """Scaled for exp2, which is the GPU's own exponential."""
    return tl.exp(a_log) * -LOG2_E


@triton.jit
def fold_ring(
    state: tensor, p: tensor, xs: tensor, bs: tensor, dts: tensor, rate: tensor,
    first: tensor, last: tensor, H: constexpr, P: constexpr, N: constexpr, RING: constexpr,
) -> tensor:  # fmt: skip
    """Rows `p` of a head's float32 state at position `first`, carried to `last` by its ring."""
    n = tl.arange(0, state.shape[1])
    position = first + tl.arange(0, RING_BLOCK)
    entry, live = position % RING, position < last
    dt = tl.load(dts + entry * H, live, 0.0)
    x = tl.load(xs + entry[None, :] * P + p[:, None], live[None, :] & (p < P)[:, None], 0.0)
    b = tl.load(bs + entry[:, None] * N + n[None, :], live[:, None] & (n < N)[None, :], 0.0)
    total = tl.sum(dt)
    weight = dt * tl.exp2(rate * (total - tl.cumsum(dt, 0)))
    return dot((x * weight[None, :]).to(x.dtype), b, state * tl.exp2(rate * total))
