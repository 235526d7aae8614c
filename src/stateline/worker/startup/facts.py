"""What the engine is told about its model."""

from collections.abc import Callable, Mapping
from functools import partial
from math import prod

import torch

from stateline.cache.specs import KVSpec, Precision, TileSpec
from stateline.layers.attention import PagedAttention
from stateline.layers.weight import weights_of
from stateline.models import Model
from stateline.protocol.worker_messages import ModelFacts
from stateline.worker.startup.device import device_name


def describe(
    model: Model, weight_bytes: int, dtypes: Mapping[Precision, torch.dtype], device: torch.device
) -> Callable[..., ModelFacts]:
    """The facts of a model that is still whole. The result takes the limits, which come later."""
    decoder = model.decoder
    attention = [layer.config for layer in decoder.modules() if isinstance(layer, PagedAttention)]
    specs = decoder.memory_specs()
    checkpoints = [s for s in specs if isinstance(s, TileSpec) and s.precision == "state"]
    state_elements = sum(spec.count * prod(spec.shape) for spec in checkpoints)
    kv_elements = sum(2 * spec.heads * spec.head_size for spec in specs if isinstance(spec, KVSpec))
    return partial(
        ModelFacts,
        architecture=model.architecture,
        device=str(device),
        device_name=device_name(device),
        dtype=dtype_name(dtypes["model"]),
        state_dtype=dtype_name(dtypes["state"]),
        vocab_size=decoder.vocab_size,
        weight_bytes=weight_bytes,
        block_parameters=sum(prod(w.shape) for block in decoder.blocks for w in weights_of(block)),
        head_parameters=prod(decoder.head.shape),
        state_bytes=state_elements * dtypes["state"].itemsize,
        kv_bytes_per_token=kv_elements * dtypes["model"].itemsize,
        attention_width=sum(config.heads * config.head_size for config in attention),
    )


def dtype_name(dtype: torch.dtype) -> str:
    return str(dtype).removeprefix("torch.")
