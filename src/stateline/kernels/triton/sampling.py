"""Sampling in a few passes over a row, with no sort.

Each filter comes down to a floor under the logits. The tokens at or above it run the two races of
`kernels/sampler_noise.py`. A block is as wide as the lanes, so their sums stay in registers.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor
from triton.language import constexpr, tensor

from stateline.kernels.interface.basic import SamplingRows
from stateline.kernels.sampler_noise import LANES, MULTIPLIERS, NO_TOKEN
from stateline.kernels.step import Progress
from stateline.kernels.triton.common import ceil_div, power_of_two
from stateline.kernels.triton.pdl import issue_loads, let_next_start, wait_for_inputs, with_pdl

_FIRST_MULTIPLIER, _SECOND_MULTIPLIER = (constexpr(value) for value in MULTIPLIERS)
_LANES, _NO_TOKEN = constexpr(LANES), constexpr(NO_TOKEN)
_INF = constexpr(float("inf"))
_LOWEST = constexpr(-1e31)  # below every allowed logit, but finite, so an empty lane gives no NaN
_FEW_ROWS = 16
_LANES_TO_A_PROGRAM = 128


def sample(logits: Tensor, rows: Tensor, sampling: SamplingRows, progress: Progress) -> Tensor:
    count, vocab_size = logits.shape
    token_ids = logits.new_empty(count, dtype=torch.int32)
    block = min(power_of_two(vocab_size), LANES)
    sizes = vocab_size, block, power_of_two(ceil_div(vocab_size, block))
    leads = leaders = masses = None
    if count <= _FEW_ROWS and vocab_size > LANES:  # one SM is slow to read a whole row
        leads, leaders = logits.new_empty(count, LANES), token_ids.new_empty(count, LANES)
        masses = torch.empty_like(leads)
        _scan_lanes[(LANES // _LANES_TO_A_PROGRAM, count)](
            logits, rows, sampling.settings, leads, leaders, masses, vocab_size, block,
            _LANES_TO_A_PROGRAM, **with_pdl(),
        )  # fmt: skip
    _sample[(count,)](
        logits, leads, leaders, masses, rows, *sampling, progress.lengths, progress.last_token_ids,
        token_ids, *sizes, num_warps=max(block // 256, 1), **with_pdl(),
    )  # fmt: skip
    return token_ids


@triton.jit
def _scan_lanes(
    logits: tensor, rows: tensor, settings: tensor, leads: tensor, leaders: tensor, masses: tensor,
    V: constexpr, BLOCK: constexpr, OWN_LANES: constexpr,
) -> None:  # fmt: skip
    """Each lane's largest logit, the first token that has it, and its weight with no filter."""
    let_next_start()
    row, first_lane = tl.program_id(1), tl.program_id(0) * OWN_LANES
    wait_for_inputs()
    temperature = tl.load(settings + 4 * tl.load(rows + row))
    parts: tl.tuple = ()
    for first in tl.static_range(0, V, BLOCK):
        token = first + first_lane + tl.arange(0, OWN_LANES)
        parts += ((token, tl.load(logits + row * V + token, token < V, -_INF)),)
    issue_loads()

    best, where = tl.full((OWN_LANES,), -_INF, tl.float32), tl.zeros((OWN_LANES,), tl.int32)
    for index in tl.static_range(len(parts)):
        best, where = _keep_better(best, where, _nan_as_inf(parts[index][1]), parts[index][0])
    lane = row * BLOCK + first_lane + tl.arange(0, OWN_LANES)
    tl.store(leads + lane, best)
    tl.store(leaders + lane, where)
    if temperature > 0:
        tops, weights = tl.full((OWN_LANES,), _LOWEST, tl.float32), tl.zeros_like(best)
        for index in tl.static_range(len(parts)):
            tops, weights = _add_weights(tops, weights, _nan_as_inf(parts[index][1]), temperature)
        tl.store(masses + lane, weights)


