"""Gives sequences their pages, and caches what they computed for others with the same prefix.

Steps run in the order in which they were scheduled, and none is ever cancelled. So what one step
writes can be a hit for the next at once, and a page that one frees can be used by the next.
"""

from collections.abc import Hashable
from dataclasses import dataclass, field
from math import inf
from typing import NamedTuple

from stateline.cache.page_pool import CachedEncoderOutput, PageCopies, PagePool
from stateline.cache.radix_tree import Keys, RadixNode, RadixTree

_BLOCK_TOKENS_WITHOUT_KV = 64


class CacheHit(NamedTuple):
    """A position from which every kind of memory can resume."""

    position: int
    prefix: RadixNode  # the last prefix node before it
    snapshot: RadixNode | None = None

    @property
    def node(self) -> RadixNode:
        return self.snapshot or self.prefix

    @property
    def nodes(self) -> list[RadixNode]:
        return self.node.path()


@dataclass(slots=True)
class SequencePages:
    """One sequence's pages. Its first KV pages belong to the cache, on the path to `prefix`."""

    state: list[int] = field(default_factory=list)
    kv: list[int] = field(default_factory=list)
    cross: list[int] = field(default_factory=list)
    prefix: RadixNode = field(default_factory=RadixNode)
    snapshot: RadixNode | None = None  # the one that it will start from
    capacity: float = 0  # tokens that these pages are known to hold


