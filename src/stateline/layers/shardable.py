from abc import ABC, abstractmethod
from collections.abc import Mapping

from torch import nn

from stateline.distributed import Group


class Shardable(nn.Module, ABC):
    """A layer that ranks can share. Each still takes the whole input, and gives the whole output.

    It is built whole, and split once, before anything is loaded, and after the layers inside it.
    """

    @property
    @abstractmethod
    def sharded_sizes(self) -> Mapping[str, int]:
        """How many there are of each thing that the ranks must get equal numbers of."""

    @abstractmethod
    def shard(self, group: Group) -> None:
        """Keep one rank's share of the weights and of the memory."""
