"""One free list for every kind of memory."""

from dataclasses import dataclass, field

from stateline.cache.layout import Layout


@dataclass(slots=True)
class Holding:
    """The pages of one sequence."""

    state: list[int] = field(default_factory=list)
    kv: list[int] = field(default_factory=list)
    cross: list[int] = field(default_factory=list)


class PagePool:
    def __init__(self, layout: Layout, size: int) -> None:
        self.layout = layout
        self.size = size
        # A stack: a page that was used before is used first, so a CPU arena touches little memory.
        self.free = list(reversed(range(size)))

    @property
    def usage(self) -> float:
        return 1 - len(self.free) / self.size

    def admit(self, tokens: int, encoded: int, spare: int) -> Holding | None:
        """Every kind of page for a new sequence, if that leaves `spare` pages. All or nothing."""
        layout = self.layout
        counts = layout.state_pages, layout.kv_pages(tokens), layout.cross_pages(encoded)
        return Holding(*map(self._take, counts)) if sum(counts) + spare <= len(self.free) else None

    def grow(self, holding: Holding, tokens: int) -> bool:
        missing = self.layout.kv_pages(tokens) - len(holding.kv)
        if 0 < missing <= len(self.free):
            holding.kv += self._take(missing)
            return True
        return missing <= 0

    def release(self, holding: Holding) -> None:
        self.free += reversed(holding.state + holding.kv + holding.cross)
        holding.state, holding.kv, holding.cross = [], [], []

    def _take(self, count: int) -> list[int]:
        first = len(self.free) - count
        pages = self.free[first:]
        del self.free[first:]
        return pages[::-1]
