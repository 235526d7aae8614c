"""Mamba, in the format of transformers and in that of state-spaces/mamba, and Falcon-Mamba."""

import math
from functools import partial

from stateline.config.hf_config import Config
from stateline.layers.mamba1 import Mamba1Config, Mamba1Mixer
from stateline.models.base.model import Blueprint
from stateline.models.base.parts import require_silu
from stateline.models.base.pure_mamba import assemble, assemble_native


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
