"""Puts a model's weights where they are used."""

import torch

from stateline.config import EngineConfig
from stateline.kernels import Kernels
from stateline.layers.linear import Linear
from stateline.layers.weight import weights_of
from stateline.loading.files import ModelFiles
from stateline.loading.weights import load_weights
from stateline.models import Model


def weight_bytes(model: Model, dtype: torch.dtype) -> int:
    return sum(weight.nbytes(dtype) for weight in weights_of(model.decoder))


def place_weights(
    model: Model,
    files: ModelFiles,
    config: EngineConfig,
    device: torch.device,
    dtype: torch.dtype,
    kernels: Kernels,
) -> None:
    load_weights(model, files, config.load_format, device, dtype)
    for layer in model.decoder.to(device).modules():
        if isinstance(layer, Linear):
            layer.pack(kernels)
