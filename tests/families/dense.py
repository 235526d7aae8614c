"""Zamba2, Nemotron, Qwen3, Nemotron-H and Granite 4."""

from functools import partial

from safetensors.torch import load_file, save_file

from tests.checkpoints import write_model
from tests.families import Family

ATTENTION = {"num_attention_heads": 4, "num_key_value_heads": 2, "max_position_embeddings": 2048}
# The explicit head size is not hidden_size over the number of heads.
TRANSFORMER = {**ATTENTION, "num_hidden_layers": 2, "intermediate_size": 96, "head_dim": 32}
CONFIGS = {
    "zamba2": {
        **ATTENTION,
        "num_key_value_heads": 4,
        # Two shared blocks, of which the first is used twice.
        "layers_block_type": ["mamba", "hybrid", "hybrid", "hybrid"],
        "num_hidden_layers": 4,
        "num_mem_blocks": 2,
        "use_shared_attention_adapter": True,
        "use_mem_rope": True,
        "adapter_rank": 8,
        "intermediate_size": 96,
        "n_mamba_heads": 8,
        "mamba_d_state": 32,
        "mamba_ngroups": 2,
        "chunk_size": 32,
        "time_step_min": 0.05,  # high enough to show, if it were taken as a floor
    },
    "nemotron": TRANSFORMER,
    "qwen3": TRANSFORMER,
    "nemotron_h": {
        **ATTENTION,
        "hybrid_override_pattern": "M-*E",
        "head_dim": 32,
        "intermediate_size": 96,
        "mamba_num_heads": 6,  # which makes it narrower than `expand` says
        "mamba_head_dim": 16,
        "ssm_state_size": 32,
        "n_groups": 2,
        "chunk_size": 32,
        "time_step_min": 0.05,
        "n_routed_experts": 12,
        "n_group": 3,
        "topk_group": 2,
        "num_experts_per_tok": 3,
        "routed_scaling_factor": 1.5,
        "moe_intermediate_size": 32,
        "moe_shared_expert_intermediate_size": 48,
    },
    "granitemoehybrid": {
        **ATTENTION,
        "layer_types": ["mamba", "attention"],
        "num_hidden_layers": 2,
        "position_embedding_type": "nope",
        "embedding_multiplier": 6.0,
        "residual_multiplier": 0.6,
        "attention_multiplier": 0.15,
        "logits_scaling": 1.25,
        "mamba_n_heads": 8,
        "mamba_d_state": 32,
        "mamba_n_groups": 2,
        "mamba_chunk_size": 32,
        "num_local_experts": 6,
        "num_experts_per_tok": 2,
        "intermediate_size": 32,
        "shared_intermediate_size": 48,
    },
}


def write(kind, folder, **changes):
    write_model(kind, folder, **CONFIGS[kind] | changes)
    if kind == "zamba2":
        _halve_adapters_and_shared_outputs(folder / "model.safetensors")
    return folder


def _halve_adapters_and_shared_outputs(file):
    """At full scale the shared blocks, which have no residual, amplify rounding.

    transformers' own bfloat16 log-probabilities are then off by 0.15 on average.
    """
    tensors = load_file(file)
    for name, tensor in tensors.items():
        if "adapter_list" in name or name.endswith(".linear.weight"):
            tensors[name] = tensor / 2
    save_file(tensors, file, metadata={"format": "pt"})


FAMILIES = [Family(kind, partial(write, kind)) for kind in CONFIGS]
