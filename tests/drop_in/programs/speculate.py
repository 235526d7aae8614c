"""Speculate with n-grams, and report the acceptance and the latency."""

import sys
import time
from dataclasses import asdict

from vllm import LLM, SamplingParams
from vllm.engine.arg_utils import EngineArgs
from vllm.v1.metrics.reader import Counter, Vector

if __name__ == "__main__":
    engine_args = EngineArgs(
        model=sys.argv[2],
        max_model_len=128,
        speculative_config={"method": "ngram", "num_speculative_tokens": 2, "prompt_lookup_max": 2},
        compilation_config={"cudagraph_capture_sizes": [1, 2]},
        disable_log_stats=False,
    )
    llm = LLM(**asdict(engine_args))
    params = SamplingParams(temperature=0, max_tokens=12, logit_bias={ord("a"): 100})

    start = time.monotonic()
    (output,) = llm.generate({"prompt": "aaaaaa", "mm_processor_kwargs": None}, params)
    stats = output.metrics
    moments = [stats.queued_ts, stats.scheduled_ts, stats.first_token_ts, stats.last_token_ts]
    in_order = moments == sorted(moments) and abs(stats.queued_ts - start) < 60
    print(f"{stats.num_generation_tokens} tokens, in order: {in_order}")

    for metric in llm.get_metrics():
        if metric.name == "vllm:spec_decode_num_accepted_tokens":
            print("Accepted some:", isinstance(metric, Counter) and metric.value > 0)
        elif isinstance(metric, Vector):
            print("Positions:", len(metric.values))
