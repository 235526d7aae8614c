"""Reads compressed-tensors' checkpoints: FP8, 4- and 8-bit integers, NVFP4 and MXFP4."""

from collections.abc import Collection, Sequence
from dataclasses import replace
from typing import NamedTuple, Self

import torch
from torch import Tensor

from stateline.config.hf_config import Config
from stateline.quantization import codes
from stateline.quantization.fp8 import BlockShape, Fp8Method, join_fp8, read_block
from stateline.quantization.packed import MXFP4, NVFP4, PackedMethod
from stateline.quantization.quant_config import (
    LayerList,
    QuantConfig,
    UnsupportedFormatError,
    entries,
    integer_method,
    require,
)
from stateline.quantization.quant_method import UNQUANTIZED, QuantMethod
from stateline.quantization.stored import FLOATS, StoredTensor
from stateline.quantization.stored_parts import (
    E8M0,
    INT8,
    INT32,
    INT64,
    UINT8,
    Reader,
    Shape,
    StoredParts,
)

_PACKED = "_packed"
_FORMATS = (
    *(
        f"{kind}-quantized"
        for kind in ("float", "int", "naive", "pack", "nvfp4-pack", "mxfp4-pack")
    ),
    "mixed-precision",
)


class _Scheme(NamedTuple):
    """One of the `config_groups`."""

    targets: LayerList
    method: QuantMethod
    block: BlockShape | None = None  # of FP8's scales. None: one for each tensor, or for each row


