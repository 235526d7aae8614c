"""Gumbel-max sampling in a few passes over a row, with no sort.

Each filter comes down to a floor under the logits. The winner is the token at or above the floor
with the largest logit plus noise.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor
from triton.language import constexpr, tensor

from stateline.kernels.interface.core import SamplingRows
from stateline.kernels.noise import MULTIPLIERS
from stateline.kernels.step import Progress
from stateline.kernels.triton.common import power_of_two

_FIRST_MULTIPLIER, _SECOND_MULTIPLIER = (constexpr(value) for value in MULTIPLIERS)
_INF = constexpr(float("inf"))
_LOWEST = constexpr(-3e38)  # finite, so that a block with no allowed token gives no NaN


def sample(logits: Tensor, rows: Tensor, sampling: SamplingRows, progress: Progress) -> Tensor:
    count, vocab_size = logits.shape
    token_ids = logits.new_empty(count, dtype=torch.int32)
    block = min(power_of_two(vocab_size), 8192)
    _sample[(count,)](
        logits, rows, *sampling, progress.lengths, progress.last_token_ids, token_ids,
        vocab_size, block, num_warps=max(block // 512, 1),
    )  # fmt: skip
    return token_ids


@triton.jit
def _sample(
    logits: tensor, rows: tensor, settings: tensor, seeds: tensor, lengths: tensor,
    last_token_ids: tensor, token_ids: tensor, V: constexpr, BLOCK: constexpr,
) -> None:  # fmt: skip
    row = tl.load(rows + tl.program_id(0))
    logits += tl.program_id(0).to(tl.int64) * V
    temperature, min_p = tl.load(settings + 4 * row), tl.load(settings + 4 * row + 1)
    top_k, top_p = tl.load(settings + 4 * row + 2), tl.load(settings + 4 * row + 3)

    floor, winner = -_INF, 0
    if (temperature == 0) | (min_p > 0) | (top_k > 0):
        best, where = tl.full((BLOCK,), -_INF, tl.float32), tl.zeros((BLOCK,), tl.int32)
        for first in range(0, V, BLOCK):
            token, values = _load(logits, first, V, BLOCK)
            best, where = _keep_better(best, where, values, token)
        top, winner = _winner(best, where)
        if min_p > 0:
            floor = top + temperature * tl.log(min_p)
        if (top_k > 0) & (temperature > 0):
            floor = tl.maximum(floor, _kth_largest(logits, top_k.to(tl.int32), top, V, BLOCK))

    if temperature > 0:
        keys = _noise_keys(tl.load(seeds + row), tl.load(lengths + row))
        largest, mass, winner = _draw(logits, floor, False, temperature, keys, V, BLOCK)
        # A winner outside the nucleus rules out itself and all that are less likely.
        undecided, beyond, level = top_p < 1, (1 - top_p) * mass, -_INF
        while undecided:
            ruled_out, level = level, tl.load(logits + winner)
            tail = _tail_weight(logits, floor, level, largest, temperature, beyond, V, BLOCK)
            # The level must rise, so that the loop ends whatever the logits are.
            undecided = (ruled_out < level) & (level < largest) & (tail <= beyond)
            if undecided:
                winner = _draw(logits, level, True, temperature, keys, V, BLOCK)[2]
    tl.store(token_ids + tl.program_id(0), winner)
    tl.store(last_token_ids + row, winner)


@triton.jit
def _load(logits: tensor, first: tensor, V: constexpr, BLOCK: constexpr) -> tuple[tensor, tensor]:
    token = first + tl.arange(0, BLOCK)
    return token, tl.load(logits + token, token < V, -_INF)


@triton.jit
def _keep_better(
    best: tensor, where: tensor, scores: tensor, token: tensor
) -> tuple[tensor, tensor]:
    better = scores > best  # never for a NaN, so the winner is always a real token
    return tl.where(better, scores, best), tl.where(better, token, where)


@triton.jit
def _winner(best: tensor, where: tensor) -> tuple[tensor, tensor]:
    largest = tl.max(best)
    return largest, tl.min(tl.where(best == largest, where, 2**31 - 1))


@triton.jit
def _draw(
    logits: tensor, floor: tensor, STRICT: constexpr, temperature: tensor, keys: tl.tuple,
    V: constexpr, BLOCK: constexpr,
) -> tuple[tensor, tensor, tensor]:  # fmt: skip
    """Of the tokens above `floor`: the largest logit, the weight relative to it, and the winner."""
    best, where = tl.zeros((BLOCK,), tl.float32), tl.zeros((BLOCK,), tl.int32)
    largest, mass = tl.full((), _LOWEST, tl.float32), tl.zeros((BLOCK,), tl.float32)
    for first in tl.range(0, V, BLOCK, num_stages=3):
        token, values = _load(logits, first, V, BLOCK)
        values = tl.where(values > floor if STRICT else values >= floor, values, -_INF)
        before, largest = largest, tl.maximum(largest, tl.max(values))
        kept, weight = _weight(before, largest, temperature), _weight(values, largest, temperature)
        mass = mass * kept + weight
        # This is the exponential of logit plus Gumbel noise, which saves a logarithm.
        scores = weight / _exponential_noise(token, keys)
        best, where = _keep_better(best * kept, where, scores, token)
    return largest, tl.sum(mass), _winner(best, where)[1]


@triton.jit
def _tail_weight(
    logits: tensor, floor: tensor, level: tensor, largest: tensor, temperature: tensor,
    enough: tensor, V: constexpr, BLOCK: constexpr,
) -> tensor:  # fmt: skip
    """Of the tokens from `floor` up to one at `level`, counted only until it is over `enough`."""
    own, first = _weight(level, largest, temperature), tl.zeros((), tl.int32)
    total = tl.where(own > enough, own, 0.0)  # for a trained model, this usually settles it
    while (total <= enough) & (first < V):
        _, values = _load(logits, first, V, BLOCK)
        counted = (values >= floor) & (values <= level)
        total += tl.sum(tl.where(counted, _weight(values, largest, temperature), 0.0))
        first += BLOCK
    return total


@triton.jit
def _weight(logit: tensor, largest: tensor, temperature: tensor) -> tensor:
    return tl.exp((logit - largest) * (1 / temperature))


@triton.jit
def _kth_largest(
    logits: tensor, k: tensor, largest: tensor, V: constexpr, BLOCK: constexpr
) -> tensor:
    """Bisects between `low` and `high`, which jump to logits that exist, so the end is exact."""
    low, high = tl.full((), -_INF, tl.float32), largest
    reach = tl.full((), 4.0, tl.float32)  # how far down to look while there is no lower bound
    while low < high:
        middle = tl.where(low > -_INF, 0.5 * low + 0.5 * high, high - reach)
        pivot = tl.where(middle > low, middle, high)
        count = tl.zeros((BLOCK,), tl.int32)
        above, below = tl.full((BLOCK,), _INF, tl.float32), tl.full((BLOCK,), -_INF, tl.float32)
        for first in range(0, V, BLOCK):
            _, values = _load(logits, first, V, BLOCK)
            count += values >= pivot
            above = tl.minimum(above, tl.where(values >= pivot, values, _INF))
            below = tl.maximum(below, tl.where(values < pivot, values, -_INF))
        found = tl.sum(count)
        low = tl.where(found >= k, tl.min(above), low)
        high = tl.where(found < k, tl.max(below), tl.where(found == k, low, high))
        reach *= 2
    return low


@triton.jit
def _noise_keys(seed: tensor, position: tensor) -> tuple[tensor, tensor]:
    low, high = seed.to(tl.uint32), (seed >> 32).to(tl.uint32)
    first_key = _scramble(low + _scramble(high + position.to(tl.uint32)))
    return first_key, _scramble(high ^ first_key)


@triton.jit
def _exponential_noise(token: tensor, keys: tl.tuple) -> tensor:
    bits = _scramble(_scramble(token.to(tl.uint32) ^ keys[0]) + keys[1])
    return -tl.log(((bits >> 9).to(tl.float32) + 0.5) * 2**-23)


@triton.jit
def _scramble(bits: tensor) -> tensor:
    bits = (bits ^ (bits >> 15)) * _FIRST_MULTIPLIER
    bits = (bits ^ (bits >> 15)) * _SECOND_MULTIPLIER
    return bits ^ (bits >> 15)
