"""Decides which sequence is admitted next, and which is preempted.

A call is one `generate` or HTTP request: its prompts times their choices. Calls get max-min fair
shares of the batch, so that a large call delays no small one. Within a call, the order is FCFS.
"""

from collections import OrderedDict
from collections.abc import Iterator
from dataclasses import dataclass, field

from stateline.engine.sequence import Sequence


@dataclass(eq=False)
class _Call:
    """The sequences of one call."""

    running: dict[int, Sequence] = field(default_factory=dict)
    waiting: OrderedDict[int, Sequence] = field(default_factory=OrderedDict)


class FairQueue:
    """The running and the waiting sequences, by id. No operation's cost grows with the queue."""

    def __init__(self) -> None:
        self.running: dict[int, Sequence] = {}  # in the order of their admission
        self.waiting: dict[int, Sequence] = {}
        self._calls: dict[int, _Call] = {}
        # The calls with a waiting sequence, by how many they have running.
        self._queues: dict[int, OrderedDict[_Call, None]] = {}
        self._large: set[_Call] = set()  # the calls with more than one running

    def add(self, sequence: Sequence, *, at_front: bool = False) -> None:
        call = self._calls.setdefault(sequence.request.call_id, _Call())
        self.waiting[sequence.id] = call.waiting[sequence.id] = sequence
        self._enqueue(call)
        if at_front:
            call.waiting.move_to_end(sequence.id, last=False)
            self._queues[len(call.running)].move_to_end(call, last=False)

    def in_order(self) -> Iterator[Sequence]:
        """Yield each call's oldest waiting sequence, from the calls with the fewest running."""
        for running in sorted(self._queues):
            for call in self._queues[running]:
                yield next(iter(call.waiting.values()))

    def admit(self, sequence: Sequence) -> None:
        """Move a sequence to the running ones, and its call to the back of the queue."""
        self._dequeue(call := self._calls[sequence.request.call_id])
        del self.waiting[sequence.id], call.waiting[sequence.id]
        self.running[sequence.id] = call.running[sequence.id] = sequence
        if len(call.running) > 1:
            self._large.add(call)
        self._enqueue(call)

    def remove(self, sequence: Sequence) -> None:
        call = self._calls[sequence.request.call_id]
        if sequence.id in call.running or len(call.waiting) == 1:
            self._dequeue(call)
        for sequences in (self.running, self.waiting, call.running, call.waiting):
            sequences.pop(sequence.id, None)
        if len(call.running) < 2:
            self._large.discard(call)
        self._enqueue(call)
        if not (call.running or call.waiting):
            del self._calls[sequence.request.call_id]

    def victim(self) -> Sequence:
        """Return the sequence to preempt: the youngest of the largest call."""
        largest = max(self._large, key=_size_then_youth, default=None)
        return next(reversed((largest.running if largest else self.running).values()))

    def is_crowded_out(self, sequence: Sequence) -> bool:
        """Whether another call runs at least two more sequences than this one's does."""
        own = len(self._calls[sequence.request.call_id].running)
        return any(len(call.running) > own + 1 for call in self._large)

    def _enqueue(self, call: _Call) -> None:
        if call.waiting:
            self._queues.setdefault(len(call.running), OrderedDict())[call] = None

    def _dequeue(self, call: _Call) -> None:
        if call.waiting:
            del (queue := self._queues[len(call.running)])[call]
            if not queue:
                del self._queues[len(call.running)]


def _size_then_youth(call: _Call) -> tuple[int, int]:
    return len(call.running), next(reversed(call.running))
