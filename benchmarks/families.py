"""Decodes one sequence with each family at full size, and gives its share of the card's bandwidth.

    python benchmarks/families.py [MODEL_TYPE ...]

The weights are random, in bfloat16. It prints a line of JSON for each model, as soon as that is
done. A model that takes images is also timed on one of 1,024 by 1,024 pixels.
"""

import gc
import json
import tempfile
from pathlib import Path
from typing import Annotated, Any

import numpy as np
import torch
import typer

from stateline import LLM
from stateline.layers.experts import Experts
from stateline.models import build_model
from stateline.tools.bench.roofline import Speeds, computed_limit, measure_speeds
from stateline.tools.bench.workloads import Lengths, Stopwatch, find_workload

ENGINE = {
    "load_format": "dummy",
    "dtype": "bfloat16",
    "skip_tokenizer_init": True,
    "max_num_seqs": 1,
    "max_model_len": 8192,  # which Mistral's window is shorter than
}
# By model_type: where a config differs from transformers' defaults.
SIZES: dict[str, dict[str, Any]] = {
    "falcon_h1": {  # 7B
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
    "kimi_linear": {"num_hidden_layers": 14},  # half its depth
    "lfm2": {"full_attn_idxs": list(range(2, 32, 4))},  # by default, it has no convolution
    "lfm2_moe": {"layer_types": ["conv", "conv", "full_attention", "conv"] * 6},
    "lfm3": {},
    "mistral": {},
    "olmo_hybrid": {"rope_parameters": None},
    "qwen2": {  # 7B
        "hidden_size": 3584,
        "intermediate_size": 18944,
        "num_hidden_layers": 28,
        "num_attention_heads": 28,
        "num_key_value_heads": 4,
    },
    "qwen3_moe": {},
    "qwen3_5": {"vision_config": {"out_hidden_size": 4096}},
    "qwen3_5_moe": {"vision_config": {"out_hidden_size": 2048}, "num_hidden_layers": 20},  # half
}


def even_routing(config: dict[str, Any]) -> np.ndarray | None:
    """For each layer of experts, the share of them that one token reads."""
    layers = [it for it in build_model(config, {}).decoder.modules() if isinstance(it, Experts)]
    shares = [layer.config.routing.chosen / layer.config.count for layer in layers]
    return np.array(shares) if shares else None


def measure(config: dict[str, Any], speeds: Speeds, repeats: int) -> dict[str, Any]:
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "config.json").write_text(json.dumps(config))
        llm = LLM(folder, **ENGINE)
    stopwatch, workload, facts = Stopwatch(llm), find_workload("decode1"), llm.facts
    step = stopwatch.measure(workload, repeats)["ms_per_step"]
    figures = {
        "weight_gib": facts.weight_bytes / 2**30,
        "uses_graphs": facts.uses_graphs,
        "ms_per_step": step,
        "share_of_bandwidth": computed_limit(workload, facts, speeds, even_routing(config)) / step,
    }
    if llm.image_token_id is not None:
        seconds = [stopwatch.time([Lengths(128, 1)], with_images=True) for _ in range(repeats + 1)]
        figures["ms_to_first_token_with_image"] = 1e3 * min(seconds)
    return figures


def main(names: Annotated[list[str] | None, typer.Argument()] = None, repeats: int = 2) -> None:
    if unknown := set(names or ()) - set(SIZES):
        raise typer.BadParameter(f"{', '.join(unknown)} is none of {', '.join(SIZES)}")
    speeds = measure_speeds("cuda", "bfloat16")
    print(json.dumps({"card": torch.cuda.get_device_name(), **speeds._asdict()}))
    for name in names or SIZES:
        gc.collect()  # the engine before this one must give the card back
        torch.cuda.empty_cache()
        figures = measure({"model_type": name, **SIZES[name]}, speeds, repeats)
        print(json.dumps({"model_type": name, **figures}), flush=True)


if __name__ == "__main__":
    typer.run(main)
