"""The host tier: a second prefix cache in host memory, with an index and an eviction of its own.

It is write-through. An entry is copied as soon as the arena has it, so that evicting it from the
arena never waits for a copy.
"""

from collections.abc import Hashable, Iterable
from dataclasses import dataclass, field

from stateline.cache.manager import CacheHit, CacheManager, SequencePages
from stateline.cache.page_pool import PagePool
from stateline.cache.radix_tree import Keys, RadixNode
from stateline.cache.transfers import TransferQueue


@dataclass(eq=False, slots=True)
class HostLoad:
    """What is on its way from the host to one sequence."""

    ticket: int = 0
    position: int = 0  # of the prefix, if there is one
    encoder_outputs: dict[Hashable, list[int]] = field(default_factory=dict)  # their arena pages


class HostTier:
    """Copies the arena's cache entries to the host, and brings them back."""

    def __init__(self, arena: CacheManager, transfers: TransferQueue, pages: int) -> None:
        self.arena = arena
        self.transfers = transfers
        self.cache = CacheManager(PagePool(arena.layout, pages))

    def store_prefix(self, keys: Keys, limit: int) -> None:
        """Copy what the host lacks of the arena's deepest hit up to `limit`."""
        host, hit = self.cache, self.arena.lookup(keys, limit)
        position = hit.position
        prefix = host.tree.longest_prefix(keys, position)
        if (stored := host.find_hit(keys, position, prefix)).position == position:
            if stored.snapshot and hit.snapshot:
                stored.snapshot.value = hit.snapshot.value
            self._touch(stored.nodes)
            return
        known = CacheHit(prefix.end, prefix)
        if not host.can_allocate(known, position, encoded=0, spare=0):
            return
        # The host takes it in as if a sequence had computed it there, and then finished.
        pages = host.allocate(known, position, encoded=0)
        sources = self.arena.pages_after(hit, prefix)
        self.transfers.store(hit.node, sources, host.own_pages(pages, position))
        host.cache_blocks(pages, keys, position)
        host.cache_finished(pages, keys, position, gain=position)
        if pages.snapshot and hit.snapshot:
            pages.snapshot.value = hit.snapshot.value
        host.free(pages)

    def store_encoder_output(self, key: Hashable) -> None:
        host, node = self.cache, self.arena.encoder_outputs.children.get(key)
        if stored := host.encoder_outputs.children.get(key):
            self._touch([stored])
        elif node and len(node.pages) <= host.pool.available:
            pages = host.pool.allocate(len(node.pages))
            self.transfers.store(node, node.pages, pages)
            host.pool.release([host.encoder_outputs.add_child(key, pages, node.value)])

    def find_encoder_outputs(self, keys: Iterable[Hashable]) -> list[RadixNode]:
        """Return those of these encoder outputs that only the host has."""
        stored, in_arena = self.cache.encoder_outputs.children, self.arena.encoder_outputs.children
        return [stored[key] for key in dict.fromkeys(keys) if key in stored and key not in in_arena]

    def start_load(
        self, pages: SequencePages, keys: Keys, hit: CacheHit, encoder_outputs: list[RadixNode]
    ) -> HostLoad | None:
        """Copy a hit into a sequence's own pages, and encoder outputs into new ones.

        The arena's index learns of neither until they have arrived. Return None if there is
        nothing to copy, or no room for it.
        """
        arena, load = self.arena, HostLoad(position=hit.position)
        targets: list[int] = []
        sources: list[int] = []
        if hit.position:
            # KV that the arena still has is shared, though it was no hit without its snapshot.
            prefix = arena.tree.longest_prefix(keys, hit.position, pages.prefix)
            arena.move_to_hit(pages, CacheHit(prefix.end, prefix))
            targets += arena.own_pages(pages, hit.position)
            sources += self.cache.pages_after(hit, prefix)
        for node in encoder_outputs:
            if room := arena.pool.allocate_for_cache(len(node.pages), node.value):
                load.encoder_outputs[node.key] = room
                targets += room
                sources += node.pages
        if not targets:
            return None
        self._touch(hit.nodes + encoder_outputs)
        load.ticket = self.transfers.load(targets, sources)
        return load

    def finish_load(self, load: HostLoad, pages: SequencePages, keys: Keys, spare: int) -> None:
        """Put what has arrived into the arena's cache, leaving `spare` pages."""
        if load.position:
            self.arena.cache_loaded(pages, keys, load.position, spare)
        for key, room in load.encoder_outputs.items():
            self.arena.add_encoder_output(key, room)

    def cancel_load(self, load: HostLoad) -> None:
        """Let a load's pages be freed. A copy can't be stopped, so the next step waits for it."""
        self.transfers.settle(load.ticket)
        for room in load.encoder_outputs.values():
            self.arena.pool.free(room)

    def _touch(self, nodes: list[RadixNode]) -> None:
        """Count a use, which puts off their eviction."""
        self.cache.pool.acquire(nodes)
        self.cache.pool.release(nodes)
