import torch

from stateline.kernels.step import FOLD, Progress, Span, Step


def locate(step: Step, progress: Progress) -> None:
    spans = step.spans
    row, first_token, size = spans[:, :3].long().unbind(1)
    start = progress.lengths[row]
    end = start + size
    fold_to = torch.where(size == 1, start, end) // FOLD * FOLD
    spans[:, Span._fields.index("start") :] = torch.stack((start, progress.folded[row], fold_to), 1)
    progress.lengths[row] = end.int()
    progress.folded[row] = fold_to.int()

    token_rows = row.repeat_interleave(size)
    tokens = torch.arange(len(token_rows), device=row.device)
    positions = (start - first_token).repeat_interleave(size) + tokens
    step.positions.copy_(positions)
    unseen = step.token_ids < 0
    step.token_ids[unseen] = progress.last_token_ids[token_rows[unseen]]
    if page_tokens := step.arena.layout.page_tokens:
        pages = step.arena.kv_table[token_rows, positions // page_tokens]
        step.kv_slots.copy_(pages * page_tokens + positions % page_tokens)
