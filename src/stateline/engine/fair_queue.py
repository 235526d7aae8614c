"""Decides which sequence is admitted next, and which is preempted.

A call is one `generate` or HTTP request: its prompts times their choices. Calls get max-min fair
shares of the batch, so that a large call delays no small one. Within a call, the order is FCFS.
Priority comes before all of that: a lower number is admitted first, and preempted last.
"""

from bisect import bisect_left, insort
from collections import Counter, OrderedDict
from collections.abc import Iterator
from dataclasses import dataclass, field

from stateline.engine.sequence import Sequence


@dataclass(eq=False)
class _Call:
    """The sequences of one call that have one priority."""

    priority: int
    running: dict[int, Sequence] = field(default_factory=dict)
    waiting: OrderedDict[int, Sequence] = field(default_factory=OrderedDict)

    @property
    def rank(self) -> tuple[int, int]:
        """The call with the lowest rank is admitted first."""
        return self.priority, len(self.running)


class FairQueue:
    """The running and the waiting sequences, by id. No operation walks those that wait."""

    def __init__(self) -> None:
        self.running: dict[int, Sequence] = {}  # in the order of their admission
        self.waiting: dict[int, Sequence] = {}
        self._calls: dict[tuple[int, int], _Call] = {}
        # The calls with a waiting sequence, by rank.
        self._queues: dict[tuple[int, int], OrderedDict[_Call, None]] = {}
        self._ranks: list[tuple[int, int]] = []  # of those queues, sorted
        self._large: set[_Call] = set()  # the calls with more than one running
        self._priorities: Counter[int] = Counter()  # of the running sequences

    def add(self, sequence: Sequence, *, at_front: bool = False) -> None:
        call = self._calls.setdefault(_call_key(sequence), _Call(sequence.request.priority))
        self.waiting[sequence.id] = call.waiting[sequence.id] = sequence
        self._enqueue(call)
        if at_front:
            call.waiting.move_to_end(sequence.id, last=False)
            self._queues[call.rank].move_to_end(call, last=False)

    def in_order(self) -> Iterator[Sequence]:
        """Yield each call's oldest waiting sequence, from the calls with the fewest running.

        Only the best priority that waits has a turn.
        """
        for rank in self._ranks:
            if rank[0] != self._ranks[0][0]:
                return
            for call in self._queues[rank]:
                yield next(iter(call.waiting.values()))

    def admit(self, sequence: Sequence) -> None:
        """Move a sequence to the running ones, and its call to the back of the queue."""
        self._dequeue(call := self._calls[_call_key(sequence)])
        del self.waiting[sequence.id], call.waiting[sequence.id]
        self.running[sequence.id] = call.running[sequence.id] = sequence
        self._priorities[call.priority] += 1
        if len(call.running) > 1:
            self._large.add(call)
        self._enqueue(call)

    def remove(self, sequence: Sequence) -> None:
        call = self._calls[_call_key(sequence)]
        if sequence.id in call.running or len(call.waiting) == 1:
            self._dequeue(call)
        if sequence.id in call.running:
            self._priorities[call.priority] -= 1
            if not self._priorities[call.priority]:
                del self._priorities[call.priority]
        for sequences in (self.running, self.waiting, call.running, call.waiting):
            sequences.pop(sequence.id, None)
        if len(call.running) < 2:
            self._large.discard(call)
        self._enqueue(call)
        if not (call.running or call.waiting):
            del self._calls[_call_key(sequence)]

    def victim(self) -> Sequence:
        """Return the sequence to preempt: the youngest of the worst priority's largest call."""
        worst = max(self._priorities)
        large = (call for call in self._large if call.priority == worst)
        largest = max(large, key=_size_then_youth, default=None)
        youngest_first = reversed((largest.running if largest else self.running).values())
        return next(seq for seq in youngest_first if seq.request.priority == worst)

    def is_crowded_out(self, sequence: Sequence) -> bool:
        """Whether a worse priority is running, or an equal call has two more running than its."""
        priority, own = self._calls[_call_key(sequence)].rank
        if max(self._priorities, default=priority) > priority:
            return True
        return any(call.rank > (priority, own + 1) for call in self._large)

    def _enqueue(self, call: _Call) -> None:
        if call.waiting:
            if call.rank not in self._queues:
                insort(self._ranks, call.rank)
            self._queues.setdefault(call.rank, OrderedDict())[call] = None

    def _dequeue(self, call: _Call) -> None:
        if call.waiting:
            del (queue := self._queues[call.rank])[call]
            if not queue:
                del self._queues[call.rank], self._ranks[bisect_left(self._ranks, call.rank)]


def _call_key(sequence: Sequence) -> tuple[int, int]:
    return sequence.request.call_id, sequence.request.priority


def _size_then_youth(call: _Call) -> tuple[int, int]:
    return len(call.running), next(reversed(call.running))
