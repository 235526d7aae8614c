"""Compiles a CUDA C++ kernel of this folder, keeps it in Triton's cache, and launches it."""

import ctypes
from collections.abc import Mapping
from functools import lru_cache
from hashlib import sha256
from pathlib import Path
from typing import Any

import torch
from cuda.bindings import driver, nvrtc
from triton.runtime.cache import get_cache_manager

from stateline.kernels.triton.pdl import with_pdl

_FOLDER = Path(__file__).parent


class CudaKernel:
    """The kernel `name` of `name`.cu, loaded on the current device. It takes one struct."""

    def __init__(self, name: str, macros: Mapping[str, object], threads: int, shared: int) -> None:
        major, minor = torch.cuda.get_device_capability()
        binary = compile_kernel(name, macros, 10 * major + minor)
        module = _checked(driver.cuModuleLoadData(binary))
        self.function = _checked(driver.cuModuleGetFunction(module, name.encode()))
        most_shared = driver.CUfunction_attribute.CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES
        _checked(driver.cuFuncSetAttribute(self.function, most_shared, shared))

        pdl = driver.CUlaunchAttribute()
        pdl.id = driver.CUlaunchAttributeID.CU_LAUNCH_ATTRIBUTE_PROGRAMMATIC_STREAM_SERIALIZATION
        pdl.value.programmaticStreamSerializationAllowed = 1
        self.config = config = driver.CUlaunchConfig()
        config.blockDimX, config.blockDimY, config.blockDimZ = threads, 1, 1
        config.sharedMemBytes = shared
        config.attrs, config.numAttrs = [pdl], int(with_pdl()["launch_pdl"])

    def launch(self, grid: tuple[int, int, int], arguments: bytes) -> None:
        config, pointer = self.config, ctypes.c_char_p(arguments)
        config.gridDimX, config.gridDimY, config.gridDimZ = grid
        config.hStream = torch.cuda.current_stream().cuda_stream
        _checked(driver.cuLaunchKernelEx(config, self.function, ctypes.addressof(pointer), 0))


@lru_cache(maxsize=1024)
def tensor_map(
    address: int, shape: tuple[int, ...], strides: tuple[int, ...], box: tuple[int, ...]
) -> bytes:
    """Describe 16-bit elements to TMA, which will copy a `box` at a time in the 128-byte swizzle.

    The innermost dimension comes first, and has no stride. The others' are in bytes.
    """
    # The map must be aligned to 64 bytes, and that of CUDA's bindings isn't.
    room, rank = ctypes.create_string_buffer(128 + 64), len(shape)
    aligned = ctypes.c_void_p((ctypes.addressof(room) + 63) & -64)
    wide, narrow = ctypes.c_uint64 * rank, ctypes.c_uint32 * rank
    status = ctypes.CDLL("libcuda.so.1").cuTensorMapEncodeTiled(
        aligned, driver.CUtensorMapDataType.CU_TENSOR_MAP_DATA_TYPE_UINT16.value, rank,
        ctypes.c_void_p(address), wide(*shape), wide(*strides), narrow(*box), narrow(*[1] * rank),
        driver.CUtensorMapInterleave.CU_TENSOR_MAP_INTERLEAVE_NONE.value,
        driver.CUtensorMapSwizzle.CU_TENSOR_MAP_SWIZZLE_128B.value,
        driver.CUtensorMapL2promotion.CU_TENSOR_MAP_L2_PROMOTION_L2_128B.value,
        driver.CUtensorMapFloatOOBfill.CU_TENSOR_MAP_FLOAT_OOB_FILL_NONE.value,
    )  # fmt: skip
    _checked((driver.CUresult(status),))
    return ctypes.string_at(aligned, 128)


def compile_kernel(name: str, macros: Mapping[str, object], capability: int) -> bytes:
    """Return the machine code for a card, which need not be present."""
    target = "sm_90a" if capability == 90 else f"sm_{capability}"  # wgmma needs the "a"
    source = source_of(name, macros)
    headers = [path.read_text() for path in sorted(_FOLDER.glob("*.cuh"))]
    key = sha256(repr((source, headers, target, nvrtc.nvrtcVersion())).encode()).hexdigest()
    cache, file_name = get_cache_manager(key), f"{name}.cubin"
    path = cache.get_file(file_name) or cache.put(_compile(name, source, target), file_name)
    return Path(path).read_bytes()


def source_of(name: str, macros: Mapping[str, object]) -> str:
    definitions = "".join(f"#define {macro} {value}\n" for macro, value in macros.items())
    return definitions + (_FOLDER / f"{name}.cu").read_text()


def _compile(name: str, source: str, target: str) -> bytes:
    program = _checked(nvrtc.nvrtcCreateProgram(source.encode(), name.encode(), 0, [], []))
    options = [f"--gpu-architecture={target}", f"--include-path={_FOLDER}", "--std=c++17"]
    (status,) = nvrtc.nvrtcCompileProgram(program, len(options), [*map(str.encode, options)])
    if status:
        log = bytes(_checked(nvrtc.nvrtcGetProgramLogSize(program)))
        nvrtc.nvrtcGetProgramLog(program, log)
        raise RuntimeError(f"NVRTC can't compile {name} for {target}:\n{log.decode()}")
    binary = bytes(_checked(nvrtc.nvrtcGetCUBINSize(program)))
    _checked(nvrtc.nvrtcGetCUBIN(program, binary))
    _checked(nvrtc.nvrtcDestroyProgram(program))
    return binary


def _checked(returned: tuple[Any, ...]) -> Any:
    """CUDA's bindings return a status, and then any result."""
    if returned[0]:
        raise RuntimeError(f"CUDA error: {returned[0].name}")
    return returned[-1]
