from dataclasses import dataclass

from torch import Tensor
from torch.distributed import ProcessGroup


@dataclass(frozen=True)
class Group:
    """Workers that act together. One without `processes` serves to size a share, but can't talk."""

    rank: int = 0
    size: int = 1
    processes: ProcessGroup | None = None

    @property
    def capturable(self) -> bool:
        """Whether a CUDA graph can hold its collectives."""
        return self.processes is None or self.processes.name() == "nccl"

    def all_reduce(self, x: Tensor) -> Tensor:
        """Sum `x` over the group, in place."""
        if self.size > 1:
            assert self.processes
            self.processes.allreduce([x]).wait()
        return x


@dataclass(frozen=True)
class Ranks:
    """A worker's place: among those that share its layers, and among the pipeline's stages."""

    tensor: Group = Group()
    pipeline: Group = Group()


ALONE = Ranks()
