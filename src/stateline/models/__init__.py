"""One file for each architecture: it reads a config, and lists blocks with their stored names."""

from stateline.models.model import Model
from stateline.models.registry import build_model
from stateline.models.split import most_stages, split_model, tensor_sizes

__all__ = ["Model", "build_model", "most_stages", "split_model", "tensor_sizes"]
