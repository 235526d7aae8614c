"""How a model's memory is cut into equal pages.

A KV page holds `page_tokens` tokens of every attention layer, and a cross-attention page likewise.
A recurrent state is a fixed number of pages, packed with tiles: pieces, such as one head's
state, that never cross a page's end.

A window page holds some tokens of every windowed layer. A sequence gains such pages until they hold
the longest window, and then overwrites them in turn. They can't be shared, so they count as the
last pages of its state, and a snapshot copies them.

Each stage of a pipeline has an arena of its own, but there is one free list. So a page holds the
same tokens, or the same part of a state, on every stage, in as many bytes as that stage needs.
"""

from bisect import bisect_left
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from itertools import accumulate
from math import inf, prod
from typing import TypeVar

from stateline.cache.specs import (
    FOLDED,
    CrossSpec,
    KVSpec,
    MemorySpec,
    Precision,
    TileSpec,
    WindowSpec,
    head_sizes,
)

ALIGNMENT = 16  # bytes: the widest load
_PAGE_TOKEN_CHOICES = (16, 32, 64)
_WINDOW_TOKEN_MULTIPLE = 4  # keeps each layer's part of a page aligned
_PAGES_TO_A_STATE = 256  # more would slow admission, and fewer would waste more of the last one

PagedSpec = TypeVar("PagedSpec", KVSpec, WindowSpec, CrossSpec)


@dataclass(frozen=True)
class TilePlacement:
    """Tile i is in slot `first_slot + i`, counting `per_page` slots to each of a state's pages."""

    first_slot: int
    per_page: int
    stride_bytes: int


@dataclass(frozen=True)
class Layout:
    """The size of a page, and where in its pages each layer finds its memory."""

    page_bytes: int
    page_tokens: int  # 0 for a model without attention; a stage may lack it, and have no offsets
    state_pages: int  # with all the window pages; 0 for a model without recurrent layers or windows
    kv_offsets: Mapping[KVSpec, int]  # bytes into a page
    tiles: Mapping[TileSpec, TilePlacement]
    cross_page_tokens: int = 0
    cross_offsets: Mapping[CrossSpec, int] = field(default_factory=dict)
    drafts: int = 0  # the most that a step verifies for one sequence
    window_page_tokens: int = 0
    window_pages: int = 0
    window_offsets: Mapping[WindowSpec, int] = field(default_factory=dict)

    @property
    def grows(self) -> bool:
        """Whether a longer sequence may need more pages."""
        return bool(self.page_tokens or self.window_pages)

    @property
    def tile_pages(self) -> int:
        return self.state_pages - self.window_pages

    def cross_pages(self, keys: int) -> int:
        return _ceil_div(keys, self.cross_page_tokens) if keys else 0

    def kv_pages(self, tokens: int) -> int:
        return _ceil_div(tokens, self.page_tokens) if self.page_tokens else 0

    def state_pages_at(self, tokens: int) -> int:
        """How many of the state's first pages a sequence of this length uses."""
        if not self.window_pages:
            return self.state_pages
        return min(self.tile_pages + _ceil_div(tokens, self.window_page_tokens), self.state_pages)

    def sequence_pages(self, tokens: int) -> int:
        return self.state_pages_at(tokens) + self.kv_pages(tokens)

    def capacity(self, tokens: int) -> float:
        """The length that a sequence of `tokens` can reach without another page."""
        of_kv = self.kv_pages(tokens) * self.page_tokens if self.page_tokens else inf
        if (held := self.state_pages_at(tokens)) == self.state_pages:
            return of_kv
        return min(of_kv, (held - self.tile_pages) * self.window_page_tokens)


def lay_out(
    specs: Sequence[MemorySpec], itemsizes: Mapping[Precision, int], drafts: int = 0
) -> Layout:
    token_bytes = _token_bytes(specs, KVSpec, itemsizes)
    cross_bytes = _token_bytes(specs, CrossSpec, itemsizes)
    tile_bytes = _tile_bytes(specs, itemsizes, drafts)
    window_bytes = _token_bytes(specs, WindowSpec, itemsizes)
    cross_unit = _PAGE_TOKEN_CHOICES[0] * sum(cross_bytes.values())
    least = max(cross_unit, _PAGE_TOKEN_CHOICES[0] * sum(window_bytes.values()))
    page_bytes, page_tokens = _choose_page(sum(token_bytes.values()), tile_bytes, least)
    cross_page_tokens = page_bytes // cross_unit * _PAGE_TOKEN_CHOICES[0] if cross_unit else 0
    tiles, tile_pages = _pack_tiles(tile_bytes, page_bytes)
    window_page_tokens, window_pages = _pack_windows(window_bytes, page_bytes, drafts)
    return Layout(
        page_bytes,
        page_tokens,
        tile_pages + window_pages,
        kv_offsets=_offsets(token_bytes, page_tokens),
        tiles=tiles,
        cross_page_tokens=cross_page_tokens,
        cross_offsets=_offsets(cross_bytes, cross_page_tokens),
        drafts=drafts,
        window_page_tokens=window_page_tokens,
        window_pages=window_pages,
        window_offsets=_offsets(window_bytes, window_page_tokens),
    )


