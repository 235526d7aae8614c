"""LFM3: LFM2's convolution beside full and windowed attention, with a norm after each branch."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from torch import nn

from stateline.config.hf_config import Config, config_error
from stateline.layers.attention import Attention
from stateline.layers.block import Block, NormedOutput
from stateline.layers.decoder import Decoder
from stateline.layers.norm import RMSNorm
from stateline.layers.rope import Rope, RopeAngles
from stateline.layers.short_conv import ShortConv
from stateline.models.base.model import Blueprint
from stateline.models.base.parts import (
    embedding_and_head,
    read_attention,
    read_layer_types,
    require_silu,
)
from stateline.models.base.rope_config import read_rope, require_full_rope
from stateline.models.base.window_config import FULL, SLIDING, attention_of_kind, read_window
from stateline.models.lfm2 import CONV, gated_mlp

USUAL_ROPE: dict[str, Mapping[str, Any]] = {
    SLIDING: {"rope_theta": 1e4},
    FULL: {"rope_type": "proportional", "rope_theta": 1e6, "partial_rotary_factor": 0.5},
}


def build(config: Config) -> Blueprint:
    require_silu(config)
    width, eps = config.size("hidden_size", 2048), config.number(("rms_norm_eps", "norm_eps"), 1e-5)
    inner, window = config.size("intermediate_size", 7680), read_window(config, 256)
    conv = config.size("conv_L_cache", 7), config.flag("conv_bias", False)
    attention = replace(
        read_attention(
            config, width, 4, default_heads=16, default_head_size=128, with_window=False
        ),
        qk_norm_eps=eps,
        head_gate_name="gate_proj" if config.flag("use_attention_gate", True) else None,
    )
    kinds = read_layer_types(config, (CONV, FULL, SLIDING), 24, _usual_kind)
    max_length = config.size("max_position_embeddings", 128000)
    ropes = {
        kind: RopeAngles(_read_rope(config, kind, attention.head_size, max_length))
        for kind in (FULL, SLIDING)
        if kind in kinds
    }
    sandwich = config.flag("use_sandwich_norm", True)

    def block(name: str, branch: str, layer: nn.Module) -> Block:
        if sandwich:
            layer = NormedOutput(layer, RMSNorm(f"{name}.post_{branch}_norm", width, eps))
        return Block(RMSNorm(f"{name}.{branch}_norm", width, eps), layer)

    blocks, renamed = [], {}
    for index, kind in enumerate(kinds):
        name = f"model.layers.{index}"
        mixer: nn.Module
        if kind == CONV:
            mixer = ShortConv(f"{name}.conv", width, *conv)
        else:
            own = attention_of_kind(attention, kind, window)
            mixer = Attention(f"{name}.self_attn", own, ropes[kind])
            renamed[f"{name}.self_attn.g_proj"] = f"{name}.self_attn.gate_proj"
        mlp = gated_mlp(f"{name}.feed_forward", width, inner)
        blocks += [block(name, "operator", mixer), block(name, "ffn", mlp)]

    vocab_size, tied = config.size("vocab_size", 128000), config.flag("tie_word_embeddings", True)
    embedding, head = embedding_and_head("model.embed_tokens", vocab_size, width, tied)
    decoder = Decoder(embedding, blocks, RMSNorm("model.embedding_norm", width, eps), head)
    return Blueprint(decoder, max_length, renamed=renamed)


def _usual_kind(index: int) -> str:
    return {0: SLIDING, 2: FULL}.get(index % 4, CONV) if index else CONV


def _read_rope(config: Config, kind: str, head_size: int, max_length: int) -> Rope:
    """Read one kind of layer's RoPE."""
    for key in ("rope_theta", "rope_scaling", "partial_rotary_factor"):
        config.refuse_unless(key, feature="RoPE settings outside a layer type's, in LFM3")
    given = config.section(f"rope_parameters.{kind}").stored
    if not (settings := given if config.has("rope_parameters") else USUAL_ROPE[kind]):
        raise config_error(f"rope_parameters has no section for {kind}")
    if settings.get("rope_type") != "proportional":
        own = Config({"rope_parameters": settings}, {})
        require_full_rope(own, "LFM3, unless its type is proportional")
        return read_rope(own, head_size, max_length, default_theta=1e6)[0]

    # Frequencies and pairs span the whole head, as if all of it turned. The slowest stand still.
    own = Config({"rope_parameters": {"factor": 1, **settings, "rope_type": "linear"}}, {})
    whole = read_rope(own, head_size, max_length, default_theta=1e6)[0].frequencies
    if (share := own.number("rope_parameters.partial_rotary_factor", 1.0)) > 1:
        raise config_error(f"partial_rotary_factor is {share}, but must be at most 1")
    turning = int(share * head_size // 2)
    return Rope((*whole[:turning], *[0.0] * (len(whole) - turning)))
