"""The model registry, which finds and calls the builder that a config asks for."""

import pkgutil
from collections.abc import Callable, Mapping
from dataclasses import replace
from functools import partial
from typing import Any

import torch

from stateline.config import plugins
from stateline.config.hf_config import Config
from stateline.distributed import ALONE, Ranks
from stateline.errors import InvalidArgumentError, ModelLoadError, StatelineError
from stateline.layers.attention import drop_long_windows
from stateline.layers.optimizations import disabled_optimizations
from stateline.models import mamba, mamba2
from stateline.models.base.model import Blueprint, ImageOptions, Model
from stateline.models.base.sharding import enable_expert_parallel, shard_model
from stateline.quantization.quant_config import read_quant_config

# By a config's `architectures`: the model_type, which identifies a config that was saved without
# its model, and the builder in this package, which is imported when it is needed.
ARCHITECTURES = {
    "BambaForCausalLM": ("bamba", "bamba:build"),
    "BartForConditionalGeneration": ("bart", "bart:build"),
    "BartModel": ("bart", "bart:build"),
    "FalconH1ForCausalLM": ("falcon_h1", "falcon_h1:build"),
    "FalconMambaForCausalLM": ("falcon_mamba", "mamba:build_falcon"),
    "GraniteMoeHybridForCausalLM": ("granitemoehybrid", "granite:build"),
    "JambaForCausalLM": ("jamba", "jamba:build"),
    "KimiLinearForCausalLM": ("kimi_linear", "kimi_linear:build"),
    "Lfm2ForCausalLM": ("lfm2", "lfm2:build"),
    "Lfm2MoeForCausalLM": ("lfm2_moe", "lfm2:build_moe"),
    "Lfm3ForCausalLM": ("lfm3", "lfm3:build"),
    "LlamaForCausalLM": ("llama", "llama:build"),
    "Mamba2ForCausalLM": ("mamba2", "mamba2:build"),
    "MambaForCausalLM": ("mamba", "mamba:build"),
    "MiniMindForCausalLM": ("minimind", "minimind:build"),
    "MinistralForCausalLM": ("ministral", "mistral:build"),
    "MistralForCausalLM": ("mistral", "mistral:build"),
    "MllamaForConditionalGeneration": ("mllama", "mllama:build"),
    "NemotronForCausalLM": ("nemotron", "nemotron:build"),
    "NemotronHForCausalLM": ("nemotron_h", "nemotron_h:build"),
    "OlmoHybridForCausalLM": ("olmo_hybrid", "olmo_hybrid:build"),
    "Qwen2ForCausalLM": ("qwen2", "qwen2:build"),
    "Qwen3ForCausalLM": ("qwen3", "qwen3:build"),
    "Qwen3MoeForCausalLM": ("qwen3_moe", "qwen3:build_moe"),
    "Qwen3NextForCausalLM": ("qwen3_next", "qwen3_next:build"),
    "Qwen3_5ForCausalLM": ("qwen3_5_text", "qwen3_5:build"),
    "Qwen3_5ForConditionalGeneration": ("qwen3_5", "qwen3_5:build"),
    "Qwen3_5MoeForCausalLM": ("qwen3_5_moe_text", "qwen3_5:build_moe"),
    "Qwen3_5MoeForConditionalGeneration": ("qwen3_5_moe", "qwen3_5:build_moe"),
    "Zamba2ForCausalLM": ("zamba2", "zamba2:build"),
}
DTYPES = {
    "auto": None,
    "float32": torch.float32,
    "float16": torch.float16,
    "bfloat16": torch.bfloat16,
}
DTYPE_KEYS = ("dtype", "torch_dtype", "text_config.dtype", "text_config.torch_dtype")
STATE_DTYPE_KEYS = ("mamba_ssm_cache_dtype", "mamba_ssm_dtype", "text_config.mamba_ssm_dtype")


