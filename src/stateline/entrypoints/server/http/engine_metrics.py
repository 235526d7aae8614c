"""One engine's Prometheus series, with vLLM's names, labels and buckets."""

import time
from collections.abc import Sequence
from functools import partial
from itertools import zip_longest
from typing import Any

from prometheus_client import CollectorRegistry, Counter, Gauge, Histogram

from stateline.config.engine import EngineConfig
from stateline.frontend.request_state import RequestState
from stateline.protocol.engine_messages import EngineCounters, EngineStats
from stateline.protocol.worker_messages import ModelFacts

# Alerts name buckets, as in le="30.0", so these must stay vLLM's.
_REQUEST_SECONDS = [0.3, 0.5, 0.8, 1, 1.5, 2, 2.5, 5, 10, 15, 20, 30, 40, 50, 60]
_REQUEST_SECONDS += [120, 240, 480, 960, 1920, 7680]
_OVER_HALF_A_SECOND = [0.5, 0.75, 1, 2.5, 5, 7.5, 10, 20, 40, 80]
_FIRST_TOKEN_SECONDS = [0.001, 0.005, 0.01, 0.02, 0.04, 0.06, 0.08, 0.1, 0.25]
_FIRST_TOKEN_SECONDS += [*_OVER_HALF_A_SECOND, 160, 640, 2560]
_TOKEN_SECONDS = [0.01, 0.025, 0.05, 0.075, 0.1, 0.15, 0.2, 0.3, 0.4, *_OVER_HALF_A_SECOND]
_MOST_TOKENS = 1_000_000  # the last bucket, for a model with no limit

_FINISH_REASONS = ("stop", "length", "abort", "error")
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


class MetricFamilies:
    """Registers each `vllm:` metric at its first use, so that several engines can share it."""

    def __init__(self, registry: CollectorRegistry) -> None:
        self._registry = registry
        self._families: dict[str, Any] = {}

    def series(
        self, kind: type, name: str, text: str, labels: dict[str, Any], **options: Any
    ) -> Any:
        if name not in self._families:
            family = kind(f"vllm:{name}", text, labels, registry=self._registry, **options)
            self._families[name] = family
        return self._families[name].labels(**labels)


