"""Qwen3, dense or with experts: Llama's layout, with each query and key head normalised."""

from dataclasses import replace

from stateline.config.hf_config import Config
from stateline.layers.attention import AttentionConfig
from stateline.layers.experts import ExpertNames, Experts, ExpertsConfig, Routing
from stateline.models.base.model import Blueprint
from stateline.models.base.parts import has_experts, read_attention, read_top_k, stacks_of
from stateline.models.base.window_config import read_window
from stateline.models.llama import Transformer, build_transformer


def build(config: Config) -> Blueprint:
    return build_transformer(
        config,
        Transformer("Qwen3", vocab_size=151936, mlp_width=22016, max_positions=32768),
        _read_attention(config, config.size("hidden_size", 4096), kv_heads=32, head_size=128),
        read_window(config, 4096, needs_switch=True),
        first_windowed=config.count("max_window_layers", 28),
    )


def build_moe(config: Config) -> Blueprint:
    width = config.size("hidden_size", 2048)
    count = config.count(("num_experts", "num_local_experts"), 128)
    names = ExpertNames()

    def experts(index: int, name: str) -> Experts | None:
        if not (has_experts(config, index) and count):
            return None
        chosen = read_top_k(config, 8, count, "num_experts")
        routing = Routing(chosen, renormalise=config.flag("norm_topk_prob", False))
        inner = config.size("moe_intermediate_size", 768)
        return Experts(name, ExpertsConfig(width, inner, count, routing), names)

    blueprint = build_transformer(
        config,
        Transformer("Qwen3", vocab_size=151936, mlp_width=6144, max_positions=32768, layers=24),
        _read_attention(config, width, kv_heads=4, head_size=None),
        read_window(config, 4096, needs_switch=True),
        experts=experts,
    )
    return replace(blueprint, stacked=stacks_of(names))


def _read_attention(
    config: Config, width: int, kv_heads: int, head_size: int | None
) -> AttentionConfig:
    sizes = read_attention(config, width, kv_heads, default_head_size=head_size, with_window=False)
    return replace(sizes, qk_norm_eps=config.number("rms_norm_eps", 1e-6))
