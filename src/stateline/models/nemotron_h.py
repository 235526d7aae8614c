"""Nemotron-H and its successors: each layer is one of Mamba-2, attention, an MLP or experts."""

import math
from collections.abc import Callable

import torch
from torch import nn

from stateline.config.hf_config import Config, config_error, divide
from stateline.layers.attention import Attention
from stateline.layers.block import Block
from stateline.layers.decoder import Decoder
from stateline.layers.draft_head import DraftHead
from stateline.layers.experts import ExpertNames, Experts, ExpertsConfig, LatentExperts, Routing
from stateline.layers.linear import Linear
from stateline.layers.mamba2 import Mamba2Config, Mamba2Mixer
from stateline.layers.mlp import MLP
from stateline.layers.norm import RMSNorm
from stateline.models.base.model import Blueprint
from stateline.models.base.parts import (
    SAVED_KINDS,
    check_routing,
    embedding_and_head,
    first_layers,
    read_attention,
    read_layer_kinds,
    stacks_of,
)

KINDS = {"M": "mamba", "*": "attention", "-": "mlp", "E": "moe"}
EXPERT_NAMES = ExpertNames(
    up=["experts.{}.up_proj.weight"], choice_bias="gate.e_score_correction_bias"
)
# The first is a state_dict's prefix, and the second what some releases of transformers save.
RENAMED = {"model.": "backbone.", "backbone.embedding.": "backbone.embeddings."}
IGNORED = ("mtp.*",)  # the draft head, unless speculation uses it


def build(config: Config) -> Blueprint:
    config.refuse_unless("mamba_hidden_act", "silu", "swish", feature="this activation in Mamba-2")
    config.refuse_unless("mlp_hidden_act", "relu2", feature='MLPs other than "relu2" here')
    width, eps = config.size("hidden_size", 4096), config.number("layer_norm_epsilon", 1e-5)
    mamba = _read_mamba(config, width, eps)
    attention = read_attention(
        config,
        width,
        default_kv_heads=8,
        default_head_size=128,
        head_size_key=("head_dim", "attention_head_dim"),
    )
    mixers: dict[str, Callable[[str], nn.Module]] = {
        "mamba": lambda name: Mamba2Mixer(name, mamba),
        "attention": lambda name: Attention(name, attention),
        "mlp": lambda name: _mlp(config, name, width, config.size("intermediate_size", 21504)),
        "moe": lambda name: _experts(config, name, width),
    }

    def norm(name: str) -> RMSNorm:
        return RMSNorm(name, width, eps)

    def layers(prefix: str, kinds: list[str]) -> list[Block]:
        return [
            Block(norm(f"{prefix}.{index}.norm"), mixers[kind](f"{prefix}.{index}.mixer"))
            for index, kind in enumerate(kinds)
        ]

    def draft_head() -> DraftHead:
        blocks = layers("mtp.layers", _read_draft_kinds(config))
        norms = norm("mtp.layers.0.enorm"), norm("mtp.layers.0.hnorm")
        project = Linear(2 * width, {"mtp.layers.0.eh_proj": width})
        final_norm = norm(f"mtp.layers.{len(blocks) - 1}.final_layernorm")
        return DraftHead(*norms, project, blocks, final_norm)

    blocks = layers("backbone.layers", _read_kinds(config))
    vocab_size, tied = config.size("vocab_size", 131072), config.flag("tie_word_embeddings", False)
    embedding, head = embedding_and_head("backbone.embeddings", vocab_size, width, tied)
    final_norm = norm("backbone.norm_f")
    float32_residual = config.flag("residual_in_fp32", False)
    decoder = Decoder(embedding, blocks, final_norm, head, float32_residual=float32_residual)
    max_length = config.size("max_position_embeddings", 4096)
    build_head = draft_head if config.count("num_nextn_predict_layers", 0) else None
    # NVIDIA asks for a float32 state, and transformers and vLLM default to it.
    return Blueprint(
        decoder,
        max_length,
        RENAMED,
        IGNORED,
        stacks_of(EXPERT_NAMES),
        state_dtype=torch.float32,
        build_draft_head=build_head,
    )