@triton.jit
def _sample(
    logits: tensor, leads: tensor, leaders: tensor, masses: tensor, rows: tensor, settings: tensor,
    seeds: tensor, lengths: tensor, last_token_ids: tensor, token_ids: tensor,
    V: constexpr, BLOCK: constexpr, DEPTH: constexpr,
) -> None:  # fmt: skip
    wait_for_inputs()
    row = tl.load(rows + tl.program_id(0))
    logits += tl.program_id(0).to(tl.int64) * V
    temperature, min_p = tl.load(settings + 4 * row), tl.load(settings + 4 * row + 1)
    top_k, top_p = tl.load(settings + 4 * row + 2), tl.load(settings + 4 * row + 3)

    lane = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    floor, winner, top = -_INF, 0, 0.0
    if (temperature == 0) | (min_p > 0) | (top_k > 0):
        if leads is None:
            best, where = tl.full((BLOCK,), -_INF, tl.float32), tl.zeros((BLOCK,), tl.int32)
            for first in range(0, V, BLOCK):
                token, values = _load(logits, first, V, BLOCK)
                best, where = _keep_better(best, where, values, token)
        else:
            best, where = tl.load(leads + lane), tl.load(leaders + lane)
        top, winner = _winner(best, where)
        if min_p > 0:
            floor = top + temperature * tl.log(min_p)
        if (top_k > 0) & (temperature > 0) & (top < _INF):
            k = top_k.to(tl.int32)
            floor = tl.maximum(floor, _kth_largest(logits, k, top, _reach(best, k, top), V, BLOCK))

    if (temperature > 0) & (top < _INF):
        seed, position, attempt = tl.load(seeds + row), tl.load(lengths + row), 0
        keys = _noise_keys(seed, position, attempt)
        if masses is not None and floor == -_INF:
            lanes = tl.maximum(tl.load(leads + lane), _LOWEST), tl.load(masses + lane)
        else:
            lanes = _weigh_lanes(logits, floor, False, temperature, V, BLOCK)
        top, mass, winner = _draw(logits, lanes, floor, False, temperature, keys, V, BLOCK, DEPTH)
        # A winner outside the nucleus rules out itself and all that are less likely.
        undecided, beyond, level = (top_p < 1) & (top < _INF), (1 - top_p) * mass, -_INF
        while undecided:
            ruled_out, level = level, tl.load(logits + winner)
            tail = _tail_weight(logits, floor, level, top, temperature, beyond, V, 4 * BLOCK)
            # The level must rise, so that the loop ends whatever the logits are.
            undecided = (ruled_out < level) & (level < top) & (tail <= beyond)
            if undecided:
                attempt += 1
                keys = _noise_keys(seed, position, attempt)
                rest = _weigh_lanes(logits, level, True, temperature, V, BLOCK)
                winner = _draw(logits, rest, level, True, temperature, keys, V, BLOCK, DEPTH)[2]
    tl.store(token_ids + tl.program_id(0), tl.where(top < _INF, winner, _NO_TOKEN))
    tl.store(last_token_ids + row, winner)


@triton.jit
def _load(logits: tensor, first: tensor, V: constexpr, BLOCK: constexpr) -> tuple[tensor, tensor]:
    token = first + tl.arange(0, BLOCK)
    return token, _nan_as_inf(tl.load(logits + token, token < V, -_INF))


@triton.jit
def _nan_as_inf(values: tensor) -> tensor:
    """A NaN is read as infinity, so that a row's largest logit shows whether it has either."""
    return tl.where(values < _INF, values, _INF)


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
def _weigh_lanes(
    logits: tensor, floor: tensor, STRICT: constexpr, temperature: tensor,
    V: constexpr, BLOCK: constexpr,
) -> tuple[tensor, tensor]:  # fmt: skip
    """Of each lane's tokens above `floor`: the largest logit, and the weight relative to it."""
    tops, masses = tl.full((BLOCK,), _LOWEST, tl.float32), tl.zeros((BLOCK,), tl.float32)
    for first in tl.range(0, V, BLOCK, num_stages=3):
        values = _above(_load(logits, first, V, BLOCK)[1], floor, STRICT)
        tops, masses = _add_weights(tops, masses, values, temperature)
    return tops, masses


