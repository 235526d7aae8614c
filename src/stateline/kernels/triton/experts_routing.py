"""Chooses each token's experts, and sorts the choices into tiles that share an expert.

A choice is numbered token * chosen + its place among the token's experts.
"""

from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor
from triton.language import constexpr, tensor

from stateline.kernels.interface.experts import Routing
from stateline.kernels.triton.common import ceil_div, only_if, power_of_two
from stateline.kernels.triton.pdl import let_next_start, wait_for_inputs, with_pdl

TILE_FIELDS = constexpr(3)  # the expert, the first of its members, and how many it has from there
ELSEWHERE = constexpr(-1)  # in place of an expert that another rank holds
TILE_GROUP = 8  # the number of tiles is a multiple of this
COUNT_STRIDE = 8  # atomic adds to one 32-byte sector take turns, so each count has its own
_WORST = constexpr(-1e30)  # below any score, and above the -inf of an expert that is ruled out
_MAGNITUDE = constexpr(2**31 - 1)  # a float's bits but the sign
_TINY = constexpr(torch.finfo(torch.float32).tiny)


class Choices(NamedTuple):
    experts: Tensor  # [token, chosen]: numbered from the rank's first, or ELSEWHERE
    shares: Tensor  # [token, chosen]
    # Unless they are sorted, each choice is a tile of its own.
    members: Tensor | None  # [expert, token]: each row starts with the expert's choices
    counts: Tensor | None  # [expert]: how many those are
    tiles: Tensor | None = None  # [tile, field]; those past the last have no members

    def tiled(self, tile_rows: int) -> "Choices":
        """List the tiles, for the kernels that don't cut their own."""
        if self.counts is None:
            return self
        return self._replace(tiles=list_tiles(self.counts, self.experts.numel(), tile_rows))


def route(
    logits: Tensor, routing: Routing, bias: Tensor | None, sorts: bool, held: range
) -> Choices:
    """Choose each token's experts. If it `sorts`, also list each `held` one's members."""
    tokens, count = logits.shape
    shares = logits.new_empty(tokens, routing.chosen)
    experts = torch.empty_like(shares, dtype=torch.int32)
    members = experts.new_empty(len(held), tokens) if sorts else None
    counts = experts.new_zeros(len(held), COUNT_STRIDE)[:, 0] if sorts else None
    groups = routing.groups if routing.chosen_groups < routing.groups else 1
    _route[(tokens,)](
        logits, bias, experts, shares, members, counts, float(routing.scale), routing.eps,
        routing.chosen, routing.renormalise, routing.score, groups, routing.chosen_groups,
        count // groups, power_of_two(groups), power_of_two(count // groups),
        held.start, len(held), COUNT_STRIDE, num_warps=1, **with_pdl(),
    )  # fmt: skip
    return Choices(experts, shares, members, counts)


def rank_experts(
    logits: Tensor, routing: Routing, bias: Tensor | None, held: range
) -> tuple[Tensor, Tensor]:
    """Choose one token's experts, if they are in no groups. Return them, and their scores.

    `route` finds them one after another, and here each expert's program finds its own place.
    """
    count, scores = logits.shape[1], logits.new_empty(routing.chosen)
    experts = torch.empty_like(scores, dtype=torch.int32)
    _rank_experts[(count,)](
        logits, bias, experts, scores, routing.chosen, routing.score, count, power_of_two(count),
        held.start, len(held), num_warps=1, **with_pdl(),
    )  # fmt: skip
    return experts, scores


