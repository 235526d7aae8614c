"""A gated activation with a low-rank adapter fused in, which saves a pass over its inputs."""

import triton
import triton.language as tl
from torch import Tensor
from triton.language import constexpr, tensor

from stateline.kernels.interface.basic import Activation
from stateline.kernels.triton.common import activation_of, ceil_div, dot, dot_width
from stateline.kernels.triton.pdl import let_next_start, wait_for_inputs, with_pdl


def adapted_gate(x: Tensor, low_rank: Tensor, lora_b: Tensor, activation: Activation) -> Tensor:
    (tokens, rank), width = low_rank.shape, len(lora_b) // 2
    out, side = x.new_empty(tokens, width), 128 // x.itemsize
    _adapted_gate[(ceil_div(width, side), ceil_div(tokens, side))](
        x, low_rank, lora_b, out, tokens, x.stride(0), low_rank.stride(0), width, rank,
        dot_width(rank), activation, side, **with_pdl(),
    )  # fmt: skip
    return out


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
