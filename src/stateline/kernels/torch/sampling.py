"""Sampling by the two races of `kernels/sampler_noise.py`."""

import math

import torch
from torch import Tensor
from torch.nn import functional as F

from stateline.kernels.interface.basic import SamplingRows
from stateline.kernels.sampler_noise import LANES, MULTIPLIERS, NO_TOKEN
from stateline.kernels.step import Progress


def log_softmax(logits: Tensor) -> Tensor:
    return logits.log_softmax(1)


def sample(logits: Tensor, rows: Tensor, sampling: SamplingRows, progress: Progress) -> Tensor:
    largest, likeliest = logits.max(dim=1)
    finite = largest < math.inf  # a NaN counts as the largest
    token_ids = likeliest.int()
    per_row = (sampling.settings[rows], sampling.seeds[rows], progress.lengths[rows], finite)
    for index, (settings, seed, position, is_finite) in enumerate(
        zip(*(values.tolist() for values in per_row), strict=True)
    ):
        if is_finite and settings[0] > 0:
            token_ids[index] = _draw(logits[index], seed, position, *settings)
    progress.last_token_ids[rows] = token_ids
    return token_ids.where(finite, NO_TOKEN)


def race(scores: Tensor, seed: int, position: int, attempt: int) -> int:
    """Draw from the softmax of `scores`."""
    low, high = torch.tensor([seed], device=scores.device).view(torch.int32)
    first_key = _scramble(low + _scramble(high + position))
    keys = _scramble(first_key + attempt), _scramble(high ^ first_key)

    size, lanes = len(scores), min(len(scores), LANES)
    by_lane = F.pad(scores, (0, -size % lanes), value=-math.inf).view(-1, lanes)
    token_ids = torch.arange(size, dtype=torch.int32, device=scores.device)
    lane = int((by_lane.logsumexp(0) + _gumbel_noise(token_ids[:lanes], keys)).argmax())
    members = token_ids[lane::LANES]
    return int(members[(scores[members] + _gumbel_noise(members + LANES, keys)).argmax()])


def _gumbel_noise(runners: Tensor, keys: tuple[Tensor, Tensor]) -> Tensor:
    bits = _scramble(_scramble(runners ^ keys[0]) + keys[1])
    uniform = (_shift_right(bits, 9) + 0.5) * 2**-23
    return uniform.log_().neg_().log_().neg_()


def _draw(
    logits: Tensor,
    seed: int,
    position: int,
    temperature: float,
    min_p: float,
    top_k: float,
    top_p: float,
) -> int:
    scaled = (logits - logits.max()) / temperature
    floor = math.log(min_p) if min_p else -math.inf
    if top_k:
        floor = max(floor, scaled.topk(int(top_k), sorted=False).values.min().item())
    scaled.masked_fill_(scaled < floor, -math.inf)
    attempt, winner = 0, race(scaled, seed, position, 0)
    if top_p < 1:
        # A winner outside the nucleus rules out itself and all that are less likely.
        weights = scaled.exp()
        nucleus = top_p * weights.sum()
        while (likelier := scaled > scaled[winner]).any() and weights @ likelier.float() >= nucleus:
            attempt += 1
            winner = race(scaled.where(likelier, -math.inf), seed, position, attempt)
    return winner


def _scramble(bits: Tensor) -> Tensor:
    for multiplier in MULTIPLIERS:
        bits = (bits ^ _shift_right(bits, 15)) * multiplier
    return bits ^ _shift_right(bits, 15)


def _shift_right(bits: Tensor, count: int) -> Tensor:
    """As if the int32 were unsigned."""
    return (bits >> count) & ((1 << 32 - count) - 1)
