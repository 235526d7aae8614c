"""GPU memory that can be given back while its addresses stay, so that CUDA graphs remain valid."""

import sys
from collections.abc import Callable
from typing import Any

import torch
from cuda.bindings import driver
from torch import Tensor


class CudaRegion:
    """A reserved range of addresses, with the card's memory mapped behind it or not.

    Its tensors keep it alive. Nothing may touch them while it is unmapped.
    """

    def __init__(self, size: int, device: torch.device) -> None:
        self.device, self._address, self._is_mapped = device, 0, False
        torch.cuda.synchronize(device)  # makes torch's context this thread's
        self._kind, self._access = driver.CUmemAllocationProp(), driver.CUmemAccessDesc()
        self._kind.type = driver.CUmemAllocationType.CU_MEM_ALLOCATION_TYPE_PINNED
        self._access.flags = driver.CUmemAccess_flags.CU_MEM_ACCESS_FLAGS_PROT_READWRITE
        for location in self._kind.location, self._access.location:
            location.type = driver.CUmemLocationType.CU_MEM_LOCATION_TYPE_DEVICE
            location.id = device.index
        least = driver.CUmemAllocationGranularity_flags.CU_MEM_ALLOC_GRANULARITY_MINIMUM
        granularity = _checked(driver.cuMemGetAllocationGranularity(self._kind, least))
        self.size = size + -size % granularity
        self._address = int(_checked(driver.cuMemAddressReserve(self.size, granularity, 0, 0)))
        self.map()

    def __del__(self, exiting: Callable[[], bool] = sys.is_finalizing) -> None:
        if self._address and not exiting():
            self.unmap()
            _checked(driver.cuMemAddressFree(self._address, self.size))

    @property
    def __cuda_array_interface__(self) -> dict[str, object]:
        data = self._address, False  # False: it isn't read-only
        return {"shape": (self.size,), "typestr": "|u1", "data": data, "version": 2}

    def as_tensor(self) -> Tensor:
        return torch.as_tensor(self, device=self.device)

    def map(self) -> None:
        if not self._is_mapped:
            handle = _checked(driver.cuMemCreate(self.size, self._kind, 0))
            try:
                _checked(driver.cuMemMap(self._address, self.size, 0, handle, 0))
                self._is_mapped = True
            finally:  # the mapping keeps the memory, and unmapping then frees it
                _checked(driver.cuMemRelease(handle))
        _checked(driver.cuMemSetAccess(self._address, self.size, [self._access], 1))

    def unmap(self) -> None:
        if self._is_mapped:
            torch.cuda.synchronize(self.device)  # the driver doesn't wait for running kernels
            _checked(driver.cuMemUnmap(self._address, self.size))
            self._is_mapped = False


def _checked(returned: tuple[Any, ...]) -> Any:
    """CUDA's bindings return a status, and then any result."""
    if status := returned[0]:
        is_full = status == driver.CUresult.CUDA_ERROR_OUT_OF_MEMORY
        raise (torch.OutOfMemoryError if is_full else RuntimeError)(f"CUDA error: {status.name}")
    return returned[-1]
