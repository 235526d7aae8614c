"""Mistral, Qwen2 and Qwen3 with experts. The suite's prompts are several of their windows long."""

from functools import partial

from tests.checkpoints import write_model
from tests.families import Family
from tests.families.dense import TRANSFORMER

CONFIGS = {
    "mistral": {**TRANSFORMER, "sliding_window": 20},
    # One layer of each kind. This window fills its pages exactly.
    "qwen2": {
        **TRANSFORMER,
        "use_sliding_window": True,
        "sliding_window": 16,
        "max_window_layers": 1,
    },
    "qwen3_moe": {
        **TRANSFORMER,
        "mlp_only_layers": [0],
        "num_experts": 6,
        "num_experts_per_tok": 2,
        "moe_intermediate_size": 32,
    },
}


def write(kind, folder, **changes):
    return write_model(kind, folder, **CONFIGS[kind] | changes)


FAMILIES = [Family(kind, partial(write, kind)) for kind in CONFIGS]
