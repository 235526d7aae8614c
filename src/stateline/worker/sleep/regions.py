"""Ranges of addresses whose memory can be given back: the interface, and the CPU's."""

import mmap
from typing import Protocol

import torch
from torch import Tensor

from stateline.errors import InvalidArgumentError


class Region(Protocol):
    """It starts mapped. Either call may be repeated, and `unmap` loses the bytes."""

    def as_tensor(self) -> Tensor: ...
    def map(self) -> None: ...
    def unmap(self) -> None: ...


class CpuRegion:
    """Anonymous pages, which the system supplies as they are touched."""

    def __init__(self, size: int) -> None:
        self._pages = mmap.mmap(-1, size, flags=mmap.MAP_PRIVATE)

    def as_tensor(self) -> Tensor:
        return torch.frombuffer(self._pages, dtype=torch.uint8)

    def map(self) -> None:
        pass

    def unmap(self) -> None:
        self._pages.madvise(mmap.MADV_DONTNEED)


def new_region(size: int, device: torch.device) -> Region:
    if device.type == "cpu":
        return CpuRegion(size)
    try:
        from stateline.kernels.cuda.virtual_memory import CudaRegion
    except ImportError as error:
        raise InvalidArgumentError(
            f"enable_sleep_mode needs cuda-bindings on a GPU: pip install cuda-bindings ({error})."
        ) from error
    return CudaRegion(size, device)
