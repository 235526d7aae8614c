"""Connects sequences to the prefix cache: where each starts, and what it leaves behind."""

from stateline.cache.host_tier import HostTier
from stateline.cache.manager import CacheHit, CacheManager
from stateline.cache.page_pool import CachedEncoderOutput, PageCopies
from stateline.cache.snapshot_policy import (
    ANSWER_SNAPSHOTS,
    MIN_GAIN,
    SnapshotPoint,
    SnapshotPolicy,
)
from stateline.cache.transfers import TransferQueue
from stateline.engine.cache_keys import encoder_keys
from stateline.engine.prefix_loading import PrefixLoader
from stateline.engine.sequence import Sequence
from stateline.protocol.worker_messages import SchedulerOutput


class PrefixCaching:
    """The scheduler's use of the prefix cache. With it off, every lookup is a miss.

    A sequence waits if another is about to save a snapshot that it can use. So a batch's shared
    stem, or the prompt of `n` choices, is computed once.
    """

    def __init__(self, cache: CacheManager, enabled: bool, host_pages: int = 0) -> None:
        self.cache = cache
        self.enabled = enabled
        self.transfers = TransferQueue(cache.pool)
        self.host = HostTier(cache, self.transfers, host_pages) if host_pages else None
        self.loader = PrefixLoader(self.host) if self.host else None
        self._tiers = [cache, self.host.cache] if self.host else [cache]
        self.policy = SnapshotPolicy()
        self._in_progress: dict[SnapshotPoint, Sequence] = {}  # with the sequence that will save it
        self._awaited: set[SnapshotPoint] = set()  # those of them that another sequence waits for

    @property
    def reserved_pages(self) -> int:
        """Room for the awaited snapshots, which the waiting sequences would otherwise fill."""
        layout = self.cache.layout
        return sum(layout.state_pages_at(at.position) + layout.kv_pages(1) for at in self._awaited)

    def observe(self, sequence: Sequence) -> None:
        """Record a prompt on arrival, so that a batch's first knows what the others share."""
        if self.enabled and sequence.choice == 0:
            self.policy.observe(sequence.prefix_hashes)

    def lookup(self, sequence: Sequence) -> CacheHit:
        if not self._applies_to(sequence):
            return self.cache.miss
        keys, limit = sequence.keys, sequence.max_cached_tokens
        sequence.matched = self.cache.tree.longest_prefix(keys, limit, sequence.matched)
        return self.cache.find_hit(keys, limit, sequence.matched)

    def try_start(self, sequence: Sequence, step: SchedulerOutput) -> bool:
        """Restore a sequence at its hit. Return False if it should wait for a deeper one."""
        if sequence.awaited_snapshot:
            if sequence.awaited_snapshot in self._in_progress:
                return False
            sequence.move_to_deepest_hit(self.cache)
        loader = self.loader if self._applies_to(sequence) else None
        if loader and not loader.is_ready(sequence, self.reserved_pages):
            return False
        points = self._snapshot_points(sequence) if self._applies_to(sequence) else []
        usable = (point for point in points if point.position <= sequence.max_cached_tokens)
        sequence.awaited_snapshot = max(self._in_progress.keys() & set(usable), default=None)
        if sequence.awaited_snapshot:
            self._awaited.add(sequence.awaited_snapshot)
            return False
        sequence.snapshot_points, sequence.last_snapshot = points, sequence.num_prefilled_tokens
        for point in points:
            self._in_progress.setdefault(point, sequence)
        self._plan_answer_snapshot(sequence)
        step.restores += self.cache.restore_snapshot(sequence.pages, sequence.num_prefilled_tokens)
        self._write_through(sequence, sequence.num_prefilled_tokens)  # the host counts the use
        return True

    def encoder_outputs(self, sequence: Sequence) -> list[CachedEncoderOutput]:
        request, position = sequence.request, sequence.num_prefilled_tokens
        return [
            self.cache.cache_encoder_output(key, given.length)
            if self._applies_to(sequence) and given.is_needed_from(position)
            else CachedEncoderOutput([], filled=False)
            for key, given in zip(encoder_keys(request), request.encoder_inputs, strict=True)
        ]

    def cache_decodes(self, decoding: list[Sequence], step: SchedulerOutput) -> None:
        """Snapshot the answers that are due, at the position from which the step decodes."""
        for sequence in (seq for seq in decoding if len(seq.token_ids) >= seq.next_answer_snapshot):
            pages, keys, kept = sequence.pages, sequence.keys, sequence.answer_snapshots
            position = len(keys) + sequence.pending_samples - 2  # this step's sample is pending too
            self._cache_blocks(sequence, position)
            if len(kept) == ANSWER_SNAPSHOTS:
                self.cache.drop_snapshot(pages, keys, kept.pop(0))
            gain, spare = position - sequence.last_snapshot, self.reserved_pages
            copies = self.cache.save_snapshot(
                pages, keys, position, gain, awaited=False, spare=spare
            )
            if copies:
                step.saves += copies
                kept.append(position)
            self._plan_answer_snapshot(sequence)

    def cache_prefills(self, prefilled: list[Sequence], step: SchedulerOutput) -> None:
        """Cache what the step's chunks will compute, for the steps after it."""
        for sequence in filter(self._applies_to, prefilled):
            computed = sequence.num_prefilled_tokens
            self._cache_blocks(sequence, computed)
            while sequence.snapshot_points and sequence.snapshot_points[0].position < computed:
                step.saves += self._save_snapshot(sequence)
            if self.host:
                for key in encoder_keys(sequence.request):
                    self.host.store_encoder_output(key)
        self.cache.end_step()

    def cache_and_free(self, sequence: Sequence) -> None:
        """Cache a finished or preempted sequence, for its next turn or for its resumption."""
        while sequence.snapshot_points:
            self._pop_snapshot_point(sequence)
        if self.loader:
            self.loader.cancel(sequence)
        if self._applies_to(sequence) and sequence.started:
            keys, position = sequence.keys, sequence.final_position
            self.cache.cache_blocks(sequence.pages, keys, position)
            if (gain := position - sequence.last_snapshot) >= MIN_GAIN:
                self.cache.cache_finished(sequence.pages, keys, position, gain)
            self._write_through(sequence, position)
        self.cache.free(sequence.pages)

    def invalidate_written(self, sequence: Sequence) -> None:
        """Drop what a sequence with a NaN has cached, and cache nothing more of it."""
        # What it loaded counts too, since that may have been dropped while it was on its way.
        written_from = max(sequence.num_cached_tokens - sequence.num_loaded_tokens, 0)
        for tier in self._tiers if self._applies_to(sequence) else ():
            tier.invalidate(sequence.keys, written_from)
            for key in encoder_keys(sequence.request):
                tier.invalidate_encoder_output(key)
        sequence.failed = True

    def invalidate_read(self, sequence: Sequence) -> None:
        """Drop the whole prefix of a sequence that passed its retry: its NaN came from there."""
        for tier in self._tiers:
            tier.invalidate(sequence.keys, 0)
        sequence.retrying = False

    def clear(self) -> None:
        """Evict all that no sequence uses, and empty the host tier."""
        self.policy = SnapshotPolicy()
        self.evict_from_arena()
        if self.host:
            self.host.cache.pool.trim(0)

    def evict_from_arena(self) -> None:
        """Evict all that no sequence uses, as if the arena had filled."""
        self.transfers.settle_all()
        self.cache.pool.trim(0)

    def _applies_to(self, sequence: Sequence) -> bool:
        return self.enabled and not (sequence.failed or sequence.retrying)

    def _cache_blocks(self, sequence: Sequence, position: int) -> None:
        unchanged = self.cache.cache_blocks(sequence.pages, sequence.keys, position)
        sequence.kv_pages_sent = min(sequence.kv_pages_sent, unchanged)

    def _plan_answer_snapshot(self, sequence: Sequence) -> None:
        interval = sequence.request.snapshot_interval
        if interval and self._applies_to(sequence) and self.cache.layout.state_pages:
            sequence.next_answer_snapshot = len(sequence.token_ids) + interval

    def _snapshot_points(self, sequence: Sequence) -> list[SnapshotPoint]:
        request, hashes, keys = sequence.request, sequence.prefix_hashes, sequence.keys
        start = sequence.num_prefilled_tokens
        positions = self.policy.positions(hashes, start, len(request.prompt), request.boundaries)
        return [hashes.point_at(position, keys) for position in positions]

    def _save_snapshot(self, sequence: Sequence) -> PageCopies:
        awaited = sequence.snapshot_points[0] in self._awaited
        position = self._pop_snapshot_point(sequence)
        gain, sequence.last_snapshot = position - sequence.last_snapshot, position
        pages, keys, spare = sequence.pages, sequence.keys, self.reserved_pages
        copies = self.cache.save_snapshot(pages, keys, position, gain, awaited=awaited, spare=spare)
        self._write_through(sequence, position)
        return copies

    def _write_through(self, sequence: Sequence, position: int) -> None:
        if self.host and position:
            self.host.store_prefix(sequence.keys, position)

    def _pop_snapshot_point(self, sequence: Sequence) -> int:
        point = sequence.snapshot_points.pop(0)
        if self._in_progress.get(point) is sequence:
            del self._in_progress[point]
            self._awaited.discard(point)
        return point.position
