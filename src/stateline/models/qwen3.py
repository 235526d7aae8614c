"""Qwen3: Llama's layout, with each query and key head normalised before RoPE."""

from dataclasses import replace
from functools import partial

from stateline.config.hf_config import Config
from stateline.layers.attention import Attention
from stateline.layers.decoder import Decoder
from stateline.layers.norm import RMSNorm
from stateline.models.base.model import Blueprint
from stateline.models.base.parts import embedding_and_head, read_attention, require_silu
from stateline.models.base.rope_config import read_rope, require_full_rope
from stateline.models.llama import llama_blocks


def build(config: Config) -> Blueprint:
    require_silu(config)
    config.refuse_unless("use_sliding_window", False, feature="sliding-window attention")
    all_full = ["full_attention"] * len(config.names("layer_types"))
    config.refuse_unless("layer_types", all_full, feature="other kinds of attention in Qwen3")
    require_full_rope(config, "Qwen3")
    width, eps = config.size("hidden_size", 4096), config.number("rms_norm_eps", 1e-6)
    mlp_width = config.size("intermediate_size", 22016)
    attention = read_attention(config, width, default_kv_heads=32, default_head_size=128)
    attention = replace(attention, qk_norm_eps=eps)
    rope, max_length = read_rope(
        config, attention.head_size, config.size("max_position_embeddings", 32768)
    )

    mixers = [partial(Attention, config=attention)] * config.size("num_hidden_layers", 32)
    blocks = llama_blocks(mixers, width, eps, mlp_width)
    vocab_size, tied = config.size("vocab_size", 151936), config.flag("tie_word_embeddings", False)
    embedding, head = embedding_and_head("model.embed_tokens", vocab_size, width, tied)
    decoder = Decoder(embedding, blocks, RMSNorm("model.norm", width, eps), head, rope)
    return Blueprint(decoder, max_length)
