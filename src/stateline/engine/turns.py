"""Whose sequence is admitted next, and whose is preempted.

A group is the sequences of one request: its prompts times its choices. Groups share the engine
evenly, so that nobody waits for another's bulk. Within a group, the oldest sequence goes first.
"""

from collections import OrderedDict
from collections.abc import Iterator
from dataclasses import dataclass, field

from stateline.engine.sequence import Sequence


@dataclass(eq=False)
class _Group:
    running: dict[int, Sequence] = field(default_factory=dict)
    waiting: OrderedDict[int, Sequence] = field(default_factory=OrderedDict)


class Turns:
    """The running and the waiting sequences, by id. No step's work depends on how many wait."""

    def __init__(self) -> None:
        self.running: dict[int, Sequence] = {}  # in the order of their admission
        self.waiting: dict[int, Sequence] = {}
        self._groups: dict[int, _Group] = {}
        # The groups with a waiting sequence, by how many they have running.
        self._queues: dict[int, OrderedDict[_Group, None]] = {}
        self._several: set[_Group] = set()  # the groups with more than one running

    def add(self, sequence: Sequence, *, at_front: bool = False) -> None:
        request = sequence.request
        group = self._groups.setdefault(request.group, _Group())
        self.waiting[request.id] = group.waiting[request.id] = sequence
        self._enqueue(group)
        if at_front:
            group.waiting.move_to_end(request.id, last=False)
            self._queues[len(group.running)].move_to_end(group, last=False)

    def in_turn(self) -> Iterator[Sequence]:
        """Each group's oldest waiting sequence, from the groups with the fewest running."""
        for share in sorted(self._queues):
            for group in self._queues[share]:
                yield next(iter(group.waiting.values()))

    def admit(self, sequence: Sequence) -> None:
        """Its group goes to the back of the queue."""
        request = sequence.request
        self._dequeue(group := self._groups[request.group])
        del self.waiting[request.id], group.waiting[request.id]
        self.running[request.id] = group.running[request.id] = sequence
        if len(group.running) > 1:
            self._several.add(group)
        self._enqueue(group)

    def remove(self, sequence: Sequence) -> None:
        request = sequence.request
        group = self._groups[request.group]
        if request.id in group.running or len(group.waiting) == 1:
            self._dequeue(group)
        for sequences in (self.running, self.waiting, group.running, group.waiting):
            sequences.pop(request.id, None)
        if len(group.running) < 2:
            self._several.discard(group)
        self._enqueue(group)
        if not (group.running or group.waiting):
            del self._groups[request.group]

    def victim(self) -> Sequence:
        """The youngest of the largest group. The oldest of all is the victim only if alone."""
        largest = max(self._several, key=_size_then_youth, default=None)
        return next(reversed((largest.running if largest else self.running).values()))

    def is_crowded_out(self, sequence: Sequence) -> bool:
        """Whether another group could give a waiting sequence a place, and have no fewer."""
        own = len(self._groups[sequence.request.group].running)
        return any(len(group.running) > own + 1 for group in self._several)

    def _enqueue(self, group: _Group) -> None:
        if group.waiting:
            self._queues.setdefault(len(group.running), OrderedDict())[group] = None

    def _dequeue(self, group: _Group) -> None:
        if group.waiting:
            del (queue := self._queues[len(group.running)])[group]
            if not queue:
                del self._queues[len(group.running)]


def _size_then_youth(group: _Group) -> tuple[int, int]:
    return len(group.running), next(reversed(group.running))
