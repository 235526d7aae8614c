"""Copies between the arena and the host tier, as the scheduler sees them.

Workers run transfers on a side stream, one at a time and in order, each after the steps that were
sent before it. So a host page needs no protection, and an arena page needs it only from later
steps. A transfer is *settled* when the scheduler stops protecting it: later steps then wait for it
on the device. That costs nothing if a worker has reported its end, which is the usual cause.
"""

from collections import Counter, deque
from typing import NamedTuple

from stateline.cache.page_pool import PagePool
from stateline.cache.radix_tree import RadixNode


class PageTransfer(NamedTuple):
    """A store of whole pages to the host, or a load from it."""

    ticket: int  # a later transfer has a larger one
    to_host: bool
    arena_pages: list[int]
    host_pages: list[int]


class TransferQueue:
    """Numbers the transfers, and keeps what a store reads from eviction until it is settled."""

    def __init__(self, pool: PagePool) -> None:
        self.pool = pool
        # Tickets count this engine's transfers alone. Under torchrun, each process has a scheduler
        # that takes one rank's reports, so all must give a transfer the same ticket.
        self.last_ticket = 0
        self.settled = 0
        self.unsent: list[PageTransfer] = []
        self.unsettled: deque[tuple[int, RadixNode]] = deque()  # each with the node that it holds

    @property
    def held_pages(self) -> int:
        """The cached pages that could be evicted, but for a store."""
        holds = Counter(node for _, held in self.unsettled for node in held.path())
        return sum(len(node.pages) for node, count in holds.items() if node.refcount == count)

    def continue_after(self, earlier: "TransferQueue") -> None:
        """Take over from a replaced scheduler's queue. The next step waits for all that it sent."""
        self.settled = self.last_ticket = earlier.last_ticket + 1

    def store(self, node: RadixNode, arena_pages: list[int], host_pages: list[int]) -> None:
        """Queue a copy of pages that belong to `node` or to its ancestors."""
        self.pool.acquire(node.path())
        self._add(True, arena_pages, host_pages, node)

    def load(self, arena_pages: list[int], host_pages: list[int]) -> int:
        """Queue a copy into pages that the caller keeps until the returned ticket is settled."""
        self._add(False, arena_pages, host_pages, RadixNode())
        return self.last_ticket

    def take_unsent(self) -> list[PageTransfer]:
        unsent, self.unsent = self.unsent, []
        return unsent

    def settle(self, ticket: int) -> None:
        """Settle the transfers up to this one."""
        while self.unsettled and self.unsettled[0][0] <= ticket:
            self.settled, held = self.unsettled.popleft()
            self.pool.release(held.path())
            self.pool.trim(self.pool.max_evictable)

    def settle_all(self) -> bool:
        """Let the next step wait for every transfer. Return whether there was any."""
        pending = bool(self.unsettled)
        self.settle(self.last_ticket)
        return pending

    def _add(
        self, to_host: bool, arena_pages: list[int], host_pages: list[int], held: RadixNode
    ) -> None:
        self.last_ticket += 1
        self.unsent.append(PageTransfer(self.last_ticket, to_host, arena_pages, host_pages))
        self.unsettled.append((self.last_ticket, held))
