"""LFM2, dense or with experts: gated short convolutions, with some attention layers among them."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial

from torch import nn

from stateline.config.hf_config import Config
from stateline.layers.attention import Attention
from stateline.layers.block import Block
from stateline.layers.decoder import Decoder
from stateline.layers.experts import ExpertNames, Experts, ExpertsConfig, Routing
from stateline.layers.mlp import GatedMLP
from stateline.layers.norm import RMSNorm
from stateline.layers.short_conv import ShortConv
from stateline.models.base.model import Blueprint
from stateline.models.base.parts import (
    embedding_and_head,
    read_attention,
    read_layer_types,
    read_top_k,
    require_silu,
    stacks_of,
)
from stateline.models.base.rope_config import THETA, read_rope, require_full_rope
from stateline.models.base.window_config import FULL

CONV = "conv"
EXPERT_NAMES = ExpertNames(
    up=("experts.{}.w1.weight", "experts.{}.w3.weight"), down="experts.{}.w2.weight"
)
gated_mlp = partial(GatedMLP, inputs=("w1", "w3"), output="w2")


def build(config: Config) -> Blueprint:
    width, inner = config.size("hidden_size", 2560), _read_mlp_width(config)
    attending = config.indices("full_attn_idxs")

    def usual_kind(index: int) -> str:
        return FULL if index in attending or not config.has("full_attn_idxs") else CONV

    kinds = read_layer_types(config, (CONV, FULL), 32, usual_kind)
    return _build(config, width, kinds, lambda _, name: gated_mlp(name, width, inner))


def build_moe(config: Config) -> Blueprint:
    width, count = config.size("hidden_size", 2048), config.size("num_experts", 32)
    dense_layers, inner = (
        config.count("num_dense_layers", 2),
        config.size("intermediate_size", 7168),
    )
    routing = Routing(
        read_top_k(config, 4, count, "num_experts"),
        renormalise=config.flag("norm_topk_prob", True),
        score="sigmoid",
        scale=config.number("routed_scaling_factor", 1.0),
        eps=1e-6,
    )
    experts = ExpertsConfig(width, config.size("moe_intermediate_size", 1792), count, routing)
    biased = config.flag("use_expert_bias", True)
    names = EXPERT_NAMES._replace(choice_bias="expert_bias" if biased else None)

    def feed_forward(index: int, name: str) -> nn.Module:
        return (
            Experts(name, experts, names)
            if index >= dense_layers
            else gated_mlp(name, width, inner)
        )

    kinds = read_layer_types(config, (CONV, FULL), 32, default=None)
    return replace(_build(config, width, kinds, feed_forward), stacked=stacks_of(names))


def _build(
    config: Config, width: int, kinds: Sequence[str], feed_forward: Callable[[int, str], nn.Module]
) -> Blueprint:
    require_silu(config)
    require_full_rope(config, "LFM2")
    config.refuse_unless("block_use_swiglu", True, feature="LFM2 with an ungated MLP")
    config.refuse_unless("use_pos_enc", True, feature="LFM2 without RoPE")
    config.refuse_unless("theta", config.number(THETA, 1e6), feature="a theta beside rope_theta")
    eps = config.number("norm_eps", 1e-5)
    conv = config.size("conv_L_cache", 3), config.flag("conv_bias", False)
    attention = replace(
        read_attention(config, width, default_kv_heads=8),
        qk_norm_eps=eps,
        qk_norm_names=("q_layernorm", "k_layernorm"),
        output_name="out_proj",
    )
    max_positions = config.size("max_position_embeddings", 128000)
    rope, max_length = read_rope(config, attention.head_size, max_positions, default_theta=1e6)

    blocks = []
    for index, kind in enumerate(kinds):
        name = f"model.layers.{index}"
        mixer = (
            ShortConv(f"{name}.conv", width, *conv)
            if kind == CONV
            else Attention(f"{name}.self_attn", attention)
        )
        mlp = feed_forward(index, f"{name}.feed_forward")
        blocks += [
            Block(RMSNorm(f"{name}.operator_norm", width, eps), mixer),
            Block(RMSNorm(f"{name}.ffn_norm", width, eps), mlp),
        ]

    vocab_size = config.size("vocab_size", 65536)
    tied = config.flag(("tie_embedding", "tie_word_embeddings"), True)
    embedding, head = embedding_and_head("model.embed_tokens", vocab_size, width, tied)
    final_norm = RMSNorm("model.embedding_norm", width, eps)
    return Blueprint(Decoder(embedding, blocks, final_norm, head, rope), max_length)


def _read_mlp_width(config: Config) -> int:
    inner = config.size(("block_ff_dim", "intermediate_size"), 12288)
    if not config.flag("block_auto_adjust_ff_dim", True):
        return inner
    inner = 2 * inner // 3
    if config.is_null("block_ffn_dim_multiplier"):
        return inner
    inner = int(inner * config.number("block_ffn_dim_multiplier", 1.0))
    return inner + -inner % config.size("block_multiple_of", 256)
