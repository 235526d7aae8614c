"""Gives sequences their pages, and keeps what they computed for others with the same prefix.

The index is a radix tree. Its entries are runs of blocks, each block of one KV page's tokens, and a
run is split where something parts from it. A checkpoint is a leaf for a position inside the block
after a run: it has the recurrent state there, and the KV page that is partly filled. Runs are
shared, and checkpoints are copied.

Steps run in the order in which they were planned, and none is ever cancelled. So what one plan
writes can be offered to the next at once, and a page that one frees can be used by the next.
"""

from collections.abc import Hashable
from dataclasses import dataclass, field
from itertools import compress, count
from math import inf
from operator import ne
from typing import NamedTuple

from stateline.cache.page_pool import PagePool, RadixNode

Keys = list[Hashable]  # for each position: its token, and whatever else takes effect there
Moves = list[tuple[int, int]]  # pages to copy, as (source, target)

_BLOCK_WITHOUT_KV = 64


class CacheHit(NamedTuple):
    position: int
    prefix: RadixNode  # the last of the runs before it
    checkpoint: RadixNode | None = None


@dataclass(slots=True)
class SequencePages:
    """The pages of one sequence. The first of its KV pages belong to the runs up to `prefix`."""

    state: list[int] = field(default_factory=list)
    kv: list[int] = field(default_factory=list)
    cross: list[int] = field(default_factory=list)
    prefix: RadixNode = field(default_factory=RadixNode)
    checkpoint: RadixNode | None = None  # the one that it will start from


