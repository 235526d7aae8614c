"""Prometheus metrics under vLLM's names, and the status line."""

import time
from functools import partial
from itertools import zip_longest

from prometheus_client import CollectorRegistry, Counter, Gauge, Histogram, generate_latest

from stateline.entrypoints.async_engine import AsyncEngine
from stateline.outputs import RequestOutput

_SECONDS = [0.001, 0.005, 0.01, 0.02, 0.025, 0.04, 0.05, 0.075, 0.1, 0.15, 0.25, 0.5, 0.75, 1]
_SECONDS += [2.5, 5, 10, 20, 40, 80, 160, 640, 2560]
# The engine keeps these totals, under the same names.
_ENGINE_COUNTERS = {
    "spec_decode_num_drafts": "Drafts that were checked.",
    "spec_decode_num_draft_tokens": "Tokens that were drafted.",
    "spec_decode_num_accepted_tokens": "Drafted tokens that were accepted.",
    "prefix_cache_queries": "Prompt tokens that were looked up in the prefix cache.",
    "prefix_cache_hits": "Prompt tokens that were found there.",
    "external_prefix_cache_queries": "Prompt tokens that were then looked up in the host tier.",
    "external_prefix_cache_hits": "Prompt tokens that were loaded from the host tier.",
}


class PrometheusMetrics:
    """Counts the engine's requests and tokens, as its output processor's `StatsListener`."""

    def __init__(self, engine: AsyncEngine, model_name: str) -> None:
        self._engine = engine
        self._registry = registry = CollectorRegistry()
        labels = {"model_name": model_name, "engine": "0"}

        def counter(name: str, text: str) -> Counter:
            return Counter(f"vllm:{name}", text, labels, registry=registry).labels(**labels)

        def gauge(name: str, text: str) -> Gauge:
            return Gauge(f"vllm:{name}", text, labels, registry=registry).labels(**labels)

        def histogram(name: str, text: str) -> Histogram:
            name = f"vllm:{name}_seconds"
            family = Histogram(name, text, labels, registry=registry, buckets=_SECONDS)
            return family.labels(**labels)

        self._running = gauge("num_requests_running", "Sequences that are running.")
        self._waiting = gauge("num_requests_waiting", "Sequences that wait to run.")
        self._usage = gauge("kv_cache_usage_perc", "The share of the arena in use, from 0 to 1.")
        self._prompt = counter("prompt_tokens", "Prompt tokens.")
        self._generated = counter("generation_tokens", "Generated tokens.")
        self._from_engine = {name: counter(name, text) for name, text in _ENGINE_COUNTERS.items()}
        preemptions = counter("num_preemptions", "Sequences that gave up their memory.")
        self._from_engine["preemptions"] = preemptions
        names = [*labels, "finished_reason"]
        finished = Counter("vllm:request_success", "Finished sequences.", names, registry=registry)
        self._finished = {why: finished.labels(*labels.values(), why) for why in ("stop", "length")}
        self._first_token = histogram("time_to_first_token", "From arrival to the first token.")
        self._between_tokens = histogram("inter_token_latency", "Between a sequence's tokens.")
        self._whole = histogram("e2e_request_latency", "From arrival to the last token.")
        self._queued = histogram("request_queue_time", "From arrival to the first step.")

        self._counted = engine.client.stats()
        name, text = "vllm:spec_decode_num_accepted_tokens_per_pos", "Accepted drafts, by position."
        accepted = Counter(name, text, [*labels, "position"], registry=registry)
        self._accepted_at = partial(accepted.labels, *labels.values())
        self._recent_prompt = self._recent_generated = 0
        self._recent_since = time.monotonic()

    def on_tokens(self, count: int, seconds_since_last: float | None) -> None:
        self._generated.inc(count)
        self._recent_generated += count
        if seconds_since_last is not None:
            self._between_tokens.observe(seconds_since_last)

    def on_first_token(self, output: RequestOutput) -> None:
        tokens = len(output.prompt_token_ids) + len(output.encoder_prompt_token_ids or ())
        self._prompt.inc(tokens)
        self._recent_prompt += tokens
        self._first_token.observe(time.time() - output.metrics.arrival_time)
        self._queued.observe(output.metrics.time_in_queue or 0)

    def on_finished(self, output: RequestOutput) -> None:
        self._whole.observe(time.time() - output.metrics.arrival_time)
        for choice in output.outputs:
            self._finished[str(choice.finish_reason)].inc()

    def exposition(self) -> bytes:
        """Return the text of /metrics."""
        stats = self._engine.client.stats()
        self._running.set(stats.running)
        self._waiting.set(stats.waiting)
        self._usage.set(stats.arena_usage)
        for name, counter in self._from_engine.items():
            counter.inc(getattr(stats, name) - getattr(self._counted, name))
        now, before = (it.spec_decode_num_accepted_tokens_per_pos for it in (stats, self._counted))
        for position, (total, counted) in enumerate(zip_longest(now, before, fillvalue=0)):
            self._accepted_at(position).inc(total - counted)
        self._counted = stats
        return generate_latest(self._registry)

    def status_line(self) -> str | None:
        """Describe the time since the last call, unless nothing happened in it."""
        now, stats = time.monotonic(), self._engine.client.stats()
        seconds, self._recent_since = now - self._recent_since, now
        prompt, generated = self._recent_prompt, self._recent_generated
        self._recent_prompt = self._recent_generated = 0
        if not (generated or stats.running or stats.waiting):
            return None
        return (
            f"{prompt / seconds:,.0f} prompt tokens/s, {generated / seconds:,.0f} generated "
            f"tokens/s, {stats.running} running, {stats.waiting} waiting, "
            f"arena {stats.arena_usage:.1%} full"
        )
