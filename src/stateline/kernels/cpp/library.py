"""Compiles a C++ file of this folder for this processor, keeps it on disk, and calls into it."""

import ctypes
import os
import struct
import subprocess
from collections.abc import Callable
from functools import cache
from hashlib import sha256
from pathlib import Path
from tempfile import TemporaryDirectory

import torch

from stateline.kernels.state_format import LEAST_INT8_SCALE, ROW_EXPONENT

_FOLDER = Path(__file__).parent
# Not -ffast-math, which would hide the NaNs that the sampler looks for.
_OPTIONS = (
    "-std=gnu++17 -O3 -march=native -fopenmp -fno-math-errno -fno-trapping-math -shared -fPIC"
)


class CompilerError(Exception):
    """There is no C++ compiler with OpenMP, or nowhere to keep its output."""


@cache
def kernel(file: str, name: str, dtype: torch.dtype, second: torch.dtype) -> Callable[..., None]:
    """The function `name`, to be called with its struct's fields: floats, and ints for the rest."""
    function, layout = getattr(load_library(file, dtype, second), name), None
    function.restype = None

    def launch(*fields: float) -> None:
        nonlocal layout
        layout = layout or struct.Struct("".join("d" if type(f) is float else "q" for f in fields))
        function(layout.pack(*fields))

    return launch


@cache
def load_library(file: str, dtype: torch.dtype, second: torch.dtype) -> ctypes.CDLL:
    first_name, second_name = (str(each).removeprefix("torch.") for each in (dtype, second))
    macros = {"T": first_name, "U": second_name, "ROW_EXPONENT": ROW_EXPONENT}
    macros["LEAST_INT8_SCALE"] = LEAST_INT8_SCALE
    definitions = [f"-D{macro}={value}" for macro, value in macros.items()]
    sources = [(_FOLDER / name).read_text() for name in (f"{file}.cpp", "common.h")]
    key = sha256(repr((sources, definitions, _OPTIONS, _target())).encode()).hexdigest()
    folder = Path(os.environ.get("XDG_CACHE_HOME") or "~/.cache", "stateline").expanduser()
    path = folder / f"{file}-{key[:32]}.so"
    try:
        if not path.exists():
            folder.mkdir(parents=True, exist_ok=True)
            with TemporaryDirectory(dir=folder) as scratch:  # another rank may be compiling too
                _run_compiler(*definitions, str(_FOLDER / f"{file}.cpp"), "-o", f"{scratch}/out")
                Path(scratch, "out").replace(path)
        return ctypes.CDLL(str(path))
    except OSError as error:
        raise CompilerError(str(error)) from error


@cache
def _target() -> str:
    """The compiler's version and this processor's instructions. Machines may share the cache."""
    return _run_compiler("-E", "-dM", "-x", "c++", os.devnull)


def _run_compiler(*arguments: str) -> str:
    command = [os.environ.get("CXX") or "c++", *_OPTIONS.split(), *arguments]
    try:
        return subprocess.run(command, capture_output=True, text=True, check=True).stdout
    except OSError as error:
        raise CompilerError(str(error)) from error
    except subprocess.CalledProcessError as error:
        raise CompilerError(error.stderr.strip()) from error
