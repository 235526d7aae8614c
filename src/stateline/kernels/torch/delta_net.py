"""The gated delta rule over a folded state and a ring.

Inside, tensors are float32 and [sequence, head, time, channel], with a 1 where they don't vary.
"""

from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn import functional as F

from stateline.kernels.interface.recurrent import (
    L2_EPS,
    DeltaNetInputs,
    DeltaNetMemory,
    DeltaNetWeights,
)
from stateline.kernels.step import Step
from stateline.kernels.torch.spans import SpanGroup, recurrent_groups, scan_chunks
from stateline.kernels.torch.state import read_state, write_state

_LEAST_LOG_DECAY = -60  # keeps exp off the denormal numbers, which are slow


class _Tokens(NamedTuple):
    """The norms are multiplied in, so that a token's update is target - strength * (S key)."""

    query: Tensor
    key: Tensor
    target: Tensor
    strength: Tensor
    log_decay: Tensor


class _Entries(NamedTuple):
    """What tokens do to the state, as the ring holds it."""

    update: Tensor
    key: Tensor
    log_decay: Tensor

    def first(self, count: int) -> "_Entries":
        return _Entries(*(tensor[:, :, :count] for tensor in self))


def delta_net_scan(
    inputs: DeltaNetInputs, weights: DeltaNetWeights, memory: DeltaNetMemory, step: Step
) -> Tensor:
    tokens = _prepare(inputs, weights)
    y = inputs.value.new_empty(tokens.target.shape)
    for group in step.once(recurrent_groups):
        own = _Tokens(*(tensor[group.tokens].transpose(1, 2) for tensor in tokens))
        scan = _decode if group.spans[0].size == 1 else _prefill
        out, updates = scan(own, memory, group)
        _write_ring(memory, group, _Entries(updates, own.key, own.log_decay))
        y[group.tokens] = out.transpose(1, 2).to(y.dtype)
    return y


def _prepare(inputs: DeltaNetInputs, weights: DeltaNetWeights) -> _Tokens:
    query, key, value = (_for_each_head(tensor, len(weights.dt_bias)) for tensor in inputs[:3])
    log_decay = -F.softplus(inputs.dt.float() + weights.dt_bias)
    if weights.a_log is not None:
        log_decay *= weights.a_log.exp()
    shrink = _inverse_length(key)
    share = inputs.beta.float().sigmoid()[..., None] * shrink
    query = query * (_inverse_length(query) * query.shape[-1] ** -0.5)
    return _Tokens(query, key, value * share, share * shrink, log_decay[..., None])


def _decode(token: _Tokens, memory: DeltaNetMemory, group: SpanGroup) -> tuple[Tensor, Tensor]:
    """The key and the query each read the state and the ring. A full ring is folded."""
    state, ring = read_state(memory.state, group), _read_ring(memory, group)
    decay, weighted = _decays(ring)
    probes = torch.cat((token.key, token.query), dim=2)
    read = (probes @ state.mT) * decay + (probes @ ring.key.mT) @ weighted
    recalled, out = (read * token.log_decay.exp()).chunk(2, dim=2)
    update = token.target - token.strength * recalled

    if full := [index for index, span in enumerate(group.spans) if span.fold_to > span.folded]:
        folded = _fold(state[full], _Entries(*(tensor[full] for tensor in ring)))
        write_state(memory.state, group.state_pages[full], folded)
    return out + update * (token.query @ token.key.mT), update


def _prefill(tokens: _Tokens, memory: DeltaNetMemory, group: SpanGroup) -> tuple[Tensor, Tensor]:
    """Fold the ring in, then go chunk by chunk. The stored state stops at `fold_to`."""
    (span,) = group.spans
    state = _fold(read_state(memory.state, group), _read_ring(memory, group))
    outputs, updates = [], []
    for first, last in scan_chunks(span):
        chunk = _Tokens(*(tensor[:, :, first:last] for tensor in tokens))
        out, update = _chunk(state, chunk)
        outputs.append(out)
        updates.append(update)
        final = max(span.fold_to - span.start - first, 0)
        state = _fold(state, _Entries(update, chunk.key, chunk.log_decay).first(final))
    if span.fold_to > span.folded:
        write_state(memory.state, group.state_pages, state)
    return torch.cat(outputs, dim=2), torch.cat(updates, dim=2)


def _chunk(state: Tensor, tokens: _Tokens) -> tuple[Tensor, Tensor]:
    """Outputs and updates. Each update depends on the earlier ones: a triangular system."""
    query, key, target, strength, log_decay = tokens
    log_decay = log_decay.cumsum(2)
    decay = log_decay.clamp(min=_LEAST_LOG_DECAY).exp_()
    between = (log_decay - log_decay.mT).clamp_(_LEAST_LOG_DECAY, 0).exp_().tril_()
    update = torch.linalg.solve_triangular(
        (key @ key.mT) * between * strength,
        target - (key @ state.mT) * (strength * decay),
        upper=False,
        unitriangular=True,
    )
    return (query @ state.mT) * decay + ((query @ key.mT) * between) @ update, update


def _fold(state: Tensor, entries: _Entries) -> Tensor:
    decay, weighted = _decays(entries)
    return (weighted.mT @ entries.key).addcmul_(state, decay)


def _decays(entries: _Entries) -> tuple[Tensor, Tensor]:
    """What is left after `entries`: of the state before them, and of each of their updates."""
    total = entries.log_decay.sum(2, keepdim=True)
    left = (total - entries.log_decay.cumsum(2)).clamp_(min=_LEAST_LOG_DECAY).exp_()
    return total.exp(), entries.update * left


def _read_ring(memory: DeltaNetMemory, group: SpanGroup) -> _Entries:
    """The entries before the group's tokens in order, and then zeros."""
    positions = group.folded + torch.arange(group.ring - 1, device=group.folded.device)
    live = (positions < group.positions[:, :1])[..., None, None]
    entries = positions % group.ring
    update, key, log_decay = (
        tiles.slots[group.ring_index(tiles, entries)].where(live, 0) for tiles in memory[1:]
    )
    stored = update.float(), _for_each_head(key, update.shape[2]), log_decay.mT
    return _Entries(*(tensor.transpose(1, 2) for tensor in stored))


def _write_ring(memory: DeltaNetMemory, group: SpanGroup, entries: _Entries) -> None:
    update, key, log_decay = (tensor[:, :, -group.ring :].transpose(1, 2) for tensor in entries)
    neighbours = key.shape[2] // len(memory.keys.page_index)
    stored = update, key[:, :, ::neighbours], log_decay.mT
    newest = group.positions[:, -group.ring :] % group.ring
    for tiles, values in zip(memory[1:], stored, strict=True):
        tiles.slots[group.ring_index(tiles, newest)] = values.to(tiles.slots.dtype)


def _for_each_head(tensor: Tensor, heads: int) -> Tensor:
    """Repeats the shared heads of [..., head, channel]."""
    return tensor.float().repeat_interleave(heads // tensor.shape[-2], dim=-2)


def _inverse_length(x: Tensor) -> Tensor:
    return x.square().sum(-1, keepdim=True).add_(L2_EPS).rsqrt_()
