"""All that a model file from outside the package needs. See docs/adding-a-model.md.

These names are public. The modules that they come from are not, and may be rearranged.
"""

from stateline.config.hf_config import Config
from stateline.kernels import Step
from stateline.layers.attention import Attention, AttentionConfig, PagedAttention
from stateline.layers.block import Block
from stateline.layers.decoder import Decoder
from stateline.layers.experts import ExpertNames, Experts, ExpertsConfig, Routing
from stateline.layers.linear import Linear
from stateline.layers.mamba2 import Mamba2Config, Mamba2Mixer
from stateline.layers.mlp import MLP, GatedMLP
from stateline.layers.norm import LayerNorm, RMSNorm
from stateline.layers.weight import Weight
from stateline.models.base.model import Blueprint
from stateline.models.base.parts import embedding_and_head, read_attention
from stateline.models.base.rope_config import read_rope

__all__ = [
    "MLP",
    "Attention",
    "AttentionConfig",
    "Block",
    "Blueprint",
    "Config",
    "Decoder",
    "ExpertNames",
    "Experts",
    "ExpertsConfig",
    "GatedMLP",
    "LayerNorm",
    "Linear",
    "Mamba2Config",
    "Mamba2Mixer",
    "PagedAttention",
    "RMSNorm",
    "Routing",
    "Step",
    "Weight",
    "embedding_and_head",
    "read_attention",
    "read_rope",
]
