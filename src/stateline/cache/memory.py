"""Gives sequences their pages, and keeps what they computed for others with the same prefix.

The index is a tree of blocks, each of one KV page's tokens. A checkpoint is a leaf for a position
inside the next block: it has the recurrent state there, and the KV page that is partly filled.
Blocks are shared, and checkpoints are copied.

Steps run in the order in which they were planned, and none is ever cancelled. So what one plan
writes can be offered to the next at once, and a page that one frees can be used by the next.
"""

from collections.abc import Hashable, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from stateline.cache.pages import Entry, PagePool

Keys = Sequence[Hashable]  # for each position: its token, and whatever else takes effect there
Moves = list[tuple[int, int]]  # pages to copy, as (source, target)

_BLOCK_WITHOUT_KV = 64


class Hit(NamedTuple):
    position: int = 0
    blocks: tuple[Entry, ...] = ()
    checkpoint: Entry | None = None


@dataclass(slots=True)
class Holding:
    """The pages of one sequence. The first of its KV pages belong to its `blocks`."""

    state: list[int] = field(default_factory=list)
    kv: list[int] = field(default_factory=list)
    cross: list[int] = field(default_factory=list)
    blocks: list[Entry] = field(default_factory=list)
    checkpoint: Entry | None = None  # the one that it will start from


class Memory:
    def __init__(self, pool: PagePool) -> None:
        self.pool = pool
        self.layout = pool.layout
        self.block_tokens = pool.layout.page_tokens or _BLOCK_WITHOUT_KV
        self.prefixes, self.encoded = Entry(), Entry()
        self._copying: list[Entry] = []  # by the plan that is being made

    def match(self, keys: Keys, limit: int) -> Hit:
        """The deepest position up to `limit` from which every kind of memory can resume."""
        size, path = self.block_tokens, [self.prefixes]
        for start in range(0, limit - size + 1, size):
            if (block := path[-1].children.get(tuple(keys[start : start + size]))) is None:
                break
            path.append(block)
        for depth in reversed(range(len(path))):
            start, children = depth * size, path[depth].children
            # A block whose only child is the next on the path has no checkpoint.
            if len(children) > (depth + 1 < len(path)):
                for end in reversed(range(start, min(start + size, limit + 1))):
                    if checkpoint := children.get(tuple(keys[start:end])):
                        return Hit(end, tuple(path[1 : depth + 1]), checkpoint)
            if not self.layout.state_pages:
                return Hit(start, tuple(path[1:]))
        return Hit()

    def admit(self, hit: Hit, tokens: int, encoded: int, spare: int) -> Holding | None:
        """Every kind of page for a new sequence, if that leaves `spare` pages. All or nothing."""
        pool, layout = self.pool, self.layout
        shared = [page for block in hit.blocks for page in block.pages]
        counts = (
            layout.state_pages,
            layout.kv_pages(tokens) - len(shared),
            layout.cross_pages(encoded),
        )
        entries = _entries(hit.blocks, hit.checkpoint)
        woken = sum(len(entry.pages) for entry in entries if not entry.users)
        if sum(counts) + woken + spare > pool.available:
            return None
        pool.use(entries)
        state, kv, cross = map(pool.take, counts)
        return Holding(state, shared + kv, cross, list(hit.blocks), hit.checkpoint)

    def improve(self, holding: Holding, hit: Hit) -> None:
        """Move a sequence that has not yet started on to a deeper hit. This takes no free page."""
        self.pool.use(_entries(hit.blocks, hit.checkpoint))
        for index in range(len(holding.blocks), len(hit.blocks)):
            self._share(holding, index, hit.blocks[index])
        self.pool.leave(_entries(holding.blocks, holding.checkpoint))
        holding.blocks, holding.checkpoint = list(hit.blocks), hit.checkpoint

    def restore(self, holding: Holding, position: int) -> Moves:
        """The copies that let a sequence start at its hit."""
        checkpoint, holding.checkpoint = holding.checkpoint, None
        if checkpoint is None:
            return []
        checkpoint.proven, checkpoint.worth = True, self._worth(position, position)
        self._copying.append(checkpoint)
        return list(zip(checkpoint.pages, self._changing(holding, position), strict=True))

    def grow(self, holding: Holding, tokens: int) -> bool:
        missing = self.layout.kv_pages(tokens) - len(holding.kv)
        if 0 < missing <= self.pool.available:
            holding.kv += self.pool.take(missing)
            return True
        return missing <= 0

    def publish(self, holding: Holding, keys: Keys, position: int) -> int:
        """Index the whole blocks before `position`. One that is there already replaces the
        sequence's own page. Return the number of its first KV pages that stay as they were."""
        size, blocks, unchanged = self.block_tokens, holding.blocks, len(holding.kv)
        worth = 0 if self.layout.state_pages else size  # KV alone is no place to resume from
        for index in range(len(blocks), position // size):
            parent = blocks[-1] if blocks else self.prefixes
            key = tuple(keys[index * size : (index + 1) * size])
            if block := parent.children.get(key):
                self.pool.use([block])
                self._share(holding, index, block)
                unchanged = min(unchanged, index)
            else:
                block = self.pool.cache(parent, key, holding.kv[index : index + 1], worth)
            blocks.append(block)
        return unchanged

    def save(self, holding: Holding, keys: Keys, position: int, gain: int) -> Moves:
        """Take a checkpoint if there is room. It is `gain` tokens past the sequence's last one."""
        (parent, key), sources = (
            self._place(holding, keys, position),
            self._changing(holding, position),
        )
        if not sources or key in parent.children:
            return []
        worth = self._worth(position, gain)
        if (pages := self.pool.take_for_cache(len(sources), worth)) is None:
            return []
        self._copying.append(self.pool.cache(parent, key, pages, worth))
        return list(zip(sources, pages, strict=True))

    def bequeath(self, holding: Holding, keys: Keys, position: int, gain: int) -> None:
        """Make a checkpoint of the pages of a sequence that is about to be released."""
        (parent, key), pages = (
            self._place(holding, keys, position),
            self._changing(holding, position),
        )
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

    def release(self, holding: Holding) -> None:
        self.pool.give(holding.state + holding.kv[len(holding.blocks) :] + holding.cross)
        self.pool.leave(_entries(holding.blocks, holding.checkpoint))
        self.pool.trim(self.pool.most_idle)

    def clear(self) -> bool:
        """Forget all that no sequence uses, and say whether that was everything."""
        self.pool.trim(0)
        return not (self.prefixes.children or self.encoded.children)

    def _share(self, holding: Holding, index: int, block: Entry) -> None:
        self.pool.give(holding.kv[index : index + 1])
        holding.kv[index : index + 1] = block.pages

    def _changing(self, holding: Holding, position: int) -> list[int]:
        """The pages that hold something from before `position`, and that its token writes to."""
        index, partial = divmod(position, self.block_tokens)
        return holding.state + holding.kv[index : index + (partial > 0)]

    def _place(self, holding: Holding, keys: Keys, position: int) -> tuple[Entry, Hashable]:
        depth = position // self.block_tokens
        parent = holding.blocks[depth - 1] if depth else self.prefixes
        return parent, tuple(keys[depth * self.block_tokens : position])

    def _worth(self, position: int, gain: int) -> float:
        if not self.layout.state_pages:
            return position % self.block_tokens  # the blocks answer for the rest
        return gain / self.layout.sequence_pages(gain)


def _entries(blocks: Sequence[Entry], checkpoint: Entry | None) -> list[Entry]:
    return [checkpoint, *reversed(blocks)] if checkpoint else [*reversed(blocks)]
