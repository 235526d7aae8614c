"""Qwen2 and Qwen2.5: Llama's layout, with biases on the queries, keys and values."""

from dataclasses import replace

from stateline.config.hf_config import Config
from stateline.models.base.model import Blueprint
from stateline.models.base.parts import read_attention
from stateline.models.base.window_config import read_window
from stateline.models.llama import Transformer, build_transformer


def build(config: Config) -> Blueprint:
    attention = read_attention(config, config.size("hidden_size", 4096), 32, with_window=False)
    return build_transformer(
        config,
        Transformer("Qwen2", vocab_size=151936, mlp_width=22016, max_positions=32768),
        replace(attention, bias=True, output_bias=False),
        read_window(config, 4096, needs_switch=True),
        first_windowed=config.count("max_window_layers", 28),
    )
