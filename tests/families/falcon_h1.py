"""Falcon-H1, with every bias, and with multipliers that all differ."""

from tests.checkpoints import write_model
from tests.families import Family
from tests.families.dense import TRANSFORMER

CONFIG = {
    **TRANSFORMER,
    "mamba_d_ssm": 96,  # which makes it narrower than `mamba_expand` says
    "mamba_n_heads": 6,
    "mamba_n_groups": 2,
    "mamba_d_state": 32,
    "mamba_chunk_size": 32,
    "mamba_rms_norm": True,
    "mamba_norm_before_gate": False,
    **dict.fromkeys(["attention_bias", "mlp_bias", "mamba_proj_bias", "projectors_bias"], True),
    "embedding_multiplier": 5.7,
    "lm_head_multiplier": 0.85,
    "attention_in_multiplier": 1.35,
    "key_multiplier": 0.45,
    "attention_out_multiplier": 0.75,
    "ssm_in_multiplier": 0.8,
    "ssm_multipliers": [0.7, 1.4, 1.15, 1.6, 0.55],
    "ssm_out_multiplier": 0.6,
    "mlp_multipliers": [1.3, 0.65],
}


def write(folder, **changes):
    return write_model("falcon_h1", folder, **CONFIG | changes)


FAMILIES = [Family("falcon_h1", write)]
