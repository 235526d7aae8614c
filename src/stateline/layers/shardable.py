"""The interface of a layer that supports tensor parallelism."""

from abc import ABC, abstractmethod
from collections.abc import Mapping

from torch import nn

from stateline.distributed import Group


class Shardable(nn.Module, ABC):
    """A layer that can be sharded across ranks. Each still takes and returns whole tensors.

    It is built whole and sharded once: before weights are loaded, and after the layers inside it.
    """

    @property
    @abstractmethod
    def sharded_sizes(self) -> Mapping[str, int]:
        """The sizes that `tensor_parallel_size` must divide, by their names in an error."""

    @abstractmethod
    def shard(self, group: Group) -> None:
        """Keep only this rank's shard of the weights and of the memory."""
