"""What should cost little: sampling, a very long prompt, a long queue and start-up.

    python benchmarks/overheads.py sampling FOLDER TOKENIZER
    python benchmarks/overheads.py growth FOLDER
    python benchmarks/overheads.py start-up FOLDER

FOLDER holds a config.json, and the weights are random. The tokenizer should cover the vocabulary.
"""

import json
import os
import random
import statistics
import subprocess
import sys
import tempfile
import time

import torch
import typer

from stateline import LLM, SamplingParams
from stateline.frontend.prompts import tokenize_prompts
from stateline.tools.bench.workloads import Lengths, Stopwatch

app = typer.Typer()

ENGINE = {"load_format": "dummy", "dtype": "bfloat16", "max_num_seqs": 384}
SETTINGS = {
    "greedy": {"temperature": 0, "detokenize": False},
    "top_p_and_text": {"temperature": 0.8, "top_p": 0.95},
}


@app.command()
def sampling(folder: str, tokenizer: str, repeats: int = 2) -> None:
    """Milliseconds a step of decode256. The settings alternate."""
    llm = LLM(folder, tokenizer=tokenizer, max_model_len=4096, **ENGINE)

    def seconds(tokens: int, settings: dict) -> float:
        ids = range(llm.facts.vocab_size)
        prompts = [{"prompt_token_ids": random.choices(ids, k=128)} for _ in range(256)]
        params = SamplingParams(max_tokens=tokens, ignore_eos=True, **settings)
        started = time.perf_counter()
        llm.generate(prompts, params, use_tqdm=False)
        return time.perf_counter() - started

    samples = {name: [] for name in SETTINGS}
    for tokens in [8, *[256] * repeats]:
        for name, settings in SETTINGS.items():
            samples[name].append((seconds(tokens, settings) - seconds(1, settings)) / 255 * 1e3)
    plain, full = (statistics.median(each[1:]) for each in samples.values())
    print(json.dumps({"greedy_ms": plain, "top_p_and_text_ms": full, "cost": full / plain - 1}))


@app.command()
def growth(folder: str) -> None:
    """Prefill by the prompt's length, and a decode step by the requests that wait."""
    llm = LLM(folder, skip_tokenizer_init=True, **ENGINE | {"max_num_seqs": 64})
    stopwatch, report = Stopwatch(llm), {}
    stopwatch.time([Lengths(2048, 1)] * 8)
    for length, count in ((2048, 63), (128_000, 1)):
        torch.cuda.reset_peak_memory_stats()
        report[f"prompts_of_{length}"] = {
            "input_tok_s": length * count / stopwatch.time([Lengths(length, 1)] * count),
            "peak_gib": torch.cuda.max_memory_allocated() / 2**30,
        }
    for waiting in (500, 5000):
        report[f"step_ms_with_{waiting}_waiting"] = step_ms(llm, waiting)
    print(json.dumps(report))


def step_ms(llm: LLM, waiting: int) -> float:
    engine, ids = llm._engine, range(llm.facts.vocab_size)  # single steps have no public name
    prompts = [{"prompt_token_ids": random.choices(ids, k=16)} for _ in range(64 + waiting)]
    params = SamplingParams(temperature=0, max_tokens=256, ignore_eos=True)
    engine.submit(engine.inputs.process(tokenize_prompts(prompts, None), params))
    samples = []
    for _ in range(100):
        started = time.perf_counter()
        engine.step()
        samples.append(time.perf_counter() - started)
    engine._reset()  # drops the requests
    return 1e3 * statistics.mean(samples[4:])


@app.command()
def start_up(folder: str) -> None:
    """Seconds from a new process to its first token, with no kernel compiled and then with all."""
    arguments = ENGINE | {"skip_tokenizer_init": True, "max_model_len": 4096}
    program = (
        "import sys, stateline; "
        f"llm = stateline.LLM(sys.argv[1], **{arguments}); "
        "llm.generate({'prompt_token_ids': [5] * 128}, stateline.SamplingParams(max_tokens=1)); "
        "print(flush=True)"
    )
    report = {}
    with tempfile.TemporaryDirectory() as caches:
        environment = os.environ | {"TRITON_CACHE_DIR": caches, "CUDA_CACHE_PATH": caches}
        for name in ("cold_s", "warm_s"):
            started, command = time.perf_counter(), [sys.executable, "-c", program, folder]
            with subprocess.Popen(command, stdout=subprocess.PIPE, env=environment) as process:
                if not process.stdout.readline():
                    raise SystemExit("The engine didn't start.")
                report[name] = time.perf_counter() - started
    print(json.dumps(report))


if __name__ == "__main__":
    app()