class EngineMetrics:
    """Counts one engine's requests and tokens. Its series have its `index` as their `engine`."""

    def __init__(
        self,
        families: MetricFamilies,
        model_name: str,
        index: int,
        config: EngineConfig,
        facts: ModelFacts,
    ) -> None:
        self._families, self._labels = families, {"model_name": model_name, "engine": index}
        gauge, counter = partial(self._series, Gauge), partial(self._series, Counter)
        self._running = gauge("num_requests_running", "Sequences that are running.")
        self._waiting = gauge("num_requests_waiting", "Sequences that wait to run.")
        self._usage = gauge("kv_cache_usage_perc", "The share of the arena in use, from 0 to 1.")
        self._prompt = counter("prompt_tokens", "Prompt tokens.")
        self._generated = counter("generation_tokens", "Generated tokens.")
        self._ended = {
            why: counter("request_success", "Sequences that have ended.", finished_reason=why)
            for why in _FINISH_REASONS
        }
        self._from_engine = {name: counter(name, text) for name, text in _ENGINE_COUNTERS.items()}
        self._from_engine["preemptions"] = counter("num_preemptions", "Preempted sequences.")
        self._counted = EngineCounters()
        self._add_histograms(facts.max_model_len or _MOST_TOKENS)
        cache = _cache_config(config, facts) | {"engine": index}
        families.series(Gauge, "cache_config_info", "The arena's settings.", cache).set(1)

    def on_tokens(self, count: int, gaps: list[float]) -> None:
        self._generated.inc(count)
        for seconds in gaps:
            self._between_tokens.observe(seconds)

    def on_first_token(self, request: RequestState) -> None:
        times = request.output.metrics
        self._prompt.inc(request.num_prompt_tokens)
        self._first_token.observe(times.first_token_latency)
        self._queued.observe(times.time_in_queue or 0)

    def on_ended(self, request: RequestState) -> None:
        """Count how each choice ended. Only a request that finished has its lengths and times."""
        reasons = request.finish_reasons()
        for reason in reasons:
            self._ended[reason].inc()
        if "abort" in reasons or "error" in reasons:
            return
        times, params = request.output.metrics, request.params
        lengths = [len(choice.token_ids) for choice in request.output.outputs]
        decode_seconds = times.last_token_ts - times.first_token_ts
        self._whole.observe(time.time() - times.arrival_time)
        self._inference.observe(times.last_token_ts - times.scheduled_ts)
        self._prefill.observe(times.first_token_ts - times.scheduled_ts)
        self._decode.observe(decode_seconds)
        self._per_token.observe(decode_seconds / max(max(lengths) - 1, 1))
        self._prompt_length.observe(request.num_prompt_tokens)
        for length in lengths:
            self._output_length.observe(length)
        self._longest_output.observe(max(lengths))
        self._choices.observe(params.n)
        if params.max_tokens:
            self._max_tokens.observe(params.max_tokens)

    def update(self, stats: EngineStats) -> None:
        """Take in the engine's own load and totals."""
        self._running.set(stats.running)
        self._waiting.set(stats.waiting)
        self._usage.set(stats.arena_usage)
        for name, counter in self._from_engine.items():
            counter.inc(getattr(stats, name) - getattr(self._counted, name))
        name, text = "spec_decode_num_accepted_tokens_per_pos", "Accepted drafts, by position."
        totals = zip_longest(getattr(stats, name), getattr(self._counted, name), fillvalue=0)
        for position, (now, before) in enumerate(totals):
            self._series(Counter, name, text, position=position).inc(now - before)
        self._counted = stats

    def _series(self, kind: type, name: str, text: str, **labels: object) -> Any:
        return self._families.series(kind, name, text, self._labels | labels)

    def _add_histograms(self, most_tokens: int) -> None:
        def histogram(buckets: Sequence[float], name: str, text: str) -> Histogram:
            return self._families.series(Histogram, name, text, self._labels, buckets=buckets)

        self._first_token = histogram(
            _FIRST_TOKEN_SECONDS, "time_to_first_token_seconds", "From arrival to the first token."
        )
        token_time = partial(histogram, _TOKEN_SECONDS)
        self._between_tokens = token_time("inter_token_latency_seconds", "Between outputs.")
        self._per_token = token_time("request_time_per_output_token_seconds", "A request's mean.")
        phase = partial(histogram, _REQUEST_SECONDS)
        self._whole = phase("e2e_request_latency_seconds", "From arrival to the last token.")
        self._queued = phase("request_queue_time_seconds", "From arrival to the first step.")
        self._prefill = phase("request_prefill_time_seconds", "From there to the first token.")
        self._decode = phase("request_decode_time_seconds", "From the first token to the last.")
        self._inference = phase("request_inference_time_seconds", "Prefill and decode together.")
        length = partial(histogram, _one_two_five(most_tokens))
        self._prompt_length = length("request_prompt_tokens", "A prompt's tokens.")
        self._output_length = length("request_generation_tokens", "A choice's tokens.")
        self._longest_output = length("request_max_num_generation_tokens", "The longest choice's.")
        self._max_tokens = length("request_params_max_tokens", "A request's max_tokens.")
        self._choices = histogram(_one_two_five(20), "request_params_n", "A request's n.")


def _one_two_five(most: int) -> list[int]:
    """Return 1, 2, 5, 10, 20 and so on, up to `most`."""
    bounds = [digit * 10**power for power in range(len(str(most))) for digit in (1, 2, 5)]
    return [bound for bound in bounds if bound <= most]


def _cache_config(config: EngineConfig, facts: ModelFacts) -> dict[str, object]:
    """Return the labels that routers read. vLLM's blocks are the arena's pages."""
    return {
        "block_size": facts.page_tokens,
        "num_gpu_blocks": facts.pages,
        "num_cpu_blocks": facts.host_pages,
        "cache_dtype": facts.kv_cache_dtype,
        "mamba_ssm_cache_dtype": facts.state_dtype,
        "enable_prefix_caching": config.enable_prefix_caching,
        "gpu_memory_utilization": config.gpu_memory_utilization,
        "sliding_window": facts.sliding_window or None,
    }
