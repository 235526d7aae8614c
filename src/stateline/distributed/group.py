"""Process groups, and the collectives that tensor and pipeline parallelism use."""

from collections import deque
from collections.abc import Sequence
from dataclasses import dataclass, field

import torch
from torch import Tensor
from torch.distributed import ProcessGroup, Work
from torch.distributed.distributed_c10d import AllgatherOptions, AllreduceOptions


@dataclass(frozen=True)
class Group:
    """A process group: the ranks of one tensor-parallel stage, or of one pipeline.

    NCCL's collectives are queued on the current stream, like any kernel. gloo's wait on the host.
    A group without `processes` serves to size a shard, but can't communicate.
    """

    rank: int = 0
    size: int = 1
    processes: ProcessGroup | None = None
    ordered: bool = False  # whether `all_reduce` always sums in the order of the ranks
    _sending: deque[list[tuple[Work, Tensor]]] = field(
        default_factory=deque, init=False, repr=False, compare=False
    )

    @property
    def is_first(self) -> bool:
        return self.rank == 0

    @property
    def is_last(self) -> bool:
        return self.rank == self.size - 1

    @property
    def capturable(self) -> bool:
        """Whether a CUDA graph can hold its collectives."""
        return self.processes is None or self.processes.name() == "nccl"

    def all_reduce(self, x: Tensor) -> Tensor:
        """Sum `x` over the group, in place."""
        if self.size == 1:
            return x
        if self.ordered and self.size > 2:  # two numbers have one sum in either order
            first, *others = self.all_gather(x[..., None]).unbind(-1)
            return x.copy_(sum(others, first.float()))
        assert self.processes
        total, options = x.to(self._transport_device(x)).contiguous(), AllreduceOptions()
        options.asyncOp = False
        _finish(self.processes.allreduce([total], options))
        return x if total is x else x.copy_(total)

    def all_gather(self, x: Tensor) -> Tensor:
        """Every rank's `x`, joined along the last dimension."""
        if self.size == 1:
            return x
        assert self.processes
        own, options = x.to(self._transport_device(x)).contiguous(), AllgatherOptions()
        options.asyncOp = False
        stacked = own.new_empty(self.size * x.numel())
        _finish(self.processes._allgather_base(stacked, own.view(-1), options))
        by_rank = stacked.to(x.device).view(self.size, *x.shape)
        return by_rank.movedim(0, -2).flatten(-2).contiguous()

    def send(self, tensors: Sequence[Tensor], rank: int) -> None:
        """Send copies. This waits for the receiver only once `size` messages are on their way.

        NCCL keeps one queue for both directions between two ranks, so they must agree on its order.
        """
        assert self.processes
        self.flush(keep=self.size - 1)
        copies = [x.to(self._transport_device(x), copy=True).contiguous() for x in tensors]
        self._sending.append([(self.processes.send([x], rank, 0), x) for x in copies])

    def recv(self, tensors: Sequence[Tensor], rank: int) -> None:
        """Fill `tensors` from the next message that `rank` sends."""
        assert self.processes
        for x in tensors:
            in_place = x.device == self._transport_device(x) and x.is_contiguous()
            received = x if in_place else x.new_empty(x.shape, device=self._transport_device(x))
            self.processes.recv([received], rank, 0).wait()
            if not in_place:
                x.copy_(received)

    def flush(self, keep: int = 0) -> None:
        """Wait until all but the last `keep` messages have been received."""
        while len(self._sending) > keep:
            for work, _ in self._sending.popleft():
                work.wait()

    def _transport_device(self, x: Tensor) -> torch.device:
        """Where `x` must be to be sent: gloo takes tensors on the host."""
        return x.device if self.capturable else torch.device("cpu")


def _finish(work: Work | None) -> None:
    if work is not None:  # NCCL returns none for what it has put on the current stream
        work.wait()


@dataclass(frozen=True)
class Ranks:
    """A worker's two groups: the ranks that share its layers, and the pipeline's stages."""

    tensor: Group = Group()
    pipeline: Group = Group()

    @property
    def size(self) -> int:
        return self.tensor.size * self.pipeline.size

    @property
    def capturable(self) -> bool:
        return self.tensor.capturable and self.pipeline.capturable

    def gather(self, number: int) -> list[int]:
        """Every worker's `number`, stage by stage. It goes over gloo, and waits for all of them."""
        if self.size == 1:
            return [number]
        own = torch.tensor([number])
        return self.pipeline.all_gather(self.tensor.all_gather(own)).tolist()


ALONE = Ranks()