def build_model(
    config: Mapping[str, Any],
    overrides: Mapping[str, Any],
    ranks: Ranks = ALONE,
    *,
    with_draft_head: bool = False,
    max_model_len: int | None = None,
    expert_parallel: bool = False,
    images: ImageOptions | None = None,
    batch_invariant: bool = False,
) -> Model:
    """Build a rank's part of the model in config.json, without allocating any weight."""
    disabled_optimizations()  # a misspelt name fails here, and not in the first step
    reader = Config(config, overrides)
    architecture, build = _identify(reader)
    quant_config = read_quant_config(reader)
    blueprint = build(reader)
    if with_draft_head:
        _add_draft_head(blueprint, architecture)
    if longest := max_model_len or blueprint.max_length:
        drop_long_windows(blueprint.decoder, longest)
    if text_only_because := _add_tower(blueprint, images or ImageOptions(), longest):
        blueprint = replace(blueprint, preprocessor=None)
    if batch_invariant:
        blueprint.decoder.make_batch_invariant()
    if state_dtype := DTYPES[reader.choice(STATE_DTYPE_KEYS, DTYPES, "auto")]:
        blueprint = replace(blueprint, state_dtype=state_dtype)
    model = Model(
        **vars(blueprint),
        architecture=architecture,
        dtype=DTYPES[reader.choice(DTYPE_KEYS, DTYPES, "auto")],
        quant_config=quant_config,
        uses_draft_head=with_draft_head,
        text_only_because=text_only_because,
    )
    if unknown := reader.unknown_overrides():
        raise ModelLoadError(
            f"hf_overrides sets {', '.join(unknown)}, which this model's config "
            "doesn't have and Stateline doesn't read. Check the spelling against config.json."
        )
    if quant_config:
        model.set_methods(quant_config.method_for)
    if expert_parallel:
        enable_expert_parallel(model)
    return shard_model(model, ranks)


def _add_draft_head(blueprint: Blueprint, architecture: str) -> None:
    if not blueprint.build_draft_head:
        raise InvalidArgumentError(
            f"speculative_config's method is 'mtp', but the config of this {architecture} has no "
            "draft head. Use the method 'ngram' or 'draft_model'."
        )
    blueprint.decoder.draft_head = blueprint.build_draft_head()


def _add_tower(blueprint: Blueprint, images: ImageOptions, longest: int | None) -> str | None:
    """Build the vision tower of a model that has one, or else return why it isn't built."""
    if not blueprint.vision:
        return None
    if images.text_only_because:
        return images.text_only_because
    if not (tower := blueprint.vision.build_tower(images, longest)):
        return "the model has no preprocessor_config.json"
    blueprint.decoder.set_encoder(tower)
    return None


def _identify(config: Config) -> tuple[str, Callable[[Config], Blueprint]]:
    """Find the config's architecture, and its builder."""
    names, model_type = config.names("architectures"), config.get("model_type")
    for name in names:
        if builder := plugins.registered.get(name):
            return name, partial(_build_plugin, name, builder)
    for name, (own_type, builder) in ARCHITECTURES.items():
        if name in names or (not names and own_type == model_type):
            return name, pkgutil.resolve_name(f"stateline.models.{builder}")
    # These come last, so that installing a package never changes a built-in model.
    for name in names:
        if builder := plugins.installed_builder(name):
            return name, partial(_build_plugin, name, builder)
    if not names and config.has("d_model") and config.has("n_layer") and model_type is None:
        if config.get("ssm_cfg.layer") == "Mamba2":
            return "Mamba2ForCausalLM", mamba2.build_native
        return "MambaForCausalLM", mamba.build_native
    asked = ", ".join(names) or model_type
    problem = f"Stateline doesn't run {asked}" if asked else "The config names no architecture"
    choices = {*ARCHITECTURES, *plugins.registered, *plugins.installed_architectures()}
    raise ModelLoadError(
        f"{problem}. Choose a model whose config.json has one of these `architectures`: "
        f"{', '.join(sorted(choices))}. To add one of your own, see stateline.register_model."
    )


def _build_plugin(name: str, builder: str, config: Config) -> Blueprint:
    """Call an out-of-tree builder. If it fails, the error names the plug-in."""

    def failure(problem: str) -> ModelLoadError:
        return ModelLoadError(
            f"The plug-in for {name}, {builder}, {problem}. Check that it is installed and "
            "written for this version of Stateline, or register another builder."
        )

    try:
        blueprint = pkgutil.resolve_name(builder)(config)
    except StatelineError:
        raise
    except Exception as error:  # Someone else's code can raise anything.
        raise failure(f"raised {type(error).__name__}: {error}") from error
    if type(blueprint) is not Blueprint:
        raise failure(f"returned {type(blueprint).__name__} instead of a Blueprint")
    return blueprint
