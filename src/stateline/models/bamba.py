"""Bamba: Mamba-2 layers with a few attention layers among them, each followed by an MLP."""

from stateline.config.hf_config import Config
from stateline.layers.attention import Attention
from stateline.layers.block import Block
from stateline.layers.decoder import Decoder
from stateline.layers.mamba2 import Mamba2Mixer
from stateline.layers.mlp import GatedMLP
from stateline.layers.norm import RMSNorm
from stateline.models.base.model import Blueprint
from stateline.models.base.parts import (
    embedding_and_head,
    read_attention,
    read_mamba2,
    require_silu,
)
from stateline.models.base.rope_config import NESTED_ROTARY_FACTOR, read_rope


def build(config: Config) -> Blueprint:
    require_silu(config)
    width = config.size("hidden_size", 4096)
    eps = config.number("rms_norm_eps", 1e-5)
    mlp_width, mlp_bias = config.size("intermediate_size", 14336), config.flag("mlp_bias", False)
    mamba = read_mamba2(config, width, eps)
    attention = read_attention(config, width, default_kv_heads=8)
    # transformers overwrites a top-level factor with 0.5, and obeys one among the RoPE settings.
    config.refuse_unless("partial_rotary_factor", 0.5, feature="this key in Bamba")
    max_positions = config.size("max_position_embeddings", 262144)
    rotated_share = config.number(NESTED_ROTARY_FACTOR, 0.5)
    rope, max_length = read_rope(config, attention.head_size, max_positions, rotated_share)
    # IBM's converter records the rotated channels here, and transformers ignores them.
    rotated = 2 * len(rope.frequencies)
    config.refuse_unless("attn_rotary_emb", rotated, feature=f"values other than {rotated} here")

    # Indices past the last layer are allowed, so that hf_overrides can cut a model short.
    attention_layers = config.indices("attn_layer_indices")
    blocks = []
    for index in range(config.size("num_hidden_layers", 32)):
        name = f"model.layers.{index}"
        mixer = (
            Attention(f"{name}.self_attn", attention)
            if index in attention_layers
            else Mamba2Mixer(f"{name}.mamba", mamba)
        )
        mlp = GatedMLP(f"{name}.feed_forward", width, mlp_width, mlp_bias)
        blocks += [
            Block(RMSNorm(f"{name}.input_layernorm", width, eps), mixer),
            Block(RMSNorm(f"{name}.pre_ff_layernorm", width, eps), mlp),
        ]

    vocab_size, tied = config.size("vocab_size", 128000), config.flag("tie_word_embeddings", False)
    embedding, head = embedding_and_head("model.embed_tokens", vocab_size, width, tied)
    decoder = Decoder(embedding, blocks, RMSNorm("model.final_layernorm", width, eps), head, rope)
    return Blueprint(decoder, max_length)
