"""Granite 4: Mamba-2 or attention, then an MLP with or without experts, under four multipliers."""

from dataclasses import replace

from torch import nn

from stateline.config.hf_config import Config
from stateline.layers.attention import Attention
from stateline.layers.block import Block
from stateline.layers.decoder import Decoder
from stateline.layers.experts import ExpertNames, Experts, ExpertsConfig, Routing
from stateline.layers.mamba2 import Mamba2Mixer
from stateline.layers.mlp import GatedMLP
from stateline.layers.norm import RMSNorm
from stateline.layers.rope import Rope
from stateline.models.base.model import Blueprint
from stateline.models.base.parts import (
    embedding_and_head,
    read_attention,
    read_layer_kinds,
    read_mamba2,
    read_top_k,
    require_silu,
    stacks_of,
)
from stateline.models.base.rope_config import read_rope, require_full_rope

EXPERT_NAMES = ExpertNames("router.layer.weight")
# IBM stores a layer's experts as two stacks, and llm-compressor one by one.
STACKED = {
    "moe.input_linear.weight": [f"moe.{name}" for name in EXPERT_NAMES.up],
    "moe.output_linear.weight": [f"moe.{EXPERT_NAMES.down}"],
    **stacks_of(EXPERT_NAMES),
}


def build(config: Config) -> Blueprint:
    require_silu(config)
    config.refuse_unless("normalization_function", "rmsnorm", feature="other norms in Granite")
    width, eps = config.size("hidden_size", 4096), config.number("rms_norm_eps", 1e-6)
    mamba = read_mamba2(config, width, eps)
    attention = read_attention(config, width, default_kv_heads=None)
    attention = replace(attention, scale=config.number("attention_multiplier", 1.0))
    rope, max_length = _read_rope(config, attention.head_size)
    kinds = read_layer_kinds(
        config,
        ("layer_types", "layers_block_type"),
        ("mamba", "attention"),
        default=["mamba"] * config.size("num_hidden_layers", 32),
    )

    # A norm scales what it adds to the residual: the first the embedding, the others a branch.
    embedding_scale = config.number("embedding_multiplier", 1.0)
    branch_scale = config.number("residual_multiplier", 1.0)

    def norm(name: str, input_scale: float = branch_scale) -> RMSNorm:
        return RMSNorm(name, width, eps, input_scale=input_scale)

    blocks = []
    for index, kind in enumerate(kinds):
        name = f"model.layers.{index}"
        mixer = (
            Attention(f"{name}.self_attn", attention)
            if kind == "attention"
            else Mamba2Mixer(f"{name}.mamba", mamba)
        )
        input_scale = branch_scale if index else embedding_scale
        blocks += [
            Block(norm(f"{name}.input_layernorm", input_scale), mixer),
            Block(norm(f"{name}.post_attention_layernorm"), _feed_forward(config, name, width)),
        ]

    vocab_size, tied = config.size("vocab_size", 32000), config.flag("tie_word_embeddings", False)
    embedding, head = embedding_and_head("model.embed_tokens", vocab_size, width, tied)
    logit_scale = 1 / config.number("logits_scaling", 1.0)
    decoder = Decoder(embedding, blocks, norm("model.norm"), head, rope, logit_scale=logit_scale)
    routers = (f"model.layers.{index}.block_sparse_moe.router." for index in range(len(kinds)))
    renamed = {f"{router}weight": f"{router}layer.weight" for router in routers}  # transformers'
    return Blueprint(decoder, max_length, renamed, stacked=STACKED)


def _read_rope(config: Config, head_size: int) -> tuple[Rope | None, int]:
    max_positions = config.size("max_position_embeddings", 2048)
    if config.choice("position_embedding_type", ("nope", "rope"), "nope") == "nope":
        return None, max_positions
    require_full_rope(config, "Granite")
    return read_rope(config, head_size, max_positions)


def _feed_forward(config: Config, layer: str, width: int) -> nn.Module:
    shared = GatedMLP(
        f"{layer}.shared_mlp",
        width,
        config.size("shared_intermediate_size", 1024),
        inputs=["input_linear"],
        output="output_linear",
    )
    count = config.count("num_local_experts", 8)
    if not count:
        return shared
    chosen = read_top_k(config, 2, count, "num_local_experts")
    # A softmax over the chosen logits alone equals one over all, renormalised.
    routing = Routing(chosen, renormalise=True)
    experts = ExpertsConfig(width, config.size("intermediate_size", 11008), count, routing)
    return Experts(f"{layer}.block_sparse_moe", experts, EXPERT_NAMES, shared)
