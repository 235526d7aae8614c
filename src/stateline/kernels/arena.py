"""The one allocation that holds every sequence's memory, and each layer's view of it."""

from collections.abc import Mapping
from dataclasses import dataclass
from math import gcd, prod
from typing import NamedTuple

import torch
from torch import Tensor

from stateline.cache.layout import ALIGNMENT, Layout
from stateline.cache.specs import (
    FOLDED,
    CrossSpec,
    KVSpec,
    Precision,
    TileSpec,
    WindowSpec,
    head_sizes,
)
from stateline.kernels.kv_format import dequantize_kv, quantize_kv

Slots = tuple[Tensor, Tensor]  # some tokens' pages, and their places in those


class PagedKV(NamedTuple):
    """One attention layer's view of the arena, as a paged KV cache."""

    keys: Tensor  # [page, token, head, channel]
    values: Tensor
    scales: Tensor | None = None  # of FP8 KV: [page, token, head, key or value]

    def gather(self, slots: Slots, dtype: torch.dtype) -> tuple[Tensor, Tensor]:
        """Read the keys and values at `slots`, in the model's `dtype`."""
        keys, values = _select(self.keys, *slots), _select(self.values, *slots)
        if self.scales is None:
            return keys, values
        key_scales, value_scales = self.scales[slots].unbind(-1)
        return dequantize_kv(keys, key_scales, dtype), dequantize_kv(values, value_scales, dtype)

    def store(
        self, slots: Slots, keys: Tensor, values: Tensor, fixed_scales: Tensor | None = None
    ) -> None:
        """Write keys and values. `fixed_scales` are the checkpoint's `k_scale` and `v_scale`."""
        if self.scales is None:
            self.keys[slots], self.values[slots] = keys, values
            return
        for kind, (stored, new) in enumerate(((self.keys, keys), (self.values, values))):
            fixed = None if fixed_scales is None else fixed_scales[kind]
            stored[slots], self.scales[..., kind][slots] = quantize_kv(new, fixed)

    def copy(self, source: Slots, target: Slots) -> None:
        for stored in (self.keys, self.values):
            stored[target] = _select(stored, *source)
        if self.scales is not None:
            self.scales[target] = self.scales[source]

    def empty_like(self, tokens: int) -> "PagedKV":
        """Allocate KV in this format outside the arena, as a page for each of `tokens`."""
        shape = (2, 1, *self.keys.shape[2:])
        if self.scales is None:
            return PagedKV(*self.keys.new_empty(tokens, *shape).unbind(1))
        size, scale_bytes = prod(shape), 2 * shape[2] * self.scales.itemsize
        pages = self.keys.new_empty(tokens, size + scale_bytes + -(size + scale_bytes) % ALIGNMENT)
        keys, values = pages[:, :size].unflatten(1, shape).unbind(1)
        scales = pages[:, size : size + scale_bytes].view(self.scales.dtype)
        return PagedKV(keys, values, scales.unflatten(1, (1, -1, 2)))


