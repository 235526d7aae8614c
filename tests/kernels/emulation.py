"""Runs a CUDA kernel on the CPU, compiled by the C++ compiler against emulated_ptx.h."""

import ctypes
import shutil
import subprocess
from pathlib import Path
from tempfile import TemporaryDirectory

from stateline.kernels import cuda

SOURCES = Path(cuda.__file__).parent
LAUNCHER = """
static Arguments arguments;
extern "C" void launch(unsigned x, unsigned y, unsigned z, const void* given) {
  gridDim = {x, y, z}, memcpy(&arguments, given, sizeof arguments);
  for (unsigned block = 0; block < x * y * z; block++) {
    blockIdx = {block % x, block / x % y, block / x / y};
    run_block(THREADS, [] { KERNEL(arguments); });
  }
}
"""


class EmulatedKernel:
    """Has the interface of `CudaKernel`."""

    def __init__(self, name, macros):
        definitions = [f"-D{macro}={value}" for macro, value in {**macros, "KERNEL": name}.items()]
        with TemporaryDirectory() as folder:
            shutil.copytree(SOURCES, folder, dirs_exist_ok=True)
            for header in ("ptx", "hopper", "prefill_attention", "scan"):
                emulated = Path(__file__).with_name(f"emulated_{header}.h")
                shutil.copy(emulated, Path(folder, f"{header}.cuh"))
            Path(folder, "main.cpp").write_text(f'#include "{name}.cu"\n{LAUNCHER}')
            options = [
                "-std=c++20",
                "-shared",
                "-fPIC",
                "-fno-gnu-unique",
                "-w",
                "-Wno-psabi",
                "-Og",
                *definitions,
            ]
            subprocess.run(["g++", *options, "main.cpp", "-o", "kernel.so"], cwd=folder, check=True)
            self.library = ctypes.CDLL(f"{folder}/kernel.so")

    def launch(self, grid, arguments):
        self.library.launch(*grid, arguments)
