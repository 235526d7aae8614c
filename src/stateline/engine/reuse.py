"""Decides where a sequence starts, where it leaves checkpoints, and when it waits for another."""

from heapq import nlargest
from itertools import pairwise

from stateline.cache.branches import Branches
from stateline.cache.memory import Hit, Memory
from stateline.engine.sequence import Sequence, Stop
from stateline.plan import KeptInput, StepPlan

LEAST_GAIN = 16  # fewer tokens are computed again sooner than a checkpoint is copied twice
MOST_BRANCHES = 2  # that one sequence stops at


class Reuse:
    def __init__(self, memory: Memory, enabled: bool) -> None:
        self.memory = memory
        self.enabled = enabled
        self.branches = Branches()
        self._coming: dict[Stop, Sequence] = {}  # the checkpoints that are being computed

    def note(self, sequence: Sequence) -> None:
        """Done on arrival, so that a batch's first prompt already knows what the others share."""
        if self.enabled and sequence.request.choice == 0:
            sequence.prefixes = self.branches.note(sequence.keys)

    def match(self, sequence: Sequence) -> Hit:
        return self.memory.match(sequence.keys, sequence.reusable) if self.enabled else Hit()

    def begin(self, sequence: Sequence, plan: StepPlan) -> bool:
        """Put a sequence at its hit, unless another is about to compute more of its prompt."""
        if sequence.awaited:
            if sequence.awaited in self._coming:
                return False
            hit = self.match(sequence)
            self.memory.improve(sequence.holding, hit)
            sequence.computed = hit.position
        stops = self._stops(sequence) if self.enabled else []
        coming = [s for s in stops if s in self._coming and s.position <= sequence.reusable]
        sequence.awaited = coming[-1] if coming else None
        if coming:
            return False
        sequence.stops, sequence.last_checkpoint = stops, sequence.computed
        for stop in stops:
            self._coming.setdefault(stop, sequence)
        plan.restores += self.memory.restore(sequence.holding, sequence.computed)
        return True

    def keep_inputs(self, sequence: Sequence) -> list[KeptInput]:
        request = sequence.request
        return [
            KeptInput(*self.memory.keep_encoded((request.cache_salt, given.digest), given.length))
            if self.enabled
            else KeptInput([], False)
            for given in request.encoder_inputs
        ]

    def commit(self, prefilled: list[Sequence], plan: StepPlan) -> None:
        """Offer what the plan's chunks compute to the plans after it."""
        memory = self.memory
        for sequence in prefilled if self.enabled else ():
            keys = sequence.keys  # a copy of every token, if it has a salt or an image
            unchanged = memory.publish(sequence.holding, keys, sequence.computed)
            sequence.kv_pages_sent = min(sequence.kv_pages_sent, unchanged)
            while sequence.stops and sequence.stops[0].position < sequence.computed:
                position = self._pass_stop(sequence)
                gain, sequence.last_checkpoint = position - sequence.last_checkpoint, position
                plan.saves += memory.save(sequence.holding, keys, position, gain)
        memory.end_plan()

    def release(self, sequence: Sequence) -> None:
        """What a sequence leaves behind serves its next turn, or itself after a preemption."""
        while sequence.stops:
            self._pass_stop(sequence)
        if self.enabled and sequence.started:
            keys, position = sequence.keys, sequence.final_position
            self.memory.publish(sequence.holding, keys, position)
            if (gain := position - sequence.last_checkpoint) >= LEAST_GAIN:
                self.memory.bequeath(sequence.holding, keys, position, gain)
        self.memory.release(sequence.holding)

    def clear(self) -> bool:
        self.branches = Branches()
        return self.memory.clear()

    def _stops(self, sequence: Sequence) -> list[Stop]:
        request, keys, last = sequence.request, sequence.keys, sequence.computed
        branches = [at for at in self.branches.along(sequence.prefixes) if at > last]
        widest = nlargest(MOST_BRANCHES, pairwise([last, *branches]), lambda gap: gap[1] - gap[0])
        # A hit leaves a token to compute, so the prompt's own checkpoint is one short of its end.
        end, stops = len(request.prompt) - 1, []
        for position in sorted({*request.boundaries, *(at for _, at in widest), end}):
            if last + LEAST_GAIN <= position <= end:
                stops.append(Stop(position, hash(tuple(keys[:position]))))
                last = position
        return stops

    def _pass_stop(self, sequence: Sequence) -> int:
        stop = sequence.stops.pop(0)
        if self._coming.get(stop) is sequence:
            del self._coming[stop]
        return stop.position
