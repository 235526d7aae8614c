"""Sorts a step's spans into groups of one size, each of which is one set of batched operations."""

import math
from collections import defaultdict
from itertools import pairwise
from typing import NamedTuple

import torch
from torch import Tensor

from stateline.kernels.step import CHUNK, Span, Step

_MAX_GROUP = 8  # few enough that the group's states stay in the processor's cache
_SHORT = 32  # below this, padding costs less than another call


class SpanGroup(NamedTuple):
    spans: list[Span]
    tokens: Tensor  # [span, token]: indices into the step's activations
    positions: Tensor  # [span, token]
    folded: Tensor  # [span, 1]
    state_pages: Tensor  # [span, page]
    ring: int  # the entries in a ring


def recurrent_groups(step: Step) -> list[SpanGroup]:
    """Single tokens are batched. A longer span has work enough to go alone."""
    singles = [span for span in step.host_spans if span.size == 1]
    groups = [singles[first : first + _MAX_GROUP] for first in range(0, len(singles), _MAX_GROUP)]
    return [_group(step, group) for group in groups + _longer(step)]


def attention_groups(step: Step) -> list[SpanGroup]:
    """Single tokens are batched with those within 1.4 times their length, to bound the padding."""
    by_length = defaultdict(list)
    for span in step.host_spans:
        if span.size == 1:
            by_length[int(2 * math.log2(max(span.start, _SHORT)))].append(span)
    return [_group(step, group) for group in [*by_length.values(), *_longer(step)]]


def scan_chunks(span: Span) -> list[tuple[int, int]]:
    """Ranges of its tokens. A chunk starts from a folded state, so drafts stay in one chunk."""
    cuts = range(CHUNK - span.start % CHUNK, span.fold_to - span.start + 1, CHUNK)
    return list(pairwise([0, *cuts, span.size]))


def _longer(step: Step) -> list[list[Span]]:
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
