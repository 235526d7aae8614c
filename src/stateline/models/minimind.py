"""MiniMind's hybrid: Gated DeltaNet without a convolution, beside full attention."""

import math
from dataclasses import replace
from functools import partial

from stateline.config.hf_config import Config, config_error
from stateline.layers.attention import Attention
from stateline.layers.decoder import Decoder
from stateline.layers.delta_net import DeltaNetConfig
from stateline.layers.norm import RMSNorm
from stateline.layers.rope import Rope
from stateline.layers.rotary_delta_net import RotaryDeltaNet
from stateline.models.base.model import Blueprint
from stateline.models.base.parts import (
    embedding_and_head,
    first_layers,
    read_attention,
    require_silu,
)
from stateline.models.base.rope_config import SETTINGS, THETA, TRAINED_LENGTH, require_full_rope
from stateline.models.llama import llama_blocks

IS_LINEAR = {"linear": True, "linear_attention": True, "full": False, "full_attention": False}


def build(config: Config) -> Blueprint:
    require_silu(config)
    config.refuse_unless("use_moe", False, feature="MiniMind's mixture of experts")
    config.refuse_unless("attention_bias", False, feature="biases in MiniMind")
    width, eps = config.size("hidden_size", 768), config.number("rms_norm_eps", 1e-6)
    mlp_width = config.size("intermediate_size", math.ceil(width * math.pi / 64) * 64)
    attention = read_attention(config, width, default_kv_heads=4, default_heads=8)
    attention, size = replace(attention, qk_norm_eps=eps), attention.head_size
    delta_net = DeltaNetConfig(width, attention.heads, attention.kv_heads, size, size, eps)

    kinds = config.names("layer_types") or ["full"] * config.size("num_hidden_layers", 8)
    kinds = first_layers(config, kinds, "layer_types")
    if unknown := [kind for kind in kinds if kind not in IS_LINEAR]:
        raise config_error(f'layer_types holds "{unknown[0]}", but a layer is linear or full')
    linear, full = partial(RotaryDeltaNet, config=delta_net), partial(Attention, config=attention)
    mixers = [linear if IS_LINEAR[kind] else full for kind in kinds]
    blocks = llama_blocks(mixers, width, eps, mlp_width)

    vocab_size, tied = config.size("vocab_size", 6400), config.flag("tie_word_embeddings", True)
    embedding, head = embedding_and_head("model.embed_tokens", vocab_size, width, tied)
    norm, rope = RMSNorm("model.norm", width, eps), _read_rope(config, size)
    max_length = config.size("max_position_embeddings", 32768)
    return Blueprint(Decoder(embedding, blocks, norm, head, rope), max_length)


def _read_rope(config: Config, head_size: int) -> Rope:
    """Read MiniMind's YaRN, which needs no rope_type, and has its own defaults and ramp."""
    require_full_rope(config, "MiniMind")
    theta, pairs = config.number(THETA, 1e6), head_size // 2
    if theta <= 1 or head_size % 2:
        raise config_error(
            f"RoPE needs a rope_theta above 1 and an even head_dim, not {theta} and {head_size}"
        )
    frequencies = [theta ** (-pair / pairs) for pair in range(pairs)]
    yarn = config.section(SETTINGS)
    kind = yarn.choice(("rope_type", "type"), ("default", "yarn"), "default")
    switched_on = config.flag("inference_rope_scaling", False) or config.has("rope_scaling")
    if not (switched_on or kind == "yarn" or yarn.has("factor")):
        return Rope(tuple(frequencies))

    def pair_that_turns(times: float) -> float:
        return pairs * math.log(yarn.size(TRAINED_LENGTH, 2048) / (times * math.tau), theta)

    first = max(math.floor(pair_that_turns(yarn.number("beta_fast", 32))), 0)
    last = min(math.ceil(pair_that_turns(yarn.number("beta_slow", 1))), pairs - 1)
    factor = yarn.number("factor", 16)
    for pair in range(first + 1, pairs):
        share = min((pair - first) / max(last - first, 1), 1)
        frequencies[pair] *= 1 - share + share / factor
    return Rope(tuple(frequencies), yarn.number("attention_factor", 1))
