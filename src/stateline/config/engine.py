"""The engine's settings, once `LLM`'s arguments have been checked."""

from dataclasses import dataclass, field
from typing import Any, Literal

DTypeName = Literal["auto", "float32", "float16", "bfloat16"]
StateDTypeName = Literal[DTypeName, "int8"]
LogprobsMode = Literal["raw_logprobs", "raw_logits", "processed_logprobs", "processed_logits"]

CACHE_BYTES = 2 * 2**30  # an arena's room for cached prefixes: at least this, and on a CPU no more
MOST_REPLICAS = 64  # each has a process on the frontend's machine
MOST_DRAFTS = 8  # with more, a ring's unfolded tokens would overflow the kernels' 16 entries

# Each quantized format's `QuantConfig`, imported when it is needed, by its `quantization` argument.
# vLLM has several names for one format, since its names also choose a kernel.
QUANT_FORMATS = {
    "fp8": "stateline.quantization.fp8:Fp8Config",
    "compressed-tensors": "stateline.quantization.compressed_tensors:CompressedTensorsConfig",
    **dict.fromkeys(
        ("modelopt", "modelopt_fp4", "modelopt_mixed"),
        "stateline.quantization.modelopt:ModelOptConfig",
    ),
    **dict.fromkeys(
        ("gptq", "gptq_marlin", "auto_gptq", "moe_wna16"), "stateline.quantization.gptq:GptqConfig"
    ),
    **dict.fromkeys(("awq", "awq_marlin", "auto_awq"), "stateline.quantization.awq:AwqConfig"),
}


@dataclass(frozen=True)
class SpeculativeConfig:
    """Speculative decoding's settings. Drafts come from `model`, the target's head or n-grams."""

    drafts: int  # tokens proposed in a step
    model: str | None = None
    revision: str | None = None
    shortest_ngram: int = 0
    longest_ngram: int = 0
    adaptive: bool = True
    draft_head: bool = False


@dataclass(frozen=True)
class LoRAConfig:
    """The room that is kept for LoRA adapters."""

    slots: int  # on the device, and so the most adapters in one step
    max_rank: int
    max_expert_rank: int
    cached: int  # in the frontend's memory
    target_modules: tuple[str, ...] = ()  # none: every projection


@dataclass(frozen=True)
class EngineConfig:
    """What the engine and its workers start from.

    `None` and "auto" leave a choice to the worker, which knows the device and the model.
    """

    model: str
    revision: str | None = None
    download_dir: str | None = None
    hf_overrides: dict[str, Any] = field(default_factory=dict)
    load_format: Literal["auto", "safetensors", "pt", "dummy"] = "auto"
    dtype: DTypeName = "auto"
    mamba_ssm_cache_dtype: StateDTypeName = "auto"
    kv_cache_dtype: Literal["auto", "fp8"] = "auto"
    device: Literal["auto", "cpu", "cuda"] = "auto"
    kernels: Literal["auto", "torch", "cpp", "triton"] = "auto"
    seed: int | None = None
    logprobs_mode: LogprobsMode = "raw_logprobs"
    batch_invariant: bool = False
    max_model_len: int | None = None
    max_num_seqs: int | None = None
    max_num_batched_tokens: int | None = None
    gpu_memory_utilization: float = 0.92
    kv_cache_memory_bytes: int | None = None
    enforce_eager: bool = False
    attention_backend: Literal["auto", "triton", "flash_attn", "xformers", "torch"] = "auto"
    max_images: int | None = None  # in one request
    mm_processor_kwargs: dict[str, int] = field(default_factory=dict)  # min_pixels and max_pixels
    language_model_only: bool = False
    enable_prefix_caching: bool = True
    speculative_config: SpeculativeConfig | None = None
    lora: LoRAConfig | None = None
    tensor_parallel_size: int = 1
    pipeline_parallel_size: int = 1
    enable_expert_parallel: bool = False
    data_parallel_size: int = 1  # replicas
    data_parallel_rank: int = 0  # which of them this engine is
    distributed_executor_backend: Literal["auto", "uni", "mp", "ray", "external_launcher"] = "auto"
    quantization: str | None = None  # one of QUANT_FORMATS
    cpu_offload_gb: float = 0.0  # GiB of each GPU's weights
    kv_offloading_size: float = 0.0  # GiB of host memory for the prefix cache, over all ranks
    enable_sleep_mode: bool = False
    worker_extension_cls: str | None = None

    @property
    def num_devices(self) -> int:
        """The ranks of all replicas together."""
        return self.tensor_parallel_size * self.pipeline_parallel_size * self.data_parallel_size

    @property
    def drafts(self) -> int:
        return self.speculative_config.drafts if self.speculative_config else 0

    @property
    def uses_draft_head(self) -> bool:
        return bool(self.speculative_config and self.speculative_config.draft_head)

    def parallelism_notes(self) -> list[str]:
        """Say what replicas and ranks hold, which differs from vLLM, for the log and `plan`."""
        notes, ranks = [], self.tensor_parallel_size
        if (replicas := self.data_parallel_size) > 1:
            notes.append(
                f"{replicas} replicas each hold the whole model, and share no experts. "
                "Memory and limits are for each."
            )
        if self.enable_expert_parallel and ranks > 1:
            notes.append(f"Each of the {ranks} tensor-parallel ranks holds whole experts.")
        elif self.enable_expert_parallel:
            notes.append("Experts are split only if tensor_parallel_size is above 1.")
        return notes
