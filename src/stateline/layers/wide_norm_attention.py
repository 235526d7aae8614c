"""OLMo's attention, whose norms of the queries and of the keys each span all heads."""

import torch
from torch import Tensor

from stateline.distributed import Group
from stateline.kernels import Step
from stateline.layers.attention import Attention, AttentionConfig
from stateline.layers.linear import LayerInput
from stateline.layers.norm import ShardedRMSNorm


class WideNormAttention(Attention):
    """Under tensor parallelism, each of the two norms costs an all-reduce of a number a token."""

    def __init__(self, name: str, config: AttentionConfig, eps: float) -> None:
        super().__init__(name, config)
        self.query_norm = ShardedRMSNorm(f"{name}.q_norm", config.heads * config.head_size, eps)
        self.key_norm = ShardedRMSNorm(f"{name}.k_norm", config.kv_heads * config.head_size, eps)

    def shard(self, group: Group) -> None:
        queries, keys = self.config.shards(group)
        self.query_norm.keep(queries, group)
        self.key_norm.keep(keys, group)
        super().shard(group)

    def before_projection(self, x: LayerInput, step: Step) -> Tensor:
        width = self.config.kv_heads * self.config.head_size
        query, key, value = self.qkv(x, step).tensor_split([-2 * width, -width], dim=1)
        normed = self.query_norm(query, step), self.key_norm(key, step), value
        return self.attend(torch.cat(normed, dim=1), step)
