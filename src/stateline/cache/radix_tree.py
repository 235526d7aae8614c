"""The index of the prefix cache: a radix tree over blocks of tokens.

A block is the tokens of one KV page. A prefix node holds consecutive blocks and their KV pages,
and is split where another prefix diverges from it. A snapshot is a leaf for a position inside the
block after its parent: it holds the recurrent state there, and the partly filled KV page.
Sequences share prefix nodes, and copy snapshots.
"""

from collections.abc import Hashable, Iterator
from dataclasses import dataclass, field
from itertools import compress, count
from operator import ne

Keys = list[Hashable]  # for each position: its token, and whatever else takes effect there

tick = count().__next__  # a clock that never gives the same time twice


@dataclass(eq=False, slots=True)
class RadixNode:
    """Cached pages, which are never written again. A node is of no use without its parent."""

    parent: "RadixNode | None" = None
    key: Hashable = None
    pages: list[int] = field(default_factory=list)
    value: float = 0.0  # tokens of recomputation that each page saves; 0 if only children save any
    children: "dict[Hashable, RadixNode]" = field(default_factory=dict)
    refcount: int = 0
    has_had_hit: bool = False
    priority: float = 0.0  # the lowest is evicted first
    last_used: int = field(default_factory=tick)
    # Only a prefix node has these: its blocks' keys, and the position after the last.
    keys: Keys = field(default_factory=list)
    end: int = 0

    @property
    def is_unused_leaf(self) -> bool:
        return self.parent is not None and not self.refcount and not self.children

    def add_child(self, key: Hashable, pages: list[int], value: float) -> "RadixNode":
        """Add a node with one reference. The caller holds that, and one to this node."""
        child = self.children[key] = RadixNode(self, key, pages, value, refcount=1)
        return child

    def path(self, above: "RadixNode | None" = None) -> "list[RadixNode]":
        """Return this node and its ancestors, up to but without the root or `above`."""
        node, nodes = self, []
        while node.parent and node is not above:
            nodes.append(node)
            node = node.parent
        return nodes


class RadixTree:
    """Finds prefixes and snapshots by their keys. The page pool evicts its nodes."""

    def __init__(self, block_tokens: int) -> None:
        self.block_tokens = block_tokens
        self.root = RadixNode()

    def block_key(self, keys: Keys, start: int) -> Hashable:
        return tuple(keys[start : start + self.block_tokens])

    def longest_prefix(self, keys: Keys, limit: int, known: RadixNode | None = None) -> RadixNode:
        """Return the deepest prefix node that matches the keys before `limit`.

        The walk starts at a node that is `known` to match, unless that has been evicted since.
        """
        node = known if known and known.parent else self.root
        limit -= limit % self.block_tokens
        while node.end < limit and (child := node.children.get(self.block_key(keys, node.end))):
            own = keys[node.end : min(child.end, limit)]
            if own != child.keys:
                matched = next(compress(count(), map(ne, own, child.keys)), len(own))
                return self._split(child, node.end + matched - matched % self.block_tokens)
            node = child
        return node

    def children_along(
        self, node: RadixNode, keys: Keys, limit: int
    ) -> Iterator[tuple[int, RadixNode]]:
        """Yield the children that match the keys up to `limit`, deepest first, with the position
        at which each one's key ends."""
        for end in reversed(range(node.end, min(node.end + self.block_tokens, limit) + 1)):
            if child := node.children.get(tuple(keys[node.end : end])):
                yield end, child

    def snapshot_slot(
        self, prefix: RadixNode, keys: Keys, position: int
    ) -> tuple[RadixNode, Hashable]:
        """Return the parent and the key for a snapshot at a position that `prefix` reaches."""
        start, node = position - position % self.block_tokens, prefix
        while node.parent and node.parent.end >= start:
            node = node.parent
        if node.end > start:
            node = self._split(node, start)
        return node, tuple(keys[start:position])

    def _split(self, node: RadixNode, end: int) -> RadixNode:
        """Move the blocks before `end` into a new parent, and return that.

        `node` keeps its end, so that references to it stay valid.
        """
        assert node.parent
        tokens = end - node.parent.end
        pages = tokens // self.block_tokens
        head = node.parent.add_child(node.key, node.pages[:pages], node.value)
        head.keys, head.end = node.keys[:tokens], end
        head.refcount, head.priority = node.refcount, node.priority
        del node.keys[:tokens], node.pages[:pages]
        node.parent, node.key = head, self.block_key(node.keys, 0)
        head.children[node.key] = node
        return head
