"""LFM2, with and without experts, and LFM3."""

import json
from functools import cache, partial

import torch
from safetensors.torch import save_file
from transformers import CONFIG_MAPPING

from stateline.layers.weight import weights_of
from stateline.models import build_model
from tests.checkpoints import COMMON, VOCAB_SIZE, write_model
from tests.engine.parity import make_llm, scored
from tests.families import Family
from tests.families.dense import ATTENTION

SHARED = {
    **ATTENTION,
    "num_hidden_layers": 2,
    "layer_types": ["conv", "full_attention"],
    "intermediate_size": 96,
    "conv_bias": True,
    "norm_eps": 0.01,
}
CONFIGS = {
    # The width of its MLPs comes to 96.
    "lfm2": {
        **SHARED,
        "intermediate_size": 80,
        "block_ffn_dim_multiplier": 1.3,
        "block_multiple_of": 32,
    },
    "lfm2_moe": {
        **SHARED,
        "num_dense_layers": 1,
        "num_experts": 6,
        "num_experts_per_tok": 2,
        "moe_intermediate_size": 32,
        "routed_scaling_factor": 1.5,
    },
    "lfm3": {
        **SHARED,
        "num_hidden_layers": 3,
        "layer_types": ["conv", "sliding_attention", "full_attention"],
        "head_dim": 32,
        "sliding_window": 19,
        "attention_bias": True,
        "rope_parameters": {
            "sliding_attention": {"rope_type": "default", "rope_theta": 300.0},
            "full_attention": {
                "rope_type": "proportional",
                "rope_theta": 40.0,
                "partial_rotary_factor": 0.25,
                "factor": 1.5,
            },
        },
    },
}


def write(kind, folder, **changes):
    if kind not in CONFIG_MAPPING:
        return write_as_declared(kind, folder, **changes)
    return write_model(kind, folder, **CONFIGS[kind] | changes)


def write_as_declared(kind, folder, **changes):
    """A checkpoint of the tensors that our model asks for, where transformers lacks the model."""
    config = {
        "model_type": kind,
        "architectures": ["Lfm3ForCausalLM"],
        **COMMON,
        **CONFIGS[kind],
        **changes,
    }
    generator, tensors = torch.Generator().manual_seed(0), {}
    for weight in weights_of(build_model(config, {}).decoder):
        for name, rows in weight.segments.items():
            tensors[name] = weight.dummy(torch.empty(rows, *weight.shape[1:]), generator)
    folder.mkdir(exist_ok=True, parents=True)
    save_file(tensors, folder / "model.safetensors", {"format": "pt"})
    (folder / "config.json").write_text(json.dumps(config))
    return folder


@cache
def _one_pass_engine(folder):
    return make_llm(folder, enable_prefix_caching=False)


def own_oracle(folder, _, token_ids):
    """Our PyTorch path over all the tokens at once, which reads no cache."""
    prompt, params = {"prompt_token_ids": [*token_ids, 0]}, scored(1, prompt_logprobs=VOCAB_SIZE)
    (result,) = _one_pass_engine(folder).generate(prompt, params, use_tqdm=False)
    rows = result.prompt_logprobs[1:]
    return torch.tensor([[row[token].logprob for token in range(VOCAB_SIZE)] for row in rows])


FAMILIES = [
    Family(kind, partial(write, kind), *[own_oracle] * (kind not in CONFIG_MAPPING))
    for kind in CONFIGS
]
