"""FP8 (E4M3) weights, with a scale for each tensor, row or block."""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cache, partial
from math import gcd, prod
from typing import TYPE_CHECKING, NamedTuple, Self

import torch
from torch import Tensor

from stateline.config.hf_config import Config, config_error
from stateline.distributed import Group
from stateline.errors import ModelLoadError
from stateline.kernels import Context
from stateline.kernels.interface.fp8 import FP8, Fp8Kernels, Fp8Matrix
from stateline.kernels.torch import fp8 as torch_fp8
from stateline.quantization.quant_config import LayerList, QuantConfig, UnsupportedFormatError
from stateline.quantization.quant_method import UNQUANTIZED, QuantMethod, Tensors, TensorSpec
from stateline.quantization.stored import StoredTensor

if TYPE_CHECKING:
    from stateline.kernels.triton.experts import GroupedGemm

BlockShape = tuple[int, int]  # the rows and the columns that share a stored scale

_USUAL_BLOCK = (128, 128)
_UNPACKED_FORMATS = ("float-quantized", "naive-quantized", "mixed-precision")
_E4M3 = ("F8_E4M3", "float8_e4m3fn")  # as safetensors and torch name it
_E8M0 = ("F8_E8M0", "float8_e8m0fnu")  # the scales' dtype under scale_fmt "ue8m0"
_SCALE_SUFFIXES = ("_scale", "_scale_inv")  # despite its name, the second is multiplied by too
# Activations get dynamic scales, KV stays in 16 bits, and zero points are all zero.
_UNUSED_SUFFIXES = (
    *(f".{of}_scale" for of in ("input", "output", "q", "k", "v", "kv", "prob")),
    "activation_scale",
    "_zero_point",
)


@dataclass(frozen=True)
class Fp8Method(QuantMethod):
    """Keeps scales for every row, so that projections with different scales fuse."""

    group_size: int | None = None  # the columns that share a scale; None: the whole row
    quantize_inputs: bool = True  # W8A8 where the device has FP8 GEMMs, and otherwise W8A16

    name = "FP8"
    supports_head = False
    input_scratch_bytes = 1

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
        return _kernels(context.kernels.name).linear(x, self._matrix(tensors), bias)

    def apply_grouped(self, tensors: Tensors, x: Tensor, gemm: "GroupedGemm") -> Tensor:
        from stateline.kernels.triton.fp8 import grouped_gemm

        return grouped_gemm(x, self._matrix(tensors), gemm)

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
    if backend == "torch":
        return torch_fp8
    from stateline.kernels.triton import fp8  # Triton is not installed on every platform

    return fp8


class _ConfigGroup(NamedTuple):
    targets: LayerList | None  # None: every matrix
    block: BlockShape | None  # None: a scale for each tensor, or for each row


