"""Chooses the model file that a config asks for."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

import torch

from stateline.errors import ModelLoadError
from stateline.models import bamba, llama, mamba2
from stateline.models.config import Config
from stateline.models.model import Blueprint, Model


@dataclass(frozen=True)
class Architecture:
    name: str  # as in a config's `architectures`
    model_type: str  # identifies a config that was saved without its model
    build: Callable[[Config], Blueprint]


ARCHITECTURES = [
    Architecture("BambaForCausalLM", "bamba", bamba.build),
    Architecture("LlamaForCausalLM", "llama", llama.build),
    Architecture("Mamba2ForCausalLM", "mamba2", mamba2.build),
]
NATIVE_MAMBA2 = Architecture("Mamba2ForCausalLM", "mamba2", mamba2.build_native)

DTYPES = {
    "auto": None,
    "float32": torch.float32,
    "float16": torch.float16,
    "bfloat16": torch.bfloat16,
}
GENERATION_KEYS = {"bos_token_id", "eos_token_id", "pad_token_id"}  # no model file reads these


def build_model(config: Mapping[str, Any], overrides: Mapping[str, Any]) -> Model:
    """The model that config.json describes, under `hf_overrides`. No weight is allocated."""
    reader = Config(config, overrides)
    architecture = _identify(reader)
    reader.refuse_unless("quantization_config", {}, feature="quantised checkpoints")
    model = Model(
        **vars(architecture.build(reader)),
        architecture=architecture.name,
        dtype=DTYPES[reader.choice(("dtype", "torch_dtype"), DTYPES, "auto")],
        state_dtype=DTYPES[
            reader.choice(("mamba_ssm_cache_dtype", "mamba_ssm_dtype"), DTYPES, "auto")
        ],
    )
    if unknown := overrides.keys() - config.keys() - reader.keys_read - GENERATION_KEYS:
        raise ModelLoadError(
            f"hf_overrides sets {', '.join(sorted(map(str, unknown)))}, which this model's config "
            "doesn't have and Stateline doesn't read. Check the spelling against config.json."
        )
    return model


def _identify(config: Config) -> Architecture:
    names, model_type = config.names("architectures"), config.get("model_type")
    for known in ARCHITECTURES:
        if known.name in names or (not names and known.model_type == model_type):
            return known
    if not names and mamba2.is_native(config):
        return NATIVE_MAMBA2
    asked = ", ".join(names) or model_type
    problem = f"Stateline doesn't run {asked}" if asked else "The config names no architecture"
    raise ModelLoadError(
        f"{problem}. Choose a model whose config.json has one of these `architectures`: "
        f"{', '.join(known.name for known in ARCHITECTURES)}."
    )
