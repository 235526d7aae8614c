"""Pure Mamba-2, in the format of transformers (Codestral) and in that of state-spaces/mamba."""

import math
from functools import partial

from stateline.config.hf_config import Config, divide
from stateline.layers.mamba2 import Mamba2Config, Mamba2Mixer
from stateline.models.base.model import Blueprint
from stateline.models.base.parts import check_mamba_width, require_silu
from stateline.models.mamba import NATIVE_EPS, assemble, assemble_native


def build(config: Config) -> Blueprint:
    require_silu(config)
    width = config.size("hidden_size", 4096)
    heads, head_size = config.size("num_heads", 128), config.size("head_dim", 64)
    groups = config.size("n_groups", 8)
    check_mamba_width(config.size("expand", 2) * width, heads, head_size)
    divide(heads, groups, "num_heads", "n_groups")
    # norm_before_gate is left unread: Codestral's config sets it, but the model gates first.
    mixer = Mamba2Config(
        width=width,
        heads=heads,
        head_size=head_size,
        state_size=config.size("state_size", 128),
        groups=groups,
        conv_size=config.size("conv_kernel", 4),
        eps=config.number("layer_norm_epsilon", 1e-5),
        conv_bias=config.flag("use_conv_bias", True),
        proj_bias=config.flag("use_bias", False),
        dt_limits=config.interval("time_step_limit", (0.0, math.inf)),
    )
    layers, vocab_size = config.size("num_hidden_layers", 64), config.size("vocab_size", 32768)
    tied = config.flag("tie_word_embeddings", False)
    return assemble(
        config, partial(Mamba2Mixer, config=mixer), width, mixer.eps, layers, vocab_size, tied
    )


def build_native(config: Config) -> Blueprint:
    options = config.section("ssm_cfg")
    options.refuse_unless("D_has_hdim", False, feature="a skip weight for each channel")

    width = config.size("d_model")
    inner = options.size("expand", 2) * width
    options.refuse_unless("d_ssm", inner, feature="a scan over only some of the channels")
    head_size, groups = options.size("headdim", 64), options.size("ngroups", 1)
    heads = divide(inner, head_size, "ssm_cfg.expand * d_model", "ssm_cfg.headdim")
    divide(heads, groups, "the number of heads", "ssm_cfg.ngroups")
    mixer = Mamba2Config(
        width=width,
        heads=heads,
        head_size=head_size,
        state_size=options.size("d_state", 128),
        groups=groups,
        conv_size=options.size("d_conv", 4),
        eps=NATIVE_EPS,
        conv_bias=options.flag("conv_bias", True),
        proj_bias=options.flag("bias", False),
        dt_limits=options.interval("dt_limit", (0.0, math.inf)),
        normalise=options.flag("rmsnorm", True),
        norm_before_gate=options.flag("norm_before_gate", False),
    )
    return assemble_native(config, partial(Mamba2Mixer, config=mixer))
