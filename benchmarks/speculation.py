"""What speculation gains on real weights, and what its steps cost on random ones.

python benchmarks/speculation.py gain MODEL
python benchmarks/speculation.py acceptance HUMANEVAL.jsonl.gz MODEL...
python benchmarks/speculation.py cost FOLDER... [--backed-off] [--profile]
"""

import gc
import gzip
import json
import random
import statistics
import time
from collections.abc import Callable
from itertools import pairwise
from pathlib import Path
from typing import Annotated

import torch
import typer
from quantized_speed import FORMATS

from stateline import LLM, SamplingParams
from stateline.loading.files import ModelFiles
from stateline.models import build_model
from stateline.tools.bench.routing import spread_over_experts
from stateline.tools.bench.workloads import Stopwatch, find_workload

app = typer.Typer()

DRAFTS = 4
NGRAMS = {
    "method": "ngram",
    "num_speculative_tokens": DRAFTS,
    "prompt_lookup_min": 2,
    "prompt_lookup_max": 5,
}
MTP = {"method": "mtp", "num_speculative_tokens": 3}
# A head draws with its target's noise. With this much, a random one is about as often right as a
# trained one, so states are folded as often.
NOISY = {"temperature": 3.5}
# With two tokens to choose from, an n-gram always matches, and so every draft is real.
TWO_TOKENS = {"logit_bias": {5: 100, 6: 100}}
PROFILED_STEPS, PROFILED_KERNELS = 8, 16
TEXT = (
    "The harbour master keeps a log of every boat that leaves before dawn. On Monday she noted "
    "three trawlers, a pilot boat and a small ferry. The ferry came back at noon with a broken "
    "mast, and its crew spent the afternoon looking for a carpenter. By evening the wind had "
    "dropped, the trawlers were home, and the harbour master closed her log for the day."
)
EDITS = ["replace Monday with Friday", "replace ferry with yacht", "correct any spelling"]


@app.command()
def gain(model: str, dtype: str = "auto", repeats: int = 3) -> None:
    """One request at a time, greedy, prefill included. The two engines alternate."""
    sizes = {"max_num_seqs": 1, "max_model_len": 1024, "gpu_memory_utilization": 0.4}
    engines = {
        name: LLM(model, dtype=dtype, speculative_config=config, **sizes)
        for name, config in (("plain", None), ("ngram", NGRAMS))
    }
    chats = [[{"role": "user", "content": f"Copy this text, but {it}:\n\n{TEXT}"}] for it in EDITS]
    params = SamplingParams(temperature=0, max_tokens=96)
    rates, answers = {name: [] for name in engines}, {}
    for _ in range(repeats):
        for name, llm in engines.items():
            llm.reset_prefix_cache()
            started = time.perf_counter()
            answers[name] = [it.outputs[0].token_ids for it in llm.chat(chats, params, False)]
            rates[name].append(sum(map(len, answers[name])) / (time.perf_counter() - started))
    counts = spec_counters(engines["ngram"])
    report = {f"{name}_tok_s": statistics.median(rates[name]) for name in engines}
    report["acceptance"] = counts["accepted_tokens"].value / counts["draft_tokens"].value
    print(json.dumps(report | {"same_tokens": answers["plain"] == answers["ngram"]}, indent=1))


@app.command()
def acceptance(
    prompt_file: Path,
    models: list[str],
    dtype: str = "auto",
    temperature: float = 1.0,
    max_tokens: int = 192,
    enforce_eager: bool = False,
) -> None:
    """The share of steps that accept a head's first, second and third draft, on sampled text."""
    with gzip.open(prompt_file) as lines:
        prompts = [json.loads(line)["prompt"] for line in lines]
    options = {"temperature": temperature, "max_tokens": max_tokens, "ignore_eos": True}
    params = [SamplingParams(seed=seed, **options) for seed in range(len(prompts))]
    sizes = {"max_num_seqs": 64, "max_model_len": 1024, "max_num_batched_tokens": 1024}
    for model in models:
        config = MTP | {"adaptive": False}
        llm = LLM(
            model, dtype=dtype, speculative_config=config, enforce_eager=enforce_eager, **sizes
        )
        llm.generate(prompts, params, use_tqdm=False)
        counts = spec_counters(llm)
        steps, accepted = counts["drafts"].value, counts["accepted_tokens_per_pos"].values
        report = {"model": model, "device": llm.facts.device_name, "dtype": llm.facts.dtype}
        report |= {"steps": steps, "by_position": [round(it / steps, 4) for it in accepted]}
        print(json.dumps(report | {"tokens_a_step": 1 + sum(accepted) / steps}), flush=True)


