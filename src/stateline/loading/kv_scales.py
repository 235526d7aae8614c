"""Reads the `k_scale` and `v_scale` that a checkpoint stores for an FP8 KV cache."""

import math

import torch

from stateline.console import logger
from stateline.errors import ModelLoadError
from stateline.layers.attention import PagedAttention
from stateline.layers.encoder import CrossAttention
from stateline.layers.weight import KVScales
from stateline.loading.matching import by_declared_name
from stateline.models import Model
from stateline.quantization.stored import StoredTensor

# Under an attention layer's name: as ModelOpt, compressed-tensors, vLLM and AutoFP8 store them.
_NAMES = ("{0}_proj.{0}_scale", "{0}_scale", "attn.{0}_scale", "kv_scale")


def load_kv_scales(
    model: Model, stored: list[StoredTensor], source: str, device: torch.device
) -> None:
    """Give each attention layer its scales. Without one, each token gets scales of its own."""
    layers = _layers_of(model)
    for layer, scales in _read_scales(model, stored, source, layers).items():
        if any(scales):
            layer.fixed = torch.tensor(scales, dtype=torch.float32, device=device)
    if count := sum(layer.fixed is not None for layer in layers):
        logger.info(f"FP8 KV has the checkpoint's scales in {count} of {len(layers)} layers")


def mention_unused_kv_scales(stored: list[StoredTensor]) -> None:
    """vLLM switches FP8 KV on for such checkpoints, so its users would expect twice the room."""
    if any(tensor.name.endswith((".k_scale", ".kv_scale")) for tensor in stored):
        logger.info(
            "The checkpoint has scales for FP8 KV, but KV stays in the model's dtype. "
            "To use them, pass kv_cache_dtype='fp8'"
        )


def update_kv_scales(model: Model, stored: list[StoredTensor], source: str) -> None:
    """Replace the scales in place. A layer that had none goes on scaling each token."""
    layers = [layer for layer in _layers_of(model) if layer.fixed is not None]
    for layer, scales in _read_scales(model, stored, source, layers).items():
        assert layer.fixed is not None
        layer.fixed.copy_(torch.tensor(scales))


def _layers_of(model: Model) -> list[KVScales]:
    kinds = PagedAttention, CrossAttention
    return [layer.kv_scales for layer in model.decoder.modules() if isinstance(layer, kinds)]


def _read_scales(
    model: Model, stored: list[StoredTensor], source: str, layers: list[KVScales]
) -> dict[KVScales, list[float]]:
    tensors = by_declared_name(model, stored)

    def read(layer: KVScales, kind: str) -> float:
        names = (f"{layer.name}.{name.format(kind)}" for name in _NAMES)
        name = next((name for name in names if name in tensors), None)
        return _read_scale(tensors[name][0], source) if name else 0.0

    return {layer: [read(layer, kind) for kind in "kv"] for layer in layers}


def _read_scale(tensor: StoredTensor, source: str) -> float:
    """The largest, if each head has one. Some tools store 0 or -1 where there is none."""
    is_readable = tensor.is_plain_float and 0 not in tensor.shape
    scale = tensor.read().max().item() if is_readable else math.nan
    if not math.isfinite(scale):
        raise ModelLoadError(
            f"In {source}, {tensor.name} is not a finite float. Remove it from the checkpoint, "
            "or use kv_cache_dtype='auto'."
        )
    return max(scale, 0.0)
