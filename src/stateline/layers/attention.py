from dataclasses import dataclass

from torch import Tensor, nn

from stateline.cache.layout import KVSpec
from stateline.kernels import Step
from stateline.layers.linear import Linear


@dataclass(frozen=True)
class AttentionConfig:
    width: int
    heads: int
    kv_heads: int
    head_size: int
    bias: bool = False


class Attention(nn.Module):
    """Causal grouped-query self-attention over paged KV."""

    def __init__(self, name: str, config: AttentionConfig) -> None:
        super().__init__()
        self.config = config
        query_width, kv_width = config.heads * config.head_size, config.kv_heads * config.head_size
        outputs = {
            f"{name}.q_proj": query_width,
            f"{name}.k_proj": kv_width,
            f"{name}.v_proj": kv_width,
        }
        self.qkv = Linear(config.width, outputs, config.bias)
        self.out = Linear(query_width, {f"{name}.o_proj": config.width}, config.bias)
        self.kv = KVSpec(config.kv_heads, config.head_size)
        self.memory = (self.kv,)

    def forward(self, x: Tensor, step: Step) -> Tensor:
        config, kv = self.config, step.arena.kv[self.kv]
        qkv = self.qkv(x, step).unflatten(1, (-1, config.head_size))
        query = step.kernels.rope_and_store(qkv, step.rope_angles, kv, step)
        attended = step.kernels.attention(query, kv, config.head_size**-0.5, step)
        return self.out(attended.flatten(1), step)
