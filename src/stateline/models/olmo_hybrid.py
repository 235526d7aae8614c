"""OLMo-hybrid: Gated DeltaNet with norms before each branch, and attention with norms after."""

from stateline.config.hf_config import Config, divide
from stateline.layers.block import Block, NormedOutput
from stateline.layers.decoder import Decoder
from stateline.layers.delta_net import SEPARATE_NAMES, DeltaNetConfig, GatedDeltaNet
from stateline.layers.mlp import GatedMLP
from stateline.layers.norm import RMSNorm
from stateline.layers.wide_norm_attention import WideNormAttention
from stateline.models.base.model import Blueprint
from stateline.models.base.parts import (
    LINEAR,
    embedding_and_head,
    full_attention_every,
    read_attention,
    read_layer_types,
    require_silu,
)
from stateline.models.base.rope_config import THETA, read_rope, require_full_rope
from stateline.models.base.window_config import FULL

OUTPUT_NORM_EPS = 1e-5  # the DeltaNet's, which no key names


def build(config: Config) -> Blueprint:
    require_silu(config)
    require_full_rope(config, "OLMo-hybrid")
    config.refuse_unless("clip_qkv", feature="clipped queries, keys and values")
    width, eps = config.size("hidden_size", 3840), config.number("rms_norm_eps", 1e-6)
    attention = read_attention(config, width, default_kv_heads=None, default_heads=30)
    delta_net = _read_delta_net(config, width, attention.heads)
    conv_size = config.size("linear_conv_kernel_dim", 4)
    mlp_width = config.size("intermediate_size", 11008)
    rope, max_length = None, config.size("max_position_embeddings", 65536)
    if has_rope(config):
        rope, max_length = read_rope(config, attention.head_size, max_length)

    def norm(name: str | None) -> RMSNorm:
        return RMSNorm(name, width, eps)

    def layer(name: str, kind: str) -> list[Block]:
        mlp = GatedMLP(f"{name}.mlp", width, mlp_width)
        if kind == LINEAR:
            mixer = GatedDeltaNet(f"{name}.linear_attn", delta_net, conv_size, names=SEPARATE_NAMES)
            return [
                Block(norm(f"{name}.input_layernorm"), mixer),
                Block(norm(f"{name}.post_attention_layernorm"), mlp),
            ]
        attend = WideNormAttention(f"{name}.self_attn", attention, eps)
        return [
            Block(norm(None), NormedOutput(attend, norm(f"{name}.post_attention_layernorm"))),
            Block(norm(None), NormedOutput(mlp, norm(f"{name}.post_feedforward_layernorm"))),
        ]

    kinds = read_layer_types(config, (LINEAR, FULL), 32, full_attention_every(4))
    if FULL not in kinds and not config.has("layer_types"):
        kinds[-1] = FULL
    names = [f"model.layers.{index}" for index in range(len(kinds))]
    blocks = [block for each in zip(names, kinds, strict=True) for block in layer(*each)]
    vocab_size, tied = config.size("vocab_size", 100352), config.flag("tie_word_embeddings", False)
    embedding, head = embedding_and_head("model.embed_tokens", vocab_size, width, tied)
    decoder = Decoder(embedding, blocks, norm("model.norm"), head, rope)
    # Published checkpoints have the first names. transformers' modules have the second.
    norms = {
        "attention_layer_norm": "input_layernorm",
        "feedforward_layer_norm": "post_attention_layernorm",
    }
    renamed = {f"{name}.{old}.": f"{name}.{new}." for name in names for old, new in norms.items()}
    return Blueprint(decoder, max_length, renamed)


def has_rope(config: Config) -> bool:
    """Published models have none, and say so with a null theta.

    Null `rope_parameters` mean the same: whatever saves a model with RoPE writes its theta.
    """
    if config.is_null("rope_parameters") and not config.has("rope_scaling"):
        return config.has("rope_theta")
    return not config.is_null(THETA)


def _read_delta_net(config: Config, width: int, default_heads: int) -> DeltaNetConfig:
    heads = config.size("linear_num_value_heads", default_heads)
    key_heads = config.size("linear_num_key_heads", default_heads)
    divide(heads, key_heads, "linear_num_value_heads", "linear_num_key_heads")
    key_size = config.size("linear_key_head_dim", 3 * width // (4 * key_heads))
    value_size = config.size("linear_value_head_dim", 2 * key_size)
    max_beta = 2 if config.flag("linear_allow_neg_eigval", True) else 1
    return DeltaNetConfig(width, heads, key_heads, key_size, value_size, OUTPUT_NORM_EPS, max_beta)
