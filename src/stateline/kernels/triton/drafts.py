"""Makes n-gram drafts, cuts drafts short, and accepts them. A program takes one row."""

import torch
import triton
import triton.language as tl
from torch import Tensor
from triton.language import constexpr, tensor

from stateline.kernels.arena import Tiles
from stateline.kernels.interface.basic import SamplingRows
from stateline.kernels.interface.drafts import DraftLimits, DraftTokens, NgramTable
from stateline.kernels.step import Progress, Step
from stateline.kernels.triton.common import ceil_div, find_tile, only_if
from stateline.kernels.triton.spans import load_span

_PLACES = constexpr(16)  # no fewer than any query length
_CHANNELS = 512  # to a program
_DISTANCES = 2048  # that a program compares at once


def shift_tokens(x: Tensor | None, window: Tiles, step: Step) -> Tensor:
    (entries, width), layout = window.slots.shape[2:], step.arena.layout
    out = window.slots.new_empty(len(step.token_ids), width) if x is None else x.roll(1, 0)
    _exchange_with_window[(step.spans.shape[0], ceil_div(width, _CHANNELS))](
        x, out, step.spans, step.arena.state_table, window.slots, window.first_slot,
        layout.state_pages, layout.page_bytes, width, entries, _CHANNELS,
    )  # fmt: skip
    return out


def lookup_ngrams(
    table: NgramTable, rows: Tensor, progress: Progress, query_len: int
) -> DraftTokens:
    like = progress.lengths
    drafts = DraftTokens(like.new_empty(len(rows), query_len), like.new_empty(len(rows)))
    _lookup_ngrams[(len(rows),)](
        *drafts, rows, progress.lengths, progress.last_token_ids, *table, table.history.shape[1],
        query_len, _DISTANCES, num_warps=8,
    )  # fmt: skip
    return drafts


def trim_drafts(
    drafts: DraftTokens, rows: Tensor, limits: DraftLimits, progress: Progress
) -> Tensor:
    counts = torch.empty_like(drafts.counts)
    _trim_drafts[(len(rows),)](
        *drafts, rows, progress.lengths, *limits, counts,
        drafts.token_ids.shape[1], limits.stop_token_ids.shape[1], num_warps=1,
    )  # fmt: skip
    return counts


def expand_rows(
    drafts: DraftTokens, rows: Tensor, sampling: SamplingRows, progress: Progress
) -> tuple[SamplingRows, Tensor, Tensor]:
    places = drafts.token_ids.numel()
    expanded = SamplingRows(*(table.new_empty(places, *table.shape[1:]) for table in sampling))
    lengths, real = progress.lengths.new_empty(places), rows.new_empty(places, dtype=torch.bool)
    _expand_rows[(len(rows),)](
        drafts.counts, rows, progress.lengths, *sampling, *expanded, lengths, real,
        drafts.token_ids.shape[1], sampling.settings.shape[1], num_warps=1,
    )  # fmt: skip
    return expanded, lengths, real


def accept_drafts(drafts: DraftTokens, sampled: Tensor, rows: Tensor, progress: Progress) -> Tensor:
    accepted = torch.empty_like(drafts.counts)
    _accept_drafts[(len(rows),)](
        *drafts, rows, progress.lengths, progress.last_token_ids, sampled, accepted,
        sampled.shape[1], num_warps=1,
    )  # fmt: skip
    return accepted


@triton.jit(do_not_specialize=["slot"])
def _exchange_with_window(
    x: tensor, out: tensor, spans: tensor, table: tensor, arena: tensor, slot: tensor,
    STATE_PAGES: constexpr, PAGE_BYTES: constexpr, WIDTH: constexpr, ENTRIES: constexpr,
    BLOCK: constexpr,
) -> None:  # fmt: skip
    """Give a span's first token its predecessor from the window, and store the span's last ones."""
    row, first_token, size, start = load_span(spans, tl.program_id(0))
    if size == 0:
        return
    channel = tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    real = channel < WIDTH
    window = find_tile(arena, table + row * STATE_PAGES, slot, ENTRIES * WIDTH, PAGE_BYTES)
    at = window + (start + ENTRIES - 1) % ENTRIES * WIDTH + channel
    tl.store(out + first_token * WIDTH + channel, tl.load(at, only_if(start > 0, real), 0.0), real)
    if x is not None:
        tl.debug_barrier()  # every warp reads before one writes
        for age in tl.static_range(ENTRIES):
            last, kept = size - 1 - age, only_if(age < size, real)
            newest = tl.load(x + (first_token + last) * WIDTH + channel, kept)
            tl.store(window + (start + last) % ENTRIES * WIDTH + channel, newest, kept)


