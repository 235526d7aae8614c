"""Self-attention inside an encoder, where tokens see one another in both directions."""

from collections.abc import Mapping

import torch
from torch import Tensor

from stateline.distributed import Group, Shard
from stateline.kernels import Context
from stateline.layers.attention import AttentionConfig
from stateline.layers.linear import Linear
from stateline.layers.shardable import Shardable


class BidirectionalAttention(Shardable):
    """Tokens from `real_count` on are padding: all see them, but they don't see one another."""

    def __init__(self, name: str, config: AttentionConfig) -> None:
        super().__init__()
        self.heads, self.head_size = config.heads, config.head_size
        width = config.heads * config.head_size
        outputs = {f"{name}.{part}_proj": width for part in "qkv"}
        self.qkv = Linear(config.width, outputs, config.bias)
        self.out = Linear(width, {f"{name}.{config.output_name}": config.width}, config.bias)

    @property
    def sharded_sizes(self) -> Mapping[str, int]:
        return {"attention heads in the encoder": self.heads}

    def shard(self, group: Group) -> None:
        channels = Shard.even(self.heads, group) * self.head_size
        self.qkv.make_column_parallel(channels.repeated(3))
        self.out.make_row_parallel(channels, group)

    def forward(self, x: Tensor, context: Context, real_count: int | None = None) -> Tensor:
        query, keys, values = self.qkv(x, context).unflatten(1, (3, -1, self.head_size)).unbind(1)
        attend, scale = context.kernels.attention.encoder, self.head_size**-0.5
        mixed = attend(query[:real_count], keys, values, scale)
        if real_count is not None:
            padding = attend(query[real_count:], keys[:real_count], values[:real_count], scale)
            mixed = torch.cat((mixed, padding))
        return self.out(mixed.flatten(1), context)
