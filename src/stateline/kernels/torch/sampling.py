"""Gumbel-max sampling: the winner is the kept token with the largest logit plus noise."""

import math

import torch
from torch import Tensor

from stateline.kernels.interface.core import SamplingRows
from stateline.kernels.noise import MULTIPLIERS
from stateline.kernels.step import Progress


def sample(logits: Tensor, rows: Tensor, sampling: SamplingRows, progress: Progress) -> Tensor:
    token_ids = logits.max(dim=1).indices.int()
    per_row = (sampling.settings[rows], sampling.seeds[rows], progress.lengths[rows])
    for index, (settings, seed, position) in enumerate(
        zip(*(values.tolist() for values in per_row), strict=True)
    ):
        if settings[0] > 0:
            noise = gumbel_noise(seed, position, logits.shape[1], logits.device)
            token_ids[index] = _draw(logits[index], noise, *settings)
    progress.last_token_ids[rows] = token_ids
    return token_ids


def gumbel_noise(seed: int, position: int, size: int, device: torch.device) -> Tensor:
    low, high = torch.tensor([seed], device=device).view(torch.int32)
    first_key = _scramble(low + _scramble(high + position))
    second_key = _scramble(high ^ first_key)
    token_ids = torch.arange(size, dtype=torch.int32, device=device)
    bits = _scramble(_scramble(token_ids ^ first_key) + second_key)
    uniform = (_shift_right(bits, 9) + 0.5) * 2**-23
    return uniform.log_().neg_().log_().neg_()


def _draw(
    logits: Tensor, noise: Tensor, temperature: float, min_p: float, top_k: float, top_p: float
) -> Tensor:
    scaled = (logits - logits.max()) / temperature
    floor = math.log(min_p) if min_p else -math.inf
    if top_k:
        floor = max(floor, scaled.topk(int(top_k), sorted=False).values.min().item())
    scaled.masked_fill_(scaled < floor, -math.inf)
    scores = scaled + noise
    winner = scores.argmax()
    if top_p < 1:
        # A winner outside the nucleus rules out itself and all that are less likely.
        weights = scaled.exp()
        nucleus = top_p * weights.sum()
        while (likelier := scaled > scaled[winner]).any() and weights @ likelier.float() >= nucleus:
            winner = scores.where(likelier, -math.inf).argmax()
    return winner


def _scramble(bits: Tensor) -> Tensor:
    for multiplier in MULTIPLIERS:
        bits = (bits ^ _shift_right(bits, 15)) * multiplier
    return bits ^ _shift_right(bits, 15)


def _shift_right(bits: Tensor, count: int) -> Tensor:
    """As if the int32 were unsigned."""
    return (bits >> count) & ((1 << 32 - count) - 1)
