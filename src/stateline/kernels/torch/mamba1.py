"""The Mamba-1 recurrence over a folded state and a ring.

Inside, a state is [sequence, block, channel, state]. Inputs are [time, sequence, block, ...], and
end in the fields of a ring's entry.
"""

import torch
from torch import Tensor
from torch.nn import functional as F

from stateline.kernels.arena import Tiles
from stateline.kernels.interface.recurrent import Mamba1Memory, Mamba1Weights
from stateline.kernels.step import Step
from stateline.kernels.torch.spans import SpanGroup, recurrent_groups
from stateline.kernels.torch.state import read_state, write_state

_CHUNK = 8  # every token of a chunk has a whole state, and they should stay in the cache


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
    blocks = len(memory.ring.page_index)
    by_block = (tensor.unflatten(1, (blocks, -1)) for tensor in (x, dt))
    entries = torch.cat((*by_block, b[:, None].expand(-1, blocks, -1)), dim=2)
    y = x * weights.skip
    for group in step.once(recurrent_groups):
        tokens = group.tokens.T
        y[tokens] += _scan(entries[tokens], c[tokens].float(), weights, memory, group)
    return y.mul_(F.silu(gate.float())).to(x.dtype)


def _scan(
    entries: Tensor, c: Tensor, weights: Mamba1Weights, memory: Mamba1Memory, group: SpanGroup
) -> Tensor:
    state, spans = read_state(memory.state, group), group.spans
    if backlog := max(span.start - span.folded for span in spans):
        past = group.folded.T + torch.arange(backlog, device=c.device)[:, None]
        ring = memory.ring.slots[_ring_index(memory.ring, group, past)]
        state = _advance(state, ring, weights, live=past < group.positions[:, 0])[-1]
    newest = _ring_index(memory.ring, group, group.positions.T[-group.ring :])
    memory.ring.slots[newest] = entries[-group.ring :]

    # A single token folds only what came before it, and a multi-token span is alone in its group.
    final = max(spans[0].fold_to - spans[0].start, 0)
    before, state = _read_out(state, entries[:final], c[:final], weights)
    if folding := [index for index, span in enumerate(spans) if span.fold_to > span.folded]:
        write_state(memory.state, group.state_pages[folding], state[folding])
    after, _ = _read_out(state, entries[final:], c[final:], weights)
    return torch.cat(before + after)


def _read_out(
    state: Tensor, entries: Tensor, c: Tensor, weights: Mamba1Weights
) -> tuple[list[Tensor], Tensor]:
    """Each chunk's outputs, as [time, sequence, channel], and the last state."""
    outputs = []
    for first in range(0, len(entries), _CHUNK):
        states = _advance(state, entries[first : first + _CHUNK], weights)
        outputs.append((states.flatten(2, 3) @ c[first : first + _CHUNK, :, :, None])[..., 0])
        state = states[-1]
    return outputs, state


def _advance(
    state: Tensor, entries: Tensor, weights: Mamba1Weights, live: Tensor | None = None
) -> Tensor:
    """The state after each entry. One that is not `live` may hold anything, and does nothing."""
    _, blocks, channels, state_size = state.shape
    if live is not None:
        entries = entries.where(live[..., None, None], 0)
    x, dt, b = entries.float().split((channels, channels, state_size), dim=-1)
    dt = F.softplus(dt + weights.dt_bias.view(blocks, channels))
    if live is not None:
        dt *= live[..., None, None]
    # The floor keeps exp off the denormal numbers, which are slow.
    decays = (dt[..., None] * weights.a.view(state.shape[1:])).clamp_(min=-60).exp_()
    states = (dt * x)[..., None] * b[..., None, :]
    for added, decay in zip(states, decays, strict=True):
        state = added.addcmul_(state, decay)
    return states


def _ring_index(ring: Tiles, group: SpanGroup, positions: Tensor) -> tuple[Tensor, ...]:
    return *ring.index(group.state_pages), positions[..., None] % group.ring
