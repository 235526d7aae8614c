"""A gated activation that adds a low-rank product to its inputs, which saves rewriting them."""

import triton
import triton.language as tl
from torch import Tensor
from triton.language import constexpr, tensor

from stateline.kernels.interface.core import Activation
from stateline.kernels.triton.common import activation_of, ceil_div, dot, dot_width
from stateline.kernels.triton.overlap import let_next_start, overlapped, wait_for_inputs

TILE = {"TOKENS": 64, "CHANNELS": 64, "STAGES": 2, "num_warps": 4}
_FLOAT32_TILE = {"TOKENS": 16, "CHANNELS": 32, "STAGES": 1, "num_warps": 4}
_TOKENS_TO_A_PROGRAM = 512


def adapted_gate(x: Tensor, narrow: Tensor, second: Tensor, activation: Activation) -> Tensor:
    (tokens, rank), width = narrow.shape, len(second) // 2
    out, tile = x.new_empty(tokens, width), TILE if x.itemsize == 2 else _FLOAT32_TILE
    _adapted_gate[(ceil_div(width, tile["CHANNELS"]), ceil_div(tokens, _TOKENS_TO_A_PROGRAM))](
        x, narrow, second, out, tokens, x.stride(0), narrow.stride(0), width, rank,
        dot_width(rank), activation, _TOKENS_TO_A_PROGRAM, **tile, **overlapped(),
    )  # fmt: skip
    return out


@triton.jit(do_not_specialize=["tokens"])
def _adapted_gate(
    x: tensor, narrow: tensor, second: tensor, out: tensor, tokens: tensor,
    X_STRIDE: constexpr, NARROW_STRIDE: constexpr, WIDTH: constexpr, RANK: constexpr,
    BLOCK_RANK: constexpr, ACTIVATION: constexpr, SHARE: constexpr,
    TOKENS: constexpr, CHANNELS: constexpr, STAGES: constexpr,
) -> None:  # fmt: skip
    let_next_start()
    channel = (tl.program_id(0) * CHANNELS + tl.arange(0, CHANNELS))[None, :]
    r = tl.arange(0, BLOCK_RANK)
    at, in_second = second + channel * RANK + r[:, None], (channel < WIDTH) & (r < RANK)[:, None]
    for_gate, for_up = tl.load(at, in_second, 0.0), tl.load(at + WIDTH * RANK, in_second, 0.0)
    wait_for_inputs()
    start = tl.program_id(1) * SHARE
    for first in tl.range(start, tl.minimum(start + SHARE, tokens), TOKENS, num_stages=STAGES):
        token = (first + tl.arange(0, TOKENS)).to(tl.int64)[:, None]
        real, in_narrow = (token < tokens) & (channel < WIDTH), (token < tokens) & (r < RANK)
        reduced = tl.load(narrow + token * NARROW_STRIDE + r[None, :], in_narrow, 0.0)
        gate = dot(reduced, for_gate) + tl.load(x + token * X_STRIDE + channel, real, 0.0)
        up = dot(reduced, for_up) + tl.load(x + token * X_STRIDE + WIDTH + channel, real, 0.0)
        tl.store(out + token * WIDTH + channel, activation_of(gate, ACTIVATION) * up, real)
