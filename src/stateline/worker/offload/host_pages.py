"""A rank's part of the host tier. `cache/transfers.py` gives the rules that it keeps."""

from collections import deque

import torch
from torch import Tensor

from stateline.cache.transfers import PageTransfer
from stateline.worker.offload.page_link import CopyEvent, CpuLink, DmaLink, PageLink


class HostPages:
    """Pinned pages of the arena's size, and the transfers that no step has yet waited for."""

    def __init__(self, pages: int, page_bytes: int, device: torch.device) -> None:
        self.link: PageLink = DmaLink(device) if device.type == "cuda" else CpuLink()
        self.bytes = self.link.pin(pages * page_bytes).view(pages, page_bytes)
        self.events: deque[tuple[int, CopyEvent]] = deque()  # each with its transfer's ticket
        self._awaited = -1

    def start(self, transfers: list[PageTransfer], arena: Tensor) -> None:
        for ticket, to_host, arena_pages, host_pages in transfers:
            if to_host:
                self.link.copy(self.bytes, host_pages, arena, arena_pages)
            else:
                self.link.copy(arena, arena_pages, self.bytes, host_pages)
            self.events.append((ticket, self.link.record()))

    def wait_for(self, ticket: int) -> None:
        """Make the device, and not the host, wait for the transfers up to this one."""
        if ticket <= self._awaited:
            return
        self._awaited, last = ticket, None
        while self.events and self.events[0][0] <= ticket:
            _, last = self.events.popleft()
        # If no later transfer has begun, wait for the whole stream. Ctrl-C may have come between
        # a copy and its event, and this covers that copy too.
        self.link.wait(last if self.events and last else self.link.record())
