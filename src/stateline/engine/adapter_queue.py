"""Shares the device's slots among LoRA adapters, which wait their turn if there are too many."""

from collections import OrderedDict
from dataclasses import dataclass, field
from itertools import count

from stateline.engine.fair_queue import FairQueue
from stateline.engine.sequence import Sequence
from stateline.protocol.worker_messages import NewSequence


@dataclass(eq=False)
class _Slot:
    number: int
    digest: bytes | None = None  # of the adapter whose turn it is
    loaded: bytes | None = None  # and of the one that the workers hold
    turn: int = -1  # when that turn began
    running: int = 0
    quota: int = 0  # sequences that it may still admit while another adapter waits for it


@dataclass
class _Waiters:
    """The waiting sequences that have one adapter and one priority."""

    sequences: OrderedDict[int, Sequence] = field(default_factory=OrderedDict)
    is_held: bool = False  # kept out of the fair queue, for want of a slot


class AdapterQueue(FairQueue):
    """A fair queue in which a sequence is passed over while its adapter has no slot.

    Each adapter without one claims an idle slot, or else that of the oldest turn. A claimed slot
    admits only as many as were waiting when its turn began, and at most `turn_length`. So it soon
    falls idle, and nobody starves. It may be reloaded at once, since steps run in order.
    """

    def __init__(self, slots: int, turn_length: int) -> None:
        super().__init__()
        self._slots = [_Slot(number) for number in range(1, slots + 1)]
        self._turn_length, self._turns = turn_length, count()
        # By priority and digest. The first has gone longest without an admission.
        self._groups: OrderedDict[tuple[int, bytes], _Waiters] = OrderedDict()
        self._offered: dict[bytes, _Slot] = {}  # to the adapters that may be admitted

    def is_held(self, sequence: Sequence) -> bool:
        return bool((key := _group_key(sequence)) and self._groups[key].is_held)

    def add(self, sequence: Sequence, *, at_front: bool = False) -> None:
        if not (key := _group_key(sequence)):
            super().add(sequence, at_front=at_front)
            return
        group = self._groups.setdefault(key, _Waiters())
        self.waiting[sequence.id] = group.sequences[sequence.id] = sequence
        group.sequences.move_to_end(sequence.id, last=not at_front)
        if not group.is_held:
            super().add(sequence, at_front=at_front)
        if len(group.sequences) == 1:
            self._offer_slots()

    def admit(self, sequence: Sequence) -> None:
        super().admit(sequence)
        if key := _group_key(sequence):
            slot = self._offered[digest := key[1]]
            if slot.digest != digest:
                slot.digest, slot.turn = digest, next(self._turns)
                slot.quota = min(len(self._groups[key].sequences), self._turn_length)
            slot.running, slot.quota = slot.running + 1, slot.quota - 1
            sequence.adapter_slot = slot.number
            self._groups.move_to_end(key)
            self._leave_group(key, sequence)
            self._offer_slots()

    def remove(self, sequence: Sequence) -> None:
        if not (key := _group_key(sequence)):
            super().remove(sequence)
        elif sequence.id in self.running:
            super().remove(sequence)
            slot = self._slots[sequence.adapter_slot - 1]
            slot.running -= 1
            if not slot.running:
                self._offer_slots()
        else:
            if self.is_held(sequence):
                del self.waiting[sequence.id]
            else:
                super().remove(sequence)
            self._leave_group(key, sequence)
            if key not in self._groups:
                self._offer_slots()

    def send_adapter(self, sequence: Sequence, new: NewSequence) -> None:
        """Tell the workers a starting sequence's slot, with its adapter if they don't hold that."""
        if adapter := sequence.request.adapter:
            slot = self._slots[sequence.adapter_slot - 1]
            new.adapter_slot = slot.number
            if slot.loaded != adapter.digest:
                new.adapter, slot.loaded = adapter, adapter.digest

    def _leave_group(self, key: tuple[int, bytes], sequence: Sequence) -> None:
        del self._groups[key].sequences[sequence.id]
        if not self._groups[key].sequences:
            del self._groups[key]

    def _offer_slots(self) -> None:
        """Decide which groups may be admitted, and into which slots. Hold the others back."""
        wanted = {digest for _, digest in self._groups}
        self._offered = offered = {slot.digest: slot for slot in self._slots if slot.digest}
        claimable = iter(sorted(self._slots, key=lambda slot: _cost_of_claim(slot, wanted)))
        claims: dict[_Slot, int] = {}  # with the claimant's priority
        claimants = set()
        for (priority, digest), group in sorted(self._groups.items(), key=lambda it: it[0][0]):
            if digest not in offered and digest not in claimants:
                claimants.add(digest)
                if slot := next(claimable, None):
                    claims[slot] = priority
                    if not slot.running:
                        offered[digest] = slot
            slot = offered.get(digest)
            if slot and slot.digest == digest and slot in claims:
                self._hold(group, slot.quota <= 0 or claims[slot] < priority)
            else:
                self._hold(group, slot is None)

    def _hold(self, group: _Waiters, is_held: bool) -> None:
        if group.is_held != is_held:
            group.is_held = is_held
            for sequence in reversed(group.sequences.values()):
                if is_held:
                    super().remove(sequence)
                    self.waiting[sequence.id] = sequence
                else:
                    super().add(sequence, at_front=True)


def _group_key(sequence: Sequence) -> tuple[int, bytes] | None:
    request = sequence.request
    return (request.priority, request.adapter.digest) if request.adapter else None


def _cost_of_claim(slot: _Slot, wanted: set[bytes]) -> tuple[bool, bool, int]:
    """Idle slots come first, and of those, the ones whose adapters nobody waits for."""
    return bool(slot.running), not slot.running and slot.digest in wanted, slot.turn
