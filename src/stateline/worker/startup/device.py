"""Resolves the choices that the user left to us: the device, the dtypes and the kernels."""

import os
import subprocess

import torch

from stateline.cache.specs import Precision
from stateline.config.engine import EngineConfig
from stateline.config.host_memory import free_host_bytes
from stateline.console import logger
from stateline.errors import InvalidArgumentError
from stateline.kernels import Kernels
from stateline.kernels.attention_backends import VarlenAttention
from stateline.kernels.cpp import CppKernels
from stateline.kernels.cpp.library import CompilerError, load_library
from stateline.kernels.invariant.cpp_backend import InvariantCppKernels
from stateline.kernels.state_format import arena_dtypes
from stateline.kernels.torch import TorchKernels
from stateline.kernels.torch.gemm import cpu_multiplies
from stateline.layers.weight import weights_of
from stateline.models import Model

_OLDEST_GPU = (8, 0)  # Ampere: the first with bfloat16 GEMMs


def choose_device(config: EngineConfig) -> torch.device:
    if config.device == "cpu" or (config.device == "auto" and not torch.cuda.is_available()):
        return torch.device("cpu")
    if not torch.cuda.is_available():
        raise InvalidArgumentError(
            f"device='cuda', but torch {torch.__version__} finds no CUDA GPU. "
            "Check the driver and that this torch is a CUDA build, or use device='cpu'."
        )
    return torch.device("cuda", torch.cuda.current_device())


def take_launchers_gpu(config: EngineConfig) -> None:
    """Select the GPU that torchrun's LOCAL_RANK names. Some launchers show a process no other."""
    local_rank = os.environ.get("LOCAL_RANK", "")
    if local_rank.isdecimal() and config.device != "cpu" and torch.cuda.is_available():
        torch.cuda.set_device(int(local_rank) % torch.cuda.device_count())


def device_name(device: torch.device) -> str:
    if device.type == "cuda":
        return torch.cuda.get_device_name(device)
    return f"CPU, {torch.get_num_threads()} threads"


def dtype_name(dtype: torch.dtype) -> str:
    return str(dtype).removeprefix("torch.")


def free_bytes(device: torch.device) -> int:
    return torch.cuda.mem_get_info(device)[0] if device.type == "cuda" else free_host_bytes()


def choose_dtypes(
    config: EngineConfig, model: Model, device: torch.device
) -> dict[Precision, torch.dtype]:
    """Resolve "auto" for the model's dtype and for the recurrent state's."""
    dtype = model.dtype or torch.float32
    if config.dtype != "auto":
        dtype = getattr(torch, config.dtype)
    elif dtype == torch.float32 and device.type == "cuda":
        dtype = torch.bfloat16
    elif device.type == "cpu" and not cpu_multiplies(dtype):
        float32_bytes = sum(weight.nbytes(torch.float32) for weight in weights_of(model.decoder))
        fits = 2 * config.data_parallel_size * float32_bytes < free_bytes(device)
        dtype = torch.float32 if fits else dtype
    # A bfloat16 state would drift, and float16 with row scales is as small.
    state = model.state_dtype or (torch.float16 if dtype == torch.bfloat16 else dtype)
    if config.mamba_ssm_cache_dtype != "auto":
        state = getattr(torch, config.mamba_ssm_cache_dtype)
    return arena_dtypes(dtype, state, fp8_kv=config.kv_cache_dtype == "fp8")


