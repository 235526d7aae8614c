"""Gives every weight of a model its data, from a checkpoint or at random."""

from math import prod

import torch
from torch import Tensor

from stateline.console import progress
from stateline.layers.weight import Weight, weights_of
from stateline.loading.files import ModelFiles
from stateline.loading.formats import StoredTensor, list_tensors
from stateline.loading.matching import match_tensors
from stateline.models import Model

DUMMY_SEED = 0
DUMMY_CHUNK = 1 << 24  # elements drawn at once


def load_weights(
    model: Model, files: ModelFiles, load_format: str, device: torch.device, dtype: torch.dtype
) -> None:
    """Checks every name and shape first, then copies one tensor at a time."""
    weights = weights_of(model.decoder)
    if load_format == "dummy":
        _allocate(weights, device, dtype)
        _fill_at_random(weights, device)
    else:
        paths = files.weight_files(load_format)
        stored = [tensor for path in paths for tensor in list_tensors(path)]
        sources = match_tensors(model, stored, files.name)
        _allocate(weights, device, dtype)
        _copy(sources, weights)
    for weight in weights:
        if weight.arrange:
            weight.data = weight.arrange(weight.data).contiguous()


def _allocate(weights: list[Weight], device: torch.device, dtype: torch.dtype) -> None:
    for weight in weights:
        allocate = torch.zeros if weight.optional else torch.empty
        weight.data = allocate(weight.shape, dtype=weight.dtype or dtype, device=device)


def _copy(sources: dict[str, StoredTensor], weights: list[Weight]) -> None:
    targets: dict[str, Tensor] = {}
    for weight in weights:
        segments = weight.data.split(list(weight.segments.values()))
        targets.update(zip(weight.segments, segments, strict=True))
    total = sum(target.nbytes for target in targets.values())
    with progress("Loading weights", total, unit="bytes") as advance:
        for name, source in sources.items():
            targets[name].copy_(source.read())
            advance(targets[name].nbytes)


def _fill_at_random(weights: list[Weight], device: torch.device) -> None:
    """Draws in float32, so that on one device every dtype gets the same model, rounded."""
    generator = torch.Generator(device).manual_seed(DUMMY_SEED)
    for weight in weights:
        for rows in weight.data.split(max(1, DUMMY_CHUNK // prod(weight.shape[1:]))):
            rows.copy_(weight.dummy(torch.empty_like(rows, dtype=torch.float32), generator))
