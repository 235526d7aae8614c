"""The metrics of several frontend processes, added up. A scrape may reach any one of them."""

import time
from collections.abc import Iterable, Iterator
from pathlib import Path

from msgspec import Raw, Struct, field, msgpack
from prometheus_client import Metric

PUBLISH_SECONDS, _STALE_SECONDS = 1, 5

_Sample = tuple[str, dict[str, str], float]
_Family = tuple[str, str, str, list[_Sample]]  # its name, help and type first


class FrontendCounts(Struct):
    """What one frontend has counted so far."""

    server_load: int
    prompt_tokens: int
    generated_tokens: int
    running_adapters: set[str] = field(default_factory=set)
    waiting_adapters: set[str] = field(default_factory=set)
    taken_at: float = field(default_factory=time.monotonic)
    families: Raw = Raw(msgpack.encode([]))  # which only a scrape needs to decode


class SharedMetrics:
    """Each frontend keeps its latest counts in a file, which the others read.

    The sums are taken only from those files, so they never fall, even if a frontend dies.
    """

    def __init__(self, folder: Path, frontend: int) -> None:
        self.is_first = frontend == 0
        self._folder, self._own = folder, folder / f"{frontend}.counts"

    def publish(self, counts: FrontendCounts, metrics: Iterable[Metric]) -> None:
        """Only the first frontend hears of the engines' state, so the gauges are its own."""
        families = [
            (it.name, it.documentation, it.type, [sample[:3] for sample in it.samples])
            for it in metrics
            if self.is_first or it.type != "gauge"
        ]
        counts.families = Raw(msgpack.encode(families))
        (draft := self._own.with_suffix(".draft")).write_bytes(msgpack.encode(counts))
        draft.replace(self._own)

    def with_others(self, own: FrontendCounts) -> FrontendCounts:
        """Add the other frontends' counts to these. One that has died has no load."""
        every = [own, *(_read(path) for path in self._folder.glob("*.counts") if path != self._own)]
        live = [it for it in every if own.taken_at - it.taken_at < _STALE_SECONDS]
        return FrontendCounts(
            sum(it.server_load for it in live),
            sum(it.prompt_tokens for it in every),
            sum(it.generated_tokens for it in every),
            {name for it in live for name in it.running_adapters},
            {name for it in live for name in it.waiting_adapters},
        )

    def collect(self) -> Iterator[Metric]:
        """Yield the sums, as a Prometheus collector does."""
        metrics: dict[str, Metric] = {}
        sums: dict[tuple[str, str, tuple[tuple[str, str], ...]], float] = {}
        for path in sorted(self._folder.glob("*.counts")):
            families = msgpack.decode(_read(path).families, type=list[_Family])
            for family, text, kind, samples in families:
                metrics.setdefault(family, Metric(family, text, kind))
                for name, labels, value in samples:
                    key = family, name, tuple(labels.items())
                    if key not in sums or not name.endswith("_created"):  # which is a time
                        sums[key] = sums.get(key, 0) + value
        for (family, name, label_items), total in sums.items():
            metrics[family].add_sample(name, dict(label_items), total)
        yield from metrics.values()


def _read(path: Path) -> FrontendCounts:
    return msgpack.decode(path.read_bytes(), type=FrontendCounts)
