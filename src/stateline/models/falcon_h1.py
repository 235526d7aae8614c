"""Falcon-H1: Mamba-2 and attention side by side in every layer, under many multipliers."""

from dataclasses import replace

from stateline.config.hf_config import Config
from stateline.layers.attention import Attention, AttentionConfig
from stateline.layers.block import Block, ParallelLayers
from stateline.layers.decoder import Decoder
from stateline.layers.mamba2 import Mamba2Config, Mamba2Mixer
from stateline.layers.mlp import GatedMLP
from stateline.layers.multipliers import multiply
from stateline.layers.norm import RMSNorm
from stateline.models.base.model import Blueprint
from stateline.models.base.parts import (
    embedding_and_head,
    read_attention,
    read_mamba2,
    require_silu,
)
from stateline.models.base.rope_config import read_rope, require_full_rope


def build(config: Config) -> Blueprint:
    require_silu(config)
    require_full_rope(config, "Falcon-H1")
    config.refuse_unless("mamba_use_mlp", True, feature="Falcon-H1 without its MLPs")
    config.refuse_unless("attn_layer_indices", feature="Falcon-H1 layers without attention")
    width, eps = config.size("hidden_size", 4096), config.number("rms_norm_eps", 1e-5)
    inner = None if config.is_null("mamba_d_ssm") else config.size("mamba_d_ssm", 1024)
    mamba = replace(
        read_mamba2(config, width, eps, inner),
        output_bias=config.flag("projectors_bias", False),
        normalise=config.flag("mamba_rms_norm", False),
        norm_before_gate=config.flag("mamba_norm_before_gate", True),
    )
    attention = read_attention(config, width, default_kv_heads=8)
    config.refuse_unless(
        "attn_rotary_emb", attention.head_size, feature="partial RoPE in Falcon-H1"
    )
    max_positions = config.size("max_position_embeddings", 8192)
    rope, max_length = read_rope(config, attention.head_size, max_positions)

    blocks = []
    for index in range(config.size("num_hidden_layers", 32)):
        name = f"model.layers.{index}"
        # The first norm's input is the embedding.
        scale = 1.0 if index else config.number("embedding_multiplier", 1.0)
        mixers = ParallelLayers(
            _mamba(config, f"{name}.mamba", mamba),
            _attention(config, f"{name}.self_attn", attention),
        )
        mlp = _mlp(config, f"{name}.feed_forward", width)
        blocks += [
            Block(RMSNorm(f"{name}.input_layernorm", width, eps, input_scale=scale), mixers),
            Block(RMSNorm(f"{name}.pre_ff_layernorm", width, eps), mlp),
        ]

    vocab_size, tied = config.size("vocab_size", 128000), config.flag("tie_word_embeddings", False)
    embedding, head = embedding_and_head("model.embed_tokens", vocab_size, width, tied)
    norm = RMSNorm("model.final_layernorm", width, eps)
    logit_scale = config.number("lm_head_multiplier", 1.0)
    decoder = Decoder(embedding, blocks, norm, head, rope, logit_scale=logit_scale)
    return Blueprint(decoder, max_length)


def _mamba(config: Config, name: str, sizes: Mamba2Config) -> Mamba2Mixer:
    mixer = Mamba2Mixer(name, sizes)
    gate, _, dt = mixer.projected_widths
    multiply(
        mixer.in_proj,
        config.numbers("ssm_multipliers", [1.0] * 5),
        widths=(gate, *mixer.convolved_widths, dt),
        of_input=config.number("ssm_in_multiplier", 1.0),
    )
    multiply(mixer.out_proj, [config.number("ssm_out_multiplier", 1.0)])
    return mixer


def _attention(config: Config, name: str, sizes: AttentionConfig) -> Attention:
    mixer = Attention(name, sizes)
    of_input = config.number("attention_in_multiplier", 1.0)
    multiply(mixer.qkv, [1.0, config.number("key_multiplier", 1.0), 1.0], of_input=of_input)
    multiply(mixer.out, [config.number("attention_out_multiplier", 1.0)])
    return mixer


def _mlp(config: Config, name: str, width: int) -> GatedMLP:
    inner, bias = config.size("intermediate_size", 14336), config.flag("mlp_bias", False)
    mlp = GatedMLP(name, width, inner, bias)
    of_gate, of_output = config.numbers("mlp_multipliers", [1.0, 1.0])
    multiply(mlp.gate_up, [of_gate, 1.0])
    multiply(mlp.down, [of_output])
    return mlp
