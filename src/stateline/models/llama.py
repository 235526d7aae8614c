"""Llama, and the models that share its layout, such as SmolLM2."""

from collections.abc import Callable, Sequence
from functools import partial

from torch import nn

from stateline.config.hf_config import Config
from stateline.layers.attention import Attention
from stateline.layers.block import Block
from stateline.layers.decoder import Decoder
from stateline.layers.mlp import GatedMLP
from stateline.layers.norm import RMSNorm
from stateline.models.base.model import Blueprint
from stateline.models.base.parts import embedding_and_head, read_attention, require_silu
from stateline.models.base.rope_config import read_rope, require_full_rope


def build(config: Config) -> Blueprint:
    require_silu(config)
    require_full_rope(config, "Llama")
    config.refuse_unless("rope_interleaved", False, feature="interleaved RoPE")
    width = config.size("hidden_size", 4096)
    eps = config.number("rms_norm_eps", 1e-6)
    mlp_width, mlp_bias = config.size("intermediate_size", 11008), config.flag("mlp_bias", False)
    attention = read_attention(config, width, default_kv_heads=None)
    rope, max_length = read_rope(
        config, attention.head_size, config.size("max_position_embeddings", 2048)
    )

    mixers = [partial(Attention, config=attention)] * config.size("num_hidden_layers", 32)
    blocks = llama_blocks(mixers, width, eps, mlp_width, mlp_bias)
    vocab_size, tied = config.size("vocab_size", 32000), config.flag("tie_word_embeddings", False)
    embedding, head = embedding_and_head("model.embed_tokens", vocab_size, width, tied)
    decoder = Decoder(embedding, blocks, RMSNorm("model.norm", width, eps), head, rope)
    return Blueprint(decoder, max_length)


def llama_blocks(
    mixers: Sequence[Callable[[str], nn.Module]],
    width: int,
    eps: float,
    mlp_width: int,
    mlp_bias: bool = False,
) -> list[Block]:
    """A layer for each mixer, which is built from its stored name, with a gated MLP after it."""
    blocks = []
    for index, mixer in enumerate(mixers):
        name = f"model.layers.{index}"
        mlp = GatedMLP(f"{name}.mlp", width, mlp_width, mlp_bias)
        blocks += [
            Block(RMSNorm(f"{name}.input_layernorm", width, eps), mixer(f"{name}.self_attn")),
            Block(RMSNorm(f"{name}.post_attention_layernorm", width, eps), mlp),
        ]
    return blocks
