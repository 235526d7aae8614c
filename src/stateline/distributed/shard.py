"""Which of a layer's heads, channels or rows one rank holds."""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property
from itertools import accumulate
from math import gcd

import numpy as np

from stateline.distributed.group import Group


@dataclass(frozen=True)
class Shard:
    """The `ranges` that one rank holds of `whole` items. An item may be held twice.

    `shard * n` is the shard of rows if each item has n, and `a + b` that of two stacked parts.
    """

    whole: int
    ranges: tuple[range, ...]
    padding: int = 0  # zeros after the last range

    @classmethod
    def all(cls, count: int) -> "Shard":
        return cls(count, (range(count),))

    @classmethod
    def even(cls, count: int, group: Group) -> "Shard":
        each = count // group.size
        return cls(count, (range(group.rank * each, (group.rank + 1) * each),))

    @classmethod
    def padded(cls, count: int, group: Group, multiple: int) -> "Shard":
        """Split any `count` into equal shards of a `multiple`, by padding the last ones."""
        each = -(-count // (group.size * multiple)) * multiple
        held = range(count)[group.rank * each : (group.rank + 1) * each]
        return cls(count, (held,), each - len(held))

    @classmethod
    def serving(cls, count: int, heads: int, group: Group) -> "Shard":
        """Of `count` items that neighbouring heads share, those that the rank's heads read.

        Kernels want as many heads to each item. With 12 heads, 3 items and 2 ranks, pairs of heads
        read the items 0, 0, 1 on the first rank, and 1, 2, 2 on the second.
        """
        (own,), neighbours = cls.even(heads, group).ranges, heads // count
        items = (head // neighbours for head in own[:: gcd(len(own), neighbours)])
        return cls(count, tuple(range(item, item + 1) for item in items))

    def __len__(self) -> int:
        return self._places[-1] + self.padding

    def __mul__(self, size: int) -> "Shard":
        ranges = tuple(range(held.start * size, held.stop * size) for held in self.ranges)
        return Shard(self.whole * size, ranges)

    def __add__(self, other: "Shard") -> "Shard":
        return Shard(self.whole + other.whole, self.ranges + other.moved(self.whole))

    def repeated(self, times: int) -> "Shard":
        ranges = (held for index in range(times) for held in self.moved(index * self.whole))
        return Shard(self.whole * times, tuple(ranges))

    def within(self, first: int, count: int) -> Iterator[tuple[slice, slice]]:
        """Yield what is held of `count` items from `first`, as slices of those and of the shard."""
        starts, stops = self._bounds
        for index in np.flatnonzero((starts < first + count) & (stops > first)):
            held = self.ranges[index]
            start, stop = max(held.start, first), min(held.stop, first + count)
            place = self._places[index] + start - held.start
            yield slice(start - first, stop - first), slice(place, place + stop - start)

    def moved(self, distance: int) -> tuple[range, ...]:
        return tuple(range(held.start + distance, held.stop + distance) for held in self.ranges)

    @cached_property
    def _places(self) -> list[int]:
        return list(accumulate(map(len, self.ranges), initial=0))

    @cached_property
    def _bounds(self) -> np.ndarray:
        """The ranges' starts and stops, for a quick search: a layer of experts has a thousand."""
        return np.array([[held.start for held in self.ranges], [held.stop for held in self.ranges]])
