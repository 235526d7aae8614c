"""Qwen3.5: Qwen3-Next with its projections stored apart, dense or with experts, and a vision tower.

Its RoPE gives an image's tokens three positions. For text the three are equal, which is plain RoPE.
"""

from dataclasses import replace
from functools import partial
from math import isqrt

from torch import nn

from stateline.config.hf_config import Config, config_error, divide
from stateline.config.image_settings import PatchSettings, read_image_token_id, read_patch_shape
from stateline.kernels.interface.basic import Activation
from stateline.layers.mlp import GatedMLP
from stateline.layers.qwen_vision import PatchTower, PatchTowerConfig
from stateline.models.base.model import Blueprint, ImageOptions, Vision
from stateline.models.base.rope_config import THETA, read_mrope_axes
from stateline.models.qwen3_next import IGNORED, Defaults, build_hybrid, read_experts

# The vision tower and the draft head if they aren't used, under any prefix at all.
SKIPPED = (*IGNORED, "visual.*", "*.visual.*", "*.mtp.*")
# Some releases of transformers save the language model's prefix three times.
RENAMED = {
    "model." + "language_model." * 3: "model.",
    "model.language_model.": "model.",
    "model.mtp.": "mtp.",
    "model.visual.": "visual.",
}
PREPROCESSOR = "stateline.frontend.multimodal.inline:InlineImagePreprocessor"
ACTIVATIONS: dict[str, Activation] = {
    "gelu_pytorch_tanh": "gelu_tanh",
    "gelu_new": "gelu_tanh",
    "gelu": "gelu",
    "silu": "silu",
}


def build(outer: Config) -> Blueprint:
    config = _text_config(outer)

    def mlp(_: int, name: str, width: int) -> nn.Module:
        return GatedMLP(name, width, config.size("intermediate_size", 12288))

    defaults = Defaults(vocab_size=248320, width=4096, layers=32, kv_heads=4)
    blueprint = build_hybrid(config, defaults, mlp, interleaved=False)
    return _with_vision(blueprint, outer, config)


def build_moe(outer: Config) -> Blueprint:
    config = _text_config(outer)
    config.refuse_unless("mlp_only_layers", [], feature="dense layers among Qwen3.5's experts")
    config.refuse_unless("norm_topk_prob", True, feature="Qwen3.5 without renormalised routing")

    def experts(_: int, name: str, width: int) -> nn.Module:
        return read_experts(config, name, width, default_count=256, default_chosen=8)

    defaults = Defaults(vocab_size=248320, width=2048, layers=40, kv_heads=2)
    blueprint = build_hybrid(config, defaults, experts, interleaved=False)
    return _with_vision(blueprint, outer, config)


def _text_config(config: Config) -> Config:
    """Find the language model's config, which either architecture may store flat or nested."""
    text = config.nested("text_config", takes_outer_overrides=True)
    if config.has("tie_word_embeddings"):  # the outer model owns the head
        text.stored = {**text.stored, "tie_word_embeddings": config.get("tie_word_embeddings")}
    return text


def _with_vision(blueprint: Blueprint, outer: Config, text: Config) -> Blueprint:
    blueprint = replace(blueprint, renamed=RENAMED, ignored=SKIPPED)
    is_text_model = any(name.endswith("ForCausalLM") for name in outer.names("architectures"))
    if is_text_model or not outer.has("vision_config"):
        return blueprint
    vision = Vision(partial(_vision_tower, blueprint, outer, text), ("visual.",))
    return replace(blueprint, vision=vision, preprocessor=PREPROCESSOR)


def _vision_tower(
    blueprint: Blueprint, outer: Config, text: Config, options: ImageOptions, longest: int | None
) -> PatchTower | None:
    if (settings := options.read_settings()) is None:
        return None
    decoder, config = blueprint.decoder, outer.nested("vision_config")
    vocab_size, text_width = decoder.embedding.shape
    image_token = read_image_token_id(outer)
    outputs = config.size("out_hidden_size", 3584)
    if not settings and (image_token >= vocab_size or outputs != text_width):
        return None  # dummy weights, whose language model has been overridden to other sizes
    if image_token >= vocab_size:
        raise config_error(f"image_token_id ({image_token}) is beyond the vocabulary")
    if outputs != text_width or text_width % 2:
        raise config_error("vision_config.out_hidden_size must be the text's width, and even")
    config.refuse_unless("in_channels", 3, feature="images that aren't RGB")
    config.refuse_unless("deepstack_visual_indexes", [], feature="DeepStack")
    rope_type = "rope_scaling.rope_type", "rope_parameters.rope_type"
    config.refuse_unless(rope_type, "axial", "default", feature="scaled RoPE in the tower")

    width = config.size("hidden_size", 1152)
    heads = config.size(("num_heads", "num_attention_heads"), 16)
    head_size = divide(width, heads, "vision_config.hidden_size", "num_heads")
    divide(head_size, 4, "the tower's head size", "the channels of a pair on both axes")
    config.refuse_unless("head_dim", head_size, feature="a tower whose heads don't fill its width")
    if isqrt(entries := config.size("num_position_embeddings", 2304)) ** 2 != entries:
        raise config_error(f"num_position_embeddings is {entries}, but must be a square")
    patch = read_patch_shape(config)
    most_tokens = PatchSettings(settings, patch, options.areas).most_tokens
    tower = PatchTowerConfig(
        width=width,
        heads=heads,
        mlp_width=config.size("intermediate_size", 4304),
        activation=ACTIVATIONS[config.choice("hidden_act", ACTIVATIONS, "gelu_pytorch_tanh")],
        layers=config.size(("depth", "num_hidden_layers"), 27),
        patch=patch,
        table_side=isqrt(entries),
        rope_theta=config.number(THETA, 10_000.0),
        text_width=text_width,
        most_tokens=min(most_tokens, longest or most_tokens),
    )
    assert decoder.rope_angles
    axes = read_mrope_axes(text, len(decoder.rope_angles.frequencies), default=[11, 11, 10])
    return PatchTower("visual", tower, axes)
