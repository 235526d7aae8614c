"""Keeps some matrices on the host, and fetches each block's just ahead of their use."""

from collections import Counter
from collections.abc import Sequence
from itertools import accumulate

import torch
from torch import Tensor, nn

from stateline.kernels import Step
from stateline.layers.block import BlockOutput, BlockWrapper, FusedForward
from stateline.layers.decoder import Decoder
from stateline.layers.encoder import CrossAttention
from stateline.layers.matrix import Matrix, matrices_of
from stateline.worker.offload.host_link import HostLink

_ALIGNMENT = 512  # bytes, as torch's allocator gives them
_LARGEST_DOUBLED = 2**30  # a second slot of more would cost more memory than its overlap is worth
_GOLDEN_RATIO = (5**0.5 - 1) / 2  # its multiples, less their whole parts, spread evenly


def choose_offloaded(decoder: Decoder, dtype: torch.dtype, wanted: int) -> None:
    """Mark at least `wanted` bytes as `on_host`, if there are so many.

    Every block gives a little, which keeps the slots small, and leaves work to hide each copy.
    """
    candidates = []
    for index, matrices in enumerate(_movable(decoder)):
        matrices.sort(key=lambda matrix: matrix.data_bytes(dtype))
        slot_sizes = accumulate(matrix.data_bytes(dtype) for matrix in matrices)
        spread = index * _GOLDEN_RATIO % 1
        candidates += [(size, spread, m) for size, m in zip(slot_sizes, matrices, strict=True)]
    chosen = []
    for *_, matrix in sorted(candidates, key=lambda candidate: candidate[:2]):
        if wanted > 0:
            chosen.append(matrix)
            wanted -= matrix.data_bytes(dtype)
    for matrix in reversed(chosen):  # the last one may have made smaller ones needless
        matrix.on_host = wanted + matrix.data_bytes(dtype) > 0
        wanted += 0 if matrix.on_host else matrix.data_bytes(dtype)


def offloaded_bytes(decoder: Decoder, dtype: torch.dtype) -> int:
    return sum(matrix.data_bytes(dtype) for matrix in _on_host(decoder))


def staging_shape(decoder: Decoder, dtype: torch.dtype) -> tuple[int, int]:
    """Return how many slots on the device blocks are fetched into, and the bytes of each."""
    sizes = [size for block in decoder.blocks if (size := _offsets(_on_host(block), dtype)[-1])]
    largest = max(sizes, default=0)
    return min(len(sizes), 1 if largest > _LARGEST_DOUBLED else 2), largest


def start_fetching(decoder: Decoder, dtype: torch.dtype, link: HostLink, slots: Tensor) -> None:
    """Move the loaded `on_host` matrices to pinned memory, and point their `data` into the slots.

    A block always has the same slot, so a CUDA graph can hold the copies and the kernels alike.
    """
    fetcher = _Fetcher(link, slots)
    for index, block in enumerate(decoder.blocks):
        turn = fetcher.add(matrices, dtype) if (matrices := _on_host(block)) else None
        if turn is not None or index == 0:
            decoder.blocks[index] = _FetchingBlock(block, fetcher, turn, starts=index == 0)


class _Fetcher:
    """Fetches offloaded blocks into the slots in turn. Each forward pass starts afresh."""

    def __init__(self, link: HostLink, slots: Tensor) -> None:
        self.link = link
        self.slots = slots
        self.copies: list[tuple[Tensor, Tensor]] = []  # for each turn: to where, and from where
        self.tickets: dict[int, torch.cuda.Event] = {}

    def add(self, matrices: Sequence[Matrix], dtype: torch.dtype) -> int:
        turn, offsets = len(self.copies), _offsets(matrices, dtype)
        slot, pinned = self.slots[turn % len(self.slots), : offsets[-1]], self.link.pin(offsets[-1])
        for matrix, offset in zip(matrices, offsets, strict=False):
            loaded, place = matrix.data, slice(offset, offset + matrix.data.nbytes)
            matrix.pinned = pinned[place].view(loaded.dtype).view(loaded.shape).copy_(loaded)
            matrix.data = slot[place].view(loaded.dtype).view(loaded.shape)
        self.copies.append((slot, pinned))
        return turn

    def start_pass(self) -> None:
        for turn in range(len(self.slots)):
            self._fetch(turn)

    def acquire(self, turn: int) -> None:
        self.link.wait(self.tickets.pop(turn))

    def release(self, turn: int) -> None:
        if (next_in_slot := turn + len(self.slots)) < len(self.copies):
            self._fetch(next_in_slot)

    def _fetch(self, turn: int) -> None:
        self.tickets[turn] = self.link.fetch(*self.copies[turn])


class _FetchingBlock(BlockWrapper):
    """Waits for a block's matrices, runs it, and then starts the next copy into its slot."""

    def __init__(self, block: nn.Module, fetcher: _Fetcher, turn: int | None, starts: bool) -> None:
        super().__init__(block)
        self.fetcher = fetcher
        self.turn = turn  # None: it only starts the pass
        self.starts = starts

    def forward(
        self, x: BlockOutput, residual: Tensor, step: Step, **fusion: FusedForward
    ) -> BlockOutput:
        if self.starts:
            self.fetcher.start_pass()
        if self.turn is None:
            return self.block(x, residual, step, **fusion)
        self.fetcher.acquire(self.turn)
        x = self.block(x, residual, step, **fusion)
        self.fetcher.release(self.turn)
        return x


def _movable(decoder: Decoder) -> list[list[Matrix]]:
    """List each block's matrices that nothing else uses. Cross-attention also runs on its own."""
    others = [child for child in decoder.children() if child is not decoder.blocks]
    others += [layer for layer in decoder.modules() if isinstance(layer, CrossAttention)]
    uses = Counter(matrix for user in (*decoder.blocks, *others) for matrix in matrices_of(user))
    return [[m for m in matrices_of(block) if uses[m] == 1] for block in decoder.blocks]


def _on_host(module: nn.Module) -> list[Matrix]:
    return [matrix for matrix in matrices_of(module) if matrix.on_host]


def _offsets(matrices: Sequence[Matrix], dtype: torch.dtype) -> list[int]:
    sizes = (matrix.data_bytes(dtype) for matrix in matrices)
    return list(accumulate((size + -size % _ALIGNMENT for size in sizes), initial=0))
