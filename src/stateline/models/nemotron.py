"""Nemotron-3, Nemotron-4 and Minitron: LayerNorm by 1 + w, squared ReLU, and partial RoPE."""

from stateline.config.hf_config import Config
from stateline.layers.attention import Attention
from stateline.layers.block import Block
from stateline.layers.decoder import Decoder
from stateline.layers.mlp import MLP
from stateline.layers.norm import LayerNorm
from stateline.models.base.model import Blueprint
from stateline.models.base.parts import embedding_and_head, read_attention
from stateline.models.base.rope_config import PARTIAL_ROTARY_FACTOR, read_rope

# The last four are NeMo's and Megatron's, and survive in some conversions.
ROTARY_FACTOR_KEYS = (
    *PARTIAL_ROTARY_FACTOR,
    "rope_percent",
    "rope_percentage",
    "rotary_percent",
    "rotary_percentage",
)


def build(config: Config) -> Blueprint:
    config.refuse_unless("hidden_act", "relu2", feature='activations other than "relu2" here')
    width, eps = config.size("hidden_size", 6144), config.number("norm_eps", 1e-5)
    mlp_width, mlp_bias = config.size("intermediate_size", 24576), config.flag("mlp_bias", False)
    attention = read_attention(
        config,
        width,
        default_kv_heads=None,
        default_heads=48,
        head_size_key=("head_dim", "kv_channels"),
    )
    max_positions = config.size("max_position_embeddings", 4096)
    rotated_share = config.number(ROTARY_FACTOR_KEYS, 0.5)
    rope, max_length = read_rope(config, attention.head_size, max_positions, rotated_share)

    def norm(name: str) -> LayerNorm:
        return LayerNorm(name, width, eps, offset=1.0)

    blocks = []
    for index in range(config.size("num_hidden_layers", 32)):
        name = f"model.layers.{index}"
        up, down = f"{name}.mlp.up_proj", f"{name}.mlp.down_proj"
        blocks += [
            Block(norm(f"{name}.input_layernorm"), Attention(f"{name}.self_attn", attention)),
            Block(
                norm(f"{name}.post_attention_layernorm"),
                MLP(up, down, width, mlp_width, "relu2", mlp_bias),
            ),
        ]

    vocab_size, tied = config.size("vocab_size", 256000), config.flag("tie_word_embeddings", False)
    embedding, head = embedding_and_head("model.embed_tokens", vocab_size, width, tied)
    return Blueprint(Decoder(embedding, blocks, norm("model.norm"), head, rope), max_length)
