"""Cross-attention from the decoder's tokens to an encoder's output, as in BART and Mllama."""

from torch import Tensor

from stateline.distributed import Group
from stateline.kernels import Context, Step
from stateline.layers.attention import AttentionConfig
from stateline.layers.block import Shardable
from stateline.layers.encoder import CrossAttention
from stateline.layers.linear import Linear
from stateline.layers.norm import RMSNorm


class ProjectedCrossAttention(CrossAttention, Shardable):
    """Cross-attention with its projections. Without biases, a token that sees nothing gets 0."""

    def __init__(self, name: str, config: AttentionConfig) -> None:
        super().__init__(config.kv_heads, config.head_size, name)
        self.config = config
        self.head_size = size = config.head_size
        width, bias, eps = config.width, config.bias, config.qk_norm_eps
        self.query = Linear(width, {f"{name}.q_proj": config.heads * size}, bias)
        self.key = Linear(width, {f"{name}.k_proj": config.kv_heads * size}, bias)
        self.value = Linear(width, {f"{name}.v_proj": config.kv_heads * size}, bias)
        self.out = Linear(config.heads * size, {f"{name}.{config.output_name}": width}, bias)
        self.q_norm = RMSNorm(f"{name}.q_norm", size, eps) if eps else None
        self.k_norm = RMSNorm(f"{name}.k_norm", size, eps) if eps else None
        self.sharded_sizes = {"attention heads": config.heads}

    def shard(self, group: Group) -> None:
        queries, keys = self.config.shards(group)
        self.config = self.config.on_rank(group)
        self.declare_memory(self.config.kv_heads, self.head_size)
        self.query.make_column_parallel(queries)
        self.key.make_column_parallel(keys)
        self.value.make_column_parallel(keys)
        self.out.make_row_parallel(queries, group)

    def keys_and_values(self, encoded: Tensor, context: Context) -> tuple[Tensor, Tensor]:
        keys = self._heads(self.key(encoded, context), self.k_norm, context)
        return keys, self._heads(self.value(encoded, context), None, context)

    def forward(self, x: Tensor, step: Step) -> Tensor:
        query = self._heads(self.query(x, step), self.q_norm, step)
        return self.out(self.attend(query, self.head_size**-0.5, step).flatten(1), step)

    def _heads(self, x: Tensor, norm: RMSNorm | None, context: Context) -> Tensor:
        heads = x.view(-1, self.head_size)
        return (norm(heads, None, context) if norm else heads).view(len(x), -1, self.head_size)