@triton.jit
def _add_weights(
    tops: tensor, masses: tensor, values: tensor, temperature: tensor
) -> tuple[tensor, tensor]:
    """Add a token to each lane. The fma is explicit, so that both kernels give the same bits."""
    ratio = _weight(tl.minimum(values, tops), tl.maximum(values, tops), temperature)
    masses = tl.where(values > tops, tl.fma(masses, ratio, 1.0), masses + ratio)
    return tl.maximum(values, tops), masses


@triton.jit
def _draw(
    logits: tensor, weighed: tl.tuple, floor: tensor, STRICT: constexpr, temperature: tensor,
    keys: tl.tuple, V: constexpr, BLOCK: constexpr, DEPTH: constexpr,
) -> tuple[tensor, tensor, tensor]:  # fmt: skip
    """Of the tokens above `floor`: the largest logit, the weight relative to it, and the winner."""
    tops, masses = weighed
    largest, lanes = tl.max(tops), tl.arange(0, BLOCK)
    masses *= _weight(tops, largest, temperature)

    members = _race(masses, lanes, lanes, keys) + tl.arange(0, DEPTH) * BLOCK
    values = _above(tl.load(logits + members, members < V, -_INF), floor, STRICT)
    winner = _race(_weight(values, largest, temperature), members, members + _LANES, keys)
    return largest, tl.sum(masses), winner


@triton.jit
def _above(values: tensor, floor: tensor, STRICT: constexpr) -> tensor:
    return tl.where(values > floor if STRICT else values >= floor, values, -_INF)


@triton.jit
def _race(weights: tensor, names: tensor, runners: tensor, keys: tl.tuple) -> tensor:
    """The winner's name. A score is the exponential of Gumbel-max's, which saves a logarithm."""
    scores = weights / _exponential_noise(runners, keys)
    return _winner(*_keep_better(tl.zeros_like(scores), tl.zeros_like(names), scores, names))[1]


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
def _reach(tops: tensor, k: tensor, largest: tensor) -> tensor:
    """A guess at how far below `largest` the k-th logit is: as far as the k-th lane's top."""
    reach, stride = tl.full((), 64.0, tl.float32), tl.full((), 32.0, tl.float32)
    for _ in range(20):
        if tl.sum((tops >= largest - (reach - stride)).to(tl.int32)) >= k:
            reach -= stride
        stride /= 2
    return reach


@triton.jit
def _kth_largest(
    logits: tensor, k: tensor, largest: tensor, reach: tensor, V: constexpr, BLOCK: constexpr
) -> tensor:
    """Bisects between `low` and `high`, which jump to logits that exist, so the end is exact.
    `reach` is how far down to look while there is no lower bound."""
    low, high = tl.full((), -_INF, tl.float32), largest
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
def _noise_keys(seed: tensor, position: tensor, attempt: tensor) -> tuple[tensor, tensor]:
    low, high = seed.to(tl.uint32), (seed >> 32).to(tl.uint32)
    first_key = _scramble(low + _scramble(high + position.to(tl.uint32)))
    return _scramble(first_key + attempt), _scramble(high ^ first_key)


@triton.jit
def _exponential_noise(runners: tensor, keys: tl.tuple) -> tensor:
    bits = _scramble(_scramble(runners.to(tl.uint32) ^ keys[0]) + keys[1])
    return -tl.log(((bits >> 9).to(tl.float32) + 0.5) * 2**-23)


@triton.jit
def _scramble(bits: tensor) -> tensor:
    bits = (bits ^ (bits >> 15)) * _FIRST_MULTIPLIER
    bits = (bits ^ (bits >> 15)) * _SECOND_MULTIPLIER
    return bits ^ (bits >> 15)
