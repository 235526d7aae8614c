"""Jamba: Mamba layers with a few attention layers, and no RoPE. Some of its MLPs are experts."""

from stateline.config.hf_config import Config, config_error
from stateline.layers.attention import Attention
from stateline.layers.block import Block
from stateline.layers.decoder import Decoder
from stateline.layers.experts import ExpertNames, Experts, ExpertsConfig, Routing
from stateline.layers.mamba1 import Mamba1Config, Mamba1Mixer
from stateline.layers.mlp import GatedMLP
from stateline.layers.norm import RMSNorm
from stateline.models.base.model import Blueprint
from stateline.models.base.parts import (
    embedding_and_head,
    read_attention,
    read_top_k,
    require_silu,
    stacks_of,
)
from stateline.models.mamba import read_dt_rank

EXPERT_NAMES = ExpertNames(router="router.weight")


def build(config: Config) -> Blueprint:
    require_silu(config)
    width, eps = config.size("hidden_size", 4096), config.number("rms_norm_eps", 1e-6)
    mlp_width = config.size("intermediate_size", 14336)
    layers = config.size("num_hidden_layers", 32)
    mamba, experts = _read_mamba(config, width, eps), _read_experts(config, width, mlp_width)
    attention = read_attention(config, width, default_kv_heads=8)
    attention_layers = _read_pattern(config, "attn", layers, default_offset=4, default_period=8)
    expert_layers = _read_pattern(config, "expert", layers, default_offset=1, default_period=2)

    blocks = []
    for index in range(layers):
        name = f"model.layers.{index}"
        mixer = (
            Attention(f"{name}.self_attn", attention)
            if index in attention_layers
            else Mamba1Mixer(f"{name}.mamba", mamba)
        )
        mlp = (
            Experts(f"{name}.feed_forward", experts, EXPERT_NAMES)
            if experts and index in expert_layers
            else GatedMLP(f"{name}.feed_forward", width, mlp_width)
        )
        blocks += [
            Block(RMSNorm(f"{name}.input_layernorm", width, eps), mixer),
            Block(RMSNorm(f"{name}.pre_ff_layernorm", width, eps), mlp),
        ]

    vocab_size, tied = config.size("vocab_size", 65536), config.flag("tie_word_embeddings", False)
    embedding, head = embedding_and_head("model.embed_tokens", vocab_size, width, tied)
    decoder = Decoder(embedding, blocks, RMSNorm("model.final_layernorm", width, eps), head)
    max_length = config.size("max_position_embeddings", 262144)
    return Blueprint(decoder, max_length, stacked=stacks_of(EXPERT_NAMES))


def _read_mamba(config: Config, width: int, eps: float) -> Mamba1Config:
    return Mamba1Config(
        width=width,
        inner=config.size("mamba_expand", 2) * width,
        state_size=config.size("mamba_d_state", 16),
        dt_rank=read_dt_rank(config, "mamba_dt_rank", width),
        conv_size=config.size("mamba_d_conv", 4),
        conv_bias=config.flag("mamba_conv_bias", True),
        proj_bias=config.flag("mamba_proj_bias", False),
        norm_eps=eps if config.flag("mamba_inner_layernorms", True) else None,
        norm_weights=True,
    )


def _read_experts(config: Config, width: int, inner: int) -> ExpertsConfig | None:
    """Return None for a single expert, which is stored as a plain MLP."""
    count = config.size("num_experts", 16)
    if count == 1:
        return None
    chosen = read_top_k(config, 2, count, "num_experts")
    return ExpertsConfig(width, inner, count, Routing(chosen, renormalise=False))


def _read_pattern(
    config: Config, kind: str, layers: int, default_offset: int, default_period: int
) -> range:
    offset = config.count(f"{kind}_layer_offset", default_offset)
    period = config.size(f"{kind}_layer_period", default_period)
    if offset >= period:
        raise config_error(
            f"{kind}_layer_offset ({offset}) must be below {kind}_layer_period ({period})"
        )
    return range(offset, layers, period)
