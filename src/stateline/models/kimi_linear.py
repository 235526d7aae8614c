"""Kimi-Linear: Kimi Delta Attention and latent attention, with no RoPE, followed by experts."""

from typing import Any

from stateline.config.hf_config import Config, config_error
from stateline.layers.block import Block
from stateline.layers.decoder import Decoder
from stateline.layers.delta_net import DeltaNetConfig, KimiDeltaAttention
from stateline.layers.experts import ExpertNames, Experts, ExpertsConfig, Routing
from stateline.layers.latent_attention import LatentAttention, LatentAttentionConfig
from stateline.layers.mlp import GatedMLP
from stateline.layers.norm import RMSNorm
from stateline.models.base.model import Blueprint
from stateline.models.base.parts import (
    LINEAR,
    check_routing,
    embedding_and_head,
    read_layer_types,
    require_silu,
    stacks_of,
)
from stateline.models.base.window_config import FULL

LATENT_NORM_EPS = 1e-6  # no key names it
EXPERT_NAMES = ExpertNames(
    up=("experts.{}.w1.weight", "experts.{}.w3.weight"),
    down="experts.{}.w2.weight",
    choice_bias="gate.e_score_correction_bias",
)
# Each feature's key, and then the values that leave it off. Later Kimi models share this config.
UNSUPPORTED: dict[str, tuple[Any, ...]] = {
    "RoPE in Kimi's attention": ("mla_use_nope", True),
    "low-rank queries": ("q_lora_rank",),
    "biases in latent attention": ("attention_bias", False),
    "a gate on latent attention": ("mla_use_output_gate", False),
    "bidirectional attention": ("is_causal", True),
    "sliding windows in latent attention": ("sliding_window",),
    "sparse attention": ("dsa_config",),
    "attention over the residual stream": ("attn_res_block_size",),
    "a bound on the decay": ("linear_attn_config.gate_lower_bound",),
    "a full-rank output gate": ("linear_attn_config.use_full_rank_gate", False),
    "experts in only some later layers": ("moe_layer_freq", 1),
    "Kimi's latent experts": ("routed_expert_hidden_size",),
    "routing other than by sigmoids": ("moe_router_activation_func", "sigmoid"),
    "a scale on Kimi's logits": ("logit_scale", 1),
    "routing without its bias": ("topk_method", "noaux_tc"),
}


def build(config: Config) -> Blueprint:
    require_silu(config)
    for feature, (key, *supported) in UNSUPPORTED.items():
        config.refuse_unless(key, *supported, feature=feature)
    width, eps = config.size("hidden_size", 2304), config.number("rms_norm_eps", 1e-5)
    heads = config.size(("linear_attn_config.num_heads", "linear_num_heads"), 32)
    size = config.size(("linear_attn_config.head_dim", "linear_head_dim"), 128)
    taps = config.size(("linear_attn_config.short_conv_kernel_size", "linear_conv_kernel_dim"), 4)
    delta_net = DeltaNetConfig(width, heads, heads, size, size, eps, decay_by_channel=True)
    attention, kinds = _read_attention(config, width), _read_layer_kinds(config)
    mlp_width = config.size("intermediate_size", 9216)

    blocks: list[Block] = []
    renamed: dict[str, str] = {}
    for index, is_dense in enumerate(_read_dense_layers(config, len(kinds))):
        name = f"model.layers.{index}"
        mixer = (
            KimiDeltaAttention(f"{name}.self_attn", delta_net, taps)
            if kinds[index] == LINEAR
            else LatentAttention(f"{name}.self_attn", attention)
        )
        dense, sparse = f"{name}.mlp", f"{name}.block_sparse_moe"
        mlp = GatedMLP(dense, width, mlp_width) if is_dense else _experts(config, sparse, width)
        # transformers calls both kinds `mlp` in its modules, and both by the other name in files.
        renamed |= {f"{sparse}.": f"{dense}."} if is_dense else {f"{dense}.": f"{sparse}."}
        renamed[f"{name}.self_attn.forget_gate."] = f"{name}.self_attn."
        blocks += [
            Block(RMSNorm(f"{name}.input_layernorm", width, eps), mixer),
            Block(RMSNorm(f"{name}.post_attention_layernorm", width, eps), mlp),
        ]
    vocab_size, tied = config.size("vocab_size", 163840), config.flag("tie_word_embeddings", False)
    embedding, head = embedding_and_head("model.embed_tokens", vocab_size, width, tied)
    decoder = Decoder(embedding, blocks, RMSNorm("model.norm", width, eps), head)
    max_length = config.size(("model_max_length", "max_position_embeddings"), 2**20)
    return Blueprint(decoder, max_length, renamed, stacked=stacks_of(EXPERT_NAMES))


