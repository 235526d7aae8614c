"""Zamba2: Mamba-2 layers, some of which also read a transformer block that they share."""

import math
from dataclasses import replace

from stateline.config.hf_config import Config, config_error, divide
from stateline.errors import ModelLoadError
from stateline.kernels.interface.basic import Activation
from stateline.layers.block import Block
from stateline.layers.decoder import Decoder
from stateline.layers.mamba2 import Mamba2Config, Mamba2Mixer
from stateline.layers.norm import RMSNorm
from stateline.layers.rope import Rope
from stateline.layers.shared_block import HybridBlock, SharedBlock, SharedBlockConfig
from stateline.models.base.model import Blueprint
from stateline.models.base.parts import (
    check_mamba_width,
    embedding_and_head,
    read_attention,
    read_layer_kinds,
)
from stateline.models.base.rope_config import read_rope, require_full_rope

ACTIVATIONS: dict[str, Activation] = {"gelu": "gelu", "silu": "silu"}
DEFAULT_KINDS = [
    "hybrid" if index in (6, 12, 18, 24, 30, 36, 42, 47, 51) else "mamba" for index in range(54)
]
LEGACY_KEYS = ("state_size", "conv_dimension", "expansion_factor", "lora_rank")
MAMBA_EPS = 1e-5  # The gated norm doesn't follow rms_norm_eps.
LONG_CONTEXT, LONG_CONTEXT_STRETCH = 16384, 8


def build(config: Config) -> Blueprint:
    _refuse_legacy(config)
    width, eps = config.size("hidden_size", 2560), config.number("rms_norm_eps", 1e-5)
    mamba, transformer = _read_mamba(config, width), _read_shared_block(config, width, eps)
    rope, max_length = _read_rope(config, transformer.attention.head_size)
    kinds = read_layer_kinds(
        config, ("layers_block_type", "layer_types"), ("mamba", "hybrid"), DEFAULT_KINDS
    )

    # The hybrid layers take turns at the shared blocks, each of which is named by its first use.
    hybrids = [index for index, kind in enumerate(kinds) if kind == "hybrid"]
    names = [f"model.layers.{index}.shared_transformer" for index in hybrids]
    turn = config.size("num_mem_blocks", 1)
    shared = [
        SharedBlock(name, transformer, uses=range(first, len(hybrids), turn))
        for first, name in enumerate(names[:turn])
    ]
    # A pickled state_dict repeats them in every hybrid layer.
    renamed = {f"{name}.": f"{names[use % turn]}." for use, name in enumerate(names)}

    def norm_and_mixer(name: str) -> tuple[RMSNorm, Mamba2Mixer]:
        return RMSNorm(f"{name}.input_layernorm", width, eps), Mamba2Mixer(f"{name}.mamba", mamba)

    blocks: list[Block] = []
    for index, kind in enumerate(kinds):
        name = f"model.layers.{index}"
        if kind == "hybrid":
            use, parts = hybrids.index(index), norm_and_mixer(f"{name}.mamba_decoder")
            blocks.append(HybridBlock(name, shared[use % turn], use, *parts))
        else:
            blocks.append(Block(*norm_and_mixer(name)))

    vocab_size, tied = config.size("vocab_size", 32000), config.flag("tie_word_embeddings", True)
    embedding, head = embedding_and_head("model.embed_tokens", vocab_size, width, tied)
    decoder = Decoder(embedding, blocks, RMSNorm("model.final_layernorm", width, eps), head, rope)
    return Blueprint(decoder, max_length, renamed)


def _refuse_legacy(config: Config) -> None:
    found = [key for key in LEGACY_KEYS if config.has(key)]
    if found and not config.has("n_mamba_heads"):
        raise ModelLoadError(
            f"This is Zamba2's legacy format of 2024 (the config has {', '.join(found)}, and no "
            "n_mamba_heads), which Stateline doesn't read. Use a revision of the model that was "
            "converted for transformers 4.49 or later."
        )


def _read_mamba(config: Config, width: int) -> Mamba2Config:
    inner = config.size("mamba_expand", 2) * width
    heads, groups = config.size("n_mamba_heads", 8), config.size("mamba_ngroups", 1)
    divide(heads, groups, "n_mamba_heads", "mamba_ngroups")
    head_size = divide(inner, heads, "mamba_expand * hidden_size", "n_mamba_heads")
    check_mamba_width(inner, heads, config.size("mamba_headdim", head_size))
    return Mamba2Config(
        width=width,
        heads=heads,
        head_size=head_size,
        state_size=config.size("mamba_d_state", 64),
        groups=groups,
        conv_size=config.size("mamba_d_conv", 4),
        eps=MAMBA_EPS,
        conv_bias=config.flag("use_conv_bias", True),
        proj_bias=config.flag("add_bias_linear", False),
        dt_limits=config.interval("time_step_limit", (0.0, math.inf)),
    )


def _read_shared_block(config: Config, width: int, eps: float) -> SharedBlockConfig:
    config.refuse_unless("attention_hidden_size", 2 * width, feature="another attention input")
    config.refuse_unless("attention_bias", False, feature="attention biases in Zamba2")
    config.refuse_unless("use_shared_mlp_adapter", True, feature="Zamba2 without MLP adapters")
    # kv_channels is left unread: the published configs give half of the head size there.
    attention = read_attention(
        config, 2 * width, default_kv_heads=None, head_size_key=("attention_head_dim", "head_dim")
    )
    adapters = config.flag("use_shared_attention_adapter", False)
    if adapters and attention.kv_heads != attention.heads:
        raise config_error(
            "use_shared_attention_adapter needs num_key_value_heads to equal num_attention_heads"
        )
    return SharedBlockConfig(
        width=width,
        attention=replace(attention, scale=(attention.head_size / 2) ** -0.5),
        attention_adapters=adapters,
        mlp_width=config.size("intermediate_size", 4 * width),
        mlp_bias=config.flag("add_bias_linear", False),
        activation=ACTIVATIONS[config.choice("hidden_act", ACTIVATIONS, "gelu")],
        rank=config.size("adapter_rank", 128),
        eps=eps,
    )


def _read_rope(config: Config, head_size: int) -> tuple[Rope | None, int]:
    max_positions, theta_factor = config.size("max_position_embeddings", 4096), 1.0
    if config.flag("use_long_context", False):
        max_positions = max(max_positions, LONG_CONTEXT)
        theta_factor = LONG_CONTEXT_STRETCH ** (head_size / max(head_size - 2, 1))
    if not config.flag("use_mem_rope", False):
        return None, max_positions
    require_full_rope(config, "Zamba2")
    return read_rope(config, head_size, max_positions, theta_factor=theta_factor)
