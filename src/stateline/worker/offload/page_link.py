"""Copies whole pages between the arena and the host: by DMA for a GPU, and at once on a CPU."""

import ctypes
from collections.abc import Callable
from typing import Any, Protocol

import numpy as np
import torch
from torch import Tensor

from stateline.errors import InvalidArgumentError
from stateline.worker.offload.host_link import HostLink

# A CUmemcpyAttributes: read the source in stream order, no hints of location, and prefer to
# overlap with compute, which asks for the copy engines.
_ATTRIBUTES = np.array([1, 0, 0, 0, 0, 1], np.uint32)


class CopyEvent(Protocol):
    def query(self) -> bool:
        """Whether the copies before it have ended."""


class PageLink(Protocol):
    """Runs copies in order, each after the work that the device has been given so far."""

    def pin(self, size: int) -> Tensor: ...

    def copy(self, target: Tensor, to: list[int], source: Tensor, pages: list[int]) -> None:
        """Start `target[to] = source[pages]`."""

    def record(self) -> CopyEvent: ...

    def wait(self, event: Any, /) -> None:
        """Hold back all the work queued from now on, until an event from `record`."""


class DmaLink(HostLink):
    """A GPU's link. One call copies any number of scattered pages, and takes no SM from a step."""

    def __init__(self, device: torch.device) -> None:
        super().__init__(device, "kv_offloading_size")
        self._memcpy_batch = _find_memcpy_batch()

    def copy(self, target: Tensor, to: list[int], source: Tensor, pages: list[int]) -> None:
        self.stream.wait_stream(torch.cuda.current_stream(self.device))
        ranges = address_ranges(target, to, source, pages)
        self._memcpy_batch(*ranges, self.stream.cuda_stream)

    def record(self) -> torch.cuda.Event:
        return self.stream.record_event()


class CpuLink:
    """A CPU's link. Each copy ends before `copy` returns, so it is its own event."""

    def pin(self, size: int) -> Tensor:
        return torch.empty(size, dtype=torch.uint8)

    def copy(self, target: Tensor, to: list[int], source: Tensor, pages: list[int]) -> None:
        for addresses in zip(*address_ranges(target, to, source, pages), strict=True):
            ctypes.memmove(*map(int, addresses))

    def record(self) -> "CpuLink":
        return self

    def query(self) -> bool:
        return True

    def wait(self, event: CopyEvent) -> None:
        pass


def address_ranges(
    target: Tensor, to: list[int], source: Tensor, pages: list[int]
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Return the targets, sources and sizes of the copies, with neighbouring pages merged."""
    both, page_bytes = np.array([to, pages], np.int64), target.shape[1]
    firsts = np.flatnonzero((np.diff(both, prepend=-2) != 1).any(0))
    targets, sources = both[:, firsts] * page_bytes
    sizes = np.diff(firsts, append=len(to)) * page_bytes
    return target.data_ptr() + targets, source.data_ptr() + sources, sizes


def _find_memcpy_batch() -> Callable[[np.ndarray, np.ndarray, np.ndarray, int], None]:
    """Wrap the driver's cuMemcpyBatchAsync, which torch doesn't expose."""
    try:
        function = ctypes.CDLL("libcuda.so.1").cuMemcpyBatchAsync  # with CUDA 12.8's signature
    except AttributeError:
        raise InvalidArgumentError(
            "kv_offloading_size needs NVIDIA's driver 570 (CUDA 12.8) or later. "
            "Update the driver, or leave it out."
        ) from None
    array, size = np.ctypeslib.ndpointer(flags="C"), ctypes.c_size_t
    function.argtypes = [array, array, array, size, array, array, size, array, ctypes.c_void_p]

    def memcpy_batch(to: np.ndarray, sources: np.ndarray, sizes: np.ndarray, stream: int) -> None:
        first_copy, failed_copy = np.zeros((2, 1), np.int64)  # all have the same attributes
        arguments = to, sources, sizes, len(sizes), _ATTRIBUTES, first_copy, 1, failed_copy, stream
        if status := function(*arguments):
            raise RuntimeError(f"cuMemcpyBatchAsync failed with CUDA error {status}.")

    return memcpy_batch
