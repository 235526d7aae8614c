"""Locates a step's spans, and sorts them into groups that each run as one batch."""

import math
from collections import defaultdict
from itertools import pairwise
from typing import NamedTuple

import torch
from torch import Tensor

from stateline.kernels.arena import Tiles
from stateline.kernels.step import (
    FOLD,
    SCAN_BLOCK,
    SCAN_CHUNK,
    SPAN_OFFSET,
    Progress,
    Span,
    Step,
    WindowSlots,
)

_MAX_GROUP = 8  # few enough that the group's states stay in the processor's cache
_SHORT = 32  # keys; below this, padding costs less than another call


class SpanGroup(NamedTuple):
    """Spans of one size, which go through a kernel as one batch."""

    spans: list[Span]
    tokens: Tensor  # [span, token]: indices into the step's activations
    positions: Tensor  # [span, token]
    folded: Tensor  # [span, 1]
    state_pages: Tensor  # [span, page]
    ring: int  # the entries in a ring

    def ring_index(self, tiles: Tiles, entries: Tensor) -> tuple[Tensor, ...]:
        """`tiles.slots[index]` is [span, entry, tile, channel], for `entries` of [span, entry]."""
        page, slot = tiles.index(self.state_pages)
        return page[:, None], slot, entries[..., None]


def prepare_inputs(step: Step, progress: Progress) -> None:
    spans, arena = step.spans, step.arena
    fields = spans.long().unbind(1)
    row, first_token = fields[SPAN_OFFSET.row], fields[SPAN_OFFSET.first_token]
    size, settled = fields[SPAN_OFFSET.size], fields[SPAN_OFFSET.settled]
    start = progress.lengths[row].long()
    progress.lengths[row] = (start + size).int()
    folded = fold_to = torch.zeros_like(start)
    if tiles := arena.folded:
        page, slot = divmod(tiles.first_slot + progress.folded_tile, tiles.slots.shape[1])
        at = arena.state_table[row, page], slot, 0
        folded = tiles.slots[at].clamp_(min=0).minimum(start)  # a new state's pages hold anything
        if step.kernels.batch_invariant:
            passed = target = (start + settled) // SCAN_BLOCK * SCAN_BLOCK
        else:
            passed = (start + settled) // FOLD * FOLD
            target = passed.maximum(start)
        fold_to = target.where((passed > folded) & (settled >= 0), folded)
        tiles.slots[at] = fold_to.int()
    spans[:, SPAN_OFFSET.start :] = torch.stack((start, folded, fold_to), 1)

    span = torch.repeat_interleave(size)
    offsets = torch.arange(len(span), device=row.device) - (size.cumsum(0) - size)[span]
    tokens, positions, token_rows = first_token[span] + offsets, start[span] + offsets, row[span]
    step.positions[tokens] = positions.int()
    token_ids = step.token_ids[tokens]
    step.token_ids[tokens] = token_ids.where(token_ids >= 0, progress.last_token_ids[token_rows])
    if page_tokens := arena.layout.page_tokens:
        pages = arena.kv_table[token_rows, positions // page_tokens]
        step.kv_slots[tokens] = (pages * page_tokens + positions % page_tokens).int()
    if arena.windows:
        page_tokens, count = arena.layout.window_page_tokens, arena.layout.window_pages
        pages = arena.window_table[token_rows, positions // page_tokens % count]
        slots = pages * page_tokens + positions % page_tokens
        survives = size[span] - offsets <= count * page_tokens
        step.window_slots = WindowSlots.unfilled(step)
        step.window_slots.kept[tokens] = slots.where(survives, -1).int()


def recurrent_groups(step: Step) -> list[SpanGroup]:
    """Batch the single-token spans. A multi-token span has work enough to go alone."""
    singles = [span for span in step.host_spans if span.size == 1]
    groups = [singles[first : first + _MAX_GROUP] for first in range(0, len(singles), _MAX_GROUP)]
    return [_group(step, group) for group in groups + _multi_token(step)]


def lone_spans(step: Step) -> list[SpanGroup]:
    """Each span in a group of its own."""
    return [_group(step, [span]) for span in step.host_spans if span.size]


def attention_groups(step: Step) -> list[SpanGroup]:
    """Batch single-token spans whose lengths are within 1.4 times, which bounds the padding."""
    by_length = defaultdict(list)
    for span in step.host_spans:
        if span.size == 1:
            by_length[int(2 * math.log2(max(span.start, _SHORT)))].append(span)
    return [_group(step, group) for group in [*by_length.values(), *_multi_token(step)]]


def scan_chunks(span: Span) -> list[tuple[int, int]]:
    """Cut a span into chunks. Each starts from a folded state, so drafts stay in one chunk."""
    cuts = range(SCAN_CHUNK - span.start % SCAN_CHUNK, span.fold_to - span.start + 1, SCAN_CHUNK)
    return list(pairwise([0, *cuts, span.size]))


def _multi_token(step: Step) -> list[list[Span]]:
    return [[span] for span in step.host_spans if span.size > 1]


def _group(step: Step, spans: list[Span]) -> SpanGroup:
    device = step.spans.device
    fields = [(span.row, span.first_token, span.start, span.folded) for span in spans]
    row, first_token, start, folded = torch.tensor(fields, device=device).split(1, dim=1)
    offsets = torch.arange(spans[0].size, device=device)
    state_pages = step.arena.state_table[row[:, 0]].long()
    return SpanGroup(
        spans, first_token + offsets, start + offsets, folded, state_pages, step.ring_entries
    )
