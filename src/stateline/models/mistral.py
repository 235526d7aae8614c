"""Mistral and Ministral: Llama's layout, with a sliding window in all layers or in some."""

from stateline.config.hf_config import Config
from stateline.models.base.model import Blueprint
from stateline.models.base.parts import read_attention
from stateline.models.base.window_config import read_window
from stateline.models.llama import Transformer, build_transformer


def build(config: Config) -> Blueprint:
    config.refuse_unless("llama_4_scaling", feature="queries that are scaled by their position")
    attention = read_attention(config, config.size("hidden_size", 4096), 8, with_window=False)
    mistral = Transformer("Mistral", vocab_size=32000, mlp_width=14336, max_positions=131072)
    return build_transformer(config, mistral, attention, read_window(config, 4096))
