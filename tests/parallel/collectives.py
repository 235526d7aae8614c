"""Process groups for ranks that are threads, which take turns.

Side by side, threads would fight for the GIL at every operation, and gloo's would spin. So a rank
holds `turn` while it runs, and gives it up only to wait for a message.
"""

from collections import defaultdict, deque
from threading import Condition
from types import SimpleNamespace

import torch

from stateline.distributed import Group, Ranks


class InMemoryGroup:
    """The methods of a gloo `ProcessGroup` that `Group` calls."""

    def __init__(self, rank, size, mail, turn):
        self._rank, self._size, self._mail, self._turn = rank, size, mail, turn

    def name(self):
        return "gloo"

    def allreduce(self, tensors, options):
        (x,) = tensors
        x.copy_(sum(self._exchange(x)))

    def _allgather_base(self, stacked, x, options):
        torch.cat(self._exchange(x), out=stacked)

    def send(self, tensors, rank, tag):
        """As in gloo, the tensor is read only when it is received, and `wait` waits for that."""
        (x,), box = tensors, self._mail[tag, self._rank, rank]
        self._post(box, x)
        return SimpleNamespace(wait=lambda: self._wait(lambda: all(it is not x for it in box)))

    def recv(self, tensors, rank, tag):
        (x,) = tensors
        return SimpleNamespace(wait=lambda: x.copy_(self._take(tag, rank, like=x)))

    def _exchange(self, x):
        own, ranks = x.clone(), range(self._size)
        for rank in ranks:
            self._post(self._mail["collective", self._rank, rank], own)
        return [self._take("collective", rank, like=x) for rank in ranks]

    def _post(self, box, x):
        box.append(x)
        self._turn.notify_all()

    def _take(self, tag, rank, like):
        self._wait(lambda: self._mail[tag, rank, self._rank])
        x = self._mail[tag, rank, self._rank].popleft()
        assert (x.shape, x.dtype) == (like.shape, like.dtype), "the ranks are out of step"
        self._turn.notify_all()
        return x

    def _wait(self, condition):
        assert self._turn.wait_for(condition, 300), "the ranks wait for each other"


def join_in_memory(tensor, stages):
    """Return every worker's `Ranks`, and the lock that one must hold to run."""
    turn, mail = Condition(), defaultdict(lambda: defaultdict(deque))

    def group(name, rank, size):
        processes = InMemoryGroup(rank, size, mail[name], turn)
        return Group(rank, size, processes) if size > 1 else Group()

    ranks = [
        Ranks(group(f"stage{stage}", rank, tensor), group(f"tp{rank}", stage, stages))
        for stage in range(stages)
        for rank in range(tensor)
    ]
    return ranks, turn
