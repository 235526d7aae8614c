"""Qwen3.5's language model: Qwen3-Next with its projections stored apart, dense or with experts.

Its RoPE gives an image's tokens three coordinates. For text the three are equal, which is plain
RoPE, so `mrope_section` and `mrope_interleaved` change nothing.
"""

from collections.abc import Callable
from dataclasses import replace

from torch import nn

from stateline.layers.experts import ExpertNames
from stateline.layers.mlp import GatedMLP
from stateline.models.config import Config, config_error
from stateline.models.model import Blueprint
from stateline.models.qwen3_next import Defaults, build_hybrid, read_experts

TEXT = "text_config"
STACKED = {"experts.gate_up_proj": ExpertNames().up, "experts.down_proj": [ExpertNames().down]}


def build(config: Config) -> Blueprint:
    return _language_model_of(config, build_text)


def build_moe(config: Config) -> Blueprint:
    return _language_model_of(config, build_moe_text)


def build_text(config: Config) -> Blueprint:
    def mlp(_: int, name: str, width: int) -> nn.Module:
        return GatedMLP(name, width, config.size("intermediate_size", 12288))

    return _without_vision(build_hybrid(config, Defaults(248320, 4096, 32, 4), mlp, False))


def build_moe_text(config: Config) -> Blueprint:
    config.refuse_unless("mlp_only_layers", [], feature="dense layers among Qwen3.5's experts")
    config.refuse_unless("norm_topk_prob", True, feature="Qwen3.5 without renormalised routing")

    def experts(_: int, name: str, width: int) -> nn.Module:
        return read_experts(config, name, width, default_count=256, default_chosen=8)

    blueprint = build_hybrid(config, Defaults(248320, 2048, 40, 2), experts, False)
    return _without_vision(replace(blueprint, stacked=STACKED))


def _without_vision(blueprint: Blueprint) -> Blueprint:
    ignored = (*blueprint.ignored, "model.visual.*")
    return replace(blueprint, renamed={"model.language_model.": "model."}, ignored=ignored)


def _language_model_of(config: Config, build_inner: Callable[[Config], Blueprint]) -> Blueprint:
    """An override reaches the nested config from the top level, or from under its own key."""
    stored, overrides = (
        Config(values, {}).section(TEXT).stored for values in (config.stored, config.overrides)
    )
    if config.has("tie_word_embeddings"):  # the outer model owns the head
        stored = {**stored, "tie_word_embeddings": config.get("tie_word_embeddings")}
    text = Config(stored, {**config.overrides, **overrides}, prefix=f"{TEXT}.")
    blueprint = build_inner(text)
    config.keys_read |= text.keys_read
    if unknown := overrides.keys() - stored.keys() - text.keys_read:
        raise config_error(f"{TEXT} has no {', '.join(sorted(unknown))} to override")
    return blueprint
