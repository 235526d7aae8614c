"""Gives each 8-bit tensor of a checkpoint the scales that are stored beside it."""

from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from math import prod

from torch import Tensor

from stateline.errors import ModelLoadError
from stateline.loading.tensor_files import StoredScales, StoredTensor
from stateline.quantization.scheme import Block, Scheme

_SUFFIXES = ("_scale", "_scale_inv")  # despite its name, the second is multiplied by too
# Activations get their scales as they come, KV stays in 16 bits, and zero points are all zero.
_UNUSED = (
    *(f".{of}_scale" for of in ("input", "output", "q", "k", "v", "kv", "prob")),
    "activation_scale",
    "_zero_point",
)
_USUAL_BLOCK = (128, 128)
_POWERS_OF_TWO = ("F8_E8M0", "float8_e8m0fnu")  # the scales' dtype under scale_fmt "ue8m0"


def attach_scales(
    stored: Sequence[StoredTensor], scheme: Scheme, source: str
) -> list[StoredTensor]:
    tensors = {tensor.name: tensor for tensor in stored if not tensor.name.endswith(_UNUSED)}
    blocks = [group.block for group in scheme.groups if group.block] or [_USUAL_BLOCK]
    for tensor in filter(lambda tensor: tensor.is_fp8, stored):
        names = [tensor.name + suffix for suffix in _SUFFIXES if tensor.name + suffix in tensors]
        if names and len(tensor.shape) > 1:
            scales = _interpret(tensor, tensors.pop(names[0]), blocks, source)
            tensors[tensor.name] = replace(tensor, scales=scales)
    return list(tensors.values())


def _interpret(
    tensor: StoredTensor, scales: StoredTensor, blocks: Sequence[Block], source: str
) -> StoredScales:
    *stack, rows, width = tensor.shape
    is_float = scales.is_plain_float or scales.dtype in _POWERS_OF_TWO
    if is_float and prod(scales.shape) == 1:  # also for a whole stack of experts
        return StoredScales(None, lambda: scales.read().float().view(()).expand(*stack, rows, 1))
    for block in [(rows, width), (1, width), *blocks] if is_float else []:
        grid = (*stack, -(-rows // block[0]), -(-width // block[1]))
        # A side of one is often left out.
        if scales.shape == grid[: len(scales.shape)] and prod(scales.shape) == prod(grid):
            read = partial(_read_by_row, scales, grid, block[0], rows)
            return StoredScales(block[1] if grid[-1] > 1 else None, read)
    raise ModelLoadError(
        f"In {source}, {scales.name} is {scales.dtype} {list(scales.shape)}, but {tensor.name} is "
        f"{list(tensor.shape)}, and needs a float for the whole, for each row, or for each block "
        f"of {list(blocks[0])}. Check the block size in quantization_config."
    )


def _read_by_row(scales: StoredTensor, grid: tuple[int, ...], together: int, rows: int) -> Tensor:
    return scales.read().float().view(grid).repeat_interleave(together, -2)[..., :rows, :]
