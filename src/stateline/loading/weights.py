"""Gives every weight of a model its data, from a checkpoint or at random."""

from collections import defaultdict
from itertools import accumulate
from math import prod
from zlib import crc32

import torch
from torch import Tensor

from stateline.console import progress
from stateline.layers.weight import Index, Weight, weights_of
from stateline.loading.files import ModelFiles
from stateline.loading.formats import StoredTensor, list_tensors
from stateline.loading.matching import match_tensors
from stateline.models import Model

DUMMY_CHUNK = 1 << 24  # elements drawn at once


def load_weights(
    model: Model, files: ModelFiles, load_format: str, device: torch.device, dtype: torch.dtype
) -> None:
    """Checks every name and shape first, then copies this rank's share of each tensor in turn."""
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
        allocate = torch.zeros if weight.optional or weight.share.padding else torch.empty
        weight.data = allocate(weight.shape, dtype=weight.dtype or dtype, device=device)


def _copy(sources: dict[str, StoredTensor], weights: list[Weight]) -> None:
    """Files are mapped, so only the pages that hold this rank's pieces are read."""
    targets: dict[str, list[tuple[Index, Tensor]]] = defaultdict(list)
    for weight in weights:
        first_rows = accumulate(weight.segments.values(), initial=0)
        for (name, rows), first_row in zip(weight.segments.items(), first_rows, strict=False):
            for index, place in weight.pieces(first_row, rows):
                targets[name].append((index, weight.data[place]))
    total = sum(weight.data.nbytes for weight in weights)
    with progress("Loading weights", total, unit="bytes") as advance:
        for name in filter(targets.__contains__, sources):
            stored = sources[name].read()
            for index, target in targets[name]:
                target.copy_(stored[index])
                advance(target.nbytes)


def _fill_at_random(weights: list[Weight], device: torch.device) -> None:
    """Draws each weight whole, in float32, and from a seed of its own.

    So on one kind of device, every split and every dtype gets the same model, rounded.
    """
    generator = torch.Generator(device)
    for weight in filter(lambda weight: len(weight.share), weights):
        generator.manual_seed(crc32(next(iter(weight.segments)).encode()))
        rows, *rest = weight.whole_shape
        at_once = max(1, DUMMY_CHUNK // prod(rest))
        for first_row in range(0, rows, at_once):
            shape = min(at_once, rows - first_row), *rest
            drawn = weight.dummy(torch.empty(shape, dtype=torch.float32, device=device), generator)
            for index, place in weight.pieces(first_row, len(drawn)):
                weight.data[place] = drawn[index]
