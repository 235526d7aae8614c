"""OLMo-hybrid and Kimi-Linear."""

from tests.checkpoints import write_model
from tests.families import Family

OLMO = {
    "num_hidden_layers": 3,
    "layer_types": ["linear_attention", "full_attention", "linear_attention"],
    "intermediate_size": 96,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "linear_num_key_heads": 2,
    "linear_num_value_heads": 4,
    "linear_key_head_dim": 24,
    "linear_value_head_dim": 32,
    "max_position_embeddings": 2048,
    "rms_norm_eps": 0.01,  # large enough to tell from the norms whose epsilon is fixed
}
KIMI = {
    "num_hidden_layers": 3,
    "layer_types": ["linear_attention", "full_attention", "linear_attention"],
    "intermediate_size": 96,
    "num_attention_heads": 4,
    "num_key_value_heads": 4,
    "kv_lora_rank": 64,
    "qk_nope_head_dim": 24,
    "qk_rope_head_dim": 8,
    "v_head_dim": 16,
    "linear_num_heads": 2,
    "linear_head_dim": 32,
    "num_experts": 8,
    "num_experts_per_token": 4,
    "moe_intermediate_size": 32,
    "routed_scaling_factor": 1.3,
    "model_max_length": 2048,
    "rms_norm_eps": 0.01,
}


def write_kimi(folder, **changes):
    return write_model("kimi_linear", folder, **KIMI | changes)


def write_olmo(folder, **changes):
    settings = OLMO | {"rope_parameters": {"rope_theta": None}} | changes
    return write_model("olmo_hybrid", folder, **settings)


FAMILIES = [Family("olmo_hybrid", write_olmo), Family("kimi_linear", write_kimi)]