class CompressedTensorsConfig(QuantConfig):
    """Beside integer or FP4 weights, activations stay in 16 bits whatever the config says."""

    description = "compressed-tensors' FP8, int4, int8, NVFP4 and MXFP4"

    def __init__(self, section: Config) -> None:
        groups = [
            each for each in entries(section, "config_groups").values() if each.has("weights")
        ]
        in_fp8 = [group for group in groups if _kind(group, "weights") == "float8"]
        self.quantize_inputs = all(group.has("input_activations") for group in in_fp8)
        self.schemes = [_read_scheme(group, self.quantize_inputs) for group in groups]
        self.ignored = LayerList(section.names("ignore"))
        self.precision = "fp8" if in_fp8 else None
        if groups:
            require(section, "format", *_FORMATS)
        elif not section.has("kv_cache_scheme"):  # with one, only the KV was quantized
            raise UnsupportedFormatError("compressed-tensors, but no group of weights")
        require(section, "sparsity_config.format", "dense")
        require(section, "transform_config", {})

    @classmethod
    def read(cls, section: Config) -> Self | None:
        return cls(section) if section.get("quant_method") == "compressed-tensors" else None

    def method_for(self, layer_names: Collection[str]) -> QuantMethod:
        schemes = [each for each in self.schemes if each.targets.matches(layer_names)]
        schemes += [each for each in self.schemes if each.targets.has_linear_class]
        return (
            schemes[0].method if schemes and not self.ignored.matches(layer_names) else UNQUANTIZED
        )

    def group_tensors(self, stored: Sequence[StoredTensor], source: str) -> list[StoredTensor]:
        parts = StoredParts(stored, source)
        for weight in parts.matrices(UINT8, _PACKED):
            name = weight.name.removesuffix(_PACKED)
            scales = parts.tensors.get(f"{name}_scale")
            if scales and scales.dtype in UINT8 + E8M0:
                _join_mxfp4(parts, weight, name)
            else:
                parts.join_nvfp4(weight, name, "_global_scale", divides=True)
            parts.tensors.pop(f"{name}_shape", None)
        for weight in [*parts.matrices(INT32, _PACKED), *parts.matrices(INT8, "weight")]:
            self._join_integers(parts, weight)
        blocks = [scheme.block for scheme in self.schemes if scheme.block]
        join_fp8(parts, blocks, self.quantize_inputs)
        return parts.joined()

    def _join_integers(self, parts: StoredParts, weight: StoredTensor) -> None:
        """The codes are signed: packed into words with an offset, or each in an int8."""
        name, shape = weight.name.removesuffix(_PACKED), weight.shape
        if weight.dtype in INT32:
            stored_shape = parts.take(f"{name}_shape", weight, INT64 + INT32, (len(shape),))
            shape = (*shape[:-1], int(stored_shape.read()[-1]))
        method = self._stored_method(parts, weight, name, shape)
        grid = (*shape[:-1], method.groups(shape[-1]))
        grids = [grid] if method.group_size else [grid, (1,), ()]
        scales = parts.take_scales(f"{name}_scale", weight, FLOATS, *grids)
        method, extras = parts.take_order(f"{name}_g_idx", weight, shape, method)
        extras["scales"] = lambda: scales.read().expand(grid)
        if read_zeros := _take_zeros(parts, weight, f"{name}_zero_point", method, grids):
            method, extras["zeros"] = replace(method, has_zeros=True), read_zeros

        def read() -> Tensor:
            if weight.dtype in INT8:
                return codes.pack(_unsigned(weight.read(), method), method.bits)
            return codes.unpack(weight.read(), 8)[..., : shape[-1] * method.bits // 8]

        parts.join(weight, name, shape, method, read, **extras)

    def _stored_method(
        self, parts: StoredParts, weight: StoredTensor, name: str, shape: Shape
    ) -> PackedMethod:
        """Of the config's methods, the first that the tensors fit, starting with the layer's."""
        listed = [self.method_for([name.removesuffix(".weight")])]
        listed += [scheme.method for scheme in self.schemes]
        methods = [each for each in listed if isinstance(each, PackedMethod)]
        if not (methods := [each for each in methods if _holds(weight, shape[-1], each)]):
            parts.refuse(
                f"{weight.name} is {weight.dtype} {list(weight.shape)}, which fits none of the "
                f"config_groups for a matrix of {list(shape)}"
            )
        scales = parts.tensors.get(f"{name}_scale")
        groups = scales.shape[-1] if scales and scales.shape else 1
        return next((each for each in methods if each.groups(shape[-1]) == groups), methods[0])


def _holds(weight: StoredTensor, width: int, method: PackedMethod) -> bool:
    """Whether `weight` can be the codes of so many columns, in whole bytes of this method."""
    if method.encoding == "fp4" or width * method.bits % 8:
        return False
    if weight.dtype in INT32:
        return weight.shape[-1] == -(-width * method.bits // 32)
    return method.bits == 8 or int(_unsigned(weight.read(), method).max()) < 2**method.bits


def _unsigned(signed: Tensor, method: PackedMethod) -> Tensor:
    return signed.view(torch.uint8) + method.symmetric_zero


def _take_zeros(
    parts: StoredParts, weight: StoredTensor, name: str, method: PackedMethod, grids: list[Shape]
) -> Reader | None:
    """Zero points are packed along the rows, or else are int8. None: the codes are symmetric."""
    stored, (*stack, rows, groups) = parts.tensors.get(name), grids[0]
    if not (stored or method.has_zeros):
        return None
    if stored and stored.dtype in INT8:
        zeros = parts.take(name, weight, INT8, *grids)
    else:
        zeros = parts.take(name, weight, INT32, (*stack, -(-rows * method.bits // 32), groups))

    def read() -> Tensor:
        if zeros.dtype in INT8:
            return _unsigned(zeros.read(), method).expand(grids[0])
        return codes.unpack(zeros.read().mT, method.bits)[..., :rows].mT

    return read if method.has_zeros or (read() != method.symmetric_zero).any() else None


def _join_mxfp4(parts: StoredParts, weight: StoredTensor, name: str) -> None:
    *rows, width = shape = (*weight.shape[:-1], 2 * weight.shape[-1])
    scales = parts.take_scales(f"{name}_scale", weight, UINT8 + E8M0, (*rows, MXFP4.groups(width)))
    parts.join(
        weight,
        name,
        shape,
        MXFP4,
        weight.read,
        scales=lambda: codes.mxfp4_scales(scales.read()),
        row_scales=lambda: codes.mxfp4_row_scales(scales.read()),
    )


def _kind(group: Config, operand: str) -> str:
    return f"{group.get(f'{operand}.type') or 'int'}{group.size(f'{operand}.num_bits', 8)}"


def _read_scheme(group: Config, quantize_inputs: bool) -> _Scheme:
    targets, kind = LayerList(group.names("targets")), _kind(group, "weights")
    require(group, "format", *_FORMATS)
    is_grouped = group.get("weights.strategy") in ("group", "tensor_group")
    size = group.size("weights.group_size") if is_grouped else None
    if kind in ("int4", "int8"):
        require(group, "weights.strategy", "tensor", "channel", "group")
        symmetric = group.flag("weights.symmetric", True)
        is_ordered = group.get("weights.actorder") in (True, "group", "dynamic")
        bits = group.size("weights.num_bits", 8)
        return _Scheme(targets, integer_method(bits, size, symmetric, is_ordered))
    require(group, "weights.symmetric", True)
    if kind == "float4" and size in (NVFP4.group_size, MXFP4.group_size):
        return _Scheme(targets, PackedMethod("fp4", size))
    if kind != "float8":
        groups = f" in groups of {size}" if size else ""
        raise UnsupportedFormatError(f"compressed-tensors' {kind} weights{groups}")
    if group.has("input_activations") and (inputs := _kind(group, "input_activations")) != kind:
        raise UnsupportedFormatError(f"compressed-tensors' FP8 with {inputs} input activations")
    require(group, "weights.strategy", "tensor", "channel", "block", "group")
    block = (1, size) if size else read_block(group, "weights.block_structure")
    return _Scheme(targets, Fp8Method(block[1] if block else None, quantize_inputs), block)
