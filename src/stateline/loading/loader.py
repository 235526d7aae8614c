"""Gives every weight of a model its data, from a checkpoint or at random."""

from collections import Counter, defaultdict
from math import prod
from typing import TypeGuard
from zlib import crc32

import torch
from torch import Tensor

from stateline.console import progress
from stateline.kernels.interface.fp8 import ScaledMatrix
from stateline.kernels.torch.fp8 import widen
from stateline.layers.matrix import Matrix
from stateline.layers.weight import Weight, weights_of
from stateline.loading import zeros
from stateline.loading.checkpoint import read_checkpoint
from stateline.loading.files import ModelFiles
from stateline.loading.matching import match_tensors
from stateline.loading.tensor_files import StoredScales, StoredTensor
from stateline.loading.tying import untie_if_stored_apart
from stateline.models import Model
from stateline.quantization import filling
from stateline.quantization.declaring import Fp8Model, as_stored
from stateline.quantization.scales import attach_scales

DUMMY_CHUNK = 1 << 24  # elements drawn at once


def load_weights(
    model: Model, files: ModelFiles, load_format: str, device: torch.device, dtype: torch.dtype
) -> None:
    """Checks every name and shape first, then copies this rank's share of each tensor in turn."""
    sources = None if load_format == "dummy" else _find_sources(model, files, load_format)
    weights = weights_of(model.decoder)  # only now, since the checkpoint may have untied the head
    _allocate(weights, device, dtype)
    if sources is None:
        _fill_at_random(weights, device)
    else:
        _copy(sources, weights, dtype)
    for weight in weights:
        if weight.arrange and _is_narrow(weight):
            filling.arrange(weight)
        elif weight.arrange:
            weight.data = weight.arrange(weight.data).contiguous()


def _find_sources(model: Model, files: ModelFiles, load_format: str) -> dict[str, StoredTensor]:
    stored = read_checkpoint(model, files, load_format)
    zeros.check_ends_of_files(model, stored)
    untie_if_stored_apart(model, stored)
    if not isinstance(model, Fp8Model):
        return match_tensors(model, stored, files.name)
    sources = match_tensors(model, attach_scales(stored, model.scheme, files.name), files.name)
    as_stored(model, sources)
    return sources


def _is_narrow(weight: Weight) -> TypeGuard[Matrix]:
    return isinstance(weight, Matrix) and bool(weight.narrow)


def _allocate(weights: list[Weight], device: torch.device, dtype: torch.dtype) -> None:
    for weight in weights:
        home = torch.device("cpu") if isinstance(weight, Matrix) and weight.on_host else device
        if _is_narrow(weight):
            filling.allocate(weight, home, device, dtype)
        else:
            allocate = torch.zeros if weight.optional or weight.shard.padding else torch.empty
            weight.data = allocate(weight.shape, dtype=weight.dtype or dtype, device=home)


def _copy(sources: dict[str, StoredTensor], weights: list[Weight], dtype: torch.dtype) -> None:
    """Files are mapped, so only the pages that hold this rank's pieces are read."""
    targets: dict[str, list[tuple[Weight, int]]] = defaultdict(list)
    sizes: Counter[str] = Counter()
    for weight in filter(lambda weight: len(weight.shard), weights):
        row_bytes = weight.nbytes(dtype) / weight.whole_shape[0]
        for name, first_row, rows in weight.stored_rows():
            targets[name].append((weight, first_row))
            sizes[name] += round(rows * row_bytes)
    names = [name for name in sources if name in targets]
    with progress("Loading weights", sum(sizes[name] for name in names), unit="bytes") as advance:
        for name in names:
            stored = sources[name].read()
            for weight, first_row in targets[name]:
                _fill(weight, name, first_row, stored, sources[name].scales)
                for index, _ in weight.pieces(first_row, len(stored)):
                    zeros.check_rows(sources[name], stored, index)
            advance(sizes[name])


def _fill(
    weight: Weight, name: str, first_row: int, rows: Tensor, scales: StoredScales | None = None
) -> None:
    """Take this rank's pieces of `rows`, which are of the segment `name`."""
    if not _is_narrow(weight):
        if scales:  # such as a router, which Stateline never keeps in 8 bits
            scaled = ScaledMatrix(rows, scales.read(), scales.block or rows.shape[-1])
            rows = widen(scaled, weight.data.dtype)
        for index, place in weight.pieces(first_row, len(rows)):
            weight.data[place].copy_(rows[index])
    elif scales:
        filling.copy_into(weight, first_row, rows, scales.read(), scales.block)
    elif name in weight.narrow:
        filling.quantise_into(weight, first_row, rows)
    else:
        filling.keep_wide(weight, first_row, rows)


def _fill_at_random(weights: list[Weight], device: torch.device) -> None:
    """Draws each weight whole, in float32, and from a seed of its own.

    So on one kind of device, every split and every dtype gets the same model, rounded.
    """
    generator = torch.Generator(device)
    for weight in filter(lambda weight: len(weight.shard), weights):
        generator.manual_seed(crc32(next(iter(weight.segments)).encode()))
        rest = weight.whole_shape[1:]
        at_once = max(1, DUMMY_CHUNK // prod(rest))
        for name, first_row, rows in weight.stored_rows():
            for done in range(0, rows, at_once):
                shape = min(at_once, rows - done), *rest
                empty = torch.empty(shape, dtype=torch.float32, device=device)
                _fill(weight, name, first_row + done, weight.dummy(empty, generator))
