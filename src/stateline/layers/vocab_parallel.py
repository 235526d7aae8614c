"""The embedding and the output head, sharded by vocabulary."""

from torch import Tensor, nn

from stateline.distributed import Group, Shard
from stateline.kernels import Context
from stateline.layers.block import Shardable
from stateline.layers.matrix import HeadMatrix
from stateline.layers.weight import Weight

_ALIGNMENT = 8  # rows: cuBLAS is slow on GEMMs whose rows aren't aligned to 16 bytes


class VocabParallelEmbedding(Shardable):
    """A table with a row for each token, as an embedding or as a head. Several may share one."""

    def __init__(self, table: Weight) -> None:
        super().__init__()
        self.table = table
        self.size = table.whole_shape[0]
        self.group = Group()
        self.sharded_sizes = {}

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
        """Gather the logits. Every rank gets the same bits, and so samples the same token."""
        logits = self.group.all_gather(self.local_logits(hidden, context))
        return logits if logits.shape[1] == self.size else logits[:, : self.size].contiguous()

    def local_logits(self, hidden: Tensor, context: Context) -> Tensor:
        """Compute this rank's logits. A tied head is a plain table, since `embed` reads it too."""
        if isinstance(table := self.table, HeadMatrix):
            return table.logits(hidden, context)
        return context.kernels.logits(hidden, table.data)
