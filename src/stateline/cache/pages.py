"""One free list for every kind of memory."""

from dataclasses import dataclass, field

from stateline.cache.layout import Layout


@dataclass(slots=True)
class Holding:
    """The pages of one sequence."""

    state: list[int] = field(default_factory=list)
    kv: list[int] = field(default_factory=list)


class PagePool:
    def __init__(self, layout: Layout, size: int) -> None:
        self.layout = layout
        self.size = size
        # A stack: a page that was used before is used first, so a CPU arena touches little memory.
        self.free = list(reversed(range(size)))

    @property
    def usage(self) -> float:
        return 1 - len(self.free) / self.size

    def reserve(self, holding: Holding, tokens: int, spare: int = 0) -> bool:
        """Grow `holding` to hold `tokens` tokens, if that leaves `spare` pages. All or nothing."""
        state_pages = self.layout.state_pages - len(holding.state)
        kv_pages = max(0, self.layout.kv_pages(tokens) - len(holding.kv))
        if state_pages + kv_pages + spare > len(self.free):
            return False
        if state_pages:
            holding.state += self._take(state_pages)
        if kv_pages:
            holding.kv += self._take(kv_pages)
        return True

    def release(self, holding: Holding) -> None:
        self.free += reversed(holding.state + holding.kv)
        holding.state, holding.kv = [], []

    def _take(self, count: int) -> list[int]:
        pages = self.free[-count:]
        del self.free[-count:]
        return pages[::-1]
