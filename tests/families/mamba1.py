"""The models with Mamba-1 layers."""

from functools import partial

import torch
from safetensors.torch import load_file, save_file

from tests.checkpoints import RANGES, write_model
from tests.families import Family

CONFIGS = {
    "mamba": {"num_hidden_layers": 2},
    # A large epsilon, so that taking the other norms' would show.
    "falcon_mamba": {"num_hidden_layers": 2, "tie_word_embeddings": False, "mixer_rms_eps": 0.01},
    "jamba": {
        "num_hidden_layers": 3,
        "attn_layer_offset": 1,
        "expert_layer_offset": 0,
        "intermediate_size": 96,
        "num_attention_heads": 4,
        "num_key_value_heads": 2,
        "num_experts": 4,
        "max_position_embeddings": 2048,
    },
}


def write(kind, folder, **overrides):
    path = write_model(kind, folder, **CONFIGS[kind] | overrides) / "model.safetensors"
    tensors, generator = load_file(path), torch.Generator().manual_seed(0)
    for name in sorted(tensors):
        if name.endswith("dt_proj.bias"):  # Mamba-1's name for dt_bias, which keeps decay slow
            bias = torch.empty_like(tensors[name])
            tensors[name] = bias.uniform_(*RANGES["dt_bias"], generator=generator)
    save_file(tensors, path, {"format": "pt"})
    return folder


FAMILIES = [Family(kind, partial(write, kind)) for kind in CONFIGS]
