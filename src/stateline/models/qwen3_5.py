"""Qwen3.5's language model: Qwen3-Next with its projections stored apart, dense or with experts.

Its RoPE gives an image's tokens three coordinates. For text the three are equal, which is plain
RoPE, so `mrope_section` and `mrope_interleaved` change nothing.
"""

from dataclasses import replace

from torch import nn

from stateline.config.hf_config import Config
from stateline.layers.experts import ExpertNames
from stateline.layers.mlp import GatedMLP
from stateline.models.base.model import Blueprint
from stateline.models.qwen3_next import IGNORED, Defaults, build_hybrid, read_experts

STACKED = {"experts.gate_up_proj": ExpertNames().up, "experts.down_proj": [ExpertNames().down]}
# The vision tower and the draft head, under whichever prefix a trainer has saved them.
SKIPPED = (*IGNORED, "visual.*", "*.visual.*", "*.mtp.*")
# Some releases of transformers save the language model's prefix three times.
RENAMED = {
    "model." + "language_model." * 3: "model.",
    "model.language_model.": "model.",
    "model.mtp.": "mtp.",
}


def build(config: Config) -> Blueprint:
    config = _text_config(config)

    def mlp(_: int, name: str, width: int) -> nn.Module:
        return GatedMLP(name, width, config.size("intermediate_size", 12288))

    blueprint = build_hybrid(config, Defaults(248320, 4096, 32, 4), mlp, interleaved=False)
    return replace(blueprint, renamed=RENAMED, ignored=SKIPPED)


def build_moe(config: Config) -> Blueprint:
    config = _text_config(config)
    config.refuse_unless("mlp_only_layers", [], feature="dense layers among Qwen3.5's experts")
    config.refuse_unless("norm_topk_prob", True, feature="Qwen3.5 without renormalised routing")

    def experts(_: int, name: str, width: int) -> nn.Module:
        return read_experts(config, name, width, default_count=256, default_chosen=8)

    blueprint = build_hybrid(config, Defaults(248320, 2048, 40, 2), experts, interleaved=False)
    return replace(blueprint, renamed=RENAMED, ignored=SKIPPED, stacked=STACKED)


def _text_config(config: Config) -> Config:
    """Find the language model's config, which either architecture may store flat or nested."""
    text = config.nested("text_config", takes_outer_overrides=True)
    if config.has("tie_word_embeddings"):  # the outer model owns the head
        text.stored = {**text.stored, "tie_word_embeddings": config.get("tie_word_embeddings")}
    return text
