"""Works out a step's positions, KV slots and folds from each row's progress.

The host can't: it schedules a step before it knows how many of the last one's drafts were accepted.
"""

import triton
import triton.language as tl
from triton.language import constexpr, tensor

from stateline.kernels.step import Progress, Step
from stateline.kernels.triton.common import FOLD, find_tile
from stateline.kernels.triton.spans import (
    FIRST_TOKEN,
    FOLD_TO,
    FOLDED,
    ROW,
    SETTLED,
    SIZE,
    SPAN_FIELDS,
    START,
)


def locate(step: Step, progress: Progress) -> None:
    arena, layout, table = step.arena, step.arena.layout, step.arena.kv_table
    tiles = arena.folded
    folded = (tiles.slots, tiles.first_slot + progress.folded_tile) if tiles else (None, 0)
    _locate[(step.spans.shape[0],)](
        step.spans, step.token_ids, step.positions, step.kv_slots,
        progress.lengths, progress.last_token_ids, *folded,
        arena.state_table, table, table.shape[1],
        layout.state_pages, layout.page_bytes, layout.page_tokens, BLOCK=512,
    )  # fmt: skip


@triton.jit(do_not_specialize=["folded_slot", "table_width"])
def _locate(
    spans: tensor, token_ids: tensor, positions: tensor, kv_slots: tensor,
    lengths: tensor, last_token_ids: tensor, folded: tensor, folded_slot: tensor,
    state_table: tensor, kv_table: tensor, table_width: tensor,
    STATE_PAGES: constexpr, PAGE_BYTES: constexpr, PAGE_TOKENS: constexpr, BLOCK: constexpr,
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

    # Kernels fold a ring whole, so after accepted drafts a fold may end past the multiple.
    passed = tl.where(settled >= 0, (start + settled) // FOLD * FOLD, 0)
    fold_to = tl.where(passed > was_folded, tl.maximum(passed, start), was_folded)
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
