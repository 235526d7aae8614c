"""What each of layers/optimizations.py's optimizations gains, on the workloads that it serves.

    python benchmarks/optimizations.py FOLDER [OPTIMIZATION ...]

FOLDER holds a config.json, and the weights are random. A gain is the time without an optimization
over the time with it, less one. Pruning needs a last block of attention or an MLP.
"""

import gc
import os
import statistics
from typing import Annotated

import torch
import typer

from stateline import LLM
from stateline.layers.optimizations import OPTIMIZATIONS, SWITCH
from stateline.tools.bench.workloads import Lengths, Stopwatch, Workload, find_workload

ENGINE = {
    "load_format": "dummy",
    "dtype": "bfloat16",
    "skip_tokenizer_init": True,
    "max_model_len": 4096,
    "max_num_seqs": 256,
}
# Decoding replays CUDA graphs, which keep the setting of their capture. So each needs an engine.
DECODE_BATCHES = {
    "fusion": [16, 64, 256],
    "deferred_norm": [1],
    "prefetch": [1],
    "overlap": [1, 16],
}
DECODE_LENGTHS = Lengths(prompt=16, output=65)  # shorter than `stateline bench`'s, to save time
# Long prompts run eagerly, so one engine serves every setting.
SERVE_PREFILL = ["fusion", "pruning"]
ALL_ON = ""


def start(folder: str, disabled: str) -> Stopwatch:
    gc.collect()  # the engine before this one must give the card back
    torch.cuda.empty_cache()
    os.environ[SWITCH] = disabled
    return Stopwatch(LLM(folder, **ENGINE))


def decode_ms(stopwatch: Stopwatch, batches: list[int], repeats: int) -> dict[str, float]:
    workloads = [Workload(f"decode{n}", [DECODE_LENGTHS] * n, "ms_per_step") for n in batches]
    return {each.name: stopwatch.measure(each, repeats)["ms_per_step"] for each in workloads}


def prefill_ms(stopwatch: Stopwatch, settings: list[str], rounds: int) -> dict[str, float]:
    """The settings alternate, because the card slows as it heats. The first round warms up."""
    samples = {setting: [] for setting in settings}
    for _ in range(1 + rounds):
        for setting in settings:
            os.environ[SWITCH] = setting
            samples[setting].append(1e3 * stopwatch.time(find_workload("prefill").requests))
    return {setting: statistics.median(each[1:]) for setting, each in samples.items()}


def report(name: str, workload: str, on: float, off: float) -> None:
    print(f"{name:13} {workload:10} on {on:8.2f} ms  off {off:8.2f} ms  gain {off / on - 1:+.1%}")


def main(
    folder: str, names: Annotated[list[str] | None, typer.Argument()] = None, repeats: int = 2
) -> None:
    names = names or list(OPTIMIZATIONS)
    if unknown := set(names) - set(OPTIMIZATIONS):
        raise typer.BadParameter(f"{', '.join(unknown)} is none of {', '.join(OPTIMIZATIONS)}")
    in_graphs = {name: DECODE_BATCHES[name] for name in names if name in DECODE_BATCHES}

    stopwatch = start(folder, ALL_ON)
    decode_on = decode_ms(stopwatch, sorted(set().union(*in_graphs.values())), repeats)
    if eager := [name for name in names if name in SERVE_PREFILL]:
        prefill = prefill_ms(stopwatch, [ALL_ON, *eager], 2 * repeats)
        for name in eager:
            report(name, "prefill", prefill[ALL_ON], prefill[name])
    del stopwatch

    for name, batches in in_graphs.items():
        for workload, off in decode_ms(start(folder, name), batches, repeats).items():
            report(name, workload, decode_on[workload], off)


if __name__ == "__main__":
    typer.run(main)
