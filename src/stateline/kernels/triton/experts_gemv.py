"""A mixture of experts for one token: routing, and two GEMVs.

The first applies the activation, and the second sums the experts. Both may take the shared expert
too. They are chained by PDL, and hold their weights in registers while they wait.
"""

from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor
from triton.language import constexpr, tensor

from stateline.kernels.interface.basic import NormWeights
from stateline.kernels.interface.experts import ExpertsLayer, ExpertWeights, Routing, SharedExpert
from stateline.kernels.triton.common import activation_of, ceil_div, only_if, power_of_two
from stateline.kernels.triton.experts_routing import ELSEWHERE, rank_experts, route, score_to_share
from stateline.kernels.triton.pdl import (
    bytes_to_prefetch,
    issue_loads,
    let_next_start,
    prefetch_weights,
    wait_for_inputs,
    with_pdl,
)

_UP_WEIGHTS, _UP_COLUMNS = 4096, 512  # to a program, and to a tile of its rows
# With one row, a program would read as many inputs as weights, and take half as long again.
_DOWN_ROWS, _DOWN_COLUMNS = 2, 1024
_PREFETCHED_BYTES = 2**22  # while the token is routed; on an H100, 8 MiB are slower than none


def add_token_experts(residual: Tensor, norm: NormWeights, layer: ExpertsLayer) -> None:
    router, routing, weights, shared, upcoming = layer
    shared_up, shared_down, gate = shared or (None, None, None)
    count, width = router.shape
    x, logits = router.new_empty(1, width), router.new_empty(1, count, dtype=torch.float32)
    prefetched = bytes_to_prefetch(upcoming, _PREFETCHED_BYTES)
    _norm_and_score[(count,)](
        residual, norm.weight, norm.eps, router, x, logits, upcoming if prefetched else None,
        prefetched, norm.offset, width, power_of_two(width), **with_pdl(),
    )  # fmt: skip
    _multiply(residual, residual, x, logits, routing, weights, gate, shared_up, shared_down)


def run_as_gemvs(
    x: Tensor, logits: Tensor, routing: Routing, weights: ExpertWeights, shared: SharedExpert | None
) -> Tensor:
    out, (common, gate) = x.new_empty(x.shape), shared or (None, None)
    _multiply(out, common, x, logits, routing, weights, gate)
    return out


