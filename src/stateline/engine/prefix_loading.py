"""Brings a sequence's prefix and encoder outputs back from the host tier, before it starts."""

from typing import NamedTuple

from stateline.cache.host_tier import HostLoad, HostTier
from stateline.cache.radix_tree import RadixNode
from stateline.engine.cache_keys import encoder_keys
from stateline.engine.sequence import Sequence


class _Loading(NamedTuple):
    load: HostLoad
    entries: set[RadixNode]  # the host's, which it reads


class PrefixLoader:
    """Holds an admitted sequence back while its pages arrive. The other sequences go on.

    A sequence that wants what another is loading waits for that, and then finds it in the arena.
    """

    def __init__(self, tier: HostTier) -> None:
        self.tier = tier
        self.loading: dict[Sequence, _Loading] = {}

    def is_ready(self, sequence: Sequence, spare: int) -> bool:
        """Start or finish a sequence's load. Return whether it has all that the host can give."""
        if sequence in self.loading:
            if (load := self.loading[sequence].load).ticket > self.tier.transfers.settled:
                return False
            del self.loading[sequence]
            self.tier.finish_load(load, sequence.pages, sequence.keys, spare)
            return True
        if any(each.load is sequence.awaited_load for each in self.loading.values()):
            return False
        return not self._start(sequence)

    def cancel(self, sequence: Sequence) -> None:
        if loading := self.loading.pop(sequence, None):
            self.tier.cancel_load(loading.load)

    def _start(self, sequence: Sequence) -> bool:
        """Start a load or join one, if the host has more than the arena. Return whether it has."""
        tier, keys = self.tier, sequence.keys
        sequence.move_to_deepest_hit(tier.arena)
        hit = tier.cache.lookup(keys, sequence.max_cached_tokens)
        if hit.position <= sequence.num_prefilled_tokens:
            hit = tier.cache.miss
        position = max(hit.position, sequence.num_prefilled_tokens)
        encoder_outputs = tier.find_encoder_outputs(encoder_keys(sequence.request, position))
        entries = {*hit.nodes[:1], *encoder_outputs}
        for other in self.loading.values():
            if entries & other.entries:
                sequence.awaited_load = other.load
                return True
        if not (load := tier.start_load(sequence.pages, keys, hit, encoder_outputs)):
            return False
        self.loading[sequence] = _Loading(load, entries)
        if hit.position:
            sequence.num_loaded_tokens += hit.position - sequence.num_prefilled_tokens
            sequence.num_prefilled_tokens = hit.position
        return True
