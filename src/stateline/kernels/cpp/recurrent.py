"""The decode steps of recurrent.cpp. Prompts, drafts and a decay for each channel go to PyTorch."""

import torch
from torch import Tensor

from stateline.kernels.arena import Tiles
from stateline.kernels.cpp.fields import (
    Fields,
    address,
    has_rows,
    only_decodes,
    rows,
    state_batch,
    tiles,
)
from stateline.kernels.cpp.library import kernel
from stateline.kernels.interface.basic import ConvGates
from stateline.kernels.interface.recurrent import (
    L2_EPS,
    LEAST_LOG_DECAY,
    DeltaNetInputs,
    DeltaNetMemory,
    DeltaNetWeights,
    Mamba2Memory,
    Mamba2Weights,
)
from stateline.kernels.step import Step
from stateline.kernels.torch import conv, delta_net, mamba2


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
    return convolve(x, taps, bias, window, step)


def convolve(
    x: Tensor,
    taps: Tensor,
    bias: Tensor | None,
    window: Tiles,
    step: Step,
    gate: Tensor | None = None,
) -> Tensor:
    """Go through spans of any size token by token. A `gate` replaces the SiLU."""
    y, (size, channels) = torch.empty(x.shape, dtype=x.dtype), taps.shape
    kernel("recurrent", "causal_conv", x.dtype, x.dtype)(
        channels, size, window.slots.shape[2], *rows(x), *rows(gate), taps.data_ptr(),
        address(bias), *tiles(window), *step.once(state_batch), y.data_ptr(),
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
    y = torch.empty(x.shape, dtype=x.dtype)
    kernel("recurrent", "mamba2_decode", x.dtype, memory.state.slots.dtype)(
        torch.get_num_threads(), x.shape[1], b.shape[1], step.ring_entries,
        *rows(x), *rows(b), *rows(c), *rows(dt),
        weights.a_log.data_ptr(), weights.dt_bias.data_ptr(), weights.skip.data_ptr(),
        *map(float, weights.dt_limits), *_state(memory.state),
        *tiles(memory.x), *tiles(memory.b), *tiles(memory.dt), *step.once(state_batch),
        y.data_ptr(),
    )  # fmt: skip
    return y


def delta_net_scan(
    inputs: DeltaNetInputs, weights: DeltaNetWeights, memory: DeltaNetMemory, step: Step
) -> Tensor:
    query, key, value, beta, dt = inputs
    if dt.dim() > 2 or not step.once(only_decodes):
        return delta_net.delta_net_scan(inputs, weights, memory, step)
    tokens, heads = beta.shape
    y = torch.empty(tokens, heads, value.shape[2], dtype=value.dtype)
    kernel("recurrent", "delta_net_decode", value.dtype, memory.state.slots.dtype)(
        torch.get_num_threads(), heads, step.ring_entries,
        *rows(query), heads // query.shape[1], *rows(key), heads // key.shape[1],
        *rows(value), heads // value.shape[1], *rows(beta), *rows(dt),
        address(weights.a_log), weights.dt_bias.data_ptr(),
        float(weights.max_beta), LEAST_LOG_DECAY, L2_EPS, *_state(memory.state),
        *tiles(memory.updates), *tiles(memory.keys), *tiles(memory.log_decays),
        *step.once(state_batch), y.data_ptr(),
    )  # fmt: skip
    return y


def _state(state: Tiles) -> Fields:
    return *state.slots.shape[2:], *tiles(state), *tiles(state.scales)
