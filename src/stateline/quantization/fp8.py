"""FP8 (E4M3) weights, with a scale for each tensor, row or block."""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cache, partial
from math import gcd, prod
from typing import TYPE_CHECKING, Self

import torch
from torch import Tensor

from stateline.config.hf_config import Config, config_error
from stateline.distributed import Group
from stateline.errors import ModelLoadError
from stateline.kernels import Context
from stateline.kernels.interface.fp8 import FP8, Fp8Kernels, Fp8Matrix
from stateline.kernels.torch import fp8 as torch_fp8
from stateline.quantization.quant_config import HEAD_LAYER, LayerList, QuantConfig, require
from stateline.quantization.quant_method import (
    UNQUANTIZED,
    QuantMethod,
    Scratch,
    Tensors,
    TensorSpec,
)
from stateline.quantization.stored import StoredTensor
from stateline.quantization.stored_parts import E4M3, E8M0, StoredParts

if TYPE_CHECKING:
    from stateline.kernels.triton.experts import GroupedGemm

BlockShape = tuple[int, int]  # the rows and the columns that share a stored scale

_USUAL_BLOCK = (128, 128)
_SCALE_SUFFIXES = ("_scale", "_scale_inv")  # despite its name, the second is multiplied by too


@dataclass(frozen=True)
class Fp8Method(QuantMethod):
    """Keeps scales for every row, so that projections with different scales fuse."""

    group_size: int | None = None  # the columns that share a scale; None: the whole row
    quantize_inputs: bool = True  # W8A8 where the device has FP8 GEMMs, and otherwise W8A16

    name = "FP8"

    def declare(self, shape: tuple[int, ...], dtype: torch.dtype) -> Mapping[str, TensorSpec]:
        scales = (*shape[:-1], self._groups(shape[-1]))
        return {"weight": TensorSpec(shape, FP8), "scales": TensorSpec(scales, torch.float32)}

    def shard(self, columns: range, width: int) -> "Fp8Method":
        """A shard may start inside a group, so it gets smaller groups, with repeated scales."""
        if self.group_size is None or len(columns) == width:
            return self
        return replace(self, group_size=gcd(self.group_size, len(columns)))

    def shard_tensors(self, stored: Tensors, columns: range) -> Tensors:
        weight, scales = stored["weight"], stored["scales"]
        if self.group_size:
            starts = columns[:: self.shard(columns, weight.shape[-1]).group_size]
            scales = scales[..., [start // self.group_size for start in starts]]
        return {"weight": weight[..., columns.start : columns.stop], "scales": scales}

    def quantize(self, values: Tensor, group: Group) -> Tensors:
        """The scale is that of the whole row, so that every sharding gives the same model."""
        largest = group.all_gather(values.abs().amax(-1, keepdim=True).float())
        weight, scales = torch_fp8.quantize(values, largest.amax(-1, keepdim=True))
        groups = self._groups(values.shape[-1])
        return {"weight": weight, "scales": scales.expand(*values.shape[:-1], groups)}

    def dequantize(self, tensors: Tensors, dtype: torch.dtype) -> Tensor:
        return torch_fp8.dequantize(self._matrix(tensors), dtype)

    def apply(self, tensors: Tensors, x: Tensor, bias: Tensor | None, context: Context) -> Tensor:
        kernels = _kernels(context.kernels.name)
        return kernels.linear(x, self._matrix(tensors), bias, context.invariant_gemm)

    def apply_grouped(self, tensors: Tensors, x: Tensor, gemm: "GroupedGemm") -> Tensor:
        from stateline.kernels.triton.fp8 import grouped_gemm

        return grouped_gemm(x, self._matrix(tensors), gemm)

    def scratch(self, shape: tuple[int, ...], dtype: torch.dtype) -> Scratch:
        return Scratch(per_token=shape[-1] if len(shape) == 2 else 0)

    def describe_gemm(self, backend: str, device: torch.device, dtype: torch.dtype) -> str:
        if device.type != "cuda" or torch.cuda.get_device_capability(device) < (8, 9):
            return "dequantized for use, since this device has no FP8 GEMMs"
        in_fp8 = backend == "triton" and dtype != torch.float32 and self.quantize_inputs
        return "with FP8 GEMMs" if in_fp8 else "dequantized for use"

    def _groups(self, width: int) -> int:
        return -(-width // self.group_size) if self.group_size else 1

    def _matrix(self, tensors: Tensors) -> Fp8Matrix:
        weight = tensors["weight"]
        group_size = self.group_size or weight.shape[-1]
        return Fp8Matrix(weight, tensors["scales"], group_size, self.quantize_inputs)


@cache
def _kernels(backend: str) -> Fp8Kernels:
    if backend != "triton":
        return torch_fp8
    from stateline.kernels.triton import fp8  # Triton is not installed on every platform

    return fp8


@dataclass(frozen=True)
class Fp8Config(QuantConfig):
    """Reads the checkpoints of `quant_method` fp8."""

    block: BlockShape | None  # None: a scale for each tensor
    ignored: LayerList

    description = "FP8 (E4M3) with quant_method fp8"
    online_method = Fp8Method()
    precision = "fp8"

    @classmethod
    def read(cls, section: Config) -> Self | None:
        if section.get("quant_method") != "fp8":
            return None
        require(section, "fmt", "e4m3")
        require(section, "expert_dtype", "fp8")
        ignored = [*section.names("ignored_layers"), *section.names("modules_to_not_convert")]
        return cls(read_block(section, "weight_block_size"), LayerList([*ignored, HEAD_LAYER]))

    def method_for(self, layer_names: Collection[str]) -> QuantMethod:
        if self.ignored.matches(layer_names):
            return UNQUANTIZED
        return Fp8Method(self.block[1] if self.block else None)

    def group_tensors(self, stored: Sequence[StoredTensor], source: str) -> list[StoredTensor]:
        parts = StoredParts(stored, source)
        join_fp8(parts, [self.block] if self.block else [], quantize_inputs=True)
        return parts.joined()


def join_fp8(parts: StoredParts, blocks: Sequence[BlockShape], quantize_inputs: bool) -> None:
    """Join each FP8 matrix with its scales, whose shape says what each of them covers."""
    blocks = blocks or [_USUAL_BLOCK]
    for weight in parts.matrices(E4M3):
        names = [weight.name + end for end in _SCALE_SUFFIXES if weight.name + end in parts.tensors]
        if not names:
            continue
        scales = parts.tensors.pop(names[0])
        if not (found := _find_grid(weight, scales, blocks)):
            raise ModelLoadError(
                f"In {parts.source}, {scales.name} is {scales.dtype} {list(scales.shape)}, but "
                f"{weight.name} is {list(weight.shape)}, and needs a float for the whole, for each "
                f"row, or for each block of {list(blocks[0])}. Check the block size in "
                "quantization_config."
            )
        parts.require_finite(scales)
        block, grid = found
        method = Fp8Method(block[1] if grid[-1] > 1 else None, quantize_inputs)
        read = partial(_read_by_row, scales, grid, block[0], weight.shape[-2])
        parts.tensors[weight.name] = replace(weight, method=method, extras={"scales": read})


def _find_grid(
    weight: StoredTensor, scales: StoredTensor, blocks: Sequence[BlockShape]
) -> tuple[BlockShape, tuple[int, ...]] | None:
    """Return the block that a scale covers, and the shape of the grid of blocks."""
    *stack, rows, width = weight.shape
    is_float = scales.is_plain_float or scales.dtype in E8M0  # under scale_fmt "ue8m0"
    for block in [(rows, width), (1, width), *blocks] if is_float else []:
        grid = (*stack, -(-rows // block[0]), -(-width // block[1]))
        # A side of one is often left out, and one scale may serve a whole stack of experts.
        fits = scales.shape == grid[: len(scales.shape)] and prod(scales.shape) == prod(grid)
        if fits or prod(scales.shape) == 1:
            return block, grid
    return None


def _read_by_row(scales: StoredTensor, grid: tuple[int, ...], block_rows: int, rows: int) -> Tensor:
    by_block = scales.read().float().flatten().expand(prod(grid)).reshape(grid)
    return by_block.repeat_interleave(block_rows, -2)[..., :rows, :]


def read_block(config: Config, key: str) -> BlockShape | None:
    if not config.has(key):
        return None
    sides = config.indices(key)
    if len(sides) != 2 or 0 in sides:
        raise config_error(f"{config.prefix}{key} is {sides}, but must be two positive integers")
    return sides[0], sides[1]
