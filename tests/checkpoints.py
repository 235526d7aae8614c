"""Tiny random checkpoints, written by transformers.

Default initialisation hides bugs: norm scales are all one, biases zero, and a state is forgotten
within a few tokens. Here every parameter is random, and decay is slow.
"""

import json
import random
import shutil
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import load_file
from transformers import AutoConfig, AutoModelForCausalLM
from transformers.utils import logging

logging.disable_progress_bar()

VOCAB_SIZE = 256

# With no EOS, a request always runs to its max_tokens.
COMMON = {
    "vocab_size": VOCAB_SIZE,
    "hidden_size": 64,
    "bos_token_id": None,
    "eos_token_id": None,
    "pad_token_id": None,
}
CONFIGS: dict[str, dict[str, Any]] = {
    "llama": {
        "num_hidden_layers": 2,
        "intermediate_size": 96,
        "num_attention_heads": 4,
        "num_key_value_heads": 2,
        "max_position_embeddings": 2048,
    },
    "mamba2": {
        "num_hidden_layers": 2,
        "num_heads": 8,
        "head_dim": 16,
        "state_size": 32,
        "n_groups": 2,
        "chunk_size": 32,
    },
    "bamba": {
        "num_hidden_layers": 3,
        "attn_layer_indices": [1],
        "intermediate_size": 96,
        "num_attention_heads": 4,
        "num_key_value_heads": 2,
        "max_position_embeddings": 2048,
        "mamba_n_heads": 8,
        "mamba_d_head": 16,
        "mamba_d_state": 32,
        "mamba_n_groups": 2,
        "mamba_chunk_size": 32,
    },
}
KINDS = tuple(CONFIGS)

NATIVE = "mamba2-native"
TWIN = "transformers"  # the subfolder of a native checkpoint that holds it as transformers would

# A state loses between 0.1% and 10% a token, so a mistake lasts for tens to hundreds of tokens.
RANGES = {"A_log": (-2.0, 0.0), "dt_bias": (-5.0, -2.0), "D": (0.2, 0.8), "bias": (-0.3, 0.3)}


def write_checkpoint(kind: str, folder: Path, **config_overrides: Any) -> Path:
    """`kind` is one of KINDS, or NATIVE. The overrides are in transformers' spelling for all."""
    if kind == NATIVE:
        return _write_native(folder, config_overrides)
    return write_model(kind, folder, **{**CONFIGS[kind], **config_overrides})


def write_model(model_type: str, folder: Path, **settings: Any) -> Path:
    """Any causal language model that transformers has."""
    config = AutoConfig.for_model(model_type, **{**COMMON, **settings})
    with torch.random.fork_rng(devices=[]):
        model = AutoModelForCausalLM.from_config(config)
    randomise(model)
    model.save_pretrained(folder)
    return folder


@torch.no_grad()
def randomise(model: torch.nn.Module, seed: int = 0) -> None:
    """Each product keeps its input's scale, so logits have a spread of about one."""
    generator = torch.Generator(next(model.parameters()).device).manual_seed(seed)
    for name, parameter in sorted(model.named_parameters()):
        if bounds := RANGES.get(name.rpartition(".")[2]):
            parameter.uniform_(*bounds, generator=generator)
        elif parameter.dim() == 1:
            parameter.uniform_(0.5, 1.5, generator=generator)
        else:
            # Stacked experts are [expert, output, input].
            inputs = parameter.shape[2] if parameter.dim() == 3 else parameter[0].numel()
            parameter.normal_(0, inputs**-0.5, generator=generator)
    for name, buffer in model.named_buffers():
        if name.endswith(("e_score_correction_bias", "expert_bias")):
            buffer.uniform_(-0.2, 0.2, generator=generator)


def random_prompts(*lengths: int, seed: int = 0) -> list[dict]:
    rng = random.Random(seed)
    return [{"prompt_token_ids": rng.choices(range(VOCAB_SIZE), k=length)} for length in lengths]


def edit_config(folder: Path, remove: tuple[str, ...] = (), **changes: Any) -> Path:
    """Rewrites config.json, for the spellings that transformers no longer saves."""
    path = folder / "config.json"
    config = json.loads(path.read_text())
    for key in remove:
        del config[key]
    path.write_text(json.dumps(config | changes))
    return folder


def count_experts(folder: Path) -> int:
    config = json.loads((folder / "config.json").read_text())
    config = config.get("text_config", config)
    keys = ("n_routed_experts", "num_local_experts", "num_experts")
    return max(config.get(key) or 0 for key in keys)


def with_every_expert(folder: Path, copy: Path) -> Path:
    """Return a copy in which each token goes to all experts, so that rounding reroutes none."""
    shutil.copytree(folder, copy, dirs_exist_ok=True)
    if not (experts := count_experts(folder)):
        return copy
    config = json.loads((folder / "config.json").read_text())
    if text := config.get("text_config"):
        return edit_config(copy, text_config=text | {"num_experts_per_tok": experts})
    chosen = "num_experts_per_token" if "num_experts_per_token" in config else "num_experts_per_tok"
    groups = config.get("n_group") or config.get("num_expert_group")
    return edit_config(copy, topk_group=groups, **{chosen: experts})


def _write_native(folder: Path, config_overrides: dict[str, Any]) -> Path:
    """As state-spaces/mamba saves: a pickle, a tied head stored twice, a padded vocabulary."""
    twin = write_checkpoint(
        "mamba2", folder / TWIN, **{"tie_word_embeddings": True, **config_overrides}
    )
    config = AutoConfig.from_pretrained(twin)
    tensors = load_file(twin / "model.safetensors")
    tensors["backbone.embedding.weight"] = tensors.pop("backbone.embeddings.weight")
    tensors.setdefault("lm_head.weight", tensors["backbone.embedding.weight"])
    torch.save(tensors, folder / "pytorch_model.bin")
    native = {
        "d_model": config.hidden_size,
        "d_intermediate": 0,
        "n_layer": config.num_hidden_layers,
        "vocab_size": config.vocab_size - 5,
        "pad_vocab_size_multiple": 16,
        "tie_embeddings": config.tie_word_embeddings,
        "attn_layer_idx": [],
        "attn_cfg": {},
        "rms_norm": True,
        "residual_in_fp32": config.residual_in_fp32,
        "fused_add_norm": True,
        "ssm_cfg": {
            "layer": "Mamba2",
            "d_state": config.state_size,
            "d_conv": config.conv_kernel,
            "expand": config.expand,
            "headdim": config.head_dim,
            "ngroups": config.n_groups,
            "bias": config.use_bias,
            "conv_bias": config.use_conv_bias,
            "dt_limit": config.time_step_limit,
        },
    }
    (folder / "config.json").write_text(json.dumps(native))
    return folder
