"""Walks a recurrence through blocks of SCAN_BLOCK positions, on the CPU.

A block is always computed whole and alone: its earlier tokens come from the ring, and its later
ones are zeros. So the same operations meet a token at the same place in tensors of the same shape,
whichever step computes it. Between blocks, the state is rounded as if it were stored.
"""

from collections.abc import Callable, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from stateline.kernels.arena import Tiles
from stateline.kernels.step import SCAN_BLOCK, Step
from stateline.kernels.torch.spans import SpanGroup, lone_spans
from stateline.kernels.torch.state import read_state, round_state, write_state


class ScanInput(NamedTuple):
    tokens: Tensor  # [token, tile, channel]
    ring: Tiles | None = None  # None if only the token's own output needs it


class BlockResult(NamedTuple):
    outputs: Tensor  # [tile, place, row]; only the new tokens' are used
    fold: Callable[[], Tensor]  # computes the state after the block, if that is full


# From the state [tile, row, column], the new tokens' places, and each input [tile, place, channel].
# All are float32. What it writes into an input goes into that input's ring.
ScanBlock = Callable[[Tensor, range, Sequence[Tensor]], BlockResult]


def scan_blocks(scan: ScanBlock, states: Tiles, inputs: Sequence[ScanInput], step: Step) -> Tensor:
    """Return the outputs of all spans, as [token, tile, row]."""
    like = inputs[0].tokens
    y = like.new_empty(len(like), len(states.page_index), states.slots.shape[2])
    for group in step.once(lone_spans):
        (span,), state = group.spans, read_state(states, group)[0]
        end = span.start + span.size
        for first in range(span.folded, end, SCAN_BLOCK):
            new = range(SCAN_BLOCK)[max(span.start - first, 0) : end - first]
            block = _SpanBlock(group, first, new)
            loaded = [block.load(each) for each in inputs]
            outputs, fold = scan(state, new, loaded)
            y[block.tokens] = outputs[:, new.start : new.stop].transpose(0, 1)
            if first >= span.fold_to:
                for values, (_, ring) in zip(loaded, inputs, strict=True):
                    block.keep(values, ring)
            if first + SCAN_BLOCK < end:
                state = fold()
                if first + SCAN_BLOCK == span.fold_to:
                    write_state(states, group.state_pages, state[None])
                state = round_state(states, state)
    return y


class _SpanBlock(NamedTuple):
    group: SpanGroup
    first: int  # its position
    new: range  # the places of this step's tokens; the ring holds those before

    @property
    def tokens(self) -> slice:
        (span,) = self.group.spans
        offset = span.first_token + self.first - span.start
        return slice(offset + self.new.start, offset + self.new.stop)

    def load(self, source: ScanInput) -> Tensor:
        (tokens, ring), new = source, self.new
        values = torch.zeros(tokens.shape[1], SCAN_BLOCK, tokens.shape[2], dtype=torch.float32)
        if ring and new.start:
            values[:, : new.start] = ring.slots[self._in_ring(ring, range(new.start))]
        values[:, new.start : new.stop] = tokens[self.tokens].transpose(0, 1)
        return values

    def keep(self, values: Tensor, ring: Tiles | None) -> None:
        if ring:
            newest = values[:, self.new.start : self.new.stop].to(ring.slots.dtype)
            ring.slots[self._in_ring(ring, self.new)] = newest

    def _in_ring(self, ring: Tiles, places: range) -> tuple[Tensor, ...]:
        """`ring.slots[index]` is [tile, place, channel]."""
        page, slot = ring.index(self.group.state_pages)
        entries = (self.first + torch.arange(places.start, places.stop)) % ring.slots.shape[2]
        return page.T, slot[:, None], entries
