"""Reads GPTQ's checkpoints: 4- or 8-bit integers, stored as [input, output] in int32 words."""

import re
from collections.abc import Collection, Sequence
from dataclasses import replace
from typing import Self

import torch
from torch import Tensor

from stateline.config.hf_config import Config, config_error
from stateline.quantization import codes
from stateline.quantization.packed import PackedMethod
from stateline.quantization.quant_config import (
    HEAD_LAYER,
    LayerList,
    QuantConfig,
    compile_pattern,
    entries,
    integer_method,
    require,
)
from stateline.quantization.quant_method import UNQUANTIZED, QuantMethod
from stateline.quantization.stored import FLOATS, StoredTensor
from stateline.quantization.stored_parts import INT32, Shape, StoredParts

_VERSION_KEYS = ("checkpoint_format", "format")


class GptqConfig(QuantConfig):
    """A matrix is `qweight`, `scales`, `qzeros` and perhaps `g_idx`."""

    description = "GPTQ in 4 or 8 bits"

    def __init__(
        self,
        default: PackedMethod,
        rules: Sequence[tuple[re.Pattern[str], QuantMethod]],
        excluded: LayerList,
        included: LayerList | None = None,
        zeros_less_one: bool = False,
    ) -> None:
        self.default = default
        self.rules = rules  # the first that matches a layer decides
        self.excluded = excluded
        self.included = included  # None: every matrix
        self.zeros_less_one = zeros_less_one

    @classmethod
    def read(cls, section: Config) -> Self | None:
        if section.get("quant_method") != "gptq":
            return None
        for key in _VERSION_KEYS:
            require(section, key, "gptq", "gptq_v2")
        require(section, "is_marlin_format", False)
        require(section, "pack_dtype", "int32")
        rules = []
        for pattern, changes in entries(section, "dynamic").items():
            rule = Config(section.stored, changes.stored, changes.prefix)
            method = UNQUANTIZED if pattern.startswith("-:") else _read_method(rule)
            rules.append((compile_pattern(re.sub(r"^[+-]:", "", pattern)), method))
        excluded, included = section.names("modules_to_not_convert"), _read_included(section)
        if section.flag("lm_head", False):
            included = included and [*included, HEAD_LAYER]
        else:
            excluded = [*excluded, HEAD_LAYER]
        return cls(
            _read_method(section),
            rules,
            LayerList.anywhere(excluded),
            LayerList(included) if included else None,
            zeros_less_one=section.get(_VERSION_KEYS) != "gptq_v2",
        )

    def method_for(self, layer_names: Collection[str]) -> QuantMethod:
        is_included = not self.included or self.included.matches(layer_names)
        if not is_included or self.excluded.matches(layer_names):
            return UNQUANTIZED
        matching = (method for rule, method in self.rules if any(map(rule.match, layer_names)))
        return next(matching, self.default)

    def group_tensors(self, stored: Sequence[StoredTensor], source: str) -> list[StoredTensor]:
        parts = StoredParts(stored, source)
        for weight in parts.matrices(INT32, ".qweight"):
            if len(weight.shape) == 2:
                self._join(parts, weight)
        return parts.joined()

    def matrix_shape(self, weight: StoredTensor, bits: int) -> tuple[int, int]:
        return weight.shape[1], weight.shape[0] * 32 // bits

    def read_codes(self, words: Tensor) -> Tensor:
        """Turn `qweight` into bytes, with a row for each output."""
        return codes.unpack(words.T, 8)

    def read_zeros(self, words: Tensor, bits: int) -> Tensor:
        """Turn `qzeros` into uint8 [group, output]."""
        if self.zeros_less_one:
            # Writers subtract from the whole word, so a zero point of 0 borrows from the next.
            words = words + (0x11111111 if bits == 4 else 0x01010101)
        return codes.unpack(words, bits)

    def _join(self, parts: StoredParts, weight: StoredTensor) -> None:
        layer = weight.name.removesuffix(".qweight")
        method = self._stored_method(parts, weight, layer)
        rows, _ = shape = self.matrix_shape(weight, method.bits)
        scales_shape, zeros_shape, _ = self._shapes(weight, method)
        scales = parts.take_scales(f"{layer}.scales", weight, FLOATS, scales_shape)
        method, extras = parts.take_order(f"{layer}.g_idx", weight, shape, method)
        extras["scales"] = lambda: scales.read().T
        if method.has_zeros or f"{layer}.qzeros" in parts.tensors:
            zeros, bits = parts.take(f"{layer}.qzeros", weight, INT32, zeros_shape), method.bits
            extras["zeros"] = lambda: self.read_zeros(zeros.read(), bits)[:, :rows].T
            # Writers disagree on the constant that a symmetric matrix stores. It is never read.
            if method.has_zeros or not torch.equal(*extras["zeros"]().aminmax()):
                method = replace(method, has_zeros=True)
            else:
                del extras["zeros"]
        name = f"{layer}.weight"
        parts.join(weight, name, shape, method, lambda: self.read_codes(weight.read()), **extras)

    def _stored_method(self, parts: StoredParts, weight: StoredTensor, layer: str) -> PackedMethod:
        """Of the config's methods, the first that the tensors fit, starting with the layer's."""
        listed = [self.method_for([layer]), self.default, *(method for _, method in self.rules)]
        methods = [method for method in listed if isinstance(method, PackedMethod)]
        stored = [parts.tensors.get(f"{layer}.{part}") for part in ("scales", "qzeros", "g_idx")]
        for method in methods:
            pairs = zip(stored, self._shapes(weight, method), strict=True)
            if all(part.shape == shape for part, shape in pairs if part):
                return method
        return methods[0]

    def _shapes(self, weight: StoredTensor, method: PackedMethod) -> list[Shape]:
        """The shapes of `scales`, `qzeros` and `g_idx`."""
        rows, width = self.matrix_shape(weight, method.bits)
        groups = method.groups(width)
        return [(groups, rows), (groups, -(-rows * method.bits // 32)), (width,)]


def _read_method(section: Config) -> PackedMethod:
    group_size = None if section.get("group_size") == -1 else section.size("group_size", 128)
    is_ordered = section.flag("desc_act", False) and not section.flag("static_groups", False)
    return integer_method(section.size("bits"), group_size, section.flag("sym", True), is_ordered)


def _read_included(section: Config) -> list[str]:
    """Read the layers that were quantized, which are listed in the stages that they took."""
    key = "modules_in_block_to_quantize"
    if not isinstance(stages := section.get(key) or [], list):
        raise config_error(f"{section.prefix}{key} must be a list")
    names = [name for each in stages for name in (each if isinstance(each, list) else [each])]
    return Config({key: names}, {}, section.prefix).names(key)
