"""A sliding window's cost far past its end, and how near dense 7B models decode to the bandwidth.

    python benchmarks/windows.py [window] [mistral] [qwen2] [falcon_h1] [olmo_hybrid]

The weights are random. `window` gives Mistral-7B an arena of exactly one window, for both lengths.
"""

import gc
import json
import tempfile
from pathlib import Path
from typing import Annotated

import torch
import typer

from stateline import LLM
from stateline.tools.bench.roofline import computed_limit, measure_speeds
from stateline.tools.bench.workloads import Lengths, Stopwatch, Workload, find_workload

ENGINE = {"load_format": "dummy", "dtype": "bfloat16", "skip_tokenizer_init": True}
# The 7B models' sizes, where they differ from transformers' defaults.
SIZES = {
    "mistral": {},
    "qwen2": {
        "hidden_size": 3584,
        "intermediate_size": 18944,
        "num_hidden_layers": 28,
        "num_attention_heads": 28,
        "num_key_value_heads": 4,
    },
    "falcon_h1": {
        "hidden_size": 3072,
        "intermediate_size": 12288,
        "num_hidden_layers": 44,
        "num_attention_heads": 12,
        "num_key_value_heads": 2,
        "head_dim": 128,
        "mamba_d_ssm": 3072,
        "mamba_n_heads": 24,
        "mamba_rms_norm": True,
        "mamba_norm_before_gate": False,
    },
    "olmo_hybrid": {"rope_parameters": None},
}
WINDOW, FAR = 4096, 32000
WINDOW_BYTES = WINDOW * 32 * 2 * 8 * 128 * 2  # layers, keys and values, heads, channels, bytes
STEPS = 512  # enough to drown the noise of the prefill, whose time is subtracted


def start(model_type: str, **arguments: object) -> LLM:
    gc.collect()  # the engine before this one must give the card back
    torch.cuda.empty_cache()
    with tempfile.TemporaryDirectory() as folder:
        config = {"model_type": model_type, **SIZES[model_type]}
        Path(folder, "config.json").write_text(json.dumps(config))
        return LLM(folder, max_num_seqs=1, **ENGINE, **arguments)


def past_the_window(repeats: int) -> None:
    stopwatch = Stopwatch(start("mistral", kv_cache_memory_bytes=WINDOW_BYTES))
    near, far = (
        stopwatch.measure(Workload("", [Lengths(length, STEPS + 1)], "ms_per_step"), repeats)
        for length in (WINDOW, FAR)
    )
    for length, result in (WINDOW, near), (FAR, far):
        step, prefill = result["ms_per_step"], min(result["first_token_seconds"])
        print(f"at {length:6,} tokens: {step:.3f} ms a step, prefill {length / prefill:,.0f} tok/s")
    rise = far["ms_per_step"] / near["ms_per_step"] - 1
    print(f"{rise:+.1%}, both in an arena of {WINDOW_BYTES // 2**20} MiB")


def share_of_the_bandwidth(model_type: str, repeats: int) -> None:
    llm, workload = start(model_type, max_model_len=8192), find_workload("decode1")
    step = Stopwatch(llm).measure(workload, repeats)["ms_per_step"]
    speeds = measure_speeds(llm.facts.device, llm.facts.dtype)
    share = computed_limit(workload, llm.facts, speeds) / step
    print(
        f"{model_type}: {step:.2f} ms a step, {share:.0%} of {speeds.bytes_per_s / 1e12:.2f} TB/s"
    )


def main(names: Annotated[list[str] | None, typer.Argument()] = None, repeats: int = 2) -> None:
    known = ["window", *SIZES]
    if unknown := set(names or ()) - set(known):
        raise typer.BadParameter(f"{', '.join(unknown)} is none of {', '.join(known)}")
    for name in names or known:
        if name == "window":
            past_the_window(repeats)
        else:
            share_of_the_bandwidth(name, repeats)


if __name__ == "__main__":
    typer.run(main)
