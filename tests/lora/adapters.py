"""Adapters that the real `peft` package saves, each beside the model that it merges them into."""

import json
import shutil
import warnings
from copy import deepcopy
from pathlib import Path
from typing import NamedTuple
from unittest.mock import patch

import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file
from torch import nn

from stateline.lora.request import LoRARequest
from tests.checkpoints import edit_config


class Tuned(NamedTuple):
    request: LoRARequest
    merged: Path  # a checkpoint


def write_adapter(
    base, folder, seed=0, only=lambda name: True, model=None, strength=0.5, **options
):
    """Adapt every projection that `only` keeps. The options are `LoraConfig`'s.

    `strength` is the size of an update, beside the matrix that it adds to.
    """
    peft = pytest.importorskip("peft")
    model = model or load_model(base)
    modules, parameters = ([*filter(only, names)] for names in projections(model))
    targets = {"target_modules": modules, "target_parameters": parameters or None}
    config = peft.LoraConfig(**{"r": 4, "lora_alpha": 6, **targets, **options})
    # PEFT refuses Mamba's out_proj, which a fused kernel would bypass in training.
    unguarded = patch("peft.tuners.tuners_utils._check_lora_target_modules_mamba")
    with warnings.catch_warnings(action="ignore"), unguarded, torch.random.fork_rng(devices=[]):
        tuned = peft.get_peft_model(model, config)
        randomise_factors(tuned, seed, strength)
        tuned.save_pretrained(folder / "adapter", save_embedding_layers=False)
        save_merged(tuned.merge_and_unload(), base, folder / "merged")
    return Tuned(LoRARequest(folder.name, 1 + seed, folder / "adapter"), folder / "merged")


def load_model(base):
    (architecture,) = json.loads((base / "config.json").read_text())["architectures"]
    if not hasattr(transformers, architecture):
        return Skeleton(load_file(base / "model.safetensors"))
    model = getattr(transformers, architecture).from_pretrained(base, dtype=torch.float32)
    for layer in model.modules():  # each use of a shared block is merged with its own adapters
        if hasattr(layer, "shared_transformer"):
            layer.shared_transformer = deepcopy(layer.shared_transformer)
    return model


def projections(model):
    """List the linear modules, and the parameters that are stacks of experts or routers."""
    modules, parameters = [], []
    for name, module in model.named_modules():
        if isinstance(module, nn.Linear):
            modules += [name] * (not name.endswith(("lm_head", "embed_tokens")))
        elif name.endswith(("experts", "gate", "router", "router.layer", "put_linear")):
            own = module.named_parameters(recurse=False)
            parameters += [f"{name}.{key}" for key, tensor in own if tensor.dim() in (2, 3)]
    return modules, parameters


@torch.no_grad()
def randomise_factors(tuned, seed, strength):
    generator = torch.Generator().manual_seed(seed)
    for layer in tuned.modules():
        if hasattr(layer, "lora_A"):
            a, b = layer.lora_A["default"].weight, layer.lora_B["default"].weight
            a.normal_(0, a.shape[1] ** -0.5, generator=generator)
            spread = strength * layer.r["default"] ** -0.5 / layer.scaling["default"]
            b.normal_(0, spread, generator=generator)


def save_merged(model, base, folder):
    shutil.copytree(base, folder)
    if isinstance(model, Skeleton):
        save_file(model.state_dict(), folder / "model.safetensors")
    elif model.config.model_type == "zamba2":
        save_with_unshared_blocks(model, folder)
    else:
        model.save_pretrained(folder)


def save_with_unshared_blocks(model, folder):
    """A merged Zamba2 has a block for each use, which keeps only that use's own low-rank pair."""
    tensors = {name: tensor.clone() for name, tensor in model.state_dict().items()}
    hybrids = [name for name, _ in model.named_modules() if name.endswith("shared_transformer")]
    for use, block in enumerate(hybrids):
        for name in [name for name in tensors if name.startswith(block) and "_list." in name]:
            if f"_list.{use}." not in name:
                del tensors[name]
    save_file(tensors, folder / "model.safetensors", {"format": "pt"})
    edit_config(folder, num_mem_blocks=len(hybrids))


class Skeleton(nn.Module):
    """A checkpoint's tensors as modules, for an architecture that transformers lacks."""

    def __init__(self, tensors):
        super().__init__()
        for name, tensor in tensors.items():
            *path, leaf = name.split(".")
            parent = self
            for place, part in enumerate(path, 1):
                if not hasattr(parent, part):
                    is_linear = place == len(path) and tensor.dim() == 2
                    child = nn.Linear(*tensor.mT.shape, bias=False) if is_linear else nn.Module()
                    parent.add_module(part, child)
                parent = getattr(parent, part)
            setattr(parent, leaf, nn.Parameter(tensor))
