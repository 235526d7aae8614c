"""Reads AWQ's checkpoints: GPTQ's tensors, but with eight outputs interleaved in each word."""

from typing import Self

import torch
from torch import Tensor

from stateline.config.hf_config import Config
from stateline.quantization import codes
from stateline.quantization.gptq import GptqConfig
from stateline.quantization.quant_config import (
    HEAD_LAYER,
    LayerList,
    UnsupportedFormatError,
    integer_method,
    require,
)
from stateline.quantization.stored import StoredTensor

_NIBBLES = (0, 4, 1, 5, 2, 6, 3, 7)  # where a word holds each of its eight outputs


class AwqConfig(GptqConfig):
    """Only the GEMM layout, which is the one that is published."""

    description = "AWQ in 4 bits, in its GEMM layout"

    @classmethod
    def read(cls, section: Config) -> Self | None:
        if section.get("quant_method") != "awq":
            return None
        for key in filter(section.has, ("version", "format")):
            if (layout := str(section.get(key))).lower() != "gemm":
                raise UnsupportedFormatError(f"{key} set to {layout[:60]}")
        if section.get("backend") == "llm-awq":
            raise UnsupportedFormatError("backend set to llm-awq")
        require(section, ("bits", "w_bit"), 4)
        size_key = ("group_size", "q_group_size")
        group_size = None if section.get(size_key) == -1 else section.size(size_key, 128)
        method = integer_method(4, group_size, not section.flag("zero_point", True))
        excluded = [*section.names("modules_to_not_convert"), HEAD_LAYER]
        return cls(method, [], LayerList.anywhere(excluded))

    def matrix_shape(self, weight: StoredTensor, bits: int) -> tuple[int, int]:
        return weight.shape[1] * len(_NIBBLES), weight.shape[0]

    def read_codes(self, words: Tensor) -> Tensor:
        even, odd = words[::2].T.contiguous(), words[1::2].T.contiguous()
        pairs = torch.empty(len(even), len(_NIBBLES), even.shape[1], dtype=torch.uint8)
        for output, nibble in enumerate(_NIBBLES):
            pairs[:, output] = (even >> 4 * nibble) & 15 | ((odd >> 4 * nibble) & 15) << 4
        return pairs.flatten(0, 1)

    def read_zeros(self, words: Tensor, bits: int) -> Tensor:
        return codes.unpack(words, bits).unflatten(1, (-1, len(_NIBBLES)))[..., _NIBBLES].flatten(1)
