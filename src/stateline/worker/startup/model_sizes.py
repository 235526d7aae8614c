"""Measures a whole model, before it is sharded, for `ModelFacts`."""

from collections.abc import Mapping
from math import prod
from typing import Any

import torch
from torch import nn

from stateline.cache.layout import kv_token_bytes, window_token_bytes
from stateline.cache.specs import Precision, TileSpec
from stateline.layers.attention import Attention, PagedAttention
from stateline.layers.decoder import Decoder
from stateline.layers.experts import Experts
from stateline.layers.latent_attention import LatentAttention
from stateline.layers.matrix import matrices_of
from stateline.layers.optimizations import should_prune
from stateline.layers.weight import weights_of
from stateline.quantization.fp8 import Fp8Method
from stateline.worker.startup.sizing import itemsizes_of


def weight_sizes(decoder: Decoder, dtype: torch.dtype) -> dict[str, Any]:
    blocks = [weight for block in decoder.blocks for weight in weights_of(block)]
    layers = [layer for layer in decoder.blocks.modules() if isinstance(layer, Experts)]
    experts = [matrices for layer in layers for matrices in (layer.up, layer.down)]
    return {
        "block_parameters": sum(prod(weight.shape) for weight in blocks),
        "block_bytes": sum(weight.nbytes(dtype) for weight in blocks),
        "head_parameters": prod(decoder.head.shape),
        "head_bytes": decoder.head.nbytes(dtype),
        "expert_parameters": sum(prod(weight.shape) for weight in experts),
        "expert_bytes": sum(weight.nbytes(dtype) for weight in experts),
        "has_fp8_weights": any(isinstance(it.method, Fp8Method) for it in matrices_of(decoder)),
    }


def pruned_sizes(decoder: Decoder) -> dict[str, Any]:
    blocks, parameters, width = list(decoder.blocks), 0, 0
    if blocks and should_prune(blocks[-1]):
        parameters += _parameters_for_a_token(blocks.pop())
    if blocks and type(layer := getattr(blocks[-1], "layer", None)) is Attention:
        config = layer.attend.config
        if not config.window:
            parameters += _parameters_for_a_token(blocks[-1])
            width = config.heads * config.head_size
    return {"pruned_parameters": parameters, "pruned_attention_width": width}


def _parameters_for_a_token(block: nn.Module) -> int:
    parameters = sum(prod(weight.shape) for weight in weights_of(block))
    for layer in block.modules():
        if isinstance(layer, Experts):
            each = (prod(layer.up.shape) + prod(layer.down.shape)) // layer.config.count
            parameters -= each * (layer.config.count - layer.config.routing.chosen)
    return parameters


def memory_sizes(decoder: Decoder, dtypes: Mapping[Precision, torch.dtype]) -> dict[str, Any]:
    attention = [each.config for each in decoder.modules() if isinstance(each, PagedAttention)]
    latent = [each.config for each in decoder.modules() if isinstance(each, LatentAttention)]
    widths = [c.heads * c.head_size for c in attention if not c.window]
    widths += [c.heads * (c.key_size + c.shared_size + c.value_size) // 2 for c in latent]
    specs, itemsizes = decoder.memory_specs(), itemsizes_of(dtypes)
    tiles = [spec for spec in specs if isinstance(spec, TileSpec)]

    def size(spec: TileSpec) -> int:
        return spec.count * prod(spec.shape) * itemsizes[spec.precision]

    return {
        "state_bytes": sum(size(spec) for spec in tiles if spec.precision == "state"),
        "ring_bytes": sum(size(spec) for spec in tiles if spec.precision != "state"),
        "kv_bytes_per_token": kv_token_bytes(specs, itemsizes),
        "attention_width": sum(widths),
        "sliding_window": max((c.window or 0 for c in attention), default=0),
        "window_bytes_per_token": window_token_bytes(specs, itemsizes),
        "window_attention_width": sum(c.heads * c.head_size for c in attention if c.window),
    }
