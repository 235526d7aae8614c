"""A CPU's link to the host tier that is as slow as a side stream may be."""

import torch

from stateline.worker.offload.page_link import CpuLink
from tests.internals import workers_of


class LateEvent:
    def __init__(self, copies):
        self.copies, self.queries = copies, 0

    def query(self):
        """It is soon reported to have ended, as a faster rank would report it."""
        self.queries += 1
        return self.queries > 1


class LateLink(CpuLink):
    """A copy is made only when it is awaited. Until then, a load's pages are NaN."""

    def __init__(self, host):
        self.host, self.queued, self.ended = host.fill_(0xFF), [], 0

    def copy(self, target, to, source, pages):
        if source is self.host:
            # An earlier store comes first, so what it has yet to read is spared.
            unread = {page for *_, read in self.queued[self.ended :] for page in read}
            target[[page for page in to if page not in unread]] = 0xFF
        self.queued.append((target, to, source, pages))

    def record(self):
        return LateEvent(len(self.queued))

    def wait(self, event):
        for copy in self.queued[self.ended : event.copies]:
            super().copy(*copy)
        self.ended = max(self.ended, event.copies)


@torch.inference_mode()
def copying_late(llm):
    """Give each of a new engine's workers on a CPU a `LateLink`, and return the engine."""
    for worker in workers_of(llm):
        if worker.device.type == "cpu":
            worker.host_pages.link = LateLink(worker.host_pages.bytes)
    return llm