@app.command()
def cost(
    folders: list[str],
    batches: Annotated[str, typer.Option(help="Where to time steps. May be empty.")] = "1,32",
    backed_off: Annotated[bool, typer.Option(help="Also time whole workloads.")] = False,
    workloads: str = "decode256,mixed",
    profile: Annotated[bool, typer.Option(help="Also list the kernels of a step.")] = False,
    dtype: str = "bfloat16",
    weights: Annotated[str, typer.Option(help=", ".join(FORMATS))] = "bfloat16",
    kv_cache_dtype: str = "auto",
    max_model_len: int = 4096,
    max_num_seqs: int | None = None,
    max_num_batched_tokens: int | None = None,
) -> None:
    """Milliseconds a step without drafts and with them, and the sequences that fit.

    A model drafts with its head if it has one, and else with n-grams. It is loaded twice.
    """
    arguments = {"load_format": "dummy", "skip_tokenizer_init": True, "dtype": dtype}
    arguments |= {"max_model_len": max_model_len, "max_num_seqs": max_num_seqs}
    arguments |= {"max_num_batched_tokens": max_num_batched_tokens}
    arguments |= {"hf_overrides": FORMATS[weights], "kv_cache_dtype": kv_cache_dtype}
    sizes = [int(size) for size in batches.split(",") if size]
    for folder in folders:
        has_head = build_model(ModelFiles.open(folder, None, None).config, {}).build_draft_head
        speculation, options = (
            (MTP, NOISY) if has_head else (NGRAMS | {"prompt_lookup_min": 1}, TWO_TOKENS)
        )
        figures = []
        for config in (None, speculation):
            started = time.perf_counter()
            llm = LLM(folder, speculative_config=config, **arguments)
            print(f"{folder} with {config}: up in {time.perf_counter() - started:.0f} s")
            llm.collective_rpc(spread_over_experts)
            figures.append(step_costs(llm, sizes, options))
            if backed_off:
                figures[-1] |= workload_seconds(llm, workloads.split(","))
            print(json.dumps(figures[-1]), flush=True)
            for size in sizes if profile else ():
                print_profile(llm, size, options)
            del llm
            gc.collect()
        plain, drafting = figures
        ratios = {key: round(drafting[key] / plain[key], 3) for key in plain}
        print(json.dumps({"model": folder, "over_plain": ratios}), flush=True)


def core_of(llm: LLM):
    return llm._engine.client.core  # steps and pages have no public name


def spec_counters(llm: LLM) -> dict:
    return {it.name.removeprefix("vllm:spec_decode_num_"): it for it in llm.get_metrics()}


def step_costs(llm: LLM, sizes: list[int], options: dict) -> dict[str, float]:
    """The median time between steps in which the whole batch decodes, and the memory's figures."""
    executor, figures = core_of(llm).executor, {}
    for size in sizes:
        ends: list[float] = []
        decode(llm, size, options, 192, lambda ends=ends: ends.append(time.perf_counter()))
        figures[f"batch{size}_ms"] = 1e3 * statistics.median(b - a for a, b in pairwise(ends))
    for length in (1, llm.facts.max_model_len):
        figures[f"sequences_of_{length}"] = executor.pages // executor.layout.sequence_pages(length)
    if steps := (counts := spec_counters(llm))["drafts"].value:
        figures["tokens_a_step"] = 1 + counts["accepted_tokens"].value / steps
    return figures


def decode(llm: LLM, size: int, options: dict, tokens: int, on_step: Callable[[], None]) -> None:
    """Generate with drafts always on, if the engine has any."""
    scheduler = core_of(llm).scheduler
    update, adaptive = scheduler.update_from_output, scheduler.speculation

    def update_and_report(result):
        if len(result.token_ids) == size:
            on_step()
        return update(result)

    vocabulary = list(options.get("logit_bias", range(llm.facts.vocab_size)))
    prompts = [{"prompt_token_ids": random.choices(vocabulary, k=128)} for _ in range(size)]
    scheduler.update_from_output, scheduler.speculation = update_and_report, None
    llm.generate(
        prompts, SamplingParams(max_tokens=tokens, ignore_eos=True, **options), use_tqdm=False
    )
    del scheduler.update_from_output
    scheduler.speculation = adaptive


def workload_seconds(llm: LLM, names: list[str]) -> dict[str, float]:
    """These are greedy, so random drafts are wrong, and speculation backs off."""
    figures, stopwatch = {}, Stopwatch(llm)
    for name in names:
        before = spec_counters(llm)["drafts"].value
        result = stopwatch.measure(find_workload(name), repeats=1)
        figures[f"{name}_s"] = result["seconds"][0]
        if "ms_per_step" in result:
            figures[f"{name}_ms"] = result["ms_per_step"]
        if drafted := spec_counters(llm)["drafts"].value - before:
            figures[f"{name}_rows_drafted"] = drafted
    return figures


def print_profile(llm: LLM, size: int, options: dict) -> None:
    """Each kernel's time and launches in a step. Under PDL, a kernel's time includes its wait."""
    on_gpu = llm.facts.device != "cpu"
    activity = (
        torch.profiler.ProfilerActivity.CUDA if on_gpu else torch.profiler.ProfilerActivity.CPU
    )
    schedule = torch.profiler.schedule(wait=3, warmup=1, active=PROFILED_STEPS, repeat=1)
    with torch.profiler.profile(activities=[activity], schedule=schedule) as profiler:
        decode(llm, size, options, 80, profiler.step)
    kernels = [
        (it.self_device_time_total if on_gpu else it.self_cpu_time_total, it.count, it.key)
        for it in profiler.key_averages()
    ]
    kernels = sorted((it for it in kernels if it[0]), reverse=True)
    total = sum(it[0] for it in kernels), sum(it[1] for it in kernels), f"all, at batch {size}"
    for microseconds, launches, name in (total, *kernels[:PROFILED_KERNELS]):
        microseconds, launches = microseconds / PROFILED_STEPS, launches / PROFILED_STEPS
        print(f"{microseconds:9.0f} us {launches:6.0f} x {name[:60]}")


if __name__ == "__main__":
    app()
