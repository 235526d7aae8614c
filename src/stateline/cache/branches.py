"""Finds the positions at which prompts part, since a checkpoint there serves them all."""

from stateline.cache.memory import Keys

STRIDE = 32  # a branch is found to within this many tokens
_REMEMBERED = 2**17  # prefixes; the latest this many always are, and up to as many again


class Branches:
    """It goes by hashes alone: a collision would only waste a checkpoint."""

    def __init__(self) -> None:
        self._recent: dict[int, bool] = {}  # whether prompts part after this prefix
        self._older: dict[int, bool] = {}

    def note(self, keys: Keys) -> list[int]:
        """Compare a prompt with the earlier ones. Return its prefixes' hashes, for `along`."""
        if len(self._recent) > _REMEMBERED:
            self._older, self._recent = self._recent, {}
        chain = [0]
        for start in range(0, len(keys) - STRIDE + 1, STRIDE):
            chain.append(hash((chain[-1], *keys[start : start + STRIDE])))
        prefixes, deepest_seen = chain[1:], None
        for prefix in prefixes:
            if prefix in self._recent or prefix in self._older:
                deepest_seen = prefix
            self._recent[prefix] = self._parts(prefix)
        if deepest_seen is not None:
            self._recent[deepest_seen] = True
        return prefixes

    def along(self, prefixes: list[int]) -> list[int]:
        return [STRIDE * count for count, prefix in enumerate(prefixes, 1) if self._parts(prefix)]

    def _parts(self, prefix: int) -> bool:
        return self._recent.get(prefix) or self._older.get(prefix, False)
