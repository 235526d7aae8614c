"""Qwen3-Next: Gated DeltaNet and gated attention, each followed by experts. Qwen3.5 shares it."""

from collections.abc import Callable
from dataclasses import replace
from typing import NamedTuple

from torch import nn

from stateline.config.hf_config import Config, divide
from stateline.layers.attention import Attention
from stateline.layers.block import Block
from stateline.layers.decoder import Decoder
from stateline.layers.delta_net import DeltaNetConfig, GatedDeltaNet
from stateline.layers.draft_head import DraftHead
from stateline.layers.experts import ExpertNames, Experts, ExpertsConfig, Routing
from stateline.layers.linear import Linear
from stateline.layers.mlp import GatedMLP
from stateline.layers.norm import RMSNorm
from stateline.models.base.model import Blueprint
from stateline.models.base.parts import (
    LINEAR,
    embedding_and_head,
    full_attention_every,
    has_experts,
    read_attention,
    read_layer_types,
    read_top_k,
    require_silu,
    stacks_of,
)
from stateline.models.base.rope_config import PARTIAL_ROTARY_FACTOR, read_rope
from stateline.models.base.window_config import FULL

NORM_OFFSET = 1.0  # every norm but the DeltaNet's scales by one plus its weight
IGNORED = (*Blueprint.ignored, "mtp.*")  # the draft head, unless speculation uses it
DRAFT_LAYERS = ("mtp_num_hidden_layers", "num_nextn_predict_layers")


class Defaults(NamedTuple):
    """The sizes in which the members of the family differ, for a config that omits them."""

    vocab_size: int
    width: int
    layers: int
    kv_heads: int
    draft_layers: int = 0


def build(config: Config) -> Blueprint:
    count, mlp_width = config.count("num_experts", 512), config.size("intermediate_size", 5632)

    def feed_forward(index: int, name: str, width: int) -> nn.Module:
        if has_experts(config, index) and count:
            return read_experts(config, name, width, default_count=512, default_chosen=10)
        return GatedMLP(name, width, mlp_width)

    # Published configs don't mention their draft head.
    defaults = Defaults(vocab_size=151936, width=2048, layers=48, kv_heads=2, draft_layers=1)
    return build_hybrid(config, defaults, feed_forward, interleaved=True)


def build_hybrid(
    config: Config,
    defaults: Defaults,
    feed_forward: Callable[[int, str, int], nn.Module],
    interleaved: bool,
) -> Blueprint:
    """Build a Qwen hybrid. `feed_forward` takes a layer's index, stored name and width."""
    require_silu(config)
    config.refuse_unless("attn_output_gate", True, feature="Qwen's hybrid without this gate")
    config.refuse_unless("output_gate_type", "silu", "swish", feature="other DeltaNet gates")
    width, eps = config.size("hidden_size", defaults.width), config.number("rms_norm_eps", 1e-6)
    delta_net = _read_delta_net(config, width, eps)
    conv_size = config.size("linear_conv_kernel_dim", 4)
    attention = replace(
        read_attention(config, width, defaults.kv_heads, default_heads=16, default_head_size=256),
        qk_norm_eps=eps,
        qk_norm_offset=NORM_OFFSET,
        gated=True,
    )
    max_positions = config.size("max_position_embeddings", 32768)
    rotated_share = config.number(PARTIAL_ROTARY_FACTOR, 0.25)
    rope, max_length = read_rope(config, attention.head_size, max_positions, rotated_share)

    def norm(name: str) -> RMSNorm:
        return RMSNorm(name, width, eps, offset=NORM_OFFSET)

    def layer(prefix: str, index: int, kind: str) -> list[Block]:
        name = f"{prefix}.layers.{index}"
        mixer = (
            GatedDeltaNet(f"{name}.linear_attn", delta_net, conv_size, interleaved)
            if kind == LINEAR
            else Attention(f"{name}.self_attn", attention)
        )
        mlp = feed_forward(index, f"{name}.mlp", width)
        return [
            Block(norm(f"{name}.input_layernorm"), mixer),
            Block(norm(f"{name}.post_attention_layernorm"), mlp),
        ]

    def draft_head() -> DraftHead:
        config.refuse_unless(DRAFT_LAYERS, 1, feature="a draft head of several layers")
        config.refuse_unless(
            "mtp_use_dedicated_embeddings", False, feature="a head's own embedding"
        )
        norms = norm("mtp.pre_fc_norm_embedding"), norm("mtp.pre_fc_norm_hidden")
        project = Linear(2 * width, {"mtp.fc": width})
        return DraftHead(*norms, project, layer("mtp", 0, FULL), norm("mtp.norm"))

    usual_kind = full_attention_every(config.size("full_attention_interval", 4))
    kinds = enumerate(read_layer_types(config, (LINEAR, FULL), defaults.layers, usual_kind))
    blocks = [block for index, kind in kinds for block in layer("model", index, kind)]
    vocab_size = config.size("vocab_size", defaults.vocab_size)
    tied = config.flag("tie_word_embeddings", False)
    embedding, head = embedding_and_head("model.embed_tokens", vocab_size, width, tied)
    decoder = Decoder(embedding, blocks, norm("model.norm"), head, rope)
    build_head = draft_head if config.count(DRAFT_LAYERS, defaults.draft_layers) else None
    return Blueprint(
        decoder,
        max_length,
        ignored=IGNORED,
        stacked=stacks_of(ExpertNames()),
        build_draft_head=build_head,
    )


def read_experts(
    config: Config, name: str, width: int, default_count: int, default_chosen: int
) -> Experts:
    count = config.size("num_experts", default_count)
    chosen = read_top_k(config, default_chosen, count, "num_experts")
    routing = Routing(chosen, renormalise=config.flag("norm_topk_prob", True))
    shared_width = config.size("shared_expert_intermediate_size", 512)
    return Experts(
        name,
        ExpertsConfig(width, config.size("moe_intermediate_size", 512), count, routing),
        ExpertNames(shared_gate="shared_expert_gate.weight"),
        GatedMLP(f"{name}.shared_expert", width, shared_width),
    )


def _read_delta_net(config: Config, width: int, eps: float) -> DeltaNetConfig:
    heads = config.size("linear_num_value_heads", 32)
    key_heads = config.size("linear_num_key_heads", 16)
    divide(heads, key_heads, "linear_num_value_heads", "linear_num_key_heads")
    key_size = config.size("linear_key_head_dim", 128)
    value_size = config.size("linear_value_head_dim", 128)
    return DeltaNetConfig(width, heads, key_heads, key_size, value_size, eps)
