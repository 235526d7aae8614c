from collections.abc import Mapping

from torch import Tensor, nn

from stateline.distributed import Group, Shard
from stateline.kernels import Context
from stateline.layers.shardable import Shardable
from stateline.layers.weight import Weight

_ALIGNMENT = 8  # rows: cuBLAS is slow on products whose rows aren't aligned to 16 bytes


class VocabParallelEmbedding(Shardable):
    """A table with a row for each token, as an embedding or as a head. Several may share one."""

    def __init__(self, table: Weight) -> None:
        super().__init__()
        self.table = table
        self.size = table.whole_shape[0]
        self.group = Group()

    @property
    def sharded_sizes(self) -> Mapping[str, int]:
        return {}

    def shard(self, group: Group) -> None:
        self.group = group
        self.table.keep(Shard.padded(self.size, group, _ALIGNMENT))

    def embed(self, token_ids: Tensor) -> Tensor:
        table = self.table.data
        if self.group.size == 1:
            return nn.functional.embedding(token_ids, table)
        rows = token_ids - self.group.rank * len(table)
        nearest = rows.clamp(0, len(table) - 1)
        own = nn.functional.embedding(nearest, table).masked_fill_((nearest != rows)[:, None], 0)
        return self.group.all_reduce(own)

    def logits(self, hidden: Tensor, context: Context) -> Tensor:
        """Every rank gets all of them, to the same bits, and so samples the same token."""
        logits = self.group.all_gather(context.kernels.logits(hidden, self.table.data))
        return logits if logits.shape[1] == self.size else logits[:, : self.size].contiguous()
