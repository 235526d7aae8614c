"""The memory that a sleeping engine holds, and its time from level 2 to a token, as JSON.

    python benchmarks/rollouts.py FOLDER

FOLDER holds a config.json, and the weights are random. The new ones lie on the engine's device, and
go tensor by tensor, as TRL sends them. Nothing else may be using the GPU.
"""

import json
import time
from typing import Any

import psutil
import torch
import typer

from stateline import LLM, SamplingParams
from stateline.layers.weight import weights_of

ENGINE = {"load_format": "dummy", "dtype": "bfloat16", "skip_tokenizer_init": True}
PROMPT, ONE_TOKEN = list(range(32)), SamplingParams(max_tokens=1, temperature=0)


def held_gib(llm: LLM) -> float:
    """All that is in use on the card, CUDA's context included, or on a CPU this process's."""
    if llm.facts.device == "cpu":
        return psutil.Process().memory_info().rss / 2**30
    free, total = torch.cuda.mem_get_info()
    return (total - free) / 2**30


def trainers_weights(llm: LLM) -> dict[str, torch.Tensor]:
    decoder = llm.llm_engine.model_executor.driver_worker.model.decoder
    generator = torch.Generator(llm.facts.device).manual_seed(0)
    options: dict[str, Any] = {"dtype": torch.bfloat16, "device": llm.facts.device}
    return {
        name: weight.dummy(torch.empty(weight.stored_shape(name), **options), generator)
        for weight in weights_of(decoder)
        for name in weight.segments
    }


def time_to_a_token(llm: LLM, weights: dict[str, torch.Tensor]) -> dict[str, float]:
    def now() -> float:
        if llm.facts.device != "cpu":
            torch.cuda.synchronize()
        return time.perf_counter()

    model, start = llm.llm_engine.model_executor.driver_worker.model_runner.model, now()
    llm.wake_up(["weights"])
    awake = now()
    for pair in weights.items():
        model.load_weights([pair])
    loaded = now()
    llm.wake_up(["kv_cache"])
    (result,) = llm.generate([PROMPT], ONE_TOKEN, use_tqdm=False)
    assert result.outputs[0].finish_reason == "length", result.outputs[0].stop_reason
    return {"seconds": now() - start, "waking_weights": awake - start, "loading": loaded - awake}


def measure(llm: LLM, repeats: int) -> dict[str, Any]:
    busy = SamplingParams(max_tokens=8, repetition_penalty=1.1, logprobs=1)
    llm.generate([PROMPT] * llm.facts.max_num_seqs, busy, use_tqdm=False)
    held = {"awake": held_gib(llm)}
    llm.sleep(level=1)
    held["level 1"] = held_gib(llm)
    llm.wake_up()
    llm.sleep(level=2)
    held["level 2"] = held_gib(llm)

    weights, times = trainers_weights(llm), []
    for _ in range(repeats):
        times.append(time_to_a_token(llm, weights))
        llm.sleep(level=2)
    facts = {"device": llm.facts.device_name, "uses_graphs": llm.facts.uses_graphs}
    return facts | {"held_gib": held, "level_2_to_a_token": times}


def main(folder: str, gpu_memory_utilization: float = 0.6, repeats: int = 3) -> None:
    limits = {"max_model_len": 2048, "gpu_memory_utilization": gpu_memory_utilization}
    llm = LLM(folder, enable_sleep_mode=True, **ENGINE | limits)
    print(json.dumps(measure(llm, repeats)))


if __name__ == "__main__":
    typer.run(main)
