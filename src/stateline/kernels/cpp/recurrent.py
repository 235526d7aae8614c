"""The convolution and the Mamba-2 decode step of recurrent.cpp. Prompts go to PyTorch."""

import torch
from torch import Tensor

from stateline.kernels.arena import Tiles
from stateline.kernels.cpp.fields import address, has_rows, only_decodes, rows, state_batch, tiles
from stateline.kernels.cpp.library import kernel
from stateline.kernels.interface.basic import ConvGates
from stateline.kernels.interface.recurrent import Mamba2Memory, Mamba2Weights
from stateline.kernels.step import Step
from stateline.kernels.torch import conv, mamba2


def causal_conv(
    x: Tensor,
    taps: Tensor,
    bias: Tensor | None,
    window: Tiles,
    step: Step,
    gates: ConvGates | None = None,
) -> Tensor:
    if gates or not (step.once(only_decodes) and has_rows(x, taps)):
        return conv.causal_conv(x, taps, bias, window, step, gates)
    y, (size, channels) = torch.empty(x.shape, dtype=x.dtype), taps.shape
    kernel("recurrent", "causal_conv", x.dtype, x.dtype)(
        channels, size, window.slots.shape[2], *rows(x), taps.data_ptr(), address(bias),
        *tiles(window), *step.once(state_batch), y.data_ptr(),
    )  # fmt: skip
    return y


def mamba2_scan(
    x: Tensor,
    b: Tensor,
    c: Tensor,
    dt: Tensor,
    weights: Mamba2Weights,
    memory: Mamba2Memory,
    step: Step,
) -> Tensor:
    if not step.once(only_decodes):
        return mamba2.mamba2_scan(x, b, c, dt, weights, memory, step)
    (_, heads, head_size), (_, groups, state_size) = x.shape, b.shape
    y = torch.empty(x.shape, dtype=x.dtype)
    kernel("recurrent", "mamba2_decode", x.dtype, memory.state.slots.dtype)(
        torch.get_num_threads(), heads, groups, head_size, state_size, step.ring_entries,
        *rows(x), *rows(b), *rows(c), *rows(dt),
        weights.a_log.data_ptr(), weights.dt_bias.data_ptr(), weights.skip.data_ptr(),
        *map(float, weights.dt_limits), *tiles(memory.state), *tiles(memory.state.scales),
        *tiles(memory.x), *tiles(memory.b), *tiles(memory.dt), *step.once(state_batch),
        y.data_ptr(),
    )  # fmt: skip
    return y
