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
    """Some `runs` of `whole` items. An item may be held twice.

    `share * n` is the share of rows if each item has n, and `a + b` that of two stacked parts.
    """

    whole: int
    runs: tuple[range, ...]
    padding: int = 0  # zeros after the last run

    @classmethod
    def all(cls, count: int) -> "Shard":
        return cls(count, (range(count),))

    @classmethod
    def even(cls, count: int, group: Group) -> "Shard":
        each = count // group.size
        return cls(count, (range(group.rank * each, (group.rank + 1) * each),))

    @classmethod
    def padded(cls, count: int, group: Group, multiple: int) -> "Shard":
        """For any `count`: each rank has as many, a `multiple`, and the last ones have padding."""
        each = -(-count // (group.size * multiple)) * multiple
        run = range(count)[group.rank * each : (group.rank + 1) * each]
        return cls(count, (run,), each - len(run))

    @classmethod
    def serving(cls, count: int, heads: int, group: Group) -> "Shard":
        """Of `count` items that neighbouring heads share, those that the rank's heads read.

        Kernels want as many heads to each item. With 12 heads, 3 items and 2 ranks, pairs of heads
        read the items 0, 0, 1 on the first rank, and 1, 2, 2 on the second.
        """
        (own,), neighbours = cls.even(heads, group).runs, heads // count
        items = (head // neighbours for head in own[:: gcd(len(own), neighbours)])
        return cls(count, tuple(range(item, item + 1) for item in items))

    def __len__(self) -> int:
        return self._places[-1] + self.padding

    def __mul__(self, size: int) -> "Shard":
        runs = tuple(range(run.start * size, run.stop * size) for run in self.runs)
        return Shard(self.whole * size, runs)

    def __add__(self, other: "Shard") -> "Shard":
        return Shard(self.whole + other.whole, self.runs + other.moved(self.whole))

    def repeated(self, times: int) -> "Shard":
        runs = (run for index in range(times) for run in self.moved(index * self.whole))
        return Shard(self.whole * times, tuple(runs))

    def within(self, first: int, count: int) -> Iterator[tuple[slice, slice]]:
        """What is held of `count` items from `first`: where among those, and where in the share."""
        starts, stops = self._bounds
        for index in np.flatnonzero((starts < first + count) & (stops > first)):
            run = self.runs[index]
            start, stop = max(run.start, first), min(run.stop, first + count)
            place = self._places[index] + start - run.start
            yield slice(start - first, stop - first), slice(place, place + stop - start)

    def moved(self, distance: int) -> tuple[range, ...]:
        return tuple(range(run.start + distance, run.stop + distance) for run in self.runs)

    @cached_property
    def _places(self) -> list[int]:
        return list(accumulate(map(len, self.runs), initial=0))

    @cached_property
    def _bounds(self) -> np.ndarray:
        """For a quick search: a layer of experts has a thousand runs, in as many tensors."""
        return np.array([[run.start for run in self.runs], [run.stop for run in self.runs]])
