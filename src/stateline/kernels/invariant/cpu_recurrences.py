"""Each recurrence as a function of one block, for `cpu_blocks.py` to walk, and the convolution.

Tensors are float32 and [head, place, channel]. PyTorch's `softplus`, `sigmoid` and `addcmul` round
differently at the end of each thread's share of a tensor, so they aren't used.
"""

from collections.abc import Sequence
from functools import partial

import torch
from torch import Tensor

from stateline.kernels.arena import Tiles
from stateline.kernels.cpp import CppKernels
from stateline.kernels.cpp.recurrent import convolve
from stateline.kernels.interface.basic import ConvGates
from stateline.kernels.interface.recurrent import (
    L2_EPS,
    LEAST_LOG_DECAY,
    DeltaNetInputs,
    DeltaNetMemory,
    DeltaNetWeights,
    Mamba1Memory,
    Mamba1Weights,
    Mamba2Memory,
    Mamba2Weights,
)
from stateline.kernels.invariant.cpu_blocks import BlockResult, ScanInput, scan_blocks
from stateline.kernels.invariant.cpu_ops import sigmoid
from stateline.kernels.step import SCAN_BLOCK, Step

_LEAST_EXPONENT = -60  # keeps exp off the denormal numbers, which are slow


def causal_conv(
    x: Tensor,
    taps: Tensor,
    bias: Tensor | None,
    window: Tiles,
    step: Step,
    gates: ConvGates | None = None,
) -> Tensor:
    x, after = (x * gates.before, gates.after.contiguous()) if gates else (x.contiguous(), None)
    return convolve(x, taps, bias, window, step, after)


def mamba1_scan(
    x: Tensor,
    dt: Tensor,
    b: Tensor,
    c: Tensor,
    gate: Tensor,
    weights: Mamba1Weights,
    memory: Mamba1Memory,
    step: Step,
) -> Tensor:
    tiles = len(memory.ring.page_index)
    x, dt, gate = (tensor.unflatten(1, (tiles, -1)) for tensor in (x, dt, gate))
    entries = torch.cat((x, dt, b[:, None].expand(-1, tiles, -1)), dim=2)
    inputs = ScanInput(entries, memory.ring), ScanInput(c[:, None]), ScanInput(gate)
    return scan_blocks(partial(_mamba1_block, weights), memory.state, inputs, step).flatten(1)


def _mamba1_block(
    weights: Mamba1Weights, state: Tensor, new: range, inputs: Sequence[Tensor]
) -> BlockResult:
    (entries, c, gate), (tiles, channels, state_size) = inputs, state.shape
    x, dt, b = entries.split((channels, channels, state_size), dim=2)
    dt = _softplus(dt + weights.dt_bias.view(tiles, 1, -1))
    y, added, rate = x * weights.skip.view(tiles, 1, -1), dt * x, weights.a.view_as(state)
    for t in range(new.stop):
        state = state * _exp(rate * dt[:, t, :, None]) + added[:, t, :, None] * b[:, t, None]
        if t in new:
            y[:, t] += (state * c[:, t, None]).sum(2)
    return BlockResult(y * gate * sigmoid(gate), lambda: state)


def mamba2_scan(
    x: Tensor,
    b: Tensor,
    c: Tensor,
    dt: Tensor,
    weights: Mamba2Weights,
    memory: Mamba2Memory,
    step: Step,
) -> Tensor:
    inputs = [*map(ScanInput, (x, b, dt[:, None]), memory[1:]), ScanInput(c)]
    return scan_blocks(partial(_mamba2_block, weights), memory.state, inputs, step)


def _mamba2_block(
    weights: Mamba2Weights, state: Tensor, new: range, inputs: Sequence[Tensor]
) -> BlockResult:
    x, b, dt, c = inputs
    dt = _softplus(dt[0] + weights.dt_bias).clamp_(*weights.dt_limits).T[..., None]
    since_start, between = _decays(dt * -weights.a_log.exp()[:, None, None])
    scores, b, c = (_for_each_head(tensor, len(x)) for tensor in (c @ b.mT, b, c))
    added = x * dt
    y = (c @ state.mT) * since_start + (scores * between[..., 0]) @ added
    return BlockResult(
        y + x * weights.skip[:, None, None],
        lambda: state * since_start[:, -1:] + (added * between[:, -1]).mT @ b,
    )


