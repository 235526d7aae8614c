"""What pure Mamba and Mamba-2 models share: a stack of mixers, with no MLPs between them."""

from collections.abc import Callable

from torch import nn

from stateline.config.hf_config import Config
from stateline.layers.block import Block
from stateline.layers.decoder import Decoder
from stateline.layers.norm import RMSNorm
from stateline.models.base.model import Blueprint
from stateline.models.base.parts import embedding_and_head

# Mistral's consolidated file adds "model.", and the authors' embedding is singular.
RENAMED = {"model.": "", "backbone.embedding.": "backbone.embeddings."}
NATIVE_EPS = 1e-5  # The authors' config has no key for it.

MixerByName = Callable[[str], nn.Module]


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
