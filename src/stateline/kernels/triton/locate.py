import triton
import triton.language as tl
from triton.language import constexpr, tensor

from stateline.kernels.step import Progress, Step
from stateline.kernels.triton.common import FOLD, SPAN_FIELDS


def locate(step: Step, progress: Progress) -> None:
    table = step.arena.kv_table
    _locate[(step.spans.shape[0],)](
        step.spans, step.token_ids, step.positions, step.kv_slots, *progress,
        table, table.shape[1], step.arena.layout.page_tokens, BLOCK=512,
    )  # fmt: skip


@triton.jit(do_not_specialize=["table_width"])
def _locate(
    spans: tensor, token_ids: tensor, positions: tensor, kv_slots: tensor,
    lengths: tensor, folded: tensor, last_token_ids: tensor,
    kv_table: tensor, table_width: tensor, PAGE_TOKENS: constexpr, BLOCK: constexpr,
) -> None:  # fmt: skip
    span = spans + tl.program_id(0) * SPAN_FIELDS
    row, first_token, size = tl.load(span).to(tl.int64), tl.load(span + 1), tl.load(span + 2)
    if size == 0:
        return
    start, was_folded = tl.load(lengths + row), tl.load(folded + row)
    unseen = tl.load(token_ids + first_token) < 0
    tl.debug_barrier()  # every warp reads before one writes

    fold_to = tl.where(size == 1, start, start + size) // FOLD * FOLD
    tl.store(span + 4, start)
    tl.store(span + 5, was_folded)
    tl.store(span + 6, fold_to)
    tl.store(lengths + row, start + size)
    tl.store(folded + row, fold_to)
    tl.store(token_ids + first_token, tl.load(last_token_ids + row), unseen)

    for first in range(0, size, BLOCK):
        index = first + tl.arange(0, BLOCK)
        position, real = start + index, index < size
        tl.store(positions + first_token + index, position, real)
        if PAGE_TOKENS:
            page = tl.load(kv_table + row * table_width + position // PAGE_TOKENS, real)
            slot = page * PAGE_TOKENS + position % PAGE_TOKENS
            tl.store(kv_slots + first_token + index, slot, real)
