"""Mamba, in the format of transformers and in that of state-spaces/mamba, and Falcon-Mamba."""

import math
from collections.abc import Callable
from functools import partial

from torch import nn

from stateline.config.hf_config import Config
from stateline.layers.block import Block
from stateline.layers.decoder import Decoder
from stateline.layers.mamba1 import Mamba1Config, Mamba1Mixer
from stateline.layers.norm import RMSNorm
from stateline.models.base.model import Blueprint
from stateline.models.base.parts import embedding_and_head, require_silu

# Mistral's consolidated file adds "model.", and the authors' embedding is singular.
RENAMED = {"model.": "", "backbone.embedding.": "backbone.embeddings."}
NATIVE_EPS = 1e-5  # The authors' config has no key for it.

MixerByName = Callable[[str], nn.Module]


def build(config: Config, norm_eps: float | None = None) -> Blueprint:
    require_silu(config)
    width = config.size("hidden_size", 768)
    mixer = Mamba1Config(
        width=width,
        # The explicit size wins: Falcon-Mamba's config has a wrong `expand`.
        inner=config.size("intermediate_size", config.size("expand", 2) * width),
        state_size=config.size("state_size", 16),
        dt_rank=read_dt_rank(config, "time_step_rank", width),
        conv_size=config.size("conv_kernel", 4),
        conv_bias=config.flag("use_conv_bias", True),
        proj_bias=config.flag("use_bias", False),
        norm_eps=norm_eps,
    )
    return assemble(
        config,
        partial(Mamba1Mixer, config=mixer),
        width,
        eps=config.number("layer_norm_epsilon", 1e-5),
        layers=config.size("num_hidden_layers", 32),
        vocab_size=config.size("vocab_size", 50280),
        tied=config.flag("tie_word_embeddings", True),
    )


def build_falcon(config: Config) -> Blueprint:
    return build(config, norm_eps=config.number("mixer_rms_eps", 1e-6))


def build_native(config: Config) -> Blueprint:
    options, width = config.section("ssm_cfg"), config.size("d_model")
    options.refuse_unless("layer", "Mamba1", feature='layers other than "Mamba1" and "Mamba2"')
    mixer = Mamba1Config(
        width=width,
        inner=options.size("expand", 2) * width,
        state_size=options.size("d_state", 16),
        dt_rank=read_dt_rank(options, "dt_rank", width),
        conv_size=options.size("d_conv", 4),
        conv_bias=options.flag("conv_bias", True),
        proj_bias=options.flag("bias", False),
    )
    return assemble_native(config, partial(Mamba1Mixer, config=mixer))


def read_dt_rank(config: Config, key: str, width: int) -> int:
    automatic = math.ceil(width / 16)
    return automatic if config.get(key) == "auto" else config.size(key, automatic)


def assemble(
    config: Config,
    mixer: MixerByName,
    width: int,
    eps: float,
    layers: int,
    vocab_size: int,
    tied: bool,
) -> Blueprint:
    """Stack `layers` blocks, each with a `mixer` that is built from its stored name."""
    config.refuse_unless("rms_norm", True, feature="LayerNorm in Mamba")
    names = (f"backbone.layers.{index}" for index in range(layers))
    blocks = [Block(RMSNorm(f"{name}.norm", width, eps), mixer(f"{name}.mixer")) for name in names]
    embedding, head = embedding_and_head("backbone.embeddings", vocab_size, width, tied)
    final_norm = RMSNorm("backbone.norm_f", width, eps)
    float32_residual = config.flag("residual_in_fp32", True)
    decoder = Decoder(embedding, blocks, final_norm, head, float32_residual=float32_residual)
    return Blueprint(decoder, renamed=RENAMED)


def assemble_native(config: Config, mixer: MixerByName) -> Blueprint:
    """Stack the blocks that a config describes, in the format of state-spaces/mamba."""
    config.refuse_unless("attn_layer_idx", [], feature="attention in this format")
    config.refuse_unless("d_intermediate", 0, feature="MLPs in this format")
    vocab_size = config.size("vocab_size", 50277)
    vocab_size += -vocab_size % config.size("pad_vocab_size_multiple", 8)
    width, layers = config.size("d_model"), config.size(("n_layer", "num_hidden_layers"))
    tied = config.flag("tie_embeddings", True)
    return assemble(config, mixer, width, NATIVE_EPS, layers, vocab_size, tied)
