"""Times a step of Mistral-7B at the end of its sliding window, and far past it.

    python benchmarks/windows.py

The weights are random. The arena holds exactly one window, for both lengths.
"""

import json
import tempfile
from pathlib import Path

import typer

from stateline import LLM
from stateline.tools.bench.workloads import Lengths, Stopwatch, Workload

ENGINE = {"load_format": "dummy", "dtype": "bfloat16", "skip_tokenizer_init": True}
CONFIG = {"model_type": "mistral"}
WINDOW, FAR = 4096, 32000
WINDOW_BYTES = WINDOW * 32 * 2 * 8 * 128 * 2  # layers, keys and values, heads, channels, bytes
STEPS = 512  # enough to drown the noise of the prefill, whose time is subtracted


def main(repeats: int = 2) -> None:
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "config.json").write_text(json.dumps(CONFIG))
        llm = LLM(folder, max_num_seqs=1, kv_cache_memory_bytes=WINDOW_BYTES, **ENGINE)
    stopwatch = Stopwatch(llm)
    near, far = (
        stopwatch.measure(Workload("", [Lengths(length, STEPS + 1)], "ms_per_step"), repeats)
        for length in (WINDOW, FAR)
    )
    for length, result in (WINDOW, near), (FAR, far):
        step, prefill = result["ms_per_step"], min(result["first_token_seconds"])
        print(f"at {length:6,} tokens: {step:.3f} ms a step, prefill {length / prefill:,.0f} tok/s")
    rise = far["ms_per_step"] / near["ms_per_step"] - 1
    print(f"{rise:+.1%}, both in an arena of {WINDOW_BYTES // 2**20} MiB")


if __name__ == "__main__":
    typer.run(main)