def choose_kernels(config: EngineConfig, device: torch.device) -> Kernels:
    name, backend = config.kernels, config.attention_backend
    if name == "auto":
        name = "triton" if device.type == "cuda" or backend == "triton" else "cpp"
    if name == "cpp" and device.type != "cpu":
        raise InvalidArgumentError("kernels='cpp' needs device='cpu'. On a GPU, use 'auto'.")
    if config.batch_invariant and (name == "torch" or backend not in ("auto", "triton")):
        refused = "kernels='torch'" if name == "torch" else f"attention_backend='{backend}'"
        raise InvalidArgumentError(
            f"batch_invariant can't hold with {refused}, whose sums follow the batch's shape. "
            "Leave one out."
        )
    required = config.kernels == "cpp" or config.batch_invariant
    if name == "cpp" and not _builds_cpp(required):
        name = "torch"
    if backend == "triton" and name != "triton":
        raise InvalidArgumentError("attention_backend='triton' needs kernels='triton' or 'auto'.")
    if backend in ("flash_attn", "xformers") and device.type != "cuda":
        raise InvalidArgumentError(
            f"attention_backend='{backend}' needs a CUDA GPU. On the CPU, use 'auto' or 'torch'."
        )
    if name == "triton" and device.type == "cpu" and os.environ.get("TRITON_INTERPRET") != "1":
        raise InvalidArgumentError(
            "The triton kernels need a CUDA GPU, or TRITON_INTERPRET=1 for Triton's slow "
            "interpreter. On the CPU, leave kernels and attention_backend at 'auto'."
        )
    too_old = device.type == "cuda" and torch.cuda.get_device_capability(device) < _OLDEST_GPU
    if name == "triton" and too_old:
        raise InvalidArgumentError(
            f"The Triton kernels need compute capability 8.0, which the {device_name(device)} "
            "lacks. Pass kernels='torch' (slower), or device='cpu'."
        )
    if name == "triton" and device.type == "cuda":
        _start_triton()
    kernels = make_kernels(name, config.batch_invariant)
    if backend == "torch" and name == "cpp":
        kernels.attention = TorchKernels.attention
    elif backend not in ("auto", name):
        kernels.attention = VarlenAttention(backend, paged=kernels.attention)
    return kernels


def make_kernels(name: str, batch_invariant: bool = False) -> Kernels:
    if name == "torch":
        return TorchKernels()
    if name == "cpp":
        return InvariantCppKernels() if batch_invariant else CppKernels()
    # Triton is not installed on every platform.
    from stateline.kernels.invariant.triton_backend import InvariantTritonKernels
    from stateline.kernels.triton import TritonKernels

    return InvariantTritonKernels() if batch_invariant else TritonKernels()


def require_invariance(kernels: Kernels, device: torch.device, dtype: torch.dtype) -> None:
    """Test what the batch-invariant kernels assume of a GPU's tensor cores."""
    if kernels.batch_invariant and device.type == "cuda" and dtype != torch.float32:
        from stateline.kernels.invariant.gemm import require_equal_tilings

        require_equal_tilings(device, dtype)


def _builds_cpp(required: bool) -> bool:
    """Try the compiler now. Unless the C++ kernels were asked for, the CPU runs without them."""
    try:
        load_library("dense", torch.float32, torch.float32)
    except CompilerError as error:
        problem = (
            "The C++ kernels can't be built. They need a compiler with OpenMP, as `c++` or in CXX "
            f"(on Debian or Ubuntu, `apt install g++`), and a writable XDG_CACHE_HOME: {error}."
        )
        if required:
            remedy = "Or pass kernels='torch' (slower), without batch_invariant."
            raise InvalidArgumentError(f"{problem} {remedy}") from error
        logger.warning("%s Running PyTorch's, which decode more slowly.", problem)
        return False
    return True


def _start_triton() -> None:
    """Have Triton build its driver now, so that a missing C compiler shows before weights load."""
    import triton  # not installed on every platform

    try:
        triton.runtime.driver.active.get_current_target()
    except (RuntimeError, OSError, subprocess.CalledProcessError) as error:
        raise InvalidArgumentError(
            "Triton can't build its GPU driver, for which it needs a C compiler and Python's "
            "headers. Install them (on Debian or Ubuntu, `apt install gcc python3-dev`), set CC "
            f"to a compiler, or pass kernels='torch' (slower). Triton said: {error}"
        ) from error
