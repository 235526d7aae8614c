"""Picks the log-probabilities that requests asked for, so that only those go to the host."""

from collections.abc import Iterator, Sequence

import numpy as np
import torch
from torch import Tensor

from stateline.kernels import Kernels
from stateline.kernels.transfer import upload

# The tokens to report beside the actual one: so many of the likeliest, or those with these ids.
TopLogprobs = int | tuple[int, ...]
# Groups of rows, each with a tensor for every field of `TokenLogprobs`.
LogprobsTensors = Iterator[tuple[list[int], Sequence[Tensor]]]


def gather_logprobs(
    logprobs: Tensor, token_ids: Tensor, requests: Sequence[tuple[int, TopLogprobs]]
) -> LogprobsTensors:
    """Score each position's token and its top tokens. `requests` has each position's row and top.

    Positions are grouped by their top, so that one for the whole vocabulary costs others nothing.
    """
    # A prompt may hold a token that the head can't produce, such as an image's placeholder.
    possible = (token_ids[:, None] >= 0) & (token_ids[:, None] < logprobs.shape[1])
    chosen = logprobs.gather(1, token_ids[:, None].long() * possible).where(possible, -torch.inf)
    ranks = _rank(logprobs, chosen)
    for top in {top for _, top in requests}:
        members = [index for index, (_, own) in enumerate(requests) if own == top]
        at = slice(None) if len(members) == len(requests) else upload(members, logprobs.device)
        fields = token_ids[at], chosen[at, 0], ranks[at], *_top_fields(logprobs[at], top)
        yield [requests[index][0] for index in members], fields


def as_sampled(
    logits: Tensor,
    token_ids: Tensor,
    settings: Sequence[tuple[float, float, int, float]],
    kernels: Kernels,
) -> Tensor:
    """Apply each row's temperature, min-p, top-k and top-p in place. Greedy rows stay as they are.

    The sampling kernels never hold this distribution. They round differently at a filter's edge,
    so the token that they drew is always kept.
    """
    settings = [each if each[0] else (1, 0, 0, 1) for each in settings]
    temperature, min_p, top_k, top_p = upload(settings, logits.device, np.float32).split(1, dim=1)
    logits /= temperature
    floor = logits.amax(1, keepdim=True) + min_p.log()
    if any(k or p < 1 for _, _, k, p in settings):
        ordered = logits.sort(descending=True).values
        kth = ordered.gather(1, (top_k.long() - 1) % logits.shape[1])  # the last, if k is 0
        floor = floor.maximum(kth)
        shares = kernels.log_softmax(ordered.masked_fill_(ordered < floor, -torch.inf)).exp_()
        whole = 1.0
        if kernels.batch_invariant:  # in fixed point, which gives one sum in any order
            whole = 2.0**50
            shares = shares.mul_(whole).long()
        inside = (shares.cumsum(1).sub_(shares) < top_p * whole).sum(1, keepdim=True)
        edge = ordered.gather(1, (inside - 1).clamp_(min=0))
        floor = floor.maximum(edge).where(top_p < 1, floor)
    floor = floor.minimum(logits.gather(1, token_ids[:, None].long().clamp(min=0)))
    return logits.masked_fill_(logits < floor, -torch.inf)


def _top_fields(logprobs: Tensor, top: TopLogprobs) -> tuple[Tensor, ...]:
    if isinstance(top, int):
        values, token_ids = logprobs.topk(top)
        return token_ids, values
    token_ids = upload(list(top), logprobs.device).expand(len(logprobs), -1)
    values = logprobs.gather(1, token_ids)
    return token_ids, values, torch.stack([_rank(logprobs, each[:, None]) for each in values.T], 1)


def _rank(logprobs: Tensor, values: Tensor) -> Tensor:
    return (logprobs > values).sum(1, dtype=torch.int32) + 1
