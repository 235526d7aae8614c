"""Running totals, reported under the names that vLLM's dashboards read."""

from dataclasses import dataclass

from stateline.outputs import Counter, Gauge, Metric, RequestOutput
from stateline.protocol.engine_messages import EngineStats


@dataclass
class Totals:
    requests: int = 0
    prompt_tokens: int = 0
    generation_tokens: int = 0

    def count(self, finished: RequestOutput) -> None:
        self.requests += all(each.finish_reason != "error" for each in finished.outputs)
        self.prompt_tokens += len(finished.prompt_token_ids)
        self.prompt_tokens += len(finished.encoder_prompt_token_ids or ())
        self.generation_tokens += sum(len(each.token_ids) for each in finished.outputs)

    def report(self, model_name: str, stats: EngineStats) -> list[Metric]:
        readings = [
            (Gauge, "num_requests_running", stats.running),
            (Gauge, "num_requests_waiting", stats.waiting),
            (Gauge, "kv_cache_usage_perc", stats.arena_usage),
            (Counter, "prompt_tokens", self.prompt_tokens),
            (Counter, "generation_tokens", self.generation_tokens),
            (Counter, "request_success", self.requests),
            (Counter, "num_preemptions", stats.preemptions),
            (Counter, "prefix_cache_queries", stats.prefix_cache_queries),
            (Counter, "prefix_cache_hits", stats.prefix_cache_hits),
            (Counter, "spec_decode_num_drafts", stats.spec_decode_num_drafts),
            (Counter, "spec_decode_num_draft_tokens", stats.spec_decode_num_draft_tokens),
            (Counter, "spec_decode_num_accepted_tokens", stats.spec_decode_num_accepted_tokens),
        ]
        return [
            kind(f"vllm:{name}", value, {"model_name": model_name})
            for kind, name, value in readings
        ]
