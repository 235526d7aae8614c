"""The Mamba-2 recurrence over a folded state and a ring.

Inside, tensors are float32 and [sequence, group, head in the group, time, channel], with a 1 where
they don't vary.
"""

from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn import functional as F

from stateline.kernels.arena import Tiles
from stateline.kernels.interface.recurrent import Mamba2Memory, Mamba2Weights
from stateline.kernels.step import Step
from stateline.kernels.torch.spans import SpanGroup, recurrent_groups, scan_chunks
from stateline.kernels.torch.state import read_state, write_state


class _Inputs(NamedTuple):
    x: Tensor
    b: Tensor
    dt: Tensor

    def between(self, first: int, last: int) -> "_Inputs":
        return _Inputs(*(tensor[..., first:last, :] for tensor in self))


def mamba2_scan(
    x: Tensor,
    b: Tensor,
    c: Tensor,
    dt: Tensor,
    weights: Mamba2Weights,
    memory: Mamba2Memory,
    step: Step,
) -> Tensor:
    groups = b.shape[1]
    rate = -weights.a_log.exp().view(groups, -1, 1, 1)
    dt = F.softplus(dt + weights.dt_bias).clamp_(*weights.dt_limits)
    y = x * weights.skip[:, None]
    for group in step.once(recurrent_groups):
        new = x[group.tokens], b[group.tokens], dt[group.tokens]
        queries = _by_head(c[group.tokens], groups)
        scan = _decode if group.spans[0].size == 1 else _prefill
        y[group.tokens] += scan(new, queries, rate, memory, group).flatten(1, 2).transpose(1, 2)
    return y.to(x.dtype)


def _decode(
    new: tuple[Tensor, ...], c: Tensor, rate: Tensor, memory: Mamba2Memory, group: SpanGroup
) -> Tensor:
    """The token joins the ring, and reads the ring and the state. A full ring is folded."""
    _write_ring(memory, group, *new)
    ring = _read_ring(memory, group, until=group.positions + 1)
    state = _read_state_by_group(memory.state, group, c.shape[1])
    decay, weighted_x = _decays(ring, rate)
    y = _query_state(state, c) * decay + (weighted_x * (ring.b @ c.mT)).sum(-2, keepdim=True)

    if full := [index for index, span in enumerate(group.spans) if span.fold_to > span.folded]:
        earlier = torch.arange(group.ring, device=c.device) < (group.positions - group.folded)[full]
        x, b, dt = (tensor[full] for tensor in ring)
        final = _Inputs(x, b, dt * earlier[:, None, None, :, None])
        folded = _fold(state[full], final, rate)
        write_state(memory.state, group.state_pages[full], folded.flatten(1, 2))
    return y


def _prefill(
    new: tuple[Tensor, ...], c: Tensor, rate: Tensor, memory: Mamba2Memory, group: SpanGroup
) -> Tensor:
    """Fold the ring in, then go chunk by chunk. The tokens past `fold_to` stay in the ring."""
    (span,), groups = group.spans, c.shape[1]
    state = _read_state_by_group(memory.state, group, groups)
    if span.start > span.folded:
        state = _fold(state, _read_ring(memory, group, until=group.positions[:, :1]), rate)
    _write_ring(memory, group, *new)

    inputs, outputs = _arrange(*new), []
    for first, last in scan_chunks(span):
        outputs.append(_chunk(state, inputs.between(first, last), c[..., first:last, :], rate))
        final = min(last, max(span.fold_to - span.start, 0))
        state = _fold(state, inputs.between(first, final), rate)
    if span.fold_to > span.folded:
        write_state(memory.state, group.state_pages, state.flatten(1, 2))
    return torch.cat(outputs, dim=-2)


def _chunk(state: Tensor, inputs: _Inputs, c: Tensor, rate: Tensor) -> Tensor:
    """Each token's output: a decayed read of the state, and an attention over the chunk."""
    log_decay = (inputs.dt * rate).cumsum(-2)
    # The floor keeps exp off the denormal numbers, which are slow.
    between = (log_decay - log_decay.mT).clamp_(-60, 0).exp_()
    scores = between.mul_((c @ inputs.b.mT).tril_())
    return _query_state(state, c) * log_decay.exp() + scores @ (inputs.x * inputs.dt)


def _fold(state: Tensor, inputs: _Inputs, rate: Tensor) -> Tensor:
    decay, weighted_x = _decays(inputs, rate)
    added = weighted_x.mT.flatten(2, 3) @ inputs.b[:, :, 0]
    return added.view_as(state).addcmul_(state, decay)


def _decays(inputs: _Inputs, rate: Tensor) -> tuple[Tensor, Tensor]:
    """What is left after `inputs`: of the state before them, and of each of their x."""
    steps = inputs.dt * rate
    total = steps.sum(-2, keepdim=True)
    return total.exp(), inputs.x * (inputs.dt * (total - steps.cumsum(-2)).clamp_(min=-60).exp_())


def _query_state(state: Tensor, c: Tensor) -> Tensor:
    # One matmul for a whole group's heads: broadcasting `c` over them would copy it.
    return (state.flatten(2, 3) @ c[:, :, 0].mT).unflatten(2, state.shape[2:4]).mT


def _read_state_by_group(tiles: Tiles, group: SpanGroup, groups: int) -> Tensor:
    return read_state(tiles, group).unflatten(1, (groups, -1))


def _read_ring(memory: Mamba2Memory, group: SpanGroup, until: Tensor) -> _Inputs:
    """The entries in order. Those from `until` on repeat the last, with a dt of zero."""
    positions = group.folded + torch.arange(group.ring, device=until.device)
    entries = positions.minimum(until - 1) % group.ring
    x, b, dt = (tiles.slots[group.ring_index(tiles, entries)] for tiles in memory[1:])
    return _arrange(x, b, dt[:, :, 0].where((positions < until)[..., None], 0))


def _write_ring(memory: Mamba2Memory, group: SpanGroup, x: Tensor, b: Tensor, dt: Tensor) -> None:
    entries = group.positions[:, -group.ring :] % group.ring
    for tiles, values in zip(memory[1:], (x, b, dt[:, :, None]), strict=True):
        tiles.slots[group.ring_index(tiles, entries)] = values[:, -group.ring :]


def _arrange(x: Tensor, b: Tensor, dt: Tensor) -> _Inputs:
    return _Inputs(*(_by_head(tensor, b.shape[2]) for tensor in (x, b, dt[..., None])))


def _by_head(tensor: Tensor, groups: int) -> Tensor:
    """From [sequence, time, head, channel] to this module's order."""
    return tensor.float().transpose(1, 2).unflatten(1, (groups, -1))
