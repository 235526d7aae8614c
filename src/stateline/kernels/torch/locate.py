"""Works out a step's positions, KV slots and folds from each row's progress."""

import torch

from stateline.kernels.step import FOLD, SPAN_OFFSET, Progress, Step


def locate(step: Step, progress: Progress) -> None:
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
        passed = (start + settled) // FOLD * FOLD
        fold_to = passed.maximum(start).where((passed > folded) & (settled >= 0), folded)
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
