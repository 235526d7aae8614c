"""How a worker talks to the others that hold the rest of its model."""

from stateline.distributed.group import ALONE, Group, Ranks

__all__ = ["ALONE", "Group", "Ranks"]
