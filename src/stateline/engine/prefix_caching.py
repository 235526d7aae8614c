"""Decides where a sequence starts, where it leaves checkpoints, and when it waits for another."""

from heapq import nlargest
from itertools import pairwise

from stateline.cache.manager import CacheHit, CacheManager, Moves
from stateline.cache.snapshot_policy import Branches
from stateline.engine.sequence import Sequence, Stop
from stateline.protocol.worker_messages import CachedEncoderOutput, SchedulerOutput

LEAST_GAIN = 16  # fewer tokens are computed again sooner than a checkpoint is copied twice
MOST_BRANCHES = 2  # that one sequence stops at


class Reuse:
    def __init__(self, memory: CacheManager, enabled: bool) -> None:
        self.memory = memory
        self.enabled = enabled
        self.branches = Branches()
        self._coming: dict[Stop, Sequence] = {}  # the checkpoints that are being computed
        self._awaited: set[Stop] = set()  # those of them that another sequence waits for

    @property
    def reserved_pages(self) -> int:
        """Room for the awaited checkpoints, which those who wait would otherwise fill."""
        return len(self._awaited) * self.memory.layout.sequence_pages(1)

    def note(self, sequence: Sequence) -> None:
        """Done on arrival, so that a batch's first prompt already knows what the others share."""
        if self.enabled and sequence.request.choice == 0:
            self.branches.note(sequence.prefixes)

    def match(self, sequence: Sequence) -> CacheHit:
        if not self._serves(sequence):
            return self.memory.miss
        keys, limit = sequence.keys, sequence.reusable
        sequence.matched = self.memory.follow(keys, limit, sequence.matched)
        return self.memory.match(keys, limit, sequence.matched)

    def begin(self, sequence: Sequence, plan: SchedulerOutput) -> bool:
        """Put a sequence at its hit, unless another is about to compute more of its prompt."""
        if sequence.awaited:
            if sequence.awaited in self._coming:
                return False
            hit = self.match(sequence)
            self.memory.improve(sequence.holding, hit)
            sequence.computed = hit.position
        stops = self._stops(sequence) if self._serves(sequence) else []
        coming = [s for s in stops if s in self._coming and s.position <= sequence.reusable]
        sequence.awaited = coming[-1] if coming else None
        if coming:
            self._awaited.add(coming[-1])
            return False
        sequence.stops, sequence.last_checkpoint = stops, sequence.computed
        for stop in stops:
            self._coming.setdefault(stop, sequence)
        plan.restores += self.memory.restore(sequence.holding, sequence.computed)
        return True

    def keep_inputs(self, sequence: Sequence) -> list[CachedEncoderOutput]:
        request = sequence.request
        return [
            CachedEncoderOutput(
                *self.memory.keep_encoded((request.cache_salt, given.digest), given.length)
            )
            if self._serves(sequence)
            else CachedEncoderOutput([], False)
            for given in request.encoder_inputs
        ]

    def commit(self, prefilled: list[Sequence], plan: SchedulerOutput) -> None:
        """Offer what the plan's chunks compute to the plans after it."""
        for sequence in filter(self._serves, prefilled):
            unchanged = self.memory.publish(sequence.holding, sequence.keys, sequence.computed)
            sequence.kv_pages_sent = min(sequence.kv_pages_sent, unchanged)
            while sequence.stops and sequence.stops[0].position < sequence.computed:
                plan.saves += self._save(sequence)
        self.memory.end_plan()

    def release(self, sequence: Sequence) -> None:
        """What a sequence leaves behind serves its next turn, or itself after a preemption."""
        while sequence.stops:
            self._pass_stop(sequence)
        if self._serves(sequence) and sequence.started:
            keys, position = sequence.keys, sequence.final_position
            self.memory.publish(sequence.holding, keys, position)
            if (gain := position - sequence.last_checkpoint) >= LEAST_GAIN:
                self.memory.bequeath(sequence.holding, keys, position, gain)
        self.memory.release(sequence.holding)

    def discard(self, sequence: Sequence) -> None:
        """Withdraw what a sequence with a NaN has written, and keep nothing more of it."""
        if self._serves(sequence):
            self.memory.forget(sequence.keys, sequence.cached_tokens)
            for given in sequence.request.encoder_inputs:
                self.memory.forget_encoded((sequence.request.cache_salt, given.digest))
        sequence.failed = True

    def blame_cache(self, sequence: Sequence) -> None:
        """A sequence has passed without the cache, so its NaN came from what it had read there."""
        self.memory.forget(sequence.keys, 0)
        sequence.retrying = False

    def clear(self) -> bool:
        self.branches = Branches()
        return self.memory.clear()

    def _serves(self, sequence: Sequence) -> bool:
        return self.enabled and not (sequence.failed or sequence.retrying)

    def _stops(self, sequence: Sequence) -> list[Stop]:
        request, keys, last = sequence.request, sequence.keys, sequence.computed
        branches = [at for at in self.branches.along(sequence.prefixes) if at > last]
        widest = nlargest(MOST_BRANCHES, pairwise([last, *branches]), lambda gap: gap[1] - gap[0])
        # A hit leaves a token to compute, so the prompt's own checkpoint is one short of its end.
        end, stops = len(request.prompt) - 1, []
        for position in sorted({*request.boundaries, *(at for _, at in widest), end}):
            if last + LEAST_GAIN <= position <= end:
                stops.append(Stop(position, sequence.prefixes.hash_before(position, keys)))
                last = position
        return stops

    def _save(self, sequence: Sequence) -> Moves:
        awaited = sequence.stops[0] in self._awaited
        position = self._pass_stop(sequence)
        gain, sequence.last_checkpoint = position - sequence.last_checkpoint, position
        holding, keys, spare = sequence.holding, sequence.keys, self.reserved_pages
        return self.memory.save(holding, keys, position, gain, awaited=awaited, spare=spare)

    def _pass_stop(self, sequence: Sequence) -> int:
        stop = sequence.stops.pop(0)
        if self._coming.get(stop) is sequence:
            del self._coming[stop]
            self._awaited.discard(stop)
        return stop.position