def _read_kinds(config: Config) -> list[str]:
    """Read each layer's kind: a letter in published configs, and a name in transformers'."""
    key = ("layers_block_type", "layer_types", "hybrid_override_pattern")
    if not isinstance(pattern := config.get(key), str):
        return read_layer_kinds(config, key, KINDS.values(), ["mamba", "moe", "attention", "mlp"])
    if not pattern or set(pattern) - KINDS.keys():
        raise config_error(
            f'hybrid_override_pattern is "{pattern}", but must consist of {", ".join(KINDS)}'
        )
    return first_layers(config, [KINDS[letter] for letter in pattern], "hybrid_override_pattern")


def _read_draft_kinds(config: Config) -> list[str]:
    config.refuse_unless("num_nextn_predict_layers", 1, feature="several draft heads")
    key = ("mtp_layers_block_type", "mtp_hybrid_override_pattern")
    given = pattern if isinstance(pattern := config.get(key), str) else config.names(key) or "*E"
    kinds = [(KINDS | SAVED_KINDS).get(kind, kind) for kind in given]
    if kinds[:1] != ["attention"] or set(kinds[1:]) - {"mlp", "moe"}:
        config.refuse_unless(key, feature="a draft head other than attention, then MLPs or experts")
    return kinds


def _read_mamba(config: Config, width: int, eps: float) -> Mamba2Config:
    """Read Mamba-2's sizes. `expand` is left unread: the heads alone decide the width."""
    heads = config.size("mamba_num_heads", 128)
    groups = config.size(("mamba_n_groups", "n_groups"), 8)
    divide(heads, groups, "mamba_num_heads", "n_groups")
    return Mamba2Config(
        width=width,
        heads=heads,
        head_size=config.size("mamba_head_dim", 64),
        state_size=config.size("ssm_state_size", 128),
        groups=groups,
        conv_size=config.size(("mamba_d_conv", "conv_kernel"), 4),
        eps=eps,
        conv_bias=config.flag(("mamba_conv_bias", "use_conv_bias"), True),
        proj_bias=config.flag("use_bias", False),
        dt_limits=config.interval(("mamba_dt_limit", "time_step_limit"), (0.0, math.inf)),
    )


def _mlp(config: Config, name: str, width: int, inner: int) -> MLP:
    bias = config.flag("mlp_bias", False)
    return MLP(f"{name}.up_proj", f"{name}.down_proj", width, inner, "relu2", bias)


def _experts(config: Config, name: str, width: int) -> Experts:
    config.refuse_unless("n_shared_experts", 1, feature="any number of shared experts but one")
    count = config.size(("n_routed_experts", "num_local_experts"), 8)
    routing = Routing(
        chosen=config.size("num_experts_per_tok", 2),
        renormalise=config.flag("norm_topk_prob", True),
        score="sigmoid",
        scale=config.number("routed_scaling_factor", 1.0),
        groups=config.size("n_group", 1),
        chosen_groups=config.size("topk_group", 1),
    )
    check_routing(routing, count, "n_routed_experts", "n_group", "num_experts_per_tok")
    inner = config.size("moe_intermediate_size", 7688)
    experts = ExpertsConfig(width, inner, count, routing, "relu2", gated=False)
    shared_width = config.size("moe_shared_expert_intermediate_size", 7688)
    shared = _mlp(config, f"{name}.shared_experts", width, shared_width)
    if not config.has("moe_latent_size"):
        return Experts(name, experts, EXPERT_NAMES, shared)
    latent_width, bias = config.size("moe_latent_size"), config.flag("mlp_bias", False)
    return LatentExperts(name, experts, EXPERT_NAMES, shared, latent_width, bias)