class CacheManager:
    def __init__(self, pool: PagePool) -> None:
        self.pool = pool
        self.layout = pool.layout
        self.block_tokens = pool.layout.page_tokens or _BLOCK_WITHOUT_KV
        self.prefixes, self.encoded = RadixNode(), RadixNode()
        self.miss = CacheHit(0, self.prefixes)
        self._copying: list[RadixNode] = []  # by the plan that is being made

    def follow(self, keys: Keys, limit: int, known: RadixNode | None = None) -> RadixNode:
        """The last run that agrees with the keys before `limit`. One that is `known` to agree
        saves comparing them again, unless it has been evicted since."""
        size, run = self.block_tokens, known if known and known.parent else self.prefixes
        limit -= limit % size
        while run.end < limit and (child := run.children.get(self._block(keys, run.end))):
            own = keys[run.end : min(child.end, limit)]
            if own != child.keys:
                agreed = next(compress(count(), map(ne, own, child.keys)), len(own))
                return self.pool.split(child, run.end + agreed - agreed % size, size)
            run = child
        return run

    def match(self, keys: Keys, limit: int, last: RadixNode) -> CacheHit:
        """The deepest position up to `limit` from which every kind of memory can resume, given
        the `last` run that `follow` found."""
        for run in *last.lineage(), self.prefixes:
            # A run whose only child is the next on the way has no checkpoint.
            if len(run.children) > (run is not last):
                for end in reversed(range(run.end, min(run.end + self.block_tokens, limit + 1))):
                    if checkpoint := run.children.get(tuple(keys[run.end : end])):
                        return CacheHit(end, run, checkpoint)
            if not self.layout.state_pages:
                return CacheHit(run.end, run)
        return self.miss

    def fits(self, hit: CacheHit, tokens: int, encoded: int, spare: int) -> bool:
        """Whether admitting a sequence would leave `spare` pages."""
        entries = (hit.checkpoint or hit.prefix).lineage()
        woken = sum(len(entry.pages) for entry in entries if not entry.users)
        return sum(self._new_pages(hit, tokens, encoded)) + woken + spare <= self.pool.available

    def admit(self, hit: CacheHit, tokens: int, encoded: int) -> SequencePages:
        """Allocate every kind of page for a new sequence that `fits`."""
        self.pool.use((hit.checkpoint or hit.prefix).lineage())
        state, kv, cross = map(self.pool.take, self._new_pages(hit, tokens, encoded))
        shared = _pages_of(hit.prefix.lineage())
        return SequencePages(state, shared + kv, cross, hit.prefix, hit.checkpoint)

    def improve(self, holding: SequencePages, hit: CacheHit) -> None:
        """Move a sequence that has not yet started on to a deeper hit. This takes no free page."""
        self._share(holding, hit.prefix)
        self.pool.use(filter(None, [hit.checkpoint]))
        self.pool.leave(filter(None, [holding.checkpoint]))
        holding.checkpoint = hit.checkpoint

    def restore(self, holding: SequencePages, position: int) -> Moves:
        """The copies that let a sequence start at its hit."""
        checkpoint, holding.checkpoint = holding.checkpoint, None
        if checkpoint is None:
            return []
        checkpoint.proven, checkpoint.worth = True, self._worth(position, position)
        self._copying.append(checkpoint)
        return list(zip(checkpoint.pages, self._changing(holding, position), strict=True))

    def grow(self, holding: SequencePages, tokens: int) -> bool:
        missing = self.layout.kv_pages(tokens) - len(holding.kv)
        if 0 < missing <= self.pool.available:
            holding.kv += self.pool.take(missing)
            return True
        return missing <= 0

    def publish(self, holding: SequencePages, keys: Keys, position: int) -> int:
        """Index the whole blocks before `position`. Those that are there already replace the
        sequence's own pages. Return the number of its first KV pages that stay as they were."""
        size, own = self.block_tokens, holding.prefix
        known = self.follow(keys, position, own)
        self._share(holding, known)
        if (start := known.end) < (end := position - position % size):
            worth = 0 if self.layout.state_pages else size  # KV alone is no place to resume from
            pages = holding.kv[start // size : end // size]
            run = holding.prefix = self.pool.cache(known, self._block(keys, start), pages, worth)
            run.keys, run.end = keys[start:end], end
        return len(holding.kv) if known is own else own.end // size

    def save(
        self,
        holding: SequencePages,
        keys: Keys,
        position: int,
        gain: int,
        *,
        awaited: bool,
        spare: int,
    ) -> Moves:
        """Take a checkpoint, `gain` tokens past the sequence's last one, if there is room. One that
        is `awaited` is sure of a hit, so it may take the `spare` pages and displace anything."""
        sources = self._changing(holding, position)
        if not sources or not (awaited or len(sources) + spare <= self.pool.available):
            return []
        parent, key = self._place(holding, keys, position)
        if key in parent.children:
            return []
        worth = self._worth(position, gain)
        if (pages := self.pool.take_for_cache(len(sources), inf if awaited else worth)) is None:
            return []
        self._copying.append(self.pool.cache(parent, key, pages, worth))
        return list(zip(sources, pages, strict=True))

    def bequeath(self, holding: SequencePages, keys: Keys, position: int, gain: int) -> None:
        """Make a checkpoint of the pages of a sequence that is about to be released."""
        parent, key = self._place(holding, keys, position)
        pages = self._changing(holding, position)
        if pages and key not in parent.children:
            holding.checkpoint = self.pool.cache(parent, key, pages, self._worth(position, gain))
            if len(pages) > len(holding.state):
                del holding.kv[position // self.block_tokens]
            holding.state = []

    def keep_encoded(self, key: Hashable, length: int) -> tuple[list[int], bool]:
        """The pages, if there is room, that keep one encoder input, and whether they are filled."""
        if entry := self.encoded.children.get(key):
            self.pool.use([entry])
            entry.proven = True
        else:
            worth = self.layout.cross_page_tokens
            if not (pages := self.pool.take_for_cache(self.layout.cross_pages(length), worth)):
                return [], False
            entry = self.pool.cache(self.encoded, key, pages, worth)
        self._copying.append(entry)
        return entry.pages, entry.proven

    def end_plan(self) -> None:
        """A plan's copies run side by side, so none of their pages may change hands until now."""
        self.pool.leave(self._copying)
        self._copying = []
        self.pool.trim(self.pool.most_idle)

    def release(self, holding: SequencePages) -> None:
        shared = self.layout.kv_pages(holding.prefix.end)
        self.pool.give(holding.state + holding.kv[shared:] + holding.cross)
        self.pool.leave((holding.checkpoint or holding.prefix).lineage())
        self.pool.trim(self.pool.most_idle)

    def forget(self, keys: Keys, position: int) -> None:
        """Withdraw all that is cached for these keys past `position`, and all that builds on it."""
        run = self.follow(keys, position)
        for end in range(max(run.end, position) + 1, run.end + self.block_tokens + 1):
            if entry := run.children.get(tuple(keys[run.end : end])):
                self.pool.withdraw(entry)

    def forget_encoded(self, key: Hashable) -> None:
        if entry := self.encoded.children.get(key):
            self.pool.withdraw(entry)

    def clear(self) -> bool:
        """Forget all that no sequence uses, and say whether that was everything."""
        self.pool.trim(0)
        return not (self.prefixes.children or self.encoded.children)

    def _new_pages(self, hit: CacheHit, tokens: int, encoded: int) -> tuple[int, int, int]:
        layout = self.layout
        kv = layout.kv_pages(tokens) - layout.kv_pages(hit.prefix.end)
        return layout.state_pages, kv, layout.cross_pages(encoded)

    def _block(self, keys: Keys, start: int) -> Hashable:
        return tuple(keys[start : start + self.block_tokens])

    def _share(self, holding: SequencePages, prefix: RadixNode) -> None:
        """Trade a sequence's own pages for those of the runs from its prefix to a longer one."""
        runs = prefix.lineage(above=holding.prefix)
        own = slice(holding.prefix.end // self.block_tokens, prefix.end // self.block_tokens)
        self.pool.use(runs)
        self.pool.give(holding.kv[own])
        holding.kv[own], holding.prefix = _pages_of(runs), prefix

    def _changing(self, holding: SequencePages, position: int) -> list[int]:
        """The pages that hold something from before `position`, and that its token writes to."""
        index, partial = divmod(position, self.block_tokens)
        return holding.state + holding.kv[index : index + (partial > 0)]

    def _place(
        self, holding: SequencePages, keys: Keys, position: int
    ) -> tuple[RadixNode, Hashable]:
        """The parent and the key of a checkpoint at a position that has been published."""
        start, run = position - position % self.block_tokens, holding.prefix
        while run.parent and run.parent.end >= start:
            run = run.parent
        if run.end > start:
            run = self.pool.split(run, start, self.block_tokens)
        return run, tuple(keys[start:position])

    def _worth(self, position: int, gain: int) -> float:
        if not self.layout.state_pages:
            return position % self.block_tokens  # the blocks answer for the rest
        return gain / self.layout.sequence_pages(gain)


def _pages_of(lineage: list[RadixNode]) -> list[int]:
    return [page for run in reversed(lineage) for page in run.pages]
