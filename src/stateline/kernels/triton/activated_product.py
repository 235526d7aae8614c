"""An MLP's first product with its activation, for many tokens. The product never reaches memory."""

import torch
import triton
import triton.language as tl
from torch import Tensor
from triton.language import constexpr, tensor
from triton.tools.tensor_descriptor import TensorDescriptor

from stateline.kernels.interface.core import Activation
from stateline.kernels.triton.common import activation_of, ceil_div, is_hopper

_MOST_UNFUSED = 1024  # tokens; a power of two, so that start-up meets both sides
_ALIGNMENT = 8  # elements, for the tensor memory accelerator
_SIDE, _DEPTH = constexpr(128), constexpr(64)
_TILE_GROUP = constexpr(16)


def activated_linear(
    x: Tensor, weight: Tensor, activation: Activation, gated: bool
) -> Tensor | None:
    rows, width = weight.shape
    aligned = rows % (2 * _ALIGNMENT) == width % _ALIGNMENT == x.stride(0) % _ALIGNMENT == 0
    if len(x) > _MOST_UNFUSED and aligned and x.itemsize == 2 and is_hopper():
        return activated_product(x, weight, activation, gated)
    return None


def activated_product(x: Tensor, weight: Tensor, activation: Activation, gated: bool) -> Tensor:
    """A tile takes the same rows from both halves of the matrix, whether or not one is a gate."""
    (tokens, width), half, side, depth = x.shape, len(weight) // 2, _SIDE.value, _DEPTH.value
    out = x.new_empty(tokens, 1 if gated else 2, half)
    programs = ceil_div(tokens, side) * ceil_div(half, side)
    if x.is_cuda:
        programs = min(programs, torch.cuda.get_device_properties(x.device).multi_processor_count)
    _activated_product[(programs,)](
        TensorDescriptor.from_tensor(x, [side, depth]),
        TensorDescriptor.from_tensor(weight.view(2, half, width), [2, side, depth]),
        TensorDescriptor.from_tensor(out, [side, 1, side]),
        tokens, half, width, activation, gated, num_warps=8, num_stages=4,
    )  # fmt: skip
    return out.flatten(1)


@triton.jit(do_not_specialize=["tokens"])
def _activated_product(
    x: tl.tensor_descriptor, halves: tl.tensor_descriptor, out: tl.tensor_descriptor,
    tokens: tensor, HALF: constexpr, WIDTH: constexpr, ACTIVATION: constexpr, GATED: constexpr,
) -> None:  # fmt: skip
    """A group of tiles sweeps the matrix together, so both operands are mostly in the cache."""
    ACROSS: constexpr = (HALF + _SIDE - 1) // _SIDE
    down, sweep = tl.cdiv(tokens, _SIDE), tl.full((), ACROSS * _TILE_GROUP, tl.int32)
    for tile in range(tl.program_id(0), down * ACROSS, tl.num_programs(0)):
        first, within = tile // sweep * _TILE_GROUP, tile % sweep
        group = tl.minimum(down - first, _TILE_GROUP)
        token, row = (first + within % group) * _SIDE, within // group * _SIDE
        total = tl.zeros((_SIDE, 2 * _SIDE), tl.float32)
        for done in range(0, WIDTH, _DEPTH):
            weights = halves.load([0, row, done]).reshape(2 * _SIDE, _DEPTH)
            total = tl.dot(x.load([token, done]), weights.T, total)
        y, second = total.reshape(_SIDE, 2, _SIDE).permute(0, 2, 1).split()
        y = activation_of(y, ACTIVATION)
        if GATED:
            y *= second
        out.store([token, 0, row], y.to(out.dtype).reshape(_SIDE, 1, _SIDE))
        if not GATED:
            y = activation_of(second, ACTIVATION)
            out.store([token, 1, row], y.to(out.dtype).reshape(_SIDE, 1, _SIDE))
