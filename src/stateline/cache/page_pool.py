"""One free list for every kind of memory, and the cached pages that give way when it runs out."""

from collections.abc import Hashable, Iterable
from dataclasses import dataclass, field
from heapq import heapify, heappop, heappush
from itertools import count

from stateline.cache.layout import Layout


@dataclass(eq=False, slots=True)
class RadixNode:
    """Cached pages, which are never written again. An entry is of no use without its parent."""

    parent: "RadixNode | None" = None
    key: Hashable = None
    pages: list[int] = field(default_factory=list)
    worth: float = 0.0  # tokens of recomputation saved by each page; 0 if only its children save
    children: "dict[Hashable, RadixNode]" = field(default_factory=dict)
    users: int = 0
    proven: bool = False  # whether it has had a hit
    priority: float = 0.0
    last_used: int = -1
    # Only a run of whole blocks has these: their keys, and the position after the last.
    keys: list[Hashable] = field(default_factory=list)
    end: int = 0

    def lineage(self, above: "RadixNode | None" = None) -> "list[RadixNode]":
        """Itself and its ancestors, short of the root or of `above`."""
        entry, entries = self, []
        while entry.parent and entry is not above:
            entries.append(entry)
            entry = entry.parent
        return entries


class PagePool:
    """Evicts by GreedyDual-Size: an entry's priority is its worth plus that of the last victim
    before it was used, so one that isn't used is overtaken in the end, whatever it is worth."""

    def __init__(self, layout: Layout, size: int, most_idle: int | None = None) -> None:
        self.layout = layout
        self.size = size
        # A stack: a page that was used before is used first, so a CPU arena touches little memory.
        self.free = list(reversed(range(size)))
        self.idle = 0  # the pages of entries that nobody uses
        self.most_idle = size if most_idle is None else most_idle
        self._leaves: list[tuple[float, int, RadixNode]] = []  # a heap, with outdated items too
        self._tidy_at = 0
        self._age = 0.0
        self._ticks = count()

    @property
    def available(self) -> int:
        return len(self.free) + self.idle

    @property
    def usage(self) -> float:
        return 1 - self.available / self.size

    def take(self, pages: int) -> list[int]:
        """The caller has checked that they are `available`."""
        while len(self.free) < pages:
            self._evict(pages - len(self.free))
        first = len(self.free) - pages
        taken = self.free[first:]
        del self.free[first:]
        return taken[::-1]

    def take_for_cache(self, pages: int, worth: float) -> list[int] | None:
        """A newcomer may never be used, so it displaces no better entry that has been."""
        if pages > min(self.available, self.most_idle):
            return None
        while len(self.free) < pages:
            victim = self._next_victim()
            if victim.proven and victim.priority > self._age + worth:
                return None
            self._evict(pages - len(self.free))
        return self.take(pages)

    def give(self, pages: list[int]) -> None:
        self.free += reversed(pages)

    def cache(self, parent: RadixNode, key: Hashable, pages: list[int], worth: float) -> RadixNode:
        """The caller is the new entry's first user, and a user of its parent."""
        entry = parent.children[key] = RadixNode(parent, key, pages, worth, users=1)
        return entry

    def split(self, run: RadixNode, end: int, block_tokens: int) -> RadixNode:
        """Make the blocks before `end` a parent of the rest, so that `run` ends where it did."""
        assert run.parent
        tokens = end - run.parent.end
        pages = tokens // block_tokens
        head = self.cache(run.parent, run.key, run.pages[:pages], run.worth)
        head.keys, head.end, head.users = run.keys[:tokens], end, run.users
        head.priority, head.last_used = run.priority, next(self._ticks)
        del run.keys[:tokens], run.pages[:pages]
        run.parent, run.key = head, tuple(run.keys[:block_tokens])
        head.children[run.key] = run
        return head

    def use(self, entries: Iterable[RadixNode]) -> None:
        for entry in entries:
            if not entry.users:
                self.idle -= len(entry.pages)
            entry.users += 1

    def leave(self, entries: Iterable[RadixNode]) -> None:
        """Children come before their parents."""
        for entry in entries:
            entry.users -= 1
            if not entry.users:
                self.idle += len(entry.pages)
                entry.priority, entry.last_used = self._age + entry.worth, next(self._ticks)
                self._offer(entry)

    def withdraw(self, entry: RadixNode) -> None:
        """Hide an entry and its descendants from lookups. Each is freed once nobody uses it."""
        assert entry.parent
        siblings, hidden = entry.parent.children, object()
        siblings[hidden], entry.key = siblings.pop(entry.key), hidden
        subtree = [entry]
        for each in subtree:
            each.worth = 0
            subtree += each.children.values()
        for each in subtree:
            self._offer(each)

    def trim(self, most_idle: int) -> None:
        while self.idle > most_idle:
            self._evict(self.idle - most_idle)

    def _offer(self, entry: RadixNode) -> None:
        """If nothing needs the entry, queue it for eviction, or drop it if it is worth nothing."""
        while entry.parent and not entry.users and not entry.children:
            if entry.worth:
                self._queue(entry)
                return
            entry = self._drop(entry)

    def _queue(self, entry: RadixNode) -> None:
        if len(self._leaves) > self._tidy_at:
            self._leaves = [item for item in dict.fromkeys(self._leaves) if _is_current(*item[1:])]
            heapify(self._leaves)
            self._tidy_at = 2 * len(self._leaves) + 64
        heappush(self._leaves, (entry.priority, entry.last_used, entry))

    def _next_victim(self) -> RadixNode:
        while not _is_current(*self._leaves[0][1:]):
            heappop(self._leaves)
        return self._leaves[0][2]

    def _evict(self, wanted: int) -> None:
        """A run gives up no more than the `wanted` pages, from its end."""
        victim = self._next_victim()
        self._age = max(self._age, victim.priority)
        if victim.keys and wanted < len(victim.pages):
            tokens = wanted * self.layout.page_tokens
            self.give(victim.pages[-wanted:])
            del victim.pages[-wanted:], victim.keys[-tokens:]
            victim.end -= tokens
            self.idle -= wanted
        else:
            self._offer(self._drop(victim))

    def _drop(self, entry: RadixNode) -> RadixNode:
        parent, entry.parent = entry.parent, None
        assert parent
        del parent.children[entry.key]
        self.idle -= len(entry.pages)
        self.give(entry.pages)
        return parent


def _is_current(queued_at: int, entry: RadixNode) -> bool:
    unneeded = not entry.users and not entry.children
    return entry.parent is not None and entry.last_used == queued_at and unneeded
