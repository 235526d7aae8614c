"""What the prefix cache's host tier gains on a hit, and what it costs without any.

    python benchmarks/host_tier.py restore FOLDER
    python benchmarks/host_tier.py mixed FOLDER

FOLDER holds a config.json, and the weights are random.
"""

import random
import statistics
import time
from dataclasses import replace

import torch
import typer

from stateline import LLM, SamplingParams
from stateline.tools.bench.workloads import Lengths, Stopwatch, find_workload

ENGINE = {"load_format": "dummy", "dtype": "bfloat16", "skip_tokenizer_init": True}
FIRST_TOKEN = SamplingParams(temperature=0, max_tokens=1, detokenize=False)
NEW_TOKENS = 32  # in the turn that follows the conversation

app = typer.Typer(add_completion=False)


def first_token(llm: LLM, token_ids: list[int]) -> tuple[float, int]:
    """Return the milliseconds from an idle device, and the tokens that were cached."""
    if torch.cuda.is_available():
        torch.cuda.synchronize()
    started = time.perf_counter()
    (result,) = llm.generate({"prompt_token_ids": token_ids}, FIRST_TOKEN, use_tqdm=False)
    return 1e3 * (time.perf_counter() - started), result.num_cached_tokens


@app.command()
def restore(folder: str, tokens: int = 32000, gib: float = 4, repeats: int = 3) -> None:
    """A turn's first token: computed, from the arena, and from the host. One round warms up."""
    length = tokens + 2 * NEW_TOKENS
    llm = LLM(folder, **ENGINE, max_model_len=length, max_num_seqs=4, kv_offloading_size=gib)
    caching, rng = llm._engine.client.core.scheduler.prefix_caching, random.Random(0)

    def draw(count: int) -> list[int]:
        return rng.choices(range(llm.facts.vocab_size), k=count)

    rounds = []
    for _ in range(1 + repeats):
        history = draw(tokens)
        computed, _ = first_token(llm, history)
        in_arena, hit = first_token(llm, history + draw(NEW_TOKENS))
        caching.evict_from_arena()
        from_host, loaded = first_token(llm, history + draw(NEW_TOKENS))
        assert min(hit, loaded) >= tokens - 1, "the timing is void"
        rounds.append((computed, in_arena, from_host))
    computed, in_arena, from_host = map(statistics.median, zip(*rounds[1:], strict=True))
    layout = caching.cache.layout
    pages = layout.sequence_pages(tokens)
    print(f"{tokens:,} tokens: {pages:,} pages, {pages * layout.page_bytes / 1e6:,.0f} MB")
    print(f"computed {computed:.1f} ms, arena {in_arena:.1f} ms, host {from_host:.1f} ms")
    print(f"ratio {computed / from_host:.1f}")


@app.command()
def mixed(folder: str, gib: float = 16, requests: int = 512, repeats: int = 1) -> None:
    """`stateline bench`'s mixed workload, with the tier off and on in turn, in one engine."""
    llm = LLM(folder, **ENGINE, max_model_len=2048, kv_offloading_size=gib)
    core, stopwatch = llm._engine.client.core, Stopwatch(llm)
    lengths = find_workload("mixed").requests[:requests]
    stopwatch.time([Lengths(prompt, 8) for prompt, _ in lengths[:64]])
    seconds = {0: [], core.facts.host_pages: []}
    for _ in range(repeats):
        for host_pages, samples in seconds.items():
            core.facts = replace(core.facts, host_pages=host_pages)
            core.reset()  # which starts a scheduler with so many
            samples.append(stopwatch.time(lengths))
    tokens = sum(output for _, output in lengths)
    off, on = (tokens / statistics.median(samples) for samples in seconds.values())
    print(f"off {off:,.0f} output tokens/s, on {on:,.0f}, ratio {on / off:.3f}")


if __name__ == "__main__":
    app()