class CacheManager:
    """Allocates every kind of memory, and keeps the prefix cache and the encoder cache."""

    def __init__(self, pool: PagePool) -> None:
        self.pool = pool
        self.layout = pool.layout
        self.block_tokens = pool.layout.page_tokens or _BLOCK_TOKENS_WITHOUT_KV
        self.tree = RadixTree(self.block_tokens)
        self.encoder_outputs = RadixNode()  # its children are the entries
        self.miss = CacheHit(0, self.tree.root)
        self._being_copied: list[RadixNode] = []  # by the step that is being scheduled

    def lookup(self, keys: Keys, limit: int, known: RadixNode | None = None) -> CacheHit:
        """Return the deepest hit up to `limit`, searching from a node that is `known` to match."""
        return self.find_hit(keys, limit, self.tree.longest_prefix(keys, limit, known))

    def find_hit(self, keys: Keys, limit: int, longest: RadixNode) -> CacheHit:
        """Return the deepest hit up to `limit`, on the path to the `longest` matching prefix."""
        for node in *longest.path(), self.tree.root:
            # A node whose only child is the next on the path has no snapshot.
            if len(node.children) > (node is not longest):
                in_block = min(limit, node.end + self.block_tokens - 1)
                for position, snapshot in self.tree.children_along(node, keys, in_block):
                    return CacheHit(position, node, snapshot)
            if not self.layout.state_pages:
                return CacheHit(node.end, node)
        return self.miss

    def can_allocate(self, hit: CacheHit, tokens: int, encoded: int, spare: int) -> bool:
        """Whether a new sequence fits, and leaves `spare` pages."""
        pinned = sum(len(node.pages) for node in hit.nodes if not node.refcount)
        return sum(self._new_pages(hit, tokens, encoded)) + pinned + spare <= self.pool.available

    def allocate(self, hit: CacheHit, tokens: int, encoded: int) -> SequencePages:
        """Allocate a new sequence's state, its KV for `tokens` and its cross-attention KV."""
        self.pool.acquire(hit.nodes)
        state, kv, cross = map(self.pool.allocate, self._new_pages(hit, tokens, encoded))
        shared = _pages_along(hit.prefix.path())
        return SequencePages(state, shared + kv, cross, hit.prefix, hit.snapshot)

    def extend(self, pages: SequencePages, tokens: int) -> bool:
        """Grow a sequence's KV and windows to hold `tokens`. Return False if the arena is full."""
        kv = max(self.layout.kv_pages(tokens) - len(pages.kv), 0)
        window = max(self.layout.state_pages_at(tokens) - len(pages.state), 0)
        if kv + window > self.pool.available:
            return False
        pages.kv += self.pool.allocate(kv)
        if window:
            pages.state = pages.state + self.pool.allocate(window)  # a step may hold the old list
        pages.capacity = self.layout.capacity(tokens)
        return True

    def free(self, pages: SequencePages) -> None:
        shared = self.layout.kv_pages(pages.prefix.end)
        self.pool.free(pages.state + pages.kv[shared:] + pages.cross)
        self.pool.release((pages.snapshot or pages.prefix).path())
        self.pool.trim(self.pool.max_evictable)

    def move_to_hit(self, pages: SequencePages, hit: CacheHit) -> None:
        """Move a sequence that has not yet started to a deeper hit. This needs no free page."""
        self._share_prefix(pages, hit.prefix)
        self.pool.acquire(filter(None, [hit.snapshot]))
        self.pool.release(filter(None, [pages.snapshot]))
        pages.snapshot = hit.snapshot

    def restore_snapshot(self, pages: SequencePages, position: int) -> PageCopies:
        """Return the copies that let a sequence start at its hit."""
        snapshot, pages.snapshot = pages.snapshot, None
        if snapshot is None:
            return []
        snapshot.has_had_hit, snapshot.value = True, self._snapshot_value(position, position)
        self._being_copied.append(snapshot)
        return list(zip(snapshot.pages, self._snapshot_pages(pages, position), strict=True))

    def cache_blocks(self, pages: SequencePages, keys: Keys, position: int) -> int:
        """Add the whole blocks before `position` to the tree.

        Blocks that are cached already replace the sequence's own pages. Return how many of its
        first KV pages are unchanged, since the worker must be told of the others.
        """
        size, own = self.block_tokens, pages.prefix
        cached = self.tree.longest_prefix(keys, position, own)
        self._share_prefix(pages, cached)
        if (start := cached.end) < (end := position - position % size):
            value = 0 if self.layout.state_pages else size  # a hybrid can't resume from KV alone
            key, kv = self.tree.block_key(keys, start), pages.kv[start // size : end // size]
            node = pages.prefix = cached.add_child(key, kv, value)
            node.keys, node.end = keys[start:end], end
        return len(pages.kv) if cached is own else own.end // size

    def save_snapshot(
        self,
        pages: SequencePages,
        keys: Keys,
        position: int,
        gain: int,
        *,
        awaited: bool,
        spare: int,
    ) -> PageCopies:
        """Cache a copy of a sequence's state, `gain` tokens past its last, if there is room.

        An `awaited` snapshot is sure of a hit, so it may take the `spare` pages and evict anything.
        """
        sources = self._snapshot_pages(pages, position)
        if not sources or not (awaited or len(sources) + spare <= self.pool.available):
            return []
        parent, key = self.tree.snapshot_slot(pages.prefix, keys, position)
        if key in parent.children:
            return []
        value = self._snapshot_value(position, gain)
        targets = self.pool.allocate_for_cache(len(sources), inf if awaited else value)
        if targets is None:
            return []
        self._being_copied.append(parent.add_child(key, targets, value))
        return list(zip(sources, targets, strict=True))

    def drop_snapshot(self, pages: SequencePages, keys: Keys, position: int) -> None:
        """Drop a sequence's earlier snapshot, unless it has been evicted or another has used it."""
        parent, key = self.tree.snapshot_slot(pages.prefix, keys, position)
        if (snapshot := parent.children.get(key)) and not snapshot.has_had_hit:
            self.pool.invalidate(snapshot)

    def cache_finished(self, pages: SequencePages, keys: Keys, position: int, gain: int) -> None:
        """Turn the state of a sequence that is about to be freed into a snapshot, with no copy."""
        parent, key = self.tree.snapshot_slot(pages.prefix, keys, position)
        own = self._snapshot_pages(pages, position)
        if own and key not in parent.children:
            pages.snapshot = parent.add_child(key, own, self._snapshot_value(position, gain))
            if len(own) > (used := self.layout.state_pages_at(position)):
                del pages.kv[position // self.block_tokens]
            pages.state = pages.state[used:]

    def cache_loaded(self, pages: SequencePages, keys: Keys, position: int, spare: int) -> None:
        """Cache a prefix that was loaded into the pages of a sequence that has yet to start.

        If there is room, its state becomes a snapshot, and it starts from that like any other hit.
        """
        self.cache_blocks(pages, keys, position)
        parent, key = self.tree.snapshot_slot(pages.prefix, keys, position)
        own = self._snapshot_pages(pages, position)
        if not own or key in parent.children or len(own) + spare > self.pool.available:
            return
        value = self._snapshot_value(position, position)
        if fresh := self.pool.allocate_for_cache(len(own), value):
            pages.snapshot = parent.add_child(key, own, value)
            if len(own) > (used := self.layout.state_pages_at(position)):
                pages.kv[position // self.block_tokens] = fresh.pop()
            pages.state = fresh + pages.state[used:]

    def own_pages(self, pages: SequencePages, position: int) -> list[int]:
        """Return a sequence's unshared pages up to `position`, in the order of `pages_after`."""
        blocks = slice(pages.prefix.end // self.block_tokens, position // self.block_tokens)
        return pages.kv[blocks] + self._snapshot_pages(pages, position)

    def pages_after(self, hit: CacheHit, prefix: RadixNode) -> list[int]:
        """Return a hit's pages, without the blocks of a `prefix` that another tier has."""
        return _pages_along(hit.nodes)[self.layout.kv_pages(prefix.end) :]

    def add_encoder_output(self, key: Hashable, pages: list[int]) -> None:
        """Cache an encoder's output that is already in these pages."""
        if key in self.encoder_outputs.children:
            self.pool.free(pages)
        else:
            value = self.layout.cross_page_tokens
            self._being_copied.append(self.encoder_outputs.add_child(key, pages, value))

    def cache_encoder_output(self, key: Hashable, length: int) -> CachedEncoderOutput:
        """Find an encoder's output, or else allocate pages for it if there is room."""
        if node := self.encoder_outputs.children.get(key):
            self.pool.acquire([node])
            node.has_had_hit = True
        else:
            value = self.layout.cross_page_tokens
            if not (pages := self.pool.allocate_for_cache(self.layout.cross_pages(length), value)):
                return CachedEncoderOutput([], filled=False)
            node = self.encoder_outputs.add_child(key, pages, value)
        self._being_copied.append(node)
        return CachedEncoderOutput(node.pages, filled=node.has_had_hit)

    def end_step(self) -> None:
        """Release the nodes that the step copies. Its copies run in parallel, so their pages
        could not be reallocated while it was being scheduled."""
        self.pool.release(self._being_copied)
        self._being_copied = []
        self.pool.trim(self.pool.max_evictable)

    def invalidate(self, keys: Keys, position: int) -> None:
        """Drop what is cached for these keys past `position`, and all that was built on it."""
        node = self.tree.longest_prefix(keys, position)
        for end, child in list(self.tree.children_along(node, keys, len(keys))):
            if end > position:
                self.pool.invalidate(child)

    def invalidate_encoder_output(self, key: Hashable) -> None:
        if node := self.encoder_outputs.children.get(key):
            self.pool.invalidate(node)

    def _new_pages(self, hit: CacheHit, tokens: int, encoded: int) -> tuple[int, int, int]:
        layout = self.layout
        kv = layout.kv_pages(tokens) - layout.kv_pages(hit.prefix.end)
        return layout.state_pages_at(tokens), kv, layout.cross_pages(encoded)

    def _share_prefix(self, pages: SequencePages, prefix: RadixNode) -> None:
        """Replace a sequence's own KV pages with the cache's, up to a longer prefix."""
        nodes = prefix.path(above=pages.prefix)
        own = slice(pages.prefix.end // self.block_tokens, prefix.end // self.block_tokens)
        self.pool.acquire(nodes)
        self.pool.free(pages.kv[own])
        pages.kv[own], pages.prefix = _pages_along(nodes), prefix

    def _snapshot_pages(self, pages: SequencePages, position: int) -> list[int]:
        """Return the pages that can't be shared: the state, and a partly filled KV page."""
        index, partial = divmod(position, self.block_tokens)
        state = pages.state[: self.layout.state_pages_at(position)]
        return state + pages.kv[index : index + (partial > 0)]

    def _snapshot_value(self, position: int, gain: int) -> float:
        if not self.layout.state_pages:
            return position % self.block_tokens  # the prefix nodes have the rest of the value
        return gain / (self.layout.state_pages_at(position) + self.layout.kv_pages(gain))


def _pages_along(path: list[RadixNode]) -> list[int]:
    return [page for node in reversed(path) for page in node.pages]
