"""Everything that /metrics and /load report, and the status line."""

from prometheus_client import (
    CollectorRegistry,
    Counter,
    Gauge,
    Histogram,
    ProcessCollector,
    generate_latest,
)

from stateline.entrypoints.async_engine import AsyncEngine
from stateline.entrypoints.server.codecs import CODECS
from stateline.entrypoints.server.http.engine_metrics import EngineMetrics, MetricFamilies
from stateline.entrypoints.server.http.shared_metrics import FrontendCounts, SharedMetrics
from stateline.frontend.output_processor import RequestListener
from stateline.frontend.request_state import RequestState


class PrometheusMetrics(RequestListener):
    """Counts HTTP requests, and each replica's requests and tokens.

    With `shared`, it reports the sums over all frontend processes.
    """

    def __init__(
        self, engine: AsyncEngine, model_name: str, shared: SharedMetrics | None = None
    ) -> None:
        self.server_load = 0  # open requests to the APIs that generate, in this process
        self._engine, self._shared = engine, shared
        self._registry = registry = CollectorRegistry()
        ProcessCollector(registry=registry)
        families = MetricFamilies(registry)
        self._series = [
            EngineMetrics(families, model_name, rank, engine.config, engine.facts)
            for rank in range(engine.config.data_parallel_size)
        ]
        text = "1 while the replica lives, and then 0."
        self._up = Gauge("stateline:replica_up", text, ["engine"], registry=registry)

        text = "The adapters of open requests. Its value is the time of this reading."
        labels = ["max_lora", "running_lora_adapters", "waiting_lora_adapters"]
        self._adapters = Gauge("vllm:lora_requests_info", text, labels, registry=registry)

        labels = ["method", "handler"]
        self._http_requests = Counter(
            "http_requests", "HTTP requests.", [*labels, "status"], registry=registry
        )
        self._http_seconds = Histogram(
            "http_request_duration_seconds",
            "From the headers to the reply's end.",
            labels,
            buckets=(0.1, 0.5, 1),
            registry=registry,
        )
        for path in CODECS:  # a rate misses the first failure unless its series starts at 0
            for status in ("2xx", "4xx", "5xx"):
                self._http_requests.labels("POST", path, status)

        self._prompt_tokens = self._generated_tokens = 0
        self._at_last_status = FrontendCounts(0, 0, 0)

    def on_tokens(self, request: RequestState, count: int, gaps: list[float]) -> None:
        self._series[request.replica].on_tokens(count, gaps)
        self._generated_tokens += count

    def on_first_token(self, request: RequestState) -> None:
        self._series[request.replica].on_first_token(request)
        self._prompt_tokens += request.num_prompt_tokens

    def on_ended(self, request: RequestState) -> None:
        self._series[request.replica].on_ended(request)

    def on_http_request(self, method: str, route: str | None, status: int, seconds: float) -> None:
        """Count a request by its route, and not its path, so that the series are few."""
        self._http_requests.labels(method, route or "none", f"{status // 100}xx").inc()
        self._http_seconds.labels(method, route or "none").observe(seconds)

    def exposition(self) -> bytes:
        """Return the text of /metrics."""
        self.refresh()
        return generate_latest(self._shared or self._registry)

    def refresh(self) -> None:
        """Take in the replicas' state, and let any other frontends see this one's counts."""
        client = self._engine.client
        if not self._shared or self._shared.is_first:
            for rank, stats in enumerate(client.stats_by_replica()):
                self._series[rank].update(stats)
                self._up.labels(rank).set(rank in client.live)
            if lora := self._engine.config.lora:
                self._note_adapters(lora.slots)
        if self._shared:
            self._shared.publish(self._own_counts(), self._registry.collect())

    def totals(self) -> FrontendCounts:
        own = self._own_counts()
        return self._shared.with_others(own) if self._shared else own

    def status_line(self) -> str | None:
        """Describe the time since the last call, unless nothing happened in it."""
        now, stats = self.totals(), self._engine.client.stats()
        before, self._at_last_status = self._at_last_status, now
        seconds, prompt = now.taken_at - before.taken_at, now.prompt_tokens - before.prompt_tokens
        generated = now.generated_tokens - before.generated_tokens
        if not (generated or stats.running or stats.waiting):
            return None
        return (
            f"{prompt / seconds:,.0f} prompt tokens/s, {generated / seconds:,.0f} generated "
            f"tokens/s, {stats.running} running, {stats.waiting} waiting, "
            f"arena {stats.arena_usage:.1%} full"
        )

    def _note_adapters(self, slots: int) -> None:
        totals = self.totals()
        self._adapters.clear()
        names = (",".join(sorted(it)) for it in (totals.running_adapters, totals.waiting_adapters))
        self._adapters.labels(slots, *names).set_to_current_time()

    def _own_counts(self) -> FrontendCounts:
        """A request counts as waiting until its first output."""
        counts = FrontendCounts(self.server_load, self._prompt_tokens, self._generated_tokens)
        for request in self._engine.outputs.open.values() if self._engine.config.lora else ():
            if named := request.output.lora_request:
                is_running = request.output.metrics.first_scheduled_time
                names = counts.running_adapters if is_running else counts.waiting_adapters
                names.add(named.lora_name)
        return counts
