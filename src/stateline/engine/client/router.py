"""Chooses the replica for each request, by its prefix and by load.

The router remembers which prompts it has sent where, and never asks a replica what it still has.
So it may be wrong about a cache, which costs only time.
"""

import time
from bisect import bisect_left
from collections import Counter
from collections.abc import Mapping
from functools import cache, partial

from stateline.cache.radix_tree import Keys
from stateline.cache.snapshot_policy import STRIDE, PrefixHashes, SnapshotPoint
from stateline.engine.cache_keys import prompt_keys
from stateline.protocol.engine_messages import EngineRequest

# A replica is much busier if it has this many times the sequences of another, and so many more.
BUSIER_RATIO, BUSIER_BY = 1.25, 8
# A batch often ends all at once, and its clients come straight back. So a replica's highest load
# fades with this half-life, and the lull doesn't draw other replicas' chats away from their caches.
_PEAK_HALF_LIFE_SECONDS = 2.0
# A prefix is popular once this many prompts have branched from it, and one more for each so many
# of its tokens. By then it is worth computing on every replica.
_POPULAR_BRANCHES, _TOKENS_PER_BRANCH = 2, 256
_HISTORY = 2**18  # a replica's latest this many prefixes are remembered, and up to as many again


class _HashedPrompt:
    """The hashes of a prompt's prefixes. Without `keys`, it matches nothing."""

    def __init__(self, keys: Keys) -> None:
        hashes = PrefixHashes(keys)
        self.length, self.strides = len(keys), hashes.hashes
        self.point_at = cache(partial(hashes.point_at, keys=keys))  # each replica asks the same

    def worth_remembering(self, boundaries: tuple[int, ...]) -> list[int]:
        """Add the likely ends of shared prefixes to the strides, which would miss a short turn."""
        ends = [at for at in (*boundaries, self.length) if 0 < at <= self.length]
        return [*self.strides, *(self.point_at(at).prefix_hash for at in ends)]


class _ReplicaHistory:
    """What one replica has been sent."""

    def __init__(self) -> None:
        self.sequences = 0
        self._peak, self._peak_time = 0.0, 0.0
        self.forget_prefixes()

    def forget_prefixes(self) -> None:
        self._recent, self._older = set[int](), set[int]()

    def add(self, prefix_hashes: list[int], sequences: int, load: int, now: float) -> None:
        if len(self._recent) > _HISTORY:
            self._older, self._recent = self._recent, set()
        self._recent.update(prefix_hashes)
        self.sequences += sequences
        self.note_load(load + sequences, now)

    def note_load(self, load: int, now: float) -> float:
        """Take in the present load, and return the highest of late."""
        faded = self._peak * 0.5 ** ((now - self._peak_time) / _PEAK_HALF_LIFE_SECONDS)
        self._peak, self._peak_time = max(load, faded), now
        return self._peak

    def longest_prefix(self, prompt: _HashedPrompt) -> SnapshotPoint:
        """Find the last whole stride that is known, and then any known end within the next."""
        strides = bisect_left(prompt.strides, True, lo=1, key=self._is_new) - 1
        start = strides * STRIDE
        for position in range(min(start + STRIDE - 1, prompt.length), start, -1):
            if not self._is_new((point := prompt.point_at(position)).prefix_hash):
                return point
        return SnapshotPoint(start, prompt.strides[strides])

    def _is_new(self, prefix_hash: int) -> bool:
        return prefix_hash not in self._recent and prefix_hash not in self._older


class Router:
    """Sends a request to the replica that has its prefix, unless that one is much busier.

    A popular prefix, such as a system prompt, doesn't count: it would draw every new chat to one
    replica.
    """

    def __init__(self, replicas: int, *, by_prefix: bool) -> None:
        self._histories = [_ReplicaHistory() for _ in range(replicas)]
        self._by_prefix = by_prefix
        self._branches = Counter[int]()  # by prefix: the prompts that went on differently from it

    def route(self, request: EngineRequest, loads: Mapping[int, int]) -> int:
        """Choose among the replicas in `loads`, which has the open sequences of each."""
        if len(loads) == 1:
            return next(iter(loads))
        now, histories = time.monotonic(), self._histories
        prompt = _HashedPrompt(prompt_keys(request) if self._by_prefix else [])
        matches = {rank: histories[rank].longest_prefix(prompt) for rank in loads}
        if self._count_branch(max(matches.values()), prompt.length):
            matches = dict.fromkeys(loads, SnapshotPoint(0, 0))

        least = min(histories[rank].note_load(load, now) for rank, load in loads.items())
        chosen = min(
            (rank for rank, load in loads.items() if load <= BUSIER_RATIO * least + BUSIER_BY),
            key=lambda rank: (-matches[rank].position, loads[rank], histories[rank].sequences),
        )
        hashes = prompt.worth_remembering(request.boundaries)
        histories[chosen].add(hashes, request.params.n, loads[chosen], now)
        return chosen

    def forget_prefixes(self) -> None:
        self._branches.clear()
        for history in self._histories:
            history.forget_prefixes()

    def _count_branch(self, match: SnapshotPoint, length: int) -> bool:
        """Note that a prompt of this length goes on from `match`. Return whether that's popular."""
        if match.position == length:
            return False
        if len(self._branches) > _HISTORY:
            self._branches.clear()
        self._branches[match.prefix_hash] += 1
        enough = _POPULAR_BRANCHES + match.position // _TOKENS_PER_BRANCH
        return self._branches[match.prefix_hash] > enough
