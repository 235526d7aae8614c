"""The gated delta rule over a folded state and a ring.

Inside, tensors are float32 and [sequence, head, time, channel], with a 1 where they don't vary.
"""

from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn import functional as F

from stateline.kernels.interface.recurrent import (
    L2_EPS,
    LEAST_LOG_DECAY,
    DeltaNetInputs,
    DeltaNetMemory,
    DeltaNetWeights,
)
from stateline.kernels.step import Step
from stateline.kernels.torch.spans import SpanGroup, recurrent_groups, scan_chunks
from stateline.kernels.torch.state import read_state, write_state

_LEAST_EXPONENT = -30  # keeps products of two decays off the denormal numbers, which are slow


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
    heads = inputs.beta.shape[1]
    query, key, value = (_for_each_head(tensor, heads) for tensor in inputs[:3])
    log_decay = -F.softplus(inputs.dt.flatten(1).float() + weights.dt_bias)
    if weights.a_log is not None:
        log_decay *= weights.a_log.exp()
    log_decay = log_decay.clamp_(min=LEAST_LOG_DECAY).unflatten(1, (heads, -1))
    shrink = _inverse_length(key)
    share = inputs.beta.float().sigmoid().mul_(weights.max_beta)[..., None] * shrink
    query = query * (_inverse_length(query) * query.shape[-1] ** -0.5)
    return _Tokens(query, key, value * share, share * shrink, log_decay)


def _decode(token: _Tokens, memory: DeltaNetMemory, group: SpanGroup) -> tuple[Tensor, Tensor]:
    """The key and the query each read the state and the ring. A full ring is folded."""
    state, ring = read_state(memory.state, group), _read_ring(memory, group)
    decay, decayed_keys = _decays(ring)
    probes = torch.cat((token.key, token.query), dim=2) * token.log_decay.exp()
    read = (probes * decay) @ state.mT + (probes @ decayed_keys.mT) @ ring.update
    recalled, out = read.chunk(2, dim=2)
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
    probes = torch.stack((key, query))
    overlaps, scores = _decayed_products(probes, key, log_decay)
    recalled, out = (probes * _exp(log_decay.cumsum(2))) @ state.mT
    update = torch.linalg.solve_triangular(
        overlaps * strength, target - recalled * strength, upper=False, unitriangular=True
    )
    return out + scores @ update, update


def _decayed_products(probes: Tensor, key: Tensor, log_decay: Tensor) -> Tensor:
    """Each token's probes times what is left by then of each key up to its own.

    Decays that differ by channel must go into the operands. The chunk is halved again and again,
    and a pair's decay is split at the cut that parts it. So no factor exceeds 1.
    """
    products = probes @ key.mT
    if log_decay.shape[3] == 1:
        total = log_decay.cumsum(2)
        return products * _exp((total - total.mT).clamp_(max=0)).tril_()
    earlier = torch.arange(key.shape[2], device=key.device)
    later = earlier[:, None]
    for level in range((len(earlier) - 1).bit_length()):
        cut = (later >> level | 1) << level
        decay = _exp(((earlier <= later) != (earlier < cut)).float() @ log_decay)
        parted = (later ^ earlier) >> level == 1
        products = ((probes * decay) @ (key * decay).mT).where(parted, products)
    return products.tril_()


def _fold(state: Tensor, entries: _Entries) -> Tensor:
    decay, decayed_keys = _decays(entries)
    return (entries.update.mT @ decayed_keys).addcmul_(state, decay)


def _decays(entries: _Entries) -> tuple[Tensor, Tensor]:
    """What is left after `entries`: of the state before them, and of each of their keys."""
    log_decay = entries.log_decay
    since = log_decay.flip(2).cumsum(2).flip(2) - log_decay
    return _exp(log_decay.sum(2, keepdim=True)), entries.key * _exp(since)


def _exp(log_decay: Tensor) -> Tensor:
    return log_decay.clamp_(min=_LEAST_EXPONENT).exp_()


def _read_ring(memory: DeltaNetMemory, group: SpanGroup) -> _Entries:
    """The entries before the group's tokens in order, and then zeros."""
    positions = group.folded + torch.arange(group.ring - 1, device=group.folded.device)
    live = (positions < group.positions[:, :1])[..., None, None]
    entries = positions % group.ring
    update, key, log_decay = (
        tiles.slots[group.ring_index(tiles, entries)].where(live, 0) for tiles in memory[1:]
    )
    heads = update.shape[2]
    stored = (
        update.float(),
        _for_each_head(key, heads),
        log_decay.flatten(2).unflatten(2, (heads, -1)),
    )
    return _Entries(*(tensor.transpose(1, 2) for tensor in stored))


def _write_ring(memory: DeltaNetMemory, group: SpanGroup, entries: _Entries) -> None:
    update, key, log_decay = (tensor[:, :, -group.ring :].transpose(1, 2) for tensor in entries)
    neighbours = key.shape[2] // len(memory.keys.page_index)
    log_decay = log_decay.flatten(2).unflatten(2, (len(memory.log_decays.page_index), -1))
    stored = update, key[:, :, ::neighbours], log_decay
    newest = group.positions[:, -group.ring :] % group.ring
    for tiles, values in zip(memory[1:], stored, strict=True):
        tiles.slots[group.ring_index(tiles, newest)] = values.to(tiles.slots.dtype)


def _for_each_head(tensor: Tensor, heads: int) -> Tensor:
    """Repeats the shared heads of [..., head, channel]."""
    return tensor.float().repeat_interleave(heads // tensor.shape[-2], dim=-2)


def _inverse_length(x: Tensor) -> Tensor:
    return x.square().sum(-1, keepdim=True).add_(L2_EPS).rsqrt_()
