"""Finds the positions at which prompts part, since a checkpoint there serves them all.

It goes by hashes alone: a collision would only waste a checkpoint.
"""

from bisect import bisect_left
from itertools import accumulate

from stateline.cache.manager import Keys

STRIDE = 32  # a branch is found to within this many tokens
_REMEMBERED = 2**17  # prefixes; the latest this many always are, and up to as many again


class Prefixes:
    """The hashes of a prompt's first 0, 1, 2... strides."""

    def __init__(self, keys: Keys) -> None:
        strides = zip(*[iter(keys)] * STRIDE, strict=False)
        self.hashes = list(accumulate(strides, lambda *both: hash(both), initial=0))

    def hash_before(self, position: int, keys: Keys) -> int:
        strides = position // STRIDE
        return hash((self.hashes[strides], *keys[strides * STRIDE : position]))


class Branches:
    def __init__(self) -> None:
        self._recent: set[int] = set()
        self._older: set[int] = set()
        self._partings: set[int] = set()  # those after which prompts part

    def note(self, prefixes: Prefixes) -> None:
        """Compare a prompt with the earlier ones."""
        if len(self._recent) > _REMEMBERED:
            self._partings &= self._recent
            self._older, self._recent = self._recent, set()
        hashes = prefixes.hashes
        seen = bisect_left(hashes, True, key=self._is_new)
        if seen > 1:
            self._partings.add(hashes[seen - 1])
        self._recent.update(hashes)

    def along(self, prefixes: Prefixes) -> list[int]:
        partings = self._partings
        return [STRIDE * at for at, prefix in enumerate(prefixes.hashes) if prefix in partings]

    def _is_new(self, prefix: int) -> bool:
        return prefix not in self._recent and prefix not in self._older
