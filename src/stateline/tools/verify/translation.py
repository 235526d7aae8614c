"""Puts a config and the names of weights as transformers spells them.

This repeats a little of the models' files on purpose: a reference that read a config through them
would share their mistakes.
"""

from collections.abc import Mapping
from typing import Any

from stateline.frontend.generation_config import apply_hf_overrides

_LAYER_LISTS = ("layer_types", "layers_block_type", "hybrid_override_pattern", "mlp_layer_types")
_QWENS = ("qwen3_5", "qwen3_5_moe")
# From the options of state-spaces/mamba's two layers, with their defaults.
_SHARED_OPTIONS = {
    "conv_kernel": ("d_conv", 4),
    "expand": ("expand", 2),
    "use_bias": ("bias", False),
    "use_conv_bias": ("conv_bias", True),
}
_MAMBA1_OPTIONS = {"state_size": ("d_state", 16), "time_step_rank": ("dt_rank", "auto")}
_MAMBA2_OPTIONS = {
    "state_size": ("d_state", 128),
    "head_dim": ("headdim", 64),
    "n_groups": ("ngroups", 1),
    "time_step_limit": ("dt_limit", [0.0, float("inf")]),
}


def translate_config(stored: Mapping[str, Any], overrides: Mapping[str, Any]) -> dict[str, Any]:
    """Return the config as transformers takes it. It lacks a model_type if there is no match."""
    config = apply_hf_overrides(stored, overrides)
    config = _without_quantization(config)
    if "model_type" not in config and "n_layer" in config:
        return _from_native(config)
    is_flat = "hidden_size" in config and not config.get("text_config")
    if is_flat and config.get("model_type") in _QWENS:
        config["model_type"] += "_text"  # transformers would give a flat config its default sizes
    if config.get("model_type") == "mistral" and config.get("layer_types"):
        config["model_type"] = "ministral"  # as its AutoConfig would
    text = config
    if config.get("text_config"):  # an override may leave the section's name out
        outer = {key: value for key, value in overrides.items() if not key.endswith("_config")}
        overrides = outer | overrides.get("text_config", {})
        text = config["text_config"] = _without_quantization(config["text_config"] | overrides)
    if "rope_theta" in overrides and text.get("rope_parameters"):
        text["rope_parameters"] = text["rope_parameters"] | {"rope_theta": overrides["rope_theta"]}
    if count := overrides.get("num_hidden_layers"):
        text.update({key: text[key][:count] for key in _LAYER_LISTS if text.get(key)})
        if kimi := text.get("linear_attn_config"):  # it lists layers by number, from 1
            lists = (key for key in kimi if key.endswith("_layers"))
            kept = {key: [number for number in kimi[key] if number <= count] for key in lists}
            text["linear_attn_config"] = kimi | kept
    return config


def translate_mamba_name(stored: str) -> str:
    """Rename a tensor of the original Mamba checkpoints, or of Mistral's consolidated file."""
    return stored.removeprefix("model.").replace("backbone.embedding.", "backbone.embeddings.")


def _without_quantization(config: Mapping[str, Any]) -> dict[str, Any]:
    """The reference is given unpacked weights."""
    return {
        key: _without_quantization(value) if key == "text_config" and value else value
        for key, value in config.items()
        if key not in ("quantization_config", "compression_config")
    }


def _from_native(native: Mapping[str, Any]) -> dict[str, Any]:
    given = native.get("ssm_cfg") or {}
    if not given.get("rmsnorm", True) or given.get("norm_before_gate"):
        return {}
    is_mamba2 = given.get("layer") == "Mamba2"
    options = _SHARED_OPTIONS | (_MAMBA2_OPTIONS if is_mamba2 else _MAMBA1_OPTIONS)
    config = {key: given.get(name, default) for key, (name, default) in options.items()}
    if is_mamba2:
        config["num_heads"] = config["expand"] * native["d_model"] // config["head_dim"]
    vocab_size = native.get("vocab_size", 50277)
    return config | {
        "model_type": "mamba2" if is_mamba2 else "mamba",
        "hidden_size": native["d_model"],
        "num_hidden_layers": native.get("num_hidden_layers", native["n_layer"]),
        "vocab_size": vocab_size + -vocab_size % native.get("pad_vocab_size_multiple", 8),
        "tie_word_embeddings": native.get("tie_embeddings", True),
        "residual_in_fp32": native.get("residual_in_fp32", True),
    }
