"""Picks the log-probabilities that requests asked for, so that only those go to the host."""

from collections.abc import Iterator, Sequence

import torch
from torch import Tensor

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


def _top_fields(logprobs: Tensor, top: TopLogprobs) -> tuple[Tensor, ...]:
    if isinstance(top, int):
        values, token_ids = logprobs.topk(top)
        return token_ids, values
    token_ids = upload(list(top), logprobs.device).expand(len(logprobs), -1)
    values = logprobs.gather(1, token_ids)
    return token_ids, values, torch.stack([_rank(logprobs, each[:, None]) for each in values.T], 1)


def _rank(logprobs: Tensor, values: Tensor) -> Tensor:
    return (logprobs > values).sum(1, dtype=torch.int32) + 1
