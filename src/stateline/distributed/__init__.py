"""Which part of a model a worker holds, and how it talks to those that hold the rest."""

from stateline.distributed.group import ALONE, Group, Ranks
from stateline.distributed.shard import Shard

__all__ = ["ALONE", "Group", "Ranks", "Shard"]
