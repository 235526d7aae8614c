"""Sleep's calls to CUDA's driver, made to a stand-in that keeps the documented rules."""

import ctypes
import gc
import mmap
from itertools import count

import pytest
import torch

from stateline import EngineUnavailableError, NotEnoughMemoryError
from tests.engine.parity import make_llm
from tests.rollouts.trainer import answers, reload

driver = pytest.importorskip("cuda.bindings.driver")

from stateline.kernels.cuda import virtual_memory  # noqa: E402

GRANULARITY = 2**16
OK, FULL = driver.CUresult.CUDA_SUCCESS, driver.CUresult.CUDA_ERROR_OUT_OF_MEMORY


class FakeDriver:
    """Its card is the host's memory, and it takes the real package's structures."""

    def __init__(self):
        self.capacity, self.is_idle = 2**30, False
        self.reserved, self.handles, self.mapped, self.accessible = {}, {}, {}, set()
        self._numbers = count(1)

    def __getattr__(self, name):
        assert name.startswith("CU"), f"{name} would reach the real driver"
        return getattr(driver, name)

    @property
    def used(self):
        return sum((self.handles | dict(self.mapped.values())).values())

    def synchronize(self, device):
        self.is_idle = True

    def cuMemGetAllocationGranularity(self, prop, option):
        assert isinstance(option, driver.CUmemAllocationGranularity_flags)
        return OK, GRANULARITY

    def cuMemAddressReserve(self, size, alignment, address, flags):
        assert size % GRANULARITY == alignment % GRANULARITY == address == flags == 0
        pages = mmap.mmap(-1, size)
        start = ctypes.addressof(ctypes.c_char.from_buffer(pages))
        self.reserved[start] = pages
        return OK, driver.CUdeviceptr(start)

    def cuMemCreate(self, size, prop, flags):
        assert size % GRANULARITY == flags == 0
        assert prop.type == driver.CUmemAllocationType.CU_MEM_ALLOCATION_TYPE_PINNED
        self._check_location(prop.location)
        if self.used + size > self.capacity:
            return FULL, None
        self.handles[handle := next(self._numbers)] = size
        return OK, handle

    def cuMemMap(self, address, size, offset, handle, flags):
        assert address not in self.mapped and offset == flags == 0
        assert size == self.handles[handle] == len(self.reserved[address])
        self.mapped[address], self.is_idle = (handle, size), False
        ctypes.memset(address, 0xFF, size)
        return (OK,)

    def cuMemRelease(self, handle):
        del self.handles[handle]
        return (OK,)

    def cuMemSetAccess(self, address, size, descriptions, number):
        (access,) = descriptions
        assert number == 1 and size == self.mapped[address][1]
        assert access.flags == driver.CUmemAccess_flags.CU_MEM_ACCESS_FLAGS_PROT_READWRITE
        self._check_location(access.location)
        self.accessible.add(address)
        return (OK,)

    def cuMemUnmap(self, address, size):
        assert self.is_idle and size == self.mapped.pop(address)[1]
        self.accessible.remove(address)
        ctypes.memset(address, 0xFF, size)
        return (OK,)

    def cuMemAddressFree(self, address, size):
        assert address not in self.mapped and size == len(self.reserved.pop(address))
        return (OK,)

    def _check_location(self, location):
        assert location.type == driver.CUmemLocationType.CU_MEM_LOCATION_TYPE_DEVICE
        assert location.id == 3


class RegionOnTheHost(virtual_memory.CudaRegion):
    def __init__(self, size, device):
        super().__init__(size, torch.device("cuda", 3))

    def as_tensor(self):
        array = self.__cuda_array_interface__
        values = (ctypes.c_uint8 * array["shape"][0]).from_address(array["data"][0])
        values.region = self  # as torch keeps the object that it has made a tensor of
        return torch.frombuffer(values, dtype=torch.uint8)


def test_an_engine_sleeps_wakes_on_a_full_card_and_ends(checkpoint, monkeypatch):
    monkeypatch.setattr(virtual_memory, "driver", card := FakeDriver())
    monkeypatch.setattr(torch.cuda, "synchronize", card.synchronize)
    monkeypatch.setattr("stateline.worker.sleep.sleep_memory.new_region", RegionOnTheHost)
    monkeypatch.setattr("stateline.worker.sleep.sleep_memory._MOVED_AT_ONCE", 2**15)
    llm = make_llm(checkpoint("bamba"), dtype="bfloat16", enable_sleep_mode=True)
    first, awake = answers(llm), card.used
    assert awake > 4 * 2**20 + llm.facts.weight_bytes and len(card.mapped) > 4

    for level in 1, 2:
        llm.sleep(level)
        assert card.used == 0
        card.capacity = 2 * GRANULARITY
        with pytest.raises(NotEnoughMemoryError, match="call wake_up again"):
            llm.wake_up()
        with pytest.raises(EngineUnavailableError, match="asleep"):
            answers(llm)
        card.capacity = awake
        assert llm.wake_up() and card.accessible == card.reserved.keys()
        if level == 2:
            reload(llm)
        assert torch.equal(answers(llm), first)

    llm.sleep(1)
    llm.wake_up(["weights"])
    del llm
    gc.collect()
    assert not (card.reserved or card.handles or card.mapped)