def _read_attention(config: Config, width: int) -> LatentAttentionConfig:
    heads = config.size("num_attention_heads", 32)
    config.refuse_unless("num_key_value_heads", heads, feature="grouped heads in latent attention")
    return LatentAttentionConfig(
        width=width,
        heads=heads,
        latent_size=config.size("kv_lora_rank", 512),
        key_size=config.size("qk_nope_head_dim", 128),
        shared_size=config.size("qk_rope_head_dim", 64),
        value_size=config.size("v_head_dim", 128),
        eps=LATENT_NORM_EPS,
    )


def _experts(config: Config, name: str, width: int) -> Experts:
    count = config.size(("num_experts", "num_local_experts"), 256)
    routing = Routing(
        chosen=config.size(("num_experts_per_token", "num_experts_per_tok"), 8),
        renormalise=config.flag(("moe_renormalize", "norm_topk_prob"), True),
        score="sigmoid",
        scale=config.number("routed_scaling_factor", 2.446),
        groups=config.size(("num_expert_group", "n_group"), 1),
        chosen_groups=config.size("topk_group", 1),
    )
    check_routing(routing, count, "num_experts", "num_expert_group", "num_experts_per_token")
    if routing.groups > 1:
        config.refuse_unless("use_grouped_topk", True, feature="groups that routing ignores")
    inner = config.size("moe_intermediate_size", 1024)
    shared_width = inner * config.count(("num_shared_experts", "n_shared_experts"), 1)
    shared = GatedMLP(f"{name}.shared_experts", width, shared_width) if shared_width else None
    return Experts(name, ExpertsConfig(width, inner, count, routing), EXPERT_NAMES, shared)


def _read_layer_kinds(config: Config) -> list[str]:
    section = "linear_attn_config"
    linear, full = (config.indices(f"{section}.{key}_layers") for key in ("kda", "full_attn"))
    if config.has("layer_types") or not (linear or full):
        return read_layer_types(config, (LINEAR, FULL), 27, _usual_kind)
    numbers, listed = range(1, config.size("num_hidden_layers", 27) + 1), linear + full
    if wrong := [0] if 0 in listed else [n for n in numbers if listed.count(n) != 1]:
        raise config_error(
            f"{section} must list each layer once, counting from 1, in kda_layers or "
            f"full_attn_layers, but doesn't for {wrong[0]}"
        )
    return [LINEAR if number in linear else FULL for number in numbers]


def _usual_kind(index: int) -> str:
    return FULL if index and index % 4 == 0 else LINEAR


def _read_dense_layers(config: Config, count: int) -> list[bool]:
    """Whether each layer has an MLP, and not experts."""
    first_sparse = config.count("first_k_dense_replace", 1)
    if not (kinds := config.names("mlp_layer_types")):
        return [index < first_sparse for index in range(count)]
    if len(kinds) < count or set(kinds) - {"dense", "sparse"}:
        raise config_error(f'mlp_layer_types must hold "dense" or "sparse" for {count} layers')
    return [kind == "dense" for kind in kinds[:count]]
