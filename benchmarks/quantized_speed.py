"""Times a model with random weights, in bfloat16 or in a 4-bit format, and prints JSON.

    python benchmarks/quantized_speed.py FOLDER FORMAT [--workloads decode1,decode16,prefill]

FOLDER holds a config.json. As in published checkpoints, the head and Gated DeltaNet's gates stay
in 16 bits. `nvfp4-experts` quantizes only the routed experts.
"""

import json
from typing import Annotated

import torch
import typer
from gpu_time import busy_seconds
from torch.profiler import ProfilerActivity, profile

from stateline import LLM
from stateline.tools.bench.routing import spread_over_experts
from stateline.tools.bench.workloads import Lengths, Stopwatch, find_workload


def compressed_tensors(packing: str, targets: str, **weights: object) -> dict:
    group = {"targets": [targets], "weights": {"num_bits": 4, "symmetric": True, **weights}}
    section = {"quant_method": "compressed-tensors", "format": packing}
    section |= {"config_groups": {"all": group}, "ignore": ["lm_head", "re:.*in_proj_[ab]$"]}
    return {"quantization_config": section}


NVFP4 = {"type": "float", "strategy": "tensor_group", "group_size": 16}
FORMATS = {
    "bfloat16": {},
    "int4": compressed_tensors(
        "pack-quantized", "Linear", type="int", strategy="group", group_size=128
    ),
    "nvfp4": compressed_tensors("nvfp4-pack-quantized", "Linear", **NVFP4),
    "nvfp4-experts": compressed_tensors("nvfp4-pack-quantized", r"re:.*\.experts\.", **NVFP4),
}


def start(folder: str, weights: str) -> LLM:
    llm = LLM(
        folder,
        hf_overrides=FORMATS[weights],
        load_format="dummy",
        dtype="bfloat16",
        skip_tokenizer_init=True,
        max_model_len=4096,
        max_num_seqs=64,
        kv_cache_memory_bytes=5 * 2**30,
    )
    llm.collective_rpc(spread_over_experts)
    return llm


def measure(llm: LLM, workloads: list[str], repeats: int, profiled: bool) -> dict:
    stopwatch, figures = Stopwatch(llm), {"weight_gib": llm.facts.weight_bytes / 2**30}
    for workload in map(find_workload, workloads):
        figures[workload.name] = stopwatch.measure(workload, repeats)[workload.figure]
        if profiled:
            decodes = workload.figure == "ms_per_step"
            requests = [Lengths(1, 16)] * len(workload.requests) if decodes else workload.requests
            figures[f"{workload.name}_kernel_ms"] = kernel_times(stopwatch, requests)
    return figures


def kernel_times(stopwatch: Stopwatch, requests: list[Lengths]) -> dict[str, float]:
    """A step's milliseconds in its costliest kernels."""
    with profile(activities=[ProfilerActivity.CUDA]) as profiler:
        stopwatch.time(requests)
    seconds = busy_seconds(profiler)
    rows = [("all", seconds.total()), *seconds.most_common(20)]
    return {name: round(1e3 * part / requests[0].output, 3) for name, part in rows}


def main(
    folder: str,
    weights: Annotated[str, typer.Argument(metavar="FORMAT", help=", ".join(FORMATS))],
    workloads: str = "decode1,decode16,prefill",
    repeats: int = 2,
    profiled: Annotated[bool, typer.Option("--profile")] = False,
) -> None:
    figures = measure(start(folder, weights), workloads.split(","), repeats, profiled)
    print(json.dumps({"card": torch.cuda.get_device_name(), "format": weights, **figures}))


if __name__ == "__main__":
    typer.run(main)
