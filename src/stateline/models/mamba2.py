"""Pure Mamba-2, in the format of transformers (Codestral) and in that of state-spaces/mamba."""

import math

from stateline.errors import ModelLoadError
from stateline.layers.decoder import Block, Decoder
from stateline.layers.mamba2 import Mamba2Config, Mamba2Mixer
from stateline.layers.norm import RMSNorm
from stateline.models.config import Config, divide
from stateline.models.model import Blueprint
from stateline.models.parts import check_mamba_width, embedding_and_head, require_silu

# Mistral's consolidated file adds "model.", and the authors' embedding is singular.
RENAMED = {"model.": "", "backbone.embedding.": "backbone.embeddings."}
NATIVE_EPS = 1e-5  # The authors' config has no key for it.


def is_native(config: Config) -> bool:
    return config.has("d_model") and config.has("n_layer") and not config.has("model_type")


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
    return _assemble(config, mixer, layers, vocab_size, config.flag("tie_word_embeddings", False))


def build_native(config: Config) -> Blueprint:
    options = config.section("ssm_cfg")
    if options.get("layer") != "Mamba2":
        raise ModelLoadError(
            "This config describes Mamba-1, which Stateline doesn't run. Choose a model whose "
            'ssm_cfg.layer is "Mamba2".'
        )
    config.refuse_unless("attn_layer_idx", [], feature="attention in this format")
    config.refuse_unless("d_intermediate", 0, feature="MLPs in this format")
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
    vocab_size = config.size("vocab_size", 50277)
    vocab_size += -vocab_size % config.size("pad_vocab_size_multiple", 8)
    tied = config.flag("tie_embeddings", True)
    return _assemble(config, mixer, config.size("n_layer"), vocab_size, tied)


def _assemble(
    config: Config, mixer: Mamba2Config, layers: int, vocab_size: int, tied: bool
) -> Blueprint:
    config.refuse_unless("rms_norm", True, feature="LayerNorm in Mamba-2")
    blocks = [
        Block(
            RMSNorm(f"backbone.layers.{index}.norm", mixer.width, mixer.eps),
            Mamba2Mixer(f"backbone.layers.{index}.mixer", mixer),
        )
        for index in range(layers)
    ]
    embedding, head = embedding_and_head("backbone.embeddings", vocab_size, mixer.width, tied)
    final_norm = RMSNorm("backbone.norm_f", mixer.width, mixer.eps)
    float32_residual = config.flag("residual_in_fp32", True)
    decoder = Decoder(embedding, blocks, final_norm, head, float32_residual=float32_residual)
    return Blueprint(decoder, renamed=RENAMED)
