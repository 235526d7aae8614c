"""One file for each architecture: it reads a config, and lists blocks with their stored names."""

from stateline.models.base.model import Model
from stateline.models.base.registry import build_model
from stateline.models.base.sharding import most_stages, shard_model, tensor_sizes

__all__ = ["Model", "build_model", "most_stages", "shard_model", "tensor_sizes"]