def list_tiles(counts: Tensor, choices: int, tile_rows: int) -> Tensor:
    """Cut each expert's members into tiles, given their `counts`, of `choices` in all."""
    count = len(counts)
    tile_groups = ceil_div(min(choices, choices // tile_rows + count), TILE_GROUP)
    tiles = counts.new_empty(tile_groups * TILE_GROUP, TILE_FIELDS.value)
    _list_tiles[(tile_groups,)](
        counts, tiles, counts.stride(0), count, power_of_two(count), tile_rows, TILE_GROUP
    )
    return tiles


@triton.jit
def rows_of_tile(
    tile: tensor, experts: tensor, members: tensor, tiles: tensor, tokens: tensor, ROWS: constexpr
) -> tl.tuple:
    """Return a tile's expert, its choices, and which of those are real."""
    row = tl.arange(0, ROWS)
    if tiles is None:
        expert = tl.load(experts + tile).to(tl.int64)
        choice, live = tl.full((ROWS,), tile, tl.int32), only_if(expert != ELSEWHERE, row == 0)
    else:
        fields = tiles + tile * TILE_FIELDS
        expert, live = tl.load(fields).to(tl.int64), row < tl.load(fields + 2)
        choice = tl.load(members + expert * tokens + tl.load(fields + 1) + row, live, 0)
    return expert, choice, live


@triton.jit
def _route(
    logits: tensor, bias: tensor, experts: tensor, shares: tensor, members: tensor, counts: tensor,
    scale: tensor, EPS: constexpr, CHOSEN: constexpr, RENORMALISE: constexpr, SCORE: constexpr,
    GROUPS: constexpr, CHOSEN_GROUPS: constexpr, SIZE: constexpr,
    BLOCK_GROUPS: constexpr, BLOCK_SIZE: constexpr, FIRST_HELD: constexpr, HELD: constexpr,
    STRIDE: constexpr,
) -> None:  # fmt: skip
    """A warp takes a token, whose scores it holds as [group, expert in the group]."""
    let_next_start()
    token, COUNT = tl.program_id(0).to(tl.int64), GROUPS * SIZE
    group, within = tl.arange(0, BLOCK_GROUPS)[:, None], tl.arange(0, BLOCK_SIZE)[None, :]
    expert, real = group * SIZE + within, (group < GROUPS) & (within < SIZE)
    offset = 0.0 if bias is None else tl.load(bias + expert, real, 0.0)
    wait_for_inputs()
    score, merit = _score(logits + token * COUNT + expert, real, offset, SCORE)
    if GROUPS > 1:
        merit = tl.where(_rank_groups(merit, group, within) < CHOSEN_GROUPS, merit, -float("inf"))

    rank, place = _as_integers(merit), tl.full(merit.shape, -1, tl.int32)
    for index in tl.static_range(CHOSEN):
        best = real & (expert == tl.min(tl.where(rank == tl.max(rank), expert, COUNT)))
        place, rank = tl.where(best, index, place), tl.where(best, -_MAGNITUDE, rank)

    chosen, choice = place >= 0, token * CHOSEN + place
    if RENORMALISE:
        score /= tl.maximum(tl.sum(tl.where(chosen, score, 0.0)) + EPS, _TINY)
    own = expert - FIRST_HELD
    held = chosen & (own >= 0) & (own < HELD)
    tl.store(experts + choice, tl.where(held, own, ELSEWHERE), chosen)
    tl.store(shares + choice, score * scale, chosen)
    if members is not None:
        # The order of arrival varies, but a row's result is the same anywhere in a tile.
        arrival = tl.atomic_add(counts + own * STRIDE, 1, held, sem="relaxed")
        tl.store(members + own.to(tl.int64) * tl.num_programs(0) + arrival, choice, held)


@triton.jit
def _rank_experts(
    logits: tensor, bias: tensor, experts: tensor, scores: tensor,
    CHOSEN: constexpr, SCORE: constexpr, COUNT: constexpr, BLOCK: constexpr,
    FIRST_HELD: constexpr, HELD: constexpr,
) -> None:  # fmt: skip
    let_next_start()
    own, expert = tl.program_id(0), tl.arange(0, BLOCK)
    offset = 0.0 if bias is None else tl.load(bias + expert, expert < COUNT, 0.0)
    wait_for_inputs()
    score, merit = _score(logits + expert, expert < COUNT, offset, SCORE)
    rank = _as_integers(merit)
    own_rank = tl.max(tl.where(expert == own, rank, -_MAGNITUDE))
    own_score = tl.sum(tl.where(expert == own, score, 0.0))
    place = tl.sum((rank + (expert < own) > own_rank).to(tl.int32))  # a tie goes to the first
    held = (own >= FIRST_HELD) & (own < FIRST_HELD + HELD)
    tl.store(experts + place, tl.where(held, own - FIRST_HELD, ELSEWHERE), place < CHOSEN)
    tl.store(scores + place, own_score, place < CHOSEN)


@triton.jit
def score_to_share(
    chosen_scores: tensor, SCALE: constexpr, RENORMALISE: constexpr, EPS: constexpr
) -> tensor:
    """The factor from an expert's score to its share, given the sum of the chosen ones' scores."""
    least = _TINY * max(SCALE, 1.0)  # so that the factor is finite
    return 1 / tl.maximum(chosen_scores + EPS, least) * SCALE if RENORMALISE else SCALE


@triton.jit
def _score(logits: tensor, real: tensor, offset: tensor, SCORE: constexpr) -> tl.tuple:
    """Each expert's score, and the merit by which it is chosen."""
    logit = tl.load(logits, real, -float("inf"))
    if SCORE == "softmax":
        score = tl.exp(logit - tl.max(logit))
        score /= tl.sum(score)
    else:
        score = tl.sigmoid(logit)

    merit = score + offset
    # A padding token's NaN fails the comparison, so it too gets distinct experts that exist.
    merit = tl.where(real, tl.where(merit > _WORST, merit, _WORST), -float("inf"))
    return score, merit


@triton.jit
def _as_integers(merit: tensor) -> tensor:
    """Integers in the same order, since a warp finds their maximum in one instruction."""
    bits = merit.to(tl.int32, bitcast=True)
    return bits ^ (bits >> 31 & _MAGNITUDE)


@triton.jit
def _rank_groups(merit: tensor, group: tensor, within: tensor) -> tensor:
    """How many groups beat each one, by the sum of their two best experts."""
    best = tl.max(merit, 1, keep_dims=True)
    best_at = tl.min(tl.where(merit == best, within, merit.shape[1]), 1, keep_dims=True)
    own = best + tl.max(tl.where(within == best_at, -float("inf"), merit), 1, keep_dims=True)
    other = tl.trans(own)
    beaten = (other > own) | ((other == own) & (tl.trans(group) < group))
    return tl.sum(beaten.to(tl.int32), 1, keep_dims=True)


@triton.jit
def _list_tiles(
    counts: tensor, tiles: tensor, STRIDE: constexpr,
    COUNT: constexpr, BLOCK: constexpr, ROWS: constexpr, TILES: constexpr,
) -> None:  # fmt: skip
    """Tiles go in the order of their experts, so that neighbours find the weights in the cache."""
    tile, expert = tl.program_id(0) * TILES + tl.arange(0, TILES), tl.arange(0, BLOCK)
    count = tl.load(counts + expert * STRIDE, expert < COUNT, 0)
    needed = tl.cdiv(count, ROWS)
    first = (tile[:, None] - (tl.cumsum(needed, 0) - needed)[None, :]) * ROWS
    owns, fields = (first >= 0) & (first < count[None, :]), tiles + tile * TILE_FIELDS
    tl.store(fields, tl.sum(tl.where(owns, expert[None, :], 0), 1))
    tl.store(fields + 1, tl.sum(tl.where(owns, first, 0), 1))
    tl.store(fields + 2, tl.sum(tl.where(owns, count[None, :] - first, 0), 1))
