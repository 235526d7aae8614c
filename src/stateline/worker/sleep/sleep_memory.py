"""Holds a worker's large tensors in regions, and saves or discards each as it sleeps."""

from collections.abc import Collection, Iterable, Iterator
from dataclasses import dataclass

import torch
from torch import Tensor

from stateline.config.rollouts import MemoryTag
from stateline.errors import NotEnoughMemoryError
from stateline.worker.sleep.regions import Region, new_region
from stateline.worker.startup.device import free_bytes
from stateline.worker.startup.sizing import readable

_ALIGNMENT = 512  # bytes, as torch's allocator gives them
_MOVED_AT_ONCE = 2**29  # bytes, which are held twice while they move into their region


@dataclass
class _Allocation:
    region: Region
    bytes: Tensor
    tag: MemoryTag
    survives: int  # the deepest level of sleep that keeps its contents; 0 for scratch
    is_asleep: bool = False
    backup: Tensor | None = None


class SleepMemory:
    """All that `sleep` gives back. Addresses never change, so tensors and graphs stay valid."""

    def __init__(self, device: torch.device) -> None:
        self.device = device
        self._allocations: list[_Allocation] = []

    @property
    def nbytes(self) -> int:
        return sum(len(each.bytes) for each in self._allocations)

    @property
    def sleeping_tags(self) -> list[MemoryTag]:
        return sorted({each.tag for each in self._allocations if each.is_asleep})

    def allocate(self, size: int, tag: MemoryTag, survives: int = 0) -> Tensor:
        """Return so many bytes, uninitialised."""
        region = new_region(size, self.device)
        self._allocations.append(_Allocation(region, region.as_tensor(), tag, survives))
        return self._allocations[-1].bytes[:size]

    def adopt(self, tensors: Iterable[Tensor], tag: MemoryTag, survives: int = 0) -> None:
        """Move contiguous tensors into regions, before any view or graph has been made of them."""
        movable = [x for x in tensors if x.device == self.device and x.numel() and not x.is_mkldnn]
        for group in _groups(movable):
            sizes = [x.nbytes + -x.nbytes % _ALIGNMENT for x in group]
            places = self.allocate(sum(sizes), tag, survives).split(sizes)
            for x, place in zip(group, places, strict=True):
                moved = place[: x.nbytes].view(x.dtype).view(x.shape)
                x.set_(moved.copy_(x) if survives else moved)
            self._empty_cache()

    def sleep(self, level: int) -> None:
        """Unmap every region, having copied to the host those that survive `level`."""
        saved = [
            each for each in self._allocations if each.survives >= level and not each.is_asleep
        ]
        if self.device.type == "cuda":
            _require_host_memory(sum(len(each.bytes) for each in saved))
        for each in self._allocations:
            if each.survives < level:
                each.backup = None
            elif not each.is_asleep:
                each.backup = each.bytes.to("cpu", copy=True)
            each.is_asleep = True
            each.region.unmap()
        self._empty_cache()

    def wake_up(self, tags: Collection[MemoryTag]) -> None:
        """Map the regions again. If memory runs out, a later call goes on from there."""
        self._empty_cache()  # a trainer in this process may have left the card to torch's cache
        sleeping = [each for each in self._allocations if each.is_asleep and each.tag in tags]
        for each in sleeping:
            try:
                each.region.map()
            except torch.OutOfMemoryError as error:
                needed = sum(len(each.bytes) for each in sleeping if each.is_asleep)
                raise NotEnoughMemoryError(
                    f"Waking up needs another {readable(needed)} of {self.device}, which has "
                    f"{readable(free_bytes(self.device))} free. Free some, and call wake_up again."
                ) from error
            if each.backup is not None:
                each.bytes.copy_(each.backup)
            elif each.survives:
                each.bytes.zero_()  # loading never writes a weight's padding
            each.is_asleep, each.backup = False, None

    def _empty_cache(self) -> None:
        if self.device.type == "cuda":
            torch.cuda.empty_cache()


def _groups(tensors: list[Tensor]) -> Iterator[list[Tensor]]:
    group, size = [], 0
    for x in tensors:
        group.append(x)
        if (size := size + x.nbytes) >= _MOVED_AT_ONCE or x is tensors[-1]:
            yield group
            group, size = [], 0


def _require_host_memory(needed: int) -> None:
    if needed > (free := free_bytes(torch.device("cpu"))):
        raise NotEnoughMemoryError(
            f"Sleeping puts {readable(needed)} of weights on the host, which has only "
            f"{readable(free)} free. Free some, or sleep at level 2, which discards them."
        )
