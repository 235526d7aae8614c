"""What the prefix cache's host tier gains on a hit, and what it costs without any, as JSON.

    python benchmarks/host_tier.py FOLDER WORKLOAD

FOLDER holds a config.json, and the weights are random. WORKLOAD is `restore` or `mixed`.
"""

import json
import random
import statistics
import time
from dataclasses import replace
from typing import Annotated, Any

import torch
import typer

from stateline import LLM, SamplingParams
from stateline.tools.bench.routing import spread_over_experts
from stateline.tools.bench.workloads import Lengths, Stopwatch, find_workload

ENGINE = {"load_format": "dummy", "dtype": "bfloat16", "skip_tokenizer_init": True}
FIRST_TOKEN = SamplingParams(temperature=0, max_tokens=1, detokenize=False)
HISTORY, NEW_TOKENS = 32000, 32  # in a conversation, and in the turn that follows it
SIZES = {
    "restore": {
        "max_model_len": HISTORY + 2 * NEW_TOKENS,
        "max_num_seqs": 4,
        "kv_offloading_size": 4,
    },
    "mixed": {"max_model_len": 2048, "kv_offloading_size": 16},
}


def start(folder: str, workload: str, **arguments: Any) -> LLM:
    llm = LLM(folder, **ENGINE | SIZES[workload] | arguments)
    llm.collective_rpc(spread_over_experts)
    return llm


def measure(llm: LLM, workload: str, repeats: int = 1, shrink: int = 1) -> dict[str, float]:
    if workload == "restore":
        return measure_restore(llm, HISTORY // shrink, rounds=3 * repeats)
    return measure_mixed(llm, find_workload("mixed").requests[::shrink], repeats)


def measure_restore(llm: LLM, tokens: int, rounds: int) -> dict[str, float]:
    """A turn's first token: computed, from the arena, and from the host. One round warms up."""
    caching, rng = llm._engine.client.core.scheduler.prefix_caching, random.Random(0)

    def draw(count: int) -> list[int]:
        return rng.choices(range(llm.facts.vocab_size), k=count)

    samples = []
    for _ in range(1 + rounds):
        history = draw(tokens)
        computed, _ = first_token(llm, history)
        in_arena, hit = first_token(llm, history + draw(NEW_TOKENS))
        caching.evict_from_arena()
        from_host, loaded = first_token(llm, history + draw(NEW_TOKENS))
        assert min(hit, loaded) >= tokens - 1, "the timing is void"
        samples.append((computed, in_arena, from_host))
    computed, in_arena, from_host = map(statistics.median, zip(*samples[1:], strict=True))
    layout = caching.cache.layout
    return {
        "megabytes": layout.sequence_pages(tokens) * layout.page_bytes / 1e6,
        "computed_ms": computed,
        "from_arena_ms": in_arena,
        "from_host_ms": from_host,
        "ratio": computed / from_host,
    }


def first_token(llm: LLM, token_ids: list[int]) -> tuple[float, int]:
    """Return the milliseconds from an idle device, and the tokens that were cached."""
    if torch.cuda.is_available():
        torch.cuda.synchronize()
    started = time.perf_counter()
    (result,) = llm.generate({"prompt_token_ids": token_ids}, FIRST_TOKEN, use_tqdm=False)
    return 1e3 * (time.perf_counter() - started), result.num_cached_tokens


def measure_mixed(llm: LLM, requests: list[Lengths], repeats: int) -> dict[str, float]:
    """Output tokens a second, with the tier off and on in turn, in one engine."""
    core, stopwatch = llm._engine.client.core, Stopwatch(llm)
    stopwatch.time([Lengths(prompt, 8) for prompt, _ in requests[:64]])
    seconds = {0: [], core.facts.host_pages: []}
    for _ in range(repeats):
        for host_pages, samples in seconds.items():
            core.facts = replace(core.facts, host_pages=host_pages)
            core.reset()  # which starts a scheduler with so many
            samples.append(stopwatch.time(requests))
    tokens = sum(output for _, output in requests)
    off, on = (tokens / statistics.median(samples) for samples in seconds.values())
    return {"off_tok_s": off, "on_tok_s": on, "ratio": on / off}


def main(
    folder: str,
    workload: Annotated[str, typer.Argument(help=", ".join(SIZES))],
    gib: Annotated[float | None, typer.Option(help="The tier's size.")] = None,
    repeats: int = 1,
    shrink: Annotated[int, typer.Option(help="Divides the workload, for a trial.")] = 1,
) -> None:
    if workload not in SIZES:
        raise typer.BadParameter(f"The workload must be one of {', '.join(SIZES)}.")
    llm = start(folder, workload, **{"kv_offloading_size": gib} if gib else {})
    print(json.dumps({"workload": workload, **measure(llm, workload, repeats, shrink)}))


if __name__ == "__main__":
    typer.run(main)
