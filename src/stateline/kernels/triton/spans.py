"""Reads `Step.spans` and `Step.scan_chunk_indices` inside a kernel, and locates a step's spans."""

import triton
import triton.language as tl
from triton.language import constexpr, tensor

from stateline.kernels.step import SPAN_OFFSET, Progress, Step, WindowSlots
from stateline.kernels.triton.common import FOLD, SCAN_BLOCK, find_tile

SPAN_FIELDS = constexpr(len(SPAN_OFFSET))
ROW = constexpr(SPAN_OFFSET.row)
FIRST_TOKEN = constexpr(SPAN_OFFSET.first_token)
SIZE = constexpr(SPAN_OFFSET.size)
FIRST_CHUNK = constexpr(SPAN_OFFSET.first_scan_chunk)
SETTLED = constexpr(SPAN_OFFSET.settled)
START = constexpr(SPAN_OFFSET.start)
FOLDED = constexpr(SPAN_OFFSET.folded)
FOLD_TO = constexpr(SPAN_OFFSET.fold_to)


@triton.jit
def load_span(spans: tensor, index: tensor) -> tuple[tensor, tensor, tensor, tensor]:
    """A span's row, first token, size and start. The first two are 64-bit, as they make offsets."""
    span = spans + index * SPAN_FIELDS
    row, first_token = tl.load(span + ROW).to(tl.int64), tl.load(span + FIRST_TOKEN).to(tl.int64)
    return row, first_token, tl.load(span + SIZE), tl.load(span + START)


@triton.jit
def load_folds(spans: tensor, index: tensor) -> tuple[tensor, tensor]:
    """The position of a span's stored state before this step, and after it."""
    span = spans + index * SPAN_FIELDS
    return tl.load(span + FOLDED), tl.load(span + FOLD_TO)


@triton.jit
def load_first_chunk(spans: tensor, index: tensor) -> tensor:
    return tl.load(spans + index * SPAN_FIELDS + FIRST_CHUNK).to(tl.int64)


@triton.jit
def load_chunk(scan_chunk_indices: tensor, index: tensor) -> tuple[tensor, tensor]:
    """A work item's span, and which of that span's chunks it is."""
    return tl.load(scan_chunk_indices + 2 * index), tl.load(scan_chunk_indices + 2 * index + 1)


def prepare_inputs(step: Step, progress: Progress) -> None:
    """The host can't do this: it schedules a step before it knows which drafts were accepted."""
    arena, layout, table = step.arena, step.arena.layout, step.arena.kv_table
    tiles = arena.folded
    folded = (tiles.slots, tiles.first_slot + progress.folded_tile) if tiles else (None, 0)
    step.window_slots = slots = WindowSlots.unfilled(step) if arena.windows else None
    _prepare_inputs[(step.spans.shape[0],)](
        step.spans, step.token_ids, step.positions, step.kv_slots, slots and slots.kept,
        progress.lengths, progress.last_token_ids, *folded,
        arena.state_table, table, table.shape[1],
        layout.state_pages, layout.page_bytes, layout.page_tokens,
        layout.window_pages, layout.window_page_tokens, step.kernels.batch_invariant, BLOCK=512,
    )  # fmt: skip


@triton.jit(do_not_specialize=["folded_slot", "table_width"])
def _prepare_inputs(
    spans: tensor, token_ids: tensor, positions: tensor, kv_slots: tensor, window_slots: tensor,
    lengths: tensor, last_token_ids: tensor, folded: tensor, folded_slot: tensor,
    state_table: tensor, kv_table: tensor, table_width: tensor,
    STATE_PAGES: constexpr, PAGE_BYTES: constexpr, PAGE_TOKENS: constexpr,
    WINDOW_PAGES: constexpr, WINDOW_PAGE_TOKENS: constexpr, BATCH_INVARIANT: constexpr,
    BLOCK: constexpr,
) -> None:  # fmt: skip
    span = spans + tl.program_id(0) * SPAN_FIELDS
    row = tl.load(span + ROW).to(tl.int64)
    first_token, size = tl.load(span + FIRST_TOKEN), tl.load(span + SIZE)
    if size == 0:
        return
    settled, start = tl.load(span + SETTLED), tl.load(lengths + row)
    was_folded = tl.zeros((), tl.int32)
    if folded is not None:
        folded = find_tile(folded, state_table + row * STATE_PAGES, folded_slot, 1, PAGE_BYTES)
        # Pages are never cleared, so this may be anything in a new state, and in the warm-up.
        was_folded = tl.minimum(tl.maximum(tl.load(folded), 0), start)
    unseen = tl.load(token_ids + first_token) < 0
    tl.debug_barrier()  # every warp reads before one writes

    INTERVAL: constexpr = SCAN_BLOCK if BATCH_INVARIANT else FOLD
    passed = tl.where(settled >= 0, (start + settled) // INTERVAL * INTERVAL, 0)
    # The default kernels fold a ring whole, so after accepted drafts they end past the multiple.
    target = passed if BATCH_INVARIANT else tl.maximum(passed, start)
    fold_to = tl.where(passed > was_folded, target, was_folded)
    tl.store(span + START, start)
    tl.store(span + FOLDED, was_folded)
    tl.store(span + FOLD_TO, fold_to)
    tl.store(lengths + row, start + size)
    if folded is not None:
        tl.store(folded, fold_to)
    tl.store(token_ids + first_token, tl.load(last_token_ids + row), unseen)

    for first in range(0, size, BLOCK):
        index = first + tl.arange(0, BLOCK)
        position, real = start + index, index < size
        tl.store(positions + first_token + index, position, real)
        if PAGE_TOKENS:
            page = tl.load(kv_table + row * table_width + position // PAGE_TOKENS, real)
            slot = page * PAGE_TOKENS + position % PAGE_TOKENS
            tl.store(kv_slots + first_token + index, slot, real)
        if window_slots is not None:
            survives = real & (index >= size - WINDOW_PAGES * WINDOW_PAGE_TOKENS)
            pages = state_table + row * STATE_PAGES + (STATE_PAGES - WINDOW_PAGES)
            page = tl.load(pages + position // WINDOW_PAGE_TOKENS % WINDOW_PAGES, survives)
            slot = page * WINDOW_PAGE_TOKENS + position % WINDOW_PAGE_TOKENS
            tl.store(window_slots + first_token + index, slot, survives)