def delta_net_scan(
    inputs: DeltaNetInputs, weights: DeltaNetWeights, memory: DeltaNetMemory, step: Step
) -> Tensor:
    query, key, value, beta, dt = inputs
    updates = value.new_zeros(()).expand(*beta.shape, value.shape[2])  # the blocks fill them in
    kept = map(ScanInput, (updates, key, dt if dt.dim() == 3 else dt[:, None]), memory[1:])
    sources = [*kept, *map(ScanInput, (query, value, beta[..., None]))]
    return scan_blocks(partial(_delta_block, weights, value.dtype), memory.state, sources, step)


def _delta_block(
    weights: DeltaNetWeights,
    dtype: torch.dtype,
    state: Tensor,
    new: range,
    inputs: Sequence[Tensor],
) -> BlockResult:
    """Each update needs the earlier ones. It gets them in `dtype`, as the ring would give them."""
    updates, key, dt, query, value, beta = inputs
    heads = len(state)
    query, key, value = (_for_each_head(tensor, heads) for tensor in (query, key, value))
    log_decay = -_softplus(dt.transpose(0, 1).flatten(1) + weights.dt_bias)
    if weights.a_log is not None:
        log_decay *= weights.a_log.exp()
    log_decay = log_decay.clamp_(min=LEAST_LOG_DECAY).unflatten(1, (heads, -1)).transpose(0, 1)
    since_start, between = _decays(log_decay)

    probes = torch.stack((key, query), dim=2)  # [head, place, key or query, channel]
    if between.shape[3] == 1:
        products = (probes.flatten(1, 2) @ key.mT).unflatten(1, (-1, 2)) * between.mT
    else:
        products = probes @ (between * key[:, None]).mT
    read = ((probes * since_start[:, :, None]).flatten(1, 2) @ state.mT).unflatten(1, (-1, 2))
    (overlaps, scores), (recalled, y) = products.unbind(2), read.unbind(2)

    shrink = _inverse_length(key)
    share = sigmoid(beta) * weights.max_beta * shrink
    errors, overlaps = (value - recalled * shrink) * share, overlaps * (share * shrink)
    for t in new:
        updates[:, t] = (errors[:, t] - (overlaps[:, t, None] @ updates)[:, 0]).to(dtype)
    return BlockResult(
        (y + scores @ updates) * (_inverse_length(query) * query.shape[2] ** -0.5),
        lambda: state * since_start[:, -1:] + updates.mT @ (key * between[:, -1]),
    )


def _decays(log_decay: Tensor) -> tuple[Tensor, Tensor]:
    """What is left at each place: of the state, and of each token up to that place.

    The second is [head, place, token, channel], with zeros for later tokens.
    """
    place = torch.arange(SCAN_BLOCK)
    age = (place[:, None] - place)[..., None]
    between = _exp(log_decay[:, :, None].where(age > 0, 0).cumsum(1)).where(age >= 0, 0)
    return _exp(log_decay.cumsum(1)), between


def _for_each_head(shared: Tensor, heads: int) -> Tensor:
    return shared.repeat_interleave(heads // len(shared), dim=0)


def _inverse_length(x: Tensor) -> Tensor:
    return x.square().sum(-1, keepdim=True).add_(L2_EPS).rsqrt_()


def _exp(log_decay: Tensor) -> Tensor:
    return log_decay.clamp_(min=_LEAST_EXPONENT).exp_()


def _softplus(x: Tensor) -> Tensor:
    return x.clamp(min=0) + x.abs().neg_().exp_().log1p_()


class CpuRecurrences(CppKernels):
    """The recurrent layers' part of the CPU's batch-invariant backend."""

    causal_conv = staticmethod(causal_conv)
    mamba1_scan = staticmethod(mamba1_scan)
    mamba2_scan = staticmethod(mamba2_scan)
    delta_net_scan = staticmethod(delta_net_scan)
