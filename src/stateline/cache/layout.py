"""How a model's memory is cut into equal pages.

A KV page holds `page_tokens` tokens of every attention layer. A recurrent state is a fixed number
of pages, packed with tiles: pieces, such as one head's checkpoint, that never cross a page's end.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from math import prod
from typing import Literal

Precision = Literal["model", "state", "float32"]

ALIGNMENT = 16  # bytes: the widest load
_PAGE_TOKEN_CHOICES = (16, 32, 64)
_PAGES_TO_A_STATE = 256  # more would slow admission, and fewer would waste more of the last one


@dataclass(frozen=True, eq=False)
class KVSpec:
    """One attention layer's keys and values, which grow with the sequence."""

    heads: int
    head_size: int


@dataclass(frozen=True, eq=False)
class CrossSpec:
    """One cross-attention layer's keys and values, which are written once."""

    heads: int
    head_size: int


@dataclass(frozen=True, eq=False)
class TileSpec:
    """`count` equal tiles of a recurrent state."""

    count: int
    shape: tuple[int, ...]
    precision: Precision


MemorySpec = KVSpec | TileSpec


@dataclass(frozen=True)
class TilePlacement:
    """Tile i is in slot `first_slot + i`, counting `per_page` slots to each of a state's pages."""

    first_slot: int
    per_page: int
    stride_bytes: int


@dataclass(frozen=True)
class Layout:
    page_bytes: int
    page_tokens: int  # 0 for a model without attention
    state_pages: int  # 0 for a model without recurrent layers
    kv_offsets: Mapping[KVSpec, int]  # bytes into a page
    tiles: Mapping[TileSpec, TilePlacement]

    def kv_pages(self, tokens: int) -> int:
        return _ceil_div(tokens, self.page_tokens) if self.page_tokens else 0

    def sequence_pages(self, tokens: int) -> int:
        return self.state_pages + self.kv_pages(tokens)


def lay_out(specs: Sequence[MemorySpec], itemsizes: Mapping[Precision, int]) -> Layout:
    token_bytes = {
        spec: 2 * spec.heads * spec.head_size * itemsizes["model"]
        for spec in specs
        if isinstance(spec, KVSpec)
    }
    tile_bytes = {
        spec: _ceil_div(prod(spec.shape) * itemsizes[spec.precision], ALIGNMENT) * ALIGNMENT
        for spec in specs
        if isinstance(spec, TileSpec)
    }
    page_bytes, page_tokens = _choose_page(sum(token_bytes.values()), tile_bytes)

    kv_offsets, offset = {}, 0
    for kv_spec, size in token_bytes.items():
        kv_offsets[kv_spec] = offset
        offset += size * page_tokens

    tiles, state_pages = _pack_tiles(tile_bytes, page_bytes)
    return Layout(page_bytes, page_tokens, state_pages, kv_offsets, tiles)


def _choose_page(token_bytes: int, tile_bytes: Mapping[TileSpec, int]) -> tuple[int, int]:
    largest_tile = max(tile_bytes.values(), default=0)
    state_bytes = sum(spec.count * size for spec, size in tile_bytes.items())
    wanted = max(largest_tile, state_bytes // _PAGES_TO_A_STATE)
    if not token_bytes:
        return 1 << (wanted - 1).bit_length(), 0
    enough = (tokens for tokens in _PAGE_TOKEN_CHOICES if tokens * token_bytes >= wanted)
    tokens = next(enough, _PAGE_TOKEN_CHOICES[-1])
    return max(tokens * token_bytes, largest_tile), tokens


def _pack_tiles(
    tile_bytes: Mapping[TileSpec, int], page_bytes: int
) -> tuple[dict[TileSpec, TilePlacement], int]:
    """Tiles of one size go together, so that only a change of size leaves a gap."""
    placements, page, used = {}, 0, 0
    for spec, size in sorted(tile_bytes.items(), key=lambda item: -item[1]):
        per_page = page_bytes // size
        first_slot = page * per_page + min(_ceil_div(used, size), per_page)
        placements[spec] = TilePlacement(first_slot, per_page, size)
        page, slot = divmod(first_slot + spec.count, per_page)
        used = slot * size
    return placements, page + (used > 0)


def _ceil_div(numerator: int, denominator: int) -> int:
    return -(-numerator // denominator)
