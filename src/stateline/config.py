"""The engine's settings, once `LLM`'s arguments have been checked."""

from dataclasses import dataclass, field
from typing import Any, Literal

DTypeName = Literal["auto", "float32", "float16", "bfloat16"]


@dataclass(frozen=True)
class EngineConfig:
    """`None` and "auto" leave a choice to the worker, which knows the device and the model."""

    model: str
    revision: str | None = None
    download_dir: str | None = None
    hf_overrides: dict[str, Any] = field(default_factory=dict)
    load_format: Literal["auto", "safetensors", "pt", "dummy"] = "auto"
    dtype: DTypeName = "auto"
    mamba_ssm_cache_dtype: DTypeName = "auto"
    device: Literal["auto", "cpu", "cuda"] = "auto"
    kernels: Literal["auto", "torch", "triton"] = "auto"
    seed: int | None = None
    max_model_len: int | None = None
    max_num_seqs: int | None = None
    max_num_batched_tokens: int | None = None
    gpu_memory_utilization: float = 0.92
    kv_cache_memory_bytes: int | None = None
    enforce_eager: bool = False
    attention_backend: Literal["auto", "triton", "flash_attn", "xformers", "torch"] = "auto"
    max_images: int | None = None  # in one request
