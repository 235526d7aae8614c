"""Reads NVIDIA ModelOpt's checkpoints: FP8, NVFP4, or each layer in either."""

import re
from collections import defaultdict
from collections.abc import Collection, Sequence
from typing import Self

from stateline.config.hf_config import Config, config_error
from stateline.quantization.fp8 import Fp8Method, join_fp8
from stateline.quantization.packed import NVFP4
from stateline.quantization.quant_config import (
    HEAD_LAYER,
    LayerList,
    QuantConfig,
    UnsupportedFormatError,
    entries,
    require,
)
from stateline.quantization.quant_method import UNQUANTIZED, QuantMethod
from stateline.quantization.stored import StoredTensor
from stateline.quantization.stored_parts import UINT8, StoredParts

_WEIGHT_ONLY_FP8 = Fp8Method(quantize_inputs=False)
_ALGORITHMS: dict[str, QuantMethod] = {
    "FP8": Fp8Method(),
    "FP8_PER_CHANNEL_PER_TOKEN": Fp8Method(),
    "W8A16_FP8": _WEIGHT_ONLY_FP8,
    "NVFP4": NVFP4,
    "W4A16_NVFP4": NVFP4,
}
_STRAY_PREFIX = re.compile(r"^model\.layers\.(?=[a-z])")  # old releases put it before any name


class ModelOptConfig(QuantConfig):
    """Its section is that of config.json, or hf_quant_config.json's `quantization`."""

    description = "ModelOpt's FP8, NVFP4 and mixed precision"

    def __init__(self, section: Config) -> None:
        excluded = [*section.names("exclude_modules"), *section.names("ignore")]
        self.excluded = LayerList(
            [_STRAY_PREFIX.sub("", name) for name in excluded or [HEAD_LAYER]]
        )
        layers = defaultdict(list)
        self.default: QuantMethod = UNQUANTIZED  # with no `quant_algo`, only the KV was quantized
        if section.get("quant_algo") == "MIXED_PRECISION":
            if not section.get("quantized_layers"):
                raise config_error(
                    "quant_algo is MIXED_PRECISION, but there are no quantized_layers, which "
                    "ModelOpt writes to hf_quant_config.json"
                )
            for name, layer in entries(section, "quantized_layers").items():
                layers[_read_method(layer)].append(name)
        elif section.has("quant_algo"):
            self.default = _read_method(section)
        self.layers = {method: LayerList(names) for method, names in layers.items()}
        self.methods = {self.default, *self.layers}
        self.precision = "fp8" if Fp8Method() in self.methods else None

    @classmethod
    def read(cls, section: Config) -> Self | None:
        method = section.get("quant_method") or ("modelopt" if section.has("quant_algo") else "")
        if not str(method).startswith("modelopt"):
            return None
        return cls(section.section("quantization") if section.has("quantization") else section)

    def method_for(self, layer_names: Collection[str]) -> QuantMethod:
        for method, layers in self.layers.items():
            if layers.matches(layer_names):
                return method
        return UNQUANTIZED if self.excluded.matches(layer_names) else self.default

    def group_tensors(self, stored: Sequence[StoredTensor], source: str) -> list[StoredTensor]:
        parts = StoredParts(stored, source)
        for weight in parts.matrices(UINT8):
            parts.join_nvfp4(weight, weight.name, "_scale_2", divides=False)
        join_fp8(parts, [], quantize_inputs=_WEIGHT_ONLY_FP8 not in self.methods)
        return parts.joined()


def _read_method(section: Config) -> QuantMethod:
    algorithm = str(section.get("quant_algo"))
    if not (method := _ALGORITHMS.get(algorithm.upper())):
        raise UnsupportedFormatError(f"{section.prefix}quant_algo set to {algorithm[:60]}")
    if method is NVFP4:
        require(section, "group_size", NVFP4.group_size)
    return method
