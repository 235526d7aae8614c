"""Chooses where to snapshot a prompt's recurrent state: where later prompts will likely diverge.

Prompts are compared by hashes alone, since a collision would only waste a snapshot.
"""

from bisect import bisect_left
from collections.abc import Iterable
from heapq import nlargest
from itertools import accumulate, pairwise
from typing import NamedTuple

from stateline.cache.radix_tree import Keys

MIN_GAIN = 16  # tokens; recomputing fewer is faster than saving and restoring a snapshot
MAX_BRANCH_POINTS = 2  # that one prompt is snapshotted at
STRIDE = 32  # a branch point is found to within this many tokens
# A stop string cuts an answer at a place that the state has passed. So such an answer is
# snapshotted every so many tokens, and the latest few snapshots are kept.
ANSWER_INTERVAL = 40
ANSWER_SNAPSHOTS = 2
_HISTORY = 2**17  # the latest this many prefixes are remembered, and up to as many again


class SnapshotPoint(NamedTuple):
    """A position to snapshot. Prompts that agree up to there have equal points."""

    position: int
    prefix_hash: int


class PrefixHashes:
    """The hashes of a prompt's first 0, 1, 2... strides."""

    def __init__(self, keys: Keys) -> None:
        strides = zip(*[iter(keys)] * STRIDE, strict=False)
        self.hashes = list(accumulate(strides, lambda *both: hash(both), initial=0))

    def point_at(self, position: int, keys: Keys) -> SnapshotPoint:
        strides = position // STRIDE
        rest = keys[strides * STRIDE : position]
        return SnapshotPoint(position, hash((self.hashes[strides], *rest)))


class SnapshotPolicy:
    """Remembers recent prompts, to find the branch points at which they diverge."""

    def __init__(self) -> None:
        self._recent: set[int] = set()
        self._older: set[int] = set()
        self._branch_points: set[int] = set()

    def observe(self, prompt: PrefixHashes) -> None:
        """Record a prompt, and the point at which it diverges from the earlier ones."""
        if len(self._recent) > _HISTORY:
            self._branch_points &= self._recent
            self._older, self._recent = self._recent, set()
        seen = bisect_left(prompt.hashes, True, key=self._is_new)
        if seen > 1:
            self._branch_points.add(prompt.hashes[seen - 1])
        self._recent.update(prompt.hashes)

    def positions(
        self, prompt: PrefixHashes, start: int, length: int, boundaries: Iterable[int]
    ) -> list[int]:
        """Return where to snapshot a prompt that resumes at `start`: at a chat's `boundaries`,
        at the branch points that save the most, and at its end."""
        branch_points = [
            STRIDE * index
            for index, prefix in enumerate(prompt.hashes)
            if prefix in self._branch_points and STRIDE * index > start
        ]
        gaps = pairwise([start, *branch_points])
        widest = nlargest(MAX_BRANCH_POINTS, gaps, lambda gap: gap[1] - gap[0])
        end = length - 1  # a hit must leave a token to compute, for its logits
        chosen = [start]
        for position in sorted({*boundaries, *(at for _, at in widest), end}):
            if chosen[-1] + MIN_GAIN <= position <= end:
                chosen.append(position)
        return chosen[1:]

    def _is_new(self, prefix: int) -> bool:
        return prefix not in self._recent and prefix not in self._older