def _select(stored: Tensor, page: Tensor, place: Tensor) -> Tensor:
    """`stored[page, place]`, by `index_select`, which is far faster."""
    pages, tokens, *token_shape = stored.shape
    page_stride, token_stride = stored.stride()[:2]
    row = gcd(page_stride, token_stride)
    first = page * (page_stride // row) + place * (token_stride // row)
    index = (first[..., None] + torch.arange(token_stride // row, device=page.device)).flatten()
    count = ((pages - 1) * page_stride + tokens * token_stride) // row
    rows = stored.as_strided((count, row), (row, 1))
    return rows.index_select(0, index).view(*page.shape, *token_shape)


@dataclass(frozen=True)
class Tiles:
    """One layer's view of the arena as a `TileSpec`'s tiles, for every sequence."""

    slots: Tensor  # [page, slot, *tile shape]
    first_slot: int
    page_index: Tensor  # [tile]: which of a state's pages holds it
    slot_index: Tensor  # [tile]: and where in that page
    scales: "Tiles | None" = None  # of a scaled state. One tile: [tile, row]

    def index(self, state_pages: Tensor) -> tuple[Tensor, Tensor]:
        """`slots[index]` is [sequence, tile, *tile shape], given those sequences' page lists."""
        return state_pages[:, self.page_index], self.slot_index

    def gather(self, state_pages: Tensor) -> Tensor:
        """`slots[index]` by slices of each page, which a CPU copies several times faster."""
        per_page, count = self.slots.shape[1], len(self.page_index)
        first, end = self.first_slot, self.first_slot + count
        starts = range(first // per_page * per_page, end, per_page)
        slices = [
            self.slots[pages[start // per_page], max(first - start, 0) : end - start]
            for pages in state_pages.tolist()
            for start in starts
        ]
        return torch.cat(slices).unflatten(0, (-1, count))


class Arena:
    """The pages that hold all KV and recurrent state, with each row's page tables.

    Pages are never cleared, and may hold another dtype's bits. So a kernel selects what it knows
    to be written, and never multiplies by a mask.
    """

    def __init__(
        self,
        layout: Layout,
        pages: int,
        rows: int,
        max_tokens: int,
        dtypes: Mapping[Precision, torch.dtype],
        device: torch.device,
        max_encoded: int = 0,
        storage: Tensor | None = None,
        requested_tokens: int | None = None,
    ) -> None:
        self.layout = layout
        # Kernels are configured for this length, since `max_tokens` may be cut after the warm-up.
        self.requested_tokens = requested_tokens or max_tokens
        if storage is None:
            storage = torch.empty(pages * layout.page_bytes, dtype=torch.uint8, device=device)
        self.bytes = storage.view(pages, layout.page_bytes)
        widths = layout.state_pages, layout.kv_pages(max_tokens), layout.cross_pages(max_encoded)
        self.state_table, self.kv_table, self.cross_table = (
            torch.zeros(rows, width, dtype=torch.int32, device=device) for width in widths
        )
        self.kv = {
            spec: self._kv_view(spec, offset, layout.page_tokens, dtypes)
            for spec, offset in layout.kv_offsets.items()
        }
        self.window_table = self.state_table[:, layout.tile_pages :]
        self.windows = {
            spec: self._kv_view(spec, offset, layout.window_page_tokens, dtypes)
            for spec, offset in layout.window_offsets.items()
        }
        self.cross = {
            spec: self._kv_view(spec, offset, layout.cross_page_tokens, dtypes)
            for spec, offset in layout.cross_offsets.items()
        }
        self.tiles = {spec: self._tile_view(spec, dtypes) for spec in layout.tiles}
        self.folded = self.tiles.get(FOLDED)  # None if no layer here is recurrent

    def _kv_view(
        self,
        spec: KVSpec | WindowSpec | CrossSpec,
        offset: int,
        page_tokens: int,
        dtypes: Mapping[Precision, torch.dtype],
    ) -> PagedKV:
        """A page has a layer's keys, then its values, and then any scales, head by head."""
        quantized = spec.quantizable and "kv" in dtypes
        dtype, views = dtypes["kv" if quantized else "model"], []
        for size in head_sizes(spec):
            token_bytes = spec.heads * size * dtype.itemsize
            views.append(self._view((page_tokens, spec.heads, size), token_bytes, offset, dtype))
            offset += page_tokens * token_bytes
        keys, values = views
        if not quantized:
            return PagedKV(keys, values)
        dtype = dtypes["kv_scale"]
        head_bytes = page_tokens * 2 * dtype.itemsize
        scales = self._view((spec.heads, page_tokens, 2), head_bytes, offset, dtype)
        return PagedKV(keys, values, scales.transpose(1, 2))

    def _view(self, shape: tuple[int, ...], stride: int, offset: int, dtype: torch.dtype) -> Tensor:
        """[page, *shape], with `stride` bytes along the first dimension of `shape`.

        Kernels are compiled for these strides, so they must not depend on the number of pages.
        """
        inner = [prod(shape[end:]) for end in range(2, len(shape) + 1)]
        strides = (self.layout.page_bytes // dtype.itemsize, stride // dtype.itemsize, *inner)
        pages = self.bytes.view(dtype)
        return pages.as_strided((len(pages), *shape), strides, offset // dtype.itemsize)

    def _tile_view(self, spec: TileSpec, dtypes: Mapping[Precision, torch.dtype]) -> Tiles:
        place = self.layout.tiles[spec]
        tiles = place.first_slot + torch.arange(spec.count, device=self.bytes.device)
        shape, dtype = spec.shape_with(self.layout.drafts), dtypes[spec.precision]
        scaled = spec.scales in self.layout.tiles
        return Tiles(
            self._view((place.per_page, *shape), place.stride_bytes, 0, dtype),
            place.first_slot,
            tiles // place.per_page,
            tiles % place.per_page,
            self._tile_view(spec.scales, dtypes) if scaled else None,
        )
