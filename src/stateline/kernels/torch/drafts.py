"""Makes n-gram drafts, cuts drafts short, and accepts them."""

import torch
from torch import Tensor
from torch.nn import functional as F

from stateline.kernels.arena import Tiles
from stateline.kernels.interface.basic import SamplingRows
from stateline.kernels.interface.drafts import DraftLimits, DraftTokens, NgramTable
from stateline.kernels.step import Progress, Step
from stateline.kernels.torch.spans import recurrent_groups


def shift_tokens(x: Tensor | None, window: Tiles, step: Step) -> Tensor:
    entries, width = window.slots.shape[2:]
    out = window.slots.new_zeros(len(step.token_ids), width) if x is None else x.roll(1, 0)
    for group in step.once(recurrent_groups):
        page, slot = window.index(group.state_pages)
        before = group.positions[:, :1] - 1
        stored = window.slots[page, slot, before % entries]
        out[group.tokens[:, :1]] = stored.where(before[..., None] >= 0, 0)
        if x is not None:
            latest = group.positions[:, -entries:] % entries
            window.slots[page, slot, latest] = x[group.tokens[:, -entries:]]
    return out


def lookup_ngrams(
    table: NgramTable, rows: Tensor, progress: Progress, query_len: int
) -> DraftTokens:
    history, longest, entries = table.history, table.longest, table.history.shape[1]
    starts, last = progress.lengths[rows], progress.last_token_ids[rows]
    history[rows, starts % entries] = last
    reach = min(int(starts.max()) + 1, table.window)
    positions = starts[:, None] - torch.arange(reach, device=rows.device)
    by_age = history[rows[:, None], positions % entries].where(positions >= 0, -1)
    by_age = F.pad(by_age, (0, longest), value=-1)
    ending = by_age[:, :longest].clamp(min=0)

    matching = by_age[:, 1:reach] == ending[:, :1]
    matched = matching.to(torch.uint8)  # how many tokens, for each distance from 1 on
    for age in range(1, longest):
        matching &= by_age[:, age + 1 : age + reach] == ending[:, age : age + 1]
        matched += matching
    length, nearest = matched.max(1, keepdim=True)

    # What follows a near match runs into the drafts themselves, and so repeats.
    ahead = torch.arange(1, query_len, device=rows.device)
    drafts = by_age.gather(1, -ahead % (nearest + 1))
    history[rows[:, None], (starts[:, None] + ahead) % entries] = drafts
    counts = (length[:, 0] >= table.shortest).int() * (query_len - 1)
    return DraftTokens(torch.cat((last[:, None], drafts), 1), counts)


def trim_drafts(
    drafts: DraftTokens, rows: Tensor, limits: DraftLimits, progress: Progress
) -> Tensor:
    room = (limits.max_lengths[rows] - progress.lengths[rows] - 2).clamp_(min=0)
    stops = (drafts.token_ids[:, 1:, None] == limits.stop_token_ids[rows, None]).any(2)
    return drafts.counts.minimum(room).minimum(_count_before(stops))


def expand_rows(
    drafts: DraftTokens, rows: Tensor, sampling: SamplingRows, progress: Progress
) -> tuple[SamplingRows, Tensor, Tensor]:
    offsets = torch.arange(drafts.token_ids.shape[1], dtype=torch.int32, device=rows.device)
    lengths = (progress.lengths[rows] - drafts.counts)[:, None] + offsets
    owners, real = rows.repeat_interleave(len(offsets)), offsets <= drafts.counts[:, None]
    return SamplingRows(*(table[owners] for table in sampling)), lengths.flatten(), real.flatten()


def accept_drafts(drafts: DraftTokens, sampled: Tensor, rows: Tensor, progress: Progress) -> Tensor:
    accepted = _count_before(sampled[:, :-1] != drafts.token_ids[:, 1:]).minimum(drafts.counts)
    progress.lengths[rows] -= drafts.counts - accepted
    progress.last_token_ids[rows] = sampled.gather(1, accepted[:, None].long())[:, 0].clamp_(min=0)
    return accepted


def _count_before(marks: Tensor) -> Tensor:
    """How many of each row's entries come before its first mark."""
    return (marks.cumsum(1) == 0).sum(1, dtype=torch.int32)
