"""The model registry, which finds and calls the builder that a config asks for."""

import pkgutil
from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any

import torch

from stateline.config import plugins
from stateline.config.hf_config import Config
from stateline.distributed import ALONE, Ranks
from stateline.errors import ModelLoadError, StatelineError
from stateline.layers.optimizations import disabled_optimizations
from stateline.models import mamba2
from stateline.models.base.model import Blueprint, Model
from stateline.models.base.sharding import shard_model
from stateline.quantization.quant_config import read_quant_config


@dataclass(frozen=True)
class Architecture:
    """An entry in the model registry."""

    name: str  # as in a config's `architectures`
    model_type: str | None  # identifies a config that was saved without its model
    builder: str  # "module:function", imported when it is needed

    def build(self, config: Config) -> Blueprint:
        return pkgutil.resolve_name(self.builder)(config)


class Plugin(Architecture):
    """An out-of-tree architecture. If its builder fails, the error names the plug-in."""

    def build(self, config: Config) -> Blueprint:
        try:
            blueprint = super().build(config)
        except StatelineError:
            raise
        except Exception as error:  # Someone else's code can raise anything.
            raise self._failure(f"raised {type(error).__name__}: {error}") from error
        if type(blueprint) is not Blueprint:
            raise self._failure(f"returned {type(blueprint).__name__} instead of a Blueprint")
        return blueprint

    def _failure(self, problem: str) -> ModelLoadError:
        return ModelLoadError(
            f"The plug-in for {self.name}, {self.builder}, {problem}. Check that it is installed "
            "and written for this version of Stateline, or register another builder."
        )


ARCHITECTURES = [
    Architecture("BambaForCausalLM", "bamba", "stateline.models.bamba:build"),
    Architecture("BartForConditionalGeneration", "bart", "stateline.models.bart:build"),
    Architecture("BartModel", "bart", "stateline.models.bart:build"),
    Architecture("FalconMambaForCausalLM", "falcon_mamba", "stateline.models.mamba:build_falcon"),
    Architecture(
        "GraniteMoeHybridForCausalLM", "granitemoehybrid", "stateline.models.granite:build"
    ),
    Architecture("JambaForCausalLM", "jamba", "stateline.models.jamba:build"),
    Architecture("LlamaForCausalLM", "llama", "stateline.models.llama:build"),
    Architecture("Mamba2ForCausalLM", "mamba2", "stateline.models.mamba2:build"),
    Architecture("MambaForCausalLM", "mamba", "stateline.models.mamba:build"),
    Architecture("MiniMindForCausalLM", "minimind", "stateline.models.minimind:build"),
    Architecture("MllamaForConditionalGeneration", "mllama", "stateline.models.mllama:build"),
    Architecture("NemotronForCausalLM", "nemotron", "stateline.models.nemotron:build"),
    Architecture("NemotronHForCausalLM", "nemotron_h", "stateline.models.nemotron_h:build"),
    Architecture("Qwen3ForCausalLM", "qwen3", "stateline.models.qwen3:build"),
    Architecture("Qwen3NextForCausalLM", "qwen3_next", "stateline.models.qwen3_next:build"),
    Architecture("Qwen3_5ForCausalLM", "qwen3_5_text", "stateline.models.qwen3_5:build"),
    Architecture("Qwen3_5ForConditionalGeneration", "qwen3_5", "stateline.models.qwen3_5:build"),
    Architecture("Qwen3_5MoeForCausalLM", "qwen3_5_moe_text", "stateline.models.qwen3_5:build_moe"),
    Architecture(
        "Qwen3_5MoeForConditionalGeneration", "qwen3_5_moe", "stateline.models.qwen3_5:build_moe"
    ),
    Architecture("Zamba2ForCausalLM", "zamba2", "stateline.models.zamba2:build"),
]
NATIVE_MAMBA = Architecture("MambaForCausalLM", "mamba", "stateline.models.mamba:build_native")
NATIVE_MAMBA2 = Architecture("Mamba2ForCausalLM", "mamba2", "stateline.models.mamba2:build_native")

DTYPES = {
    "auto": None,
    "float32": torch.float32,
    "float16": torch.float16,
    "bfloat16": torch.bfloat16,
}
DTYPE_KEYS = ("dtype", "torch_dtype", "text_config.dtype", "text_config.torch_dtype")
STATE_DTYPE_KEYS = ("mamba_ssm_cache_dtype", "mamba_ssm_dtype", "text_config.mamba_ssm_dtype")


def build_model(
    config: Mapping[str, Any], overrides: Mapping[str, Any], ranks: Ranks = ALONE
) -> Model:
    """Build a rank's part of the model in config.json, without allocating any weight."""
    disabled_optimizations()  # a misspelt name fails here, and not in the first step
    reader = Config(config, overrides)
    architecture = _identify(reader)
    quant_config = read_quant_config(reader)
    blueprint = architecture.build(reader)
    if state_dtype := DTYPES[reader.choice(STATE_DTYPE_KEYS, DTYPES, "auto")]:
        blueprint = replace(blueprint, state_dtype=state_dtype)
    model = Model(
        **vars(blueprint),
        architecture=architecture.name,
        dtype=DTYPES[reader.choice(DTYPE_KEYS, DTYPES, "auto")],
        quant_config=quant_config,
    )
    if unknown := reader.unknown_overrides():
        raise ModelLoadError(
            f"hf_overrides sets {', '.join(unknown)}, which this model's config "
            "doesn't have and Stateline doesn't read. Check the spelling against config.json."
        )
    if quant_config:
        model.set_methods(quant_config.method_for)
    return shard_model(model, ranks)


def _identify(config: Config) -> Architecture:
    names, model_type = config.names("architectures"), config.get("model_type")
    for name in names:
        if builder := plugins.registered.get(name):
            return Plugin(name, None, builder)
    for known in ARCHITECTURES:
        if known.name in names or (not names and known.model_type == model_type):
            return known
    # These come last, so that installing a package never changes a built-in model.
    for name in names:
        if builder := plugins.installed_builder(name):
            return Plugin(name, None, builder)
    if not names and mamba2.is_native(config):
        return NATIVE_MAMBA2 if config.get("ssm_cfg.layer") == "Mamba2" else NATIVE_MAMBA
    asked = ", ".join(names) or model_type
    problem = f"Stateline doesn't run {asked}" if asked else "The config names no architecture"
    choices = {known.name for known in ARCHITECTURES}
    choices |= plugins.registered.keys() | plugins.installed_architectures()
    raise ModelLoadError(
        f"{problem}. Choose a model whose config.json has one of these `architectures`: "
        f"{', '.join(sorted(choices))}. To add one of your own, see stateline.register_model."
    )
