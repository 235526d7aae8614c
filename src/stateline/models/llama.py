"""Llama, and the models that share its layout, such as SmolLM2. Mistral and Qwen build on it."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import NamedTuple

from torch import nn

from stateline.config.hf_config import Config
from stateline.layers.attention import Attention, AttentionConfig
from stateline.layers.block import Block
from stateline.layers.decoder import Decoder
from stateline.layers.mlp import GatedMLP
from stateline.layers.norm import RMSNorm
from stateline.models.base.model import Blueprint
from stateline.models.base.parts import (
    embedding_and_head,
    read_attention,
    read_layer_types,
    require_silu,
)
from stateline.models.base.rope_config import read_rope, require_full_rope
from stateline.models.base.window_config import FULL, SLIDING, attention_of_kind, read_window

# From a layer's index and its MLP's stored name to its experts, or to None if it is dense.
ExpertsOfLayer = Callable[[int, str], nn.Module | None]


class Transformer(NamedTuple):
    """A model with Llama's layout: its name, and its sizes for a config that omits them."""

    name: str
    vocab_size: int
    mlp_width: int
    max_positions: int
    layers: int = 32


def build(config: Config) -> Blueprint:
    config.refuse_unless("rope_interleaved", False, feature="interleaved RoPE")
    attention = read_attention(config, config.size("hidden_size", 4096), None, with_window=False)
    llama = Transformer("Llama", vocab_size=32000, mlp_width=11008, max_positions=2048)
    return build_transformer(config, llama, attention, read_window(config))


def build_transformer(
    config: Config,
    model: Transformer,
    attention: AttentionConfig,
    window: int | None,
    first_windowed: int = 0,
    experts: ExpertsOfLayer | None = None,
) -> Blueprint:
    """Without `layer_types`, the layers from `first_windowed` on have the sliding `window`."""
    require_silu(config)
    require_full_rope(config, model.name)
    config.refuse_unless("logit_scale", 1, feature=f"scaled logits in {model.name}")
    width, eps = attention.width, config.number("rms_norm_eps", 1e-6)
    mlp = config.size("intermediate_size", model.mlp_width), config.flag("mlp_bias", False)
    max_positions = config.size("max_position_embeddings", model.max_positions)
    rope, max_length = read_rope(config, attention.head_size, max_positions)

    def usual_kind(index: int) -> str:
        return SLIDING if window and index >= first_windowed else FULL

    kinds = read_layer_types(config, (FULL, SLIDING), model.layers, usual_kind)
    mixers = [partial(Attention, config=attention_of_kind(attention, k, window)) for k in kinds]
    blocks = llama_blocks(mixers, width, eps, *mlp, experts)
    vocab_size = config.size("vocab_size", model.vocab_size)
    tied = config.flag("tie_word_embeddings", False)
    embedding, head = embedding_and_head("model.embed_tokens", vocab_size, width, tied)
    decoder = Decoder(embedding, blocks, RMSNorm("model.norm", width, eps), head, rope)
    return Blueprint(decoder, max_length)


def llama_blocks(
    mixers: Sequence[Callable[[str], nn.Module]],
    width: int,
    eps: float,
    mlp_width: int,
    mlp_bias: bool = False,
    experts: ExpertsOfLayer | None = None,
) -> list[Block]:
    """A layer for each mixer, which is built from its stored name, with a gated MLP after it."""
    blocks = []
    for index, mixer in enumerate(mixers):
        name = f"model.layers.{index}"
        sparse = experts(index, f"{name}.mlp") if experts else None
        mlp = sparse or GatedMLP(f"{name}.mlp", width, mlp_width, mlp_bias)
        blocks += [
            Block(RMSNorm(f"{name}.input_layernorm", width, eps), mixer(f"{name}.self_attn")),
            Block(RMSNorm(f"{name}.post_attention_layernorm", width, eps), mlp),
        ]
    return blocks
