"""Decides which sequence is admitted next, and which is preempted.

A group is the sequences of one call: its prompts times their choices. Groups get max-min fair
shares of the batch, so that a large call delays no small one. Within a group, the order is FCFS.
"""

from collections import OrderedDict
from collections.abc import Iterator
from dataclasses import dataclass, field

from stateline.engine.sequence import Sequence


@dataclass(eq=False)
class _SequenceGroup:
    running: dict[int, Sequence] = field(default_factory=dict)
    waiting: OrderedDict[int, Sequence] = field(default_factory=OrderedDict)


class FairQueue:
    """The running and the waiting sequences, by id. No operation's cost grows with the queue."""

    def __init__(self) -> None:
        self.running: dict[int, Sequence] = {}  # in the order of their admission
        self.waiting: dict[int, Sequence] = {}
        self._groups: dict[int, _SequenceGroup] = {}
        # The groups with a waiting sequence, by how many they have running.
        self._queues: dict[int, OrderedDict[_SequenceGroup, None]] = {}
        self._large: set[_SequenceGroup] = set()  # the groups with more than one running

    def add(self, sequence: Sequence, *, at_front: bool = False) -> None:
        group = self._groups.setdefault(sequence.request.group, _SequenceGroup())
        self.waiting[sequence.id] = group.waiting[sequence.id] = sequence
        self._enqueue(group)
        if at_front:
            group.waiting.move_to_end(sequence.id, last=False)
            self._queues[len(group.running)].move_to_end(group, last=False)

    def in_order(self) -> Iterator[Sequence]:
        """Yield each group's oldest waiting sequence, from the groups with the fewest running."""
        for running in sorted(self._queues):
            for group in self._queues[running]:
                yield next(iter(group.waiting.values()))

    def admit(self, sequence: Sequence) -> None:
        """Move a sequence to the running ones, and its group to the back of the queue."""
        self._dequeue(group := self._groups[sequence.request.group])
        del self.waiting[sequence.id], group.waiting[sequence.id]
        self.running[sequence.id] = group.running[sequence.id] = sequence
        if len(group.running) > 1:
            self._large.add(group)
        self._enqueue(group)

    def remove(self, sequence: Sequence) -> None:
        group = self._groups[sequence.request.group]
        if sequence.id in group.running or len(group.waiting) == 1:
            self._dequeue(group)
        for sequences in (self.running, self.waiting, group.running, group.waiting):
            sequences.pop(sequence.id, None)
        if len(group.running) < 2:
            self._large.discard(group)
        self._enqueue(group)
        if not (group.running or group.waiting):
            del self._groups[sequence.request.group]

    def victim(self) -> Sequence:
        """Return the sequence to preempt: the youngest of the largest group."""
        largest = max(self._large, key=_size_then_youth, default=None)
        return next(reversed((largest.running if largest else self.running).values()))

    def is_crowded_out(self, sequence: Sequence) -> bool:
        """Whether another group runs at least two more sequences than this one's does."""
        own = len(self._groups[sequence.request.group].running)
        return any(len(group.running) > own + 1 for group in self._large)

    def _enqueue(self, group: _SequenceGroup) -> None:
        if group.waiting:
            self._queues.setdefault(len(group.running), OrderedDict())[group] = None

    def _dequeue(self, group: _SequenceGroup) -> None:
        if group.waiting:
            del (queue := self._queues[len(group.running)])[group]
            if not queue:
                del self._queues[len(group.running)]


def _size_then_youth(group: _SequenceGroup) -> tuple[int, int]:
    return len(group.running), next(reversed(group.running))
