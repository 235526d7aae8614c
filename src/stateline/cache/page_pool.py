"""One free list for every kind of memory, and the eviction of cached pages when it runs out."""

from collections.abc import Iterable
from heapq import heapify, heappop, heappush
from typing import NamedTuple

from stateline.cache.layout import Layout
from stateline.cache.radix_tree import RadixNode, tick

PageCopies = list[tuple[int, int]]  # as (source, target)


class CachedEncoderOutput(NamedTuple):
    """The cache's pages for an encoder's output: to be read if `filled`, and otherwise written."""

    pages: list[int]  # empty if it has no room
    filled: bool


class PagePool:
    """Allocates the arena's pages, and counts references to the cached ones.

    Eviction is GreedyDual-Size. A node's priority is its value plus the priority of the last
    victim before its last use. So an unused node is evicted in the end, whatever its value.
    """

    def __init__(self, layout: Layout, size: int, max_evictable: int | None = None) -> None:
        self.layout = layout
        self.size = size
        # A stack: the last page freed is reused first, so a CPU's arena touches little memory.
        self.free_pages = list(reversed(range(size)))
        self.evictable = 0  # the pages of nodes with no reference
        self.max_evictable = size if max_evictable is None else max_evictable
        self._leaves: list[tuple[float, int, RadixNode]] = []  # a heap, with stale items too
        self._compact_at = 0
        self._age = 0.0  # the priority of the last victim

    @property
    def available(self) -> int:
        return len(self.free_pages) + self.evictable

    def allocate(self, count: int) -> list[int]:
        """Take pages, evicting as needed. The caller has checked that they are `available`."""
        while len(self.free_pages) < count:
            self._evict(count - len(self.free_pages))
        first = len(self.free_pages) - count
        pages = self.free_pages[first:]
        del self.free_pages[first:]
        return pages[::-1]

    def allocate_for_cache(self, count: int, value: float) -> list[int] | None:
        """Allocate pages for a new cache entry. Return None rather than evict a more valuable
        entry that has had a hit, since the new one may never have any."""
        if count > min(self.available, self.max_evictable):
            return None
        while len(self.free_pages) < count:
            victim = self._next_victim()
            if victim.has_had_hit and victim.priority > self._age + value:
                return None
            self._evict(count - len(self.free_pages))
        return self.allocate(count)

    def free(self, pages: list[int]) -> None:
        self.free_pages += reversed(pages)

    def acquire(self, nodes: Iterable[RadixNode]) -> None:
        """Add a reference to each node, which protects it from eviction."""
        for node in nodes:
            if not node.refcount:
                self.evictable -= len(node.pages)
            node.refcount += 1

    def release(self, nodes: Iterable[RadixNode]) -> None:
        """Drop a reference to each node. List children before their parents."""
        for node in nodes:
            node.refcount -= 1
            if not node.refcount:
                self.evictable += len(node.pages)
                node.priority, node.last_used = self._age + node.value, tick()
                self._queue_or_drop(node)

    def invalidate(self, node: RadixNode) -> None:
        """Hide a node and its descendants from lookups. Each is freed with its last reference."""
        assert node.parent
        siblings, unmatchable = node.parent.children, object()
        siblings[unmatchable], node.key = siblings.pop(node.key), unmatchable
        subtree = [node]
        for each in subtree:
            each.value = 0
            subtree += each.children.values()
        for each in subtree:
            self._queue_or_drop(each)

    def trim(self, max_evictable: int) -> None:
        while self.evictable > max_evictable:
            self._evict(self.evictable - max_evictable)

    def _queue_or_drop(self, node: RadixNode) -> None:
        """Queue an unused leaf for eviction. One with no value is dropped at once."""
        while node.is_unused_leaf and not node.value:
            node = self._drop(node)
        if not node.is_unused_leaf:
            return
        if len(self._leaves) > self._compact_at:
            self._leaves = [item for item in dict.fromkeys(self._leaves) if not _is_stale(item)]
            heapify(self._leaves)
            self._compact_at = 2 * len(self._leaves) + 64
        heappush(self._leaves, (node.priority, node.last_used, node))

    def _next_victim(self) -> RadixNode:
        while _is_stale(self._leaves[0]):
            heappop(self._leaves)
        return self._leaves[0][2]

    def _evict(self, count: int) -> None:
        """Evict the next victim. A prefix node loses at most `count` pages, from its end."""
        victim = self._next_victim()
        self._age = max(self._age, victim.priority)
        if victim.keys and count < len(victim.pages):
            tokens = count * self.layout.page_tokens
            self.free(victim.pages[-count:])
            del victim.pages[-count:], victim.keys[-tokens:]
            victim.end -= tokens
            self.evictable -= count
        else:
            self._queue_or_drop(self._drop(victim))

    def _drop(self, node: RadixNode) -> RadixNode:
        """Remove a leaf, free its pages, and return its parent."""
        parent, node.parent = node.parent, None
        assert parent
        del parent.children[node.key]
        self.evictable -= len(node.pages)
        self.free(node.pages)
        return parent


def _is_stale(item: tuple[float, int, RadixNode]) -> bool:
    _, queued_at, node = item
    return not node.is_unused_leaf or node.last_used != queued_at