@triton.jit
def _lookup_ngrams(
    token_ids: tensor, counts: tensor, rows: tensor, lengths: tensor, last_token_ids: tensor,
    history: tensor, WINDOW: constexpr, SHORTEST: constexpr, LONGEST: constexpr,
    ENTRIES: constexpr, QUERY_LEN: constexpr, BLOCK: constexpr,
) -> None:  # fmt: skip
    index = tl.program_id(0)
    row = tl.load(rows + index)
    start, history = tl.load(lengths + row), history + row * ENTRIES
    tl.store(history + start % ENTRIES, tl.load(last_token_ids + row))
    tl.debug_barrier()

    # A match's rank is its length, and then its nearness. No match is as one at distance 1.
    reach, best = tl.minimum(start + 1, WINDOW), tl.full((BLOCK,), WINDOW - 1, tl.int32)
    for first in range(1, reach, BLOCK):
        distance = first + tl.arange(0, BLOCK)
        matching, matched = distance < reach, tl.zeros((BLOCK,), tl.int32)
        for age in tl.static_range(LONGEST):
            ending = tl.load(history + tl.maximum(start - age, 0) % ENTRIES)
            known = distance + age < reach
            earlier = tl.load(history + (start - age - distance) % ENTRIES, known, -1)
            matching &= known & (earlier == ending)
            matched += matching.to(tl.int32)
        best = tl.maximum(best, matched * WINDOW + (-distance + WINDOW))
    rank = tl.max(best)
    length, nearest = rank // WINDOW, -(rank % WINDOW) + WINDOW

    # What follows a near match runs into the drafts themselves, and so repeats.
    place = tl.arange(0, _PLACES)
    real, back = place < QUERY_LEN, (nearest - place % nearest) % nearest
    drafts = tl.load(history + (start - back) % ENTRIES, real, 0)
    tl.store(token_ids + index * QUERY_LEN + place, drafts, real)
    tl.store(history + (start + place) % ENTRIES, drafts, real & (place > 0))
    tl.store(counts + index, tl.where(length >= SHORTEST, QUERY_LEN - 1, 0))


@triton.jit
def _trim_drafts(
    token_ids: tensor, counts: tensor, rows: tensor, lengths: tensor, max_lengths: tensor,
    stop_token_ids: tensor, trimmed: tensor, QUERY_LEN: constexpr, STOPS: constexpr,
) -> None:  # fmt: skip
    index, draft = tl.program_id(0), tl.arange(0, _PLACES)[:, None]
    row, count = tl.load(rows + index), tl.load(counts + index)
    drafts = tl.load(token_ids + index * QUERY_LEN + 1 + draft, draft < count, 0)
    stops = tl.load(stop_token_ids + row * STOPS + tl.arange(0, STOPS))[None, :]
    before_stop = tl.min(tl.where((drafts == stops) & (draft < count), draft, count))
    room = tl.maximum(tl.load(max_lengths + row) - tl.load(lengths + row) - 2, 0)
    tl.store(trimmed + index, tl.minimum(before_stop, room))


@triton.jit
def _expand_rows(
    counts: tensor, rows: tensor, lengths: tensor, settings: tensor, seeds: tensor,
    own_settings: tensor, own_seeds: tensor, own_lengths: tensor, real: tensor,
    QUERY_LEN: constexpr, SETTINGS: constexpr,
) -> None:  # fmt: skip
    index, place, field = tl.program_id(0), tl.arange(0, _PLACES), tl.arange(0, SETTINGS)[None, :]
    row, count = tl.load(rows + index), tl.load(counts + index)
    at, inside = index * QUERY_LEN + place, place < QUERY_LEN
    values = tl.broadcast_to(tl.load(settings + row * SETTINGS + field), (_PLACES, SETTINGS))
    tl.store(own_settings + at[:, None] * SETTINGS + field, values, inside[:, None])
    tl.store(own_seeds + at, tl.load(seeds + row), inside)
    tl.store(own_lengths + at, tl.load(lengths + row) - count + place, inside)
    tl.store(real + at, place <= count, inside)


@triton.jit
def _accept_drafts(
    token_ids: tensor, counts: tensor, rows: tensor, lengths: tensor, last_token_ids: tensor,
    sampled: tensor, accepted: tensor, QUERY_LEN: constexpr,
) -> None:  # fmt: skip
    index, draft = tl.program_id(0), tl.arange(0, _PLACES)
    row, count = tl.load(rows + index), tl.load(counts + index)
    drafts = tl.load(token_ids + index * QUERY_LEN + 1 + draft, draft < count, 0)
    samples = tl.load(sampled + index * QUERY_LEN + draft, draft < count, 0)
    right = tl.min(tl.where(drafts != samples, draft, count))
    tl.store(accepted + index, right)
    tl.store(lengths + row, tl.load(lengths + row) - count + right)
    tl.store(last_token_ids + row, tl.maximum(tl.load(sampled + index * QUERY_LEN + right), 0))