def _multiply(
    out: Tensor, addend: Tensor | None, x: Tensor, logits: Tensor,
    routing: Routing, weights: ExpertWeights, gate: Tensor | None,
    shared_up: Tensor | None = None, shared_down: Tensor | None = None,
) -> None:  # fmt: skip
    """`gate` scales the shared expert, which is the `addend` unless its matrices are given."""
    (_, width, inner), chosen = weights.down.shape, routing.chosen
    shared_inner = 0 if shared_down is None else shared_down.shape[1]
    sizes = chosen, width, inner, shared_inner
    if routing.chosen_groups >= routing.groups:
        experts, scores = rank_experts(logits, routing, weights.choice_bias, weights.held)
        sharing = float(routing.scale), routing.renormalise, routing.eps
    else:
        experts, scores, *_ = route(logits, routing, weights.choice_bias, False, weights.held)
        sharing = 1.0, False, 0.0  # `route` has done that
    hidden = x.new_empty(chosen * inner + shared_inner)
    opening = None if gate is None else logits.new_empty(1)
    rows = max(_UP_WEIGHTS // power_of_two(width * (1 + weights.gated)), 1)
    programs = (gate is not None) + ceil_div(shared_inner, rows) + chosen * ceil_div(inner, rows)
    _experts_up[(programs,)](
        x, experts, weights.up, shared_up, gate, hidden, opening, *sizes,
        weights.activation, weights.gated, rows, **_launch_options(width, _UP_COLUMNS),
    )  # fmt: skip
    _experts_down[(ceil_div(width, _DOWN_ROWS),)](
        hidden, experts, scores, weights.down, shared_down, opening, addend, out,
        *sizes, *sharing, _DOWN_ROWS, **_launch_options(inner, _DOWN_COLUMNS),
    )  # fmt: skip


def _launch_options(width: int, most_columns: int) -> dict[str, Any]:
    """Each thread has 8 columns of a tile. With fewer, inputs would pass through shared memory."""
    columns = min(power_of_two(width), most_columns)
    return {"COLUMNS": columns, "num_warps": max(columns // 256, 1), **with_pdl()}


@triton.jit(do_not_specialize=["prefetched"])
def _norm_and_score(
    residual: tensor, norm_weight: tensor, eps: tensor, router: tensor, x: tensor, logits: tensor,
    upcoming: tensor, prefetched: tensor, OFFSET: constexpr, WIDTH: constexpr, BLOCK: constexpr,
) -> None:  # fmt: skip
    """Each program normalises the token, and finds one expert's logit. The first keeps the norm."""
    let_next_start()
    expert, channel = tl.program_id(0), tl.arange(0, BLOCK)
    real = channel < WIDTH
    weights = tl.load(router + expert * WIDTH + channel, real, 0.0)
    scale = tl.load(norm_weight + channel, real, 0.0)
    wait_for_inputs()
    token = tl.load(residual + channel, real, 0.0).to(tl.float32)
    token *= tl.rsqrt(tl.sum(token * token) / WIDTH + eps)
    normed = (token * (scale.to(tl.float32) + OFFSET)).to(weights.dtype)
    tl.store(x + channel, normed, only_if(expert == 0, real))
    tl.store(logits + expert, tl.sum(normed.to(tl.float32) * weights))
    if upcoming is not None:
        prefetch_weights(upcoming, prefetched, expert, tl.num_programs(0))


@triton.jit
def _experts_up(
    x: tensor, experts: tensor, matrices: tensor, shared_up: tensor, gate: tensor,
    hidden: tensor, opening: tensor,
    CHOSEN: constexpr, WIDTH: constexpr, INNER: constexpr, SHARED_INNER: constexpr,
    ACTIVATION: constexpr, GATED: constexpr, ROWS: constexpr, COLUMNS: constexpr,
) -> None:  # fmt: skip
    """The programs of the shared expert and its gate come first, as they can load before routing.

    The next kernel may start only after the wait, so that it can read the routing at once.
    """
    BLOCKS: constexpr = (INNER + ROWS - 1) // ROWS
    SHARED_BLOCKS: constexpr = (SHARED_INNER + ROWS - 1) // ROWS
    block = tl.program_id(0) - (gate is not None)
    if block >= SHARED_BLOCKS:
        place = (block - SHARED_BLOCKS) // BLOCKS
        row = (block - SHARED_BLOCKS) % BLOCKS * ROWS + tl.arange(0, ROWS)
        wait_for_inputs()
        let_next_start()
        expert, real = tl.load(experts + place).to(tl.int64), row < INNER
        matrix, held = matrices + expert * ((1 + GATED) * INNER * WIDTH), expert != ELSEWHERE
        routed = _load_up(matrix, row, only_if(held, real), INNER, WIDTH, GATED, COLUMNS)
        tl.store(hidden + place * INNER + row, _activated(routed, x, WIDTH, ACTIVATION), real)
    elif block < 0:
        if gate is not None:
            only = tl.arange(0, 1)
            weights = _load_rows(gate + only, only == 0, WIDTH, COLUMNS)
            wait_for_inputs()
            let_next_start()
            logit = tl.sum(_products(weights, _load_inputs(x, WIDTH, COLUMNS)))
            tl.store(opening, tl.sigmoid(logit))
    elif shared_up is not None:
        row = block * ROWS + tl.arange(0, ROWS)
        real = row < SHARED_INNER
        shared = _load_up(shared_up, row, real, SHARED_INNER, WIDTH, GATED, COLUMNS)
        wait_for_inputs()
        let_next_start()
        tl.store(hidden + CHOSEN * INNER + row, _activated(shared, x, WIDTH, ACTIVATION), real)


@triton.jit
def _experts_down(
    hidden: tensor, experts: tensor, scores: tensor, matrices: tensor, shared_down: tensor,
    opening: tensor, addend: tensor, out: tensor,
    CHOSEN: constexpr, WIDTH: constexpr, INNER: constexpr, SHARED_INNER: constexpr,
    SCALE: constexpr, RENORMALISE: constexpr, EPS: constexpr, ROWS: constexpr, COLUMNS: constexpr,
) -> None:  # fmt: skip
    """A program takes the same rows of all the token's experts."""
    let_next_start()
    row = tl.program_id(0) * ROWS + tl.arange(0, ROWS)
    real = row < WIDTH
    # Volatile, since the L1 cache may hold an earlier layer's routing until the wait.
    chosen: tl.tuple = ()
    own_scores: tl.tuple = ()
    all_scores = 0.0
    for place in tl.static_range(CHOSEN):
        chosen += (tl.load(experts + place, volatile=True).to(tl.int64),)
        own_scores += (tl.load(scores + place, volatile=True),)
        all_scores += own_scores[place]
    if shared_down is not None:
        shared = _load_rows(shared_down + row * SHARED_INNER, real, SHARED_INNER, COLUMNS)
    routed: tl.tuple = ()
    for place in tl.static_range(CHOSEN):
        rows, held = matrices + (chosen[place] * WIDTH + row) * INNER, chosen[place] != ELSEWHERE
        routed += (_load_rows(rows, only_if(held, real), INNER, COLUMNS),)
    factor = score_to_share(all_scores, SCALE, RENORMALISE, EPS)

    wait_for_inputs()
    scale = 1.0 if opening is None else tl.load(opening)
    before = 0.0 if addend is None else tl.load(addend + row, real)
    issue_loads()
    inputs: tl.tuple = ()
    for place in tl.static_range(CHOSEN):
        inputs += (_load_inputs(hidden + place * INNER, INNER, COLUMNS),)
    if shared_down is not None:
        shared_inputs = _load_inputs(hidden + CHOSEN * INNER, SHARED_INNER, COLUMNS)
    total = tl.zeros((ROWS, COLUMNS), tl.float32)
    for place in tl.static_range(CHOSEN):
        total += _products(routed[place], inputs[place]) * (own_scores[place] * factor)
    if shared_down is None:
        before *= scale
    else:
        total += _products(shared, shared_inputs) * scale
    tl.store(out + row, tl.sum(total, 1) + before, real)


@triton.jit
def _load_up(
    matrix: tensor, row: tensor, real: tensor,
    INNER: constexpr, WIDTH: constexpr, GATED: constexpr, COLUMNS: constexpr,
) -> tl.tuple:  # fmt: skip
    """Load some rows, and then their partners if they are a gate's."""
    parts: tl.tuple = ()
    for part in tl.static_range(1 + GATED):
        parts += (_load_rows(matrix + (part * INNER + row) * WIDTH, real, WIDTH, COLUMNS),)
    return parts


@triton.jit
def _activated(parts: tl.tuple, x: tensor, WIDTH: constexpr, ACTIVATION: constexpr) -> tensor:
    inputs = _load_inputs(x, WIDTH, parts[0][0].shape[1])
    if len(parts) == 2:
        both = tl.join(_products(parts[0], inputs), _products(parts[1], inputs))
        gate, up = tl.split(tl.sum(both, 1))
        y = activation_of(gate, ACTIVATION) * up
    else:
        y = activation_of(tl.sum(_products(parts[0], inputs), 1), ACTIVATION)
    return y


@triton.jit
def _load_rows(rows: tensor, real: tensor, WIDTH: constexpr, COLUMNS: constexpr) -> tl.tuple:
    """Load whole rows, given their addresses, as tiles of COLUMNS."""
    tiles: tl.tuple = ()
    for first in tl.static_range(0, WIDTH, COLUMNS):
        column = first + tl.arange(0, COLUMNS)[None, :]
        inside = real[:, None] & (column < WIDTH)
        tiles += (tl.load(rows[:, None] + column, inside, 0.0, eviction_policy="evict_first"),)
    return tiles


@triton.jit
def _load_inputs(x: tensor, WIDTH: constexpr, COLUMNS: constexpr) -> tl.tuple:
    parts: tl.tuple = ()
    for first in tl.static_range(0, WIDTH, COLUMNS):
        column = first + tl.arange(0, COLUMNS)[None, :]
        parts += (tl.load(x + column, column < WIDTH, 0.0),)
    return parts


@triton.jit
def _products(tiles: tl.tuple, inputs: tl.tuple) -> tensor:
    """Multiply each tile by its inputs, and add the tiles. The columns remain to be summed."""
    total = tl.zeros(tiles[0].shape, tl.float32)
    for index in tl.static_range(len(tiles)):
        total += tiles[index].to(tl.float32) * inputs[index]
    return total
