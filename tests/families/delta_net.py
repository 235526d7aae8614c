"""The models built on Gated DeltaNet."""

from functools import partial

import torch
from transformers import AutoConfig, AutoModelForCausalLM, AutoModelForImageTextToText

from tests.checkpoints import COMMON, randomise
from tests.families import Family
from tests.minimind import minimind_logprobs, write_minimind

HYBRID = {
    "num_hidden_layers": 3,
    "layer_types": ["linear_attention", "full_attention", "linear_attention"],
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "head_dim": 32,
    "linear_num_key_heads": 2,
    "linear_num_value_heads": 4,
    "linear_key_head_dim": 32,
    "linear_value_head_dim": 16,
    "max_position_embeddings": 2048,
}
DENSE = {"intermediate_size": 96}
SPARSE = {
    "num_experts": 8,
    "num_experts_per_tok": 4,
    "moe_intermediate_size": 32,
    "shared_expert_intermediate_size": 48,
}
QWEN = {
    "qwen3_next": DENSE | SPARSE,
    "qwen3_5": DENSE,
    "qwen3_5_text": DENSE,
    "qwen3_5_moe": SPARSE,
    "qwen3_5_moe_text": SPARSE,
}
VISION = {
    "depth": 1,
    "hidden_size": 16,
    "intermediate_size": 16,
    "num_heads": 2,
    "num_position_embeddings": 4,
    "patch_size": 2,
}


def write_qwen(model_type, folder, vision=VISION, **changes):
    settings, maker = COMMON | HYBRID | QWEN[model_type] | changes, AutoModelForCausalLM
    if model_type != "qwen3_next":
        settings.setdefault("rope_parameters", {"rope_theta": 1e4, "mrope_section": [2, 1, 1]})
    if f"{model_type}_text" in QWEN:
        tied, maker = settings.get("tie_word_embeddings", False), AutoModelForImageTextToText
        settings = {"text_config": settings, "vision_config": vision, "tie_word_embeddings": tied}
    with torch.random.fork_rng(devices=[]):
        model = maker.from_config(AutoConfig.for_model(model_type, **settings))
    randomise(model)
    for name, scale in model.named_parameters():
        if name.endswith("norm.weight") and "linear_attn" not in name:
            scale.data -= 1  # these norms add the one themselves
    model.save_pretrained(folder)
    return folder


FAMILIES = [
    Family("minimind", write_minimind, lambda folder, _, ids: minimind_logprobs(folder, ids)),
    Family("qwen3_5", partial(write_qwen, "qwen3_5", tie_word_embeddings=True)),
    Family("qwen3_next", partial(write_qwen, "qwen3_next", mlp_only_layers=[1])),
]
