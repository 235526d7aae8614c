"""Resolves the choices that the user left to us: the device, the dtypes and the kernels."""

import importlib
import os
from pathlib import Path
from typing import cast

import psutil
import torch

from stateline.cache.layout import Precision
from stateline.config import EngineConfig
from stateline.errors import InvalidArgumentError
from stateline.kernels import Kernels
from stateline.kernels.backends import with_backend
from stateline.layers.weight import weights_of
from stateline.models import Model

_CONTAINER_LIMIT = Path("/sys/fs/cgroup/memory.max")
_OLDEST_GPU = (8, 0)  # Ampere: the first with bfloat16 products


def choose_device(config: EngineConfig) -> torch.device:
    if config.device == "cpu" or (config.device == "auto" and not torch.cuda.is_available()):
        return torch.device("cpu")
    if not torch.cuda.is_available():
        raise InvalidArgumentError(
            f"device='cuda', but torch {torch.__version__} finds no CUDA GPU. "
            "Check the driver and that this torch is a CUDA build, or use device='cpu'."
        )
    return torch.device("cuda", torch.cuda.current_device())


def device_name(device: torch.device) -> str:
    if device.type == "cuda":
        return torch.cuda.get_device_name(device)
    return f"CPU, {torch.get_num_threads()} threads"


def free_bytes(device: torch.device) -> int:
    if device.type == "cuda":
        return torch.cuda.mem_get_info(device)[0]
    available = psutil.virtual_memory().available  # the whole machine's, even in a container
    if _CONTAINER_LIMIT.exists() and (limit := _CONTAINER_LIMIT.read_text().strip()) != "max":
        return min(available, int(limit) - psutil.Process().memory_info().rss)
    return available


def choose_dtypes(
    config: EngineConfig, model: Model, device: torch.device
) -> dict[Precision, torch.dtype]:
    dtype = model.dtype or torch.float32
    if config.dtype != "auto":
        dtype = getattr(torch, config.dtype)
    elif dtype == torch.float32 and device.type == "cuda":
        dtype = torch.bfloat16
    elif device.type == "cpu" and not _cpu_multiplies(dtype):
        wide_bytes = sum(weight.nbytes(torch.float32) for weight in weights_of(model.decoder))
        dtype = torch.float32 if 2 * wide_bytes < free_bytes(device) else dtype
    state = model.state_dtype or dtype
    if config.mamba_ssm_cache_dtype != "auto":
        state = getattr(torch, config.mamba_ssm_cache_dtype)
    return {"model": dtype, "state": state, "float32": torch.float32}


def _cpu_multiplies(dtype: torch.dtype) -> bool:
    """Without instructions for a 16-bit dtype, float32 is several times faster."""
    if dtype == torch.float32 or not torch.backends.mkldnn.is_available():
        return dtype == torch.float32
    name = "bf16" if dtype == torch.bfloat16 else "fp16"
    return getattr(torch.ops.mkldnn, f"_is_mkldnn_{name}_supported")()


def choose_kernels(config: EngineConfig, device: torch.device) -> tuple[str, Kernels]:
    name, backend = config.kernels, config.attention_backend
    if name == "auto":
        name = "triton" if device.type == "cuda" or backend == "triton" else "torch"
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
    kernels = cast(Kernels, importlib.import_module(f"stateline.kernels.{name}"))
    return name, kernels if backend in ("auto", name) else with_backend(kernels, backend)