@dataclass(frozen=True)
class Fp8Config(QuantConfig):
    """Reads the checkpoints of `quant_method` fp8, and compressed-tensors' 8-bit floats."""

    groups: Sequence[_ConfigGroup]
    ignored: LayerList
    quantize_inputs: bool = True

    description = "FP8 (E4M3), from compressed-tensors or with quant_method fp8"
    online_method = Fp8Method()
    precision = "fp8"

    @classmethod
    def read(cls, section: Config) -> Self | None:
        if section.get("quant_method") == "compressed-tensors":
            groups = _checked_groups(section)
            quantize_inputs = all(group.has("input_activations") for group in groups)
            ignored = section.names("ignore")
            return cls([*map(_read_group, groups)], LayerList(ignored), quantize_inputs)
        if section.get("quant_method") == "fp8":
            _require(section, "fmt", "e4m3")
            _require(section, "expert_dtype", "fp8")
            ignored = [*section.names("ignored_layers"), *section.names("modules_to_not_convert")]
            block = _read_block(section, "weight_block_size")
            return cls([_ConfigGroup(None, block)], LayerList(ignored))
        return None

    def method_for(self, layer_names: Collection[str]) -> QuantMethod:
        groups = [g for g in self.groups if g.targets and g.targets.matches(layer_names)]
        groups += [g for g in self.groups if not g.targets]
        if not groups or self.ignored.matches(layer_names):
            return UNQUANTIZED
        block = groups[0].block
        return Fp8Method(block[1] if block else None, self.quantize_inputs)

    def group_tensors(self, stored: Sequence[StoredTensor], source: str) -> list[StoredTensor]:
        tensors = {each.name: each for each in stored if not each.name.endswith(_UNUSED_SUFFIXES)}
        for weight in stored:
            names = [weight.name + end for end in _SCALE_SUFFIXES if weight.name + end in tensors]
            if names and weight.dtype in _E4M3 and len(weight.shape) > 1:
                tensors[weight.name] = self._with_scales(weight, tensors.pop(names[0]), source)
        return list(tensors.values())

    def _with_scales(self, weight: StoredTensor, scales: StoredTensor, source: str) -> StoredTensor:
        """Work out from the shape of `scales` what each of them covers."""
        *stack, rows, width = weight.shape
        blocks = [group.block for group in self.groups if group.block] or [_USUAL_BLOCK]
        is_float = scales.is_plain_float or scales.dtype in _E8M0
        for block in [(rows, width), (1, width), *blocks] if is_float else []:
            grid = (*stack, -(-rows // block[0]), -(-width // block[1]))
            # A side of one is often left out, and one scale may serve a whole stack of experts.
            fits = scales.shape == grid[: len(scales.shape)] and prod(scales.shape) == prod(grid)
            if fits or prod(scales.shape) == 1:
                method = Fp8Method(block[1] if grid[-1] > 1 else None, self.quantize_inputs)
                read = partial(_read_by_row, scales, grid, block[0], rows)
                return replace(weight, method=method, extras={"scales": read})
        raise ModelLoadError(
            f"In {source}, {scales.name} is {scales.dtype} {list(scales.shape)}, but {weight.name} "
            f"is {list(weight.shape)}, and needs a float for the whole, for each row, or for each "
            f"block of {list(blocks[0])}. Check the block size in quantization_config."
        )


def _read_by_row(scales: StoredTensor, grid: tuple[int, ...], block_rows: int, rows: int) -> Tensor:
    by_block = scales.read().float().flatten().expand(prod(grid)).reshape(grid)
    return by_block.repeat_interleave(block_rows, -2)[..., :rows, :]


def _checked_groups(section: Config) -> list[Config]:
    """Return compressed-tensors' groups of weights, which must all be plain FP8."""
    listed = section.section("config_groups")
    groups = [Config(listed.section(name).stored, {}, f"{name}.") for name in listed.stored]
    for group in groups:
        for operand in filter(group.has, ("weights", "input_activations")):
            kind = f"{group.get(f'{operand}.type') or 'int'}{group.size(f'{operand}.num_bits', 8)}"
            if kind != "float8":
                what = operand.replace("_", " ")
                raise UnsupportedFormatError(f"compressed-tensors' {kind} {what}")
        _require(group, "weights.symmetric", True)
        _require(group, "weights.strategy", "tensor", "channel", "block", "group")
        _require(group, "format", *_UNPACKED_FORMATS)
    _require(section, "format", *_UNPACKED_FORMATS)
    _require(section, "sparsity_config.format", "dense")
    _require(section, "transform_config", {})
    if not (groups := [group for group in groups if group.has("weights")]):
        raise UnsupportedFormatError("compressed-tensors, but no group of weights")
    return groups


def _read_group(group: Config) -> _ConfigGroup:
    targets = LayerList(group.names("targets"))
    block = _read_block(group, "weights.block_structure")
    if group.get("weights.strategy") == "group":
        block = 1, group.size("weights.group_size")
    return _ConfigGroup(None if targets.has_a_class else targets, block)


def _read_block(config: Config, key: str) -> BlockShape | None:
    if not config.has(key):
        return None
    sides = config.indices(key)
    if len(sides) != 2 or 0 in sides:
        raise config_error(f"{config.prefix}{key} is {sides}, but must be two positive integers")
    return sides[0], sides[1]


def _require(config: Config, key: str, *supported: object) -> None:
    if config.has(key) and config.get(key) not in supported:
        raise UnsupportedFormatError(f"{key} set to {str(config.get(key))[:60]}")
