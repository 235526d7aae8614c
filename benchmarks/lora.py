"""Times a model with random weights and adapters, and prints as JSON the speed that it keeps.

    python benchmarks/lora.py FOLDER [--adapters 8] [--rank 16] [--workloads decode64,prefill]

FOLDER holds a config.json. Each workload runs with LoRA off, with it on and no adapter in use, and
with the adapters dealt over the batch. They change every dense projection, and with `--experts`
the experts and routers too.
"""

import gc
import json
from itertools import cycle, islice
from pathlib import Path
from tempfile import TemporaryDirectory
from types import SimpleNamespace
from typing import Annotated

import torch
import typer
from quantized_speed import kernel_times
from safetensors.torch import save_file

from stateline import LLM
from stateline.lora.request import LoRARequest
from stateline.tools.bench.routing import spread_over_experts
from stateline.tools.bench.workloads import Lengths, Stopwatch, find_workload


def start(folder: str, arena_gib: float, **lora: object) -> LLM:
    llm = LLM(
        folder,
        load_format="dummy",
        dtype="bfloat16",
        skip_tokenizer_init=True,
        language_model_only=True,
        max_model_len=2064,
        max_num_seqs=64,
        kv_cache_memory_bytes=int(arena_gib * 2**30),
        **lora,
    )
    llm.collective_rpc(spread_over_experts)
    return llm


def write_adapter(llm: LLM, folder: Path, rank: int, with_experts: bool) -> LoRARequest:
    tensors = {}
    for name, ((outputs, inputs), _, is_expert) in llm.facts.lora_targets.projections.items():
        module = name.removesuffix(".weight")
        if with_experts or not (is_expert or module.endswith(("gate", "router", "router.layer"))):
            tensors[f"{module}.lora_A.weight"] = torch.randn(rank, inputs) * inputs**-0.5
            tensors[f"{module}.lora_B.weight"] = torch.randn(outputs, rank) * 0.01
    folder.mkdir()
    tensors = {name: tensor.bfloat16() for name, tensor in tensors.items()}
    save_file(tensors, folder / "adapter_model.safetensors")
    config = {"peft_type": "LORA", "r": rank, "lora_alpha": rank}
    (folder / "adapter_config.json").write_text(json.dumps(config))
    return LoRARequest(folder.name, 1, folder)


def with_adapters(llm: LLM, requests: list[LoRARequest]) -> SimpleNamespace:
    """Return what `Stopwatch` needs of an engine, which deals the adapters over each batch."""

    def generate(prompts: list[dict], *arguments: object, **options: object) -> list:
        dealt = list(islice(cycle(requests), len(prompts)))
        return llm.generate(prompts, *arguments, lora_request=dealt, **options)

    return SimpleNamespace(facts=llm.facts, image_token_id=None, generate=generate)


def measure(llm: LLM | SimpleNamespace, workloads: str, repeats: int, profiled: bool) -> dict:
    stopwatch, figures = Stopwatch(llm), {}
    for workload in map(find_workload, workloads.split(",")):
        figures[workload.name] = stopwatch.measure(workload, repeats)[workload.figure]
        if profiled:
            decodes = workload.figure == "ms_per_step"
            requests = [Lengths(1, 16)] * len(workload.requests) if decodes else workload.requests
            figures[f"{workload.name}_kernel_ms"] = kernel_times(stopwatch, requests)
    return figures


def share_kept(name: str, figures: dict, off: dict) -> float:
    is_time = find_workload(name).figure == "ms_per_step"
    return round(off[name] / figures[name] if is_time else figures[name] / off[name], 4)


def main(
    folder: str,
    adapters: int = 8,
    rank: int = 16,
    experts: bool = False,
    workloads: str = "decode64,prefill",
    repeats: int = 5,
    arena_gib: float = 12,
    profiled: Annotated[bool, typer.Option("--profile")] = False,
) -> None:
    options = workloads, repeats, profiled
    figures = {"off": measure(start(folder, arena_gib), *options)}
    gc.collect()
    llm = start(folder, arena_gib, enable_lora=True, max_loras=adapters, max_lora_rank=rank)
    figures["unused"] = measure(llm, *options)
    with TemporaryDirectory() as scratch:
        requests = [
            write_adapter(llm, Path(scratch, str(n)), rank, experts) for n in range(adapters)
        ]
        figures["in_use"] = measure(with_adapters(llm, requests), *options)
    kept = {
        case: {
            name: share_kept(name, figures[case], figures["off"]) for name in workloads.split(",")
        }
        for case in ("unused", "in_use")
    }
    setting = {
        "card": llm.facts.device_name,
        "adapters": adapters,
        "rank": rank,
        "experts": experts,
    }
    print(json.dumps({**setting, "kept": kept, **figures}))


if __name__ == "__main__":
    typer.run(main)