def lay_out_stages(
    stages: Sequence[Sequence[MemorySpec]], itemsizes: Mapping[Precision, int], drafts: int = 0
) -> list[Layout]:
    """Layouts that agree on how many pages a sequence takes, and differ in what those hold."""
    whole = lay_out([spec for specs in stages for spec in specs], itemsizes, drafts)
    if len(stages) == 1:
        return [whole]
    layouts = [_stage_layout(whole, specs, itemsizes) for specs in stages]
    state_pages = max(layout.state_pages for layout in layouts)
    return [replace(layout, state_pages=state_pages) for layout in layouts]


def _stage_layout(
    whole: Layout, specs: Sequence[MemorySpec], itemsizes: Mapping[Precision, int]
) -> Layout:
    """Return one stage's smallest pages for which a sequence needs no more than in `whole`."""
    token_bytes = _token_bytes(specs, KVSpec, itemsizes)
    cross_bytes = _token_bytes(specs, CrossSpec, itemsizes)
    window_bytes = _token_bytes(specs, WindowSpec, itemsizes)
    tile_bytes = _tile_bytes(specs, itemsizes, whole.drafts)
    least = max(
        ALIGNMENT,
        whole.page_tokens * sum(token_bytes.values()),
        whole.cross_page_tokens * sum(cross_bytes.values()),
        whole.window_page_tokens * sum(window_bytes.values()),
        *tile_bytes.values(),
    )
    sizes = range(least, whole.page_bytes, ALIGNMENT)
    too_small = bisect_left(
        sizes, True, key=lambda size: _pack_tiles(tile_bytes, size)[1] <= whole.tile_pages
    )
    page_bytes = least + too_small * ALIGNMENT
    tiles, tile_pages = _pack_tiles(tile_bytes, page_bytes)
    return replace(
        whole,
        page_bytes=page_bytes,
        state_pages=tile_pages + whole.window_pages,
        kv_offsets=_offsets(token_bytes, whole.page_tokens),
        tiles=tiles,
        cross_offsets=_offsets(cross_bytes, whole.cross_page_tokens),
        window_offsets=_offsets(window_bytes, whole.window_page_tokens),
    )


def _tile_bytes(
    specs: Sequence[MemorySpec], itemsizes: Mapping[Precision, int], drafts: int
) -> dict[TileSpec, int]:
    tiles = [spec for spec in specs if isinstance(spec, TileSpec)]
    if "scale" in itemsizes:
        tiles += [spec.scales for spec in tiles if spec.precision == "state"]
    if tiles:
        tiles.append(FOLDED)
    sizes = {spec: prod(spec.shape_with(drafts)) * itemsizes[spec.precision] for spec in tiles}
    return {spec: _ceil_div(size, ALIGNMENT) * ALIGNMENT for spec, size in sizes.items()}


def kv_token_bytes(specs: Sequence[MemorySpec], itemsizes: Mapping[Precision, int]) -> int:
    """One token's keys and values in all of these layers, with any scales."""
    return sum(_token_bytes(specs, KVSpec, itemsizes).values())


def window_token_bytes(specs: Sequence[MemorySpec], itemsizes: Mapping[Precision, int]) -> int:
    """Likewise for the layers with a sliding window."""
    return sum(_token_bytes(specs, WindowSpec, itemsizes).values())


def _token_bytes(
    specs: Sequence[MemorySpec], kind: type[PagedSpec], itemsizes: Mapping[Precision, int]
) -> dict[PagedSpec, int]:
    def head_bytes(spec: PagedSpec) -> int:
        channels = sum(head_sizes(spec))
        if spec.quantizable and "kv" in itemsizes:
            return channels * itemsizes["kv"] + 2 * itemsizes["kv_scale"]
        return channels * itemsizes["model"]

    return {spec: spec.heads * head_bytes(spec) for spec in specs if isinstance(spec, kind)}


def _offsets(token_bytes: Mapping[PagedSpec, int], page_tokens: int) -> dict[PagedSpec, int]:
    offsets = accumulate((size * page_tokens for size in token_bytes.values()), initial=0)
    return dict(zip(token_bytes, offsets, strict=False))


def _choose_page(
    token_bytes: int, tile_bytes: Mapping[TileSpec, int], least: int
) -> tuple[int, int]:
    least = max([least, *tile_bytes.values()])
    state_bytes = sum(spec.count * size for spec, size in tile_bytes.items())
    wanted = max(least, state_bytes // _PAGES_TO_A_STATE)
    if not token_bytes:
        return least if least and not tile_bytes else 1 << (wanted - 1).bit_length(), 0
    enough = (tokens for tokens in _PAGE_TOKEN_CHOICES if tokens * token_bytes >= wanted)
    tokens = next(enough, _PAGE_TOKEN_CHOICES[-1])
    return max(tokens * token_bytes, least), tokens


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


def _pack_windows(
    token_bytes: Mapping[WindowSpec, int], page_bytes: int, drafts: int
) -> tuple[int, int]:
    """Return the tokens of a window page, and how many such pages a long sequence has.

    A step's drafts, and then a draft head's next ones, are written before the step is sure to
    stand. So they get room of their own, and overwrite no key that is still in a window.
    """
    if not token_bytes:
        return 0, 0
    tokens = page_bytes // sum(token_bytes.values())
    tokens -= tokens % _WINDOW_TOKEN_MULTIPLE
    return tokens, _ceil_div(max(spec.window for spec in token_bytes) + 2 * drafts, tokens)


def _ceil_div(numerator: int, denominator: int) -> int:
    return -(-numerator // denominator)
