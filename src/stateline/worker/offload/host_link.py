"""Copies from pinned host memory on a stream of their own. A CUDA graph can hold them."""

import mmap
import weakref

import torch
from torch import Tensor

from stateline.errors import InvalidArgumentError, NotEnoughMemoryError


class HostLink:
    """Asynchronous copies from the host to the device. Tests have a stand-in that needs no GPU."""

    def __init__(self, device: torch.device, argument: str = "cpu_offload_gb") -> None:
        if device.type != "cuda":
            raise InvalidArgumentError(
                "cpu_offload_gb moves weights from a GPU to the host, but this engine runs on the "
                "CPU, where they all are already. Leave it out; quantization='fp8' makes them "
                "smaller."
            )
        self.device = device
        self.argument = argument  # the user's, which asked for the memory
        self.stream = torch.cuda.Stream(device)
        self.fence = torch.zeros(1, dtype=torch.int32, device=device)
        self.held: list[Tensor] = []
        weakref.finalize(self, _release, device, self.held).atexit = False

    def pin(self, size: int) -> Tensor:
        """Allocate pinned bytes. torch would round up to a power of two, and never free them."""
        pages = mmap.mmap(-1, size, flags=mmap.MAP_PRIVATE)
        memory = torch.frombuffer(pages, dtype=torch.uint8).zero_()
        if status := int(torch.cuda.cudart().cudaHostRegister(memory.data_ptr(), size, 0)):
            raise NotEnoughMemoryError(
                f"The host can't pin the memory for {self.argument} (CUDA error {status}). "
                "Lower it, or free some of the host's memory."
            )
        self.held.append(memory)
        return memory

    def on_device(self, *shape: int) -> Tensor:
        self.held.append(torch.empty(shape, dtype=torch.uint8, device=self.device))
        return self.held[-1]

    def fetch(self, target: Tensor, source: Tensor) -> torch.cuda.Event:
        """Copy at some time after all the work queued so far. Return a ticket for `wait`."""
        self.stream.wait_stream(torch.cuda.current_stream(self.device))
        with torch.cuda.stream(self.stream):
            target.copy_(source, non_blocking=True)
        return self.stream.record_event()

    def wait(self, ticket: torch.cuda.Event) -> None:
        """Hold back all the work queued from now on, until that copy has ended."""
        torch.cuda.current_stream(self.device).wait_event(ticket)
        # Under PDL (kernels/triton/pdl.py), our kernels start early and read their weights at
        # once. This one has no PDL, so none after it can start before the copy has ended.
        self.fence.add_(1)


def _release(device: torch.device, held: list[Tensor]) -> None:
    torch.cuda.synchronize(device)  # a copy may still be under way
    for memory in held:
        if memory.is_cpu:
            torch.cuda.cudart().cudaHostUnregister(memory.data_ptr())
