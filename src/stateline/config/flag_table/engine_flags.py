"""The flags that every command and `LLM` obey. `Settings` and `EngineConfig` hold their values."""

from collections.abc import Callable, Mapping
from functools import partial
from typing import Any, get_args

from stateline.config import checks
from stateline.config.engine import (
    MOST_REPLICAS,
    QUANT_FORMATS,
    DTypeName,
    LogprobsMode,
    StateDTypeName,
)
from stateline.config.flag_table.kinds import Obeyed
from stateline.config.lora_arguments import HIGHEST_RANK, MOST_LORAS
from stateline.config.speculation import check_speculation
from stateline.errors import UnsupportedArgumentError

_AREAS_IN_SIZE = {"shortest_edge": "min_pixels", "longest_edge": "max_pixels"}
_VLLM_BACKENDS = (
    *("cpu_attn", "flash_attn_diffkv", "flex_attention", "triton_attn_diffkv", "triton_flash_attn"),
    *("flashinfer", "flashinfer_ts", "triton_flashinfer"),
    *(
        "cutlass_mla",
        "flash_attn_mla",
        "flashinfer_mla",
        "flashmla",
        "tokenspeed_mla",
        "triton_mla",
    ),
)


def _dtype(name: str, value: object, choices: tuple[str, ...] = get_args(DTypeName)) -> str:
    spelling = str(value).removeprefix("torch.")  # reads a torch.dtype without importing torch
    aliases = {"half": "float16", "float": "float32", "fp8_e4m3": "fp8", "float8_e4m3fn": "fp8"}
    return checks.one_of(name, aliases.get(spelling, spelling), choices)


def _backend(name: str, value: object) -> str:
    spelling = str(getattr(value, "name", value)).lower()  # vLLM also takes a member of its enum
    spelling = spelling.removesuffix("_vllm_v1")
    spelling = {"triton_attn": "triton", "torch_sdpa": "torch"}.get(spelling, spelling)
    return checks.one_of(name, spelling, ("auto", "triton", "flash_attn", "xformers", "torch"))


def _image_limit(name: str, value: object) -> int | None:
    if not isinstance(value, Mapping):
        raise checks.invalid(name, 'a dict such as {"image": 4}', value)
    # Beside a count, vLLM takes sizes for its profile run. Ours uses the largest image.
    counts = {
        kind: limit["count"] if isinstance(limit, Mapping) and "count" in limit else limit
        for kind, limit in value.items()
    }
    if others := [kind for kind, count in counts.items() if kind != "image" and count]:
        raise UnsupportedArgumentError(
            f"{name} allows {others[0]!r}, but only 'image' is supported. Leave it out."
        )
    return checks.optional_integer(f"{name}['image']", counts.get("image"), low=0)


def _image_areas(name: str, value: object) -> dict[str, int]:
    """Return `min_pixels` and `max_pixels`, which win over the same limits in `size`."""
    given = {key: it for key, it in checks.mapping(name, value).items() if it is not None}
    checks.other_arguments(name, given, {}, [*_AREAS_IN_SIZE.values(), "size"])
    size = checks.mapping(f"{name}['size']", given.pop("size", {}))
    checks.other_arguments(f"{name}['size']", size, {}, _AREAS_IN_SIZE)
    areas = {_AREAS_IN_SIZE[edge]: area for edge, area in size.items()} | given
    return {key: checks.integer(f"{name}['{key}']", it, 1, 2**40) for key, it in areas.items()}


def _model_length(name: str, value: object) -> int | None:
    if value == "auto" or checks.integer(name, value) == -1:  # what fits, which is the default
        return None
    return checks.integer(name, value, low=1)


def _choice(*choices: str) -> Callable[[str, Any], str]:
    return partial(checks.one_of, choices=choices)


def _generation_config(name: str, value: object) -> str:
    return str(value) if value in ("auto", "vllm") else checks.folder(name, value)


_count = partial(checks.integer, low=1)
_rank = partial(checks.integer, low=1, high=HIGHEST_RANK)
_fraction = partial(checks.number, low=0, high=1, exclude_low=True)

ENGINE_FLAGS = {
    "revision": Obeyed(checks.text, str, "The model's branch, tag or commit on the hub."),
    "download_dir": Obeyed(checks.name_or_path, str, "Where to keep downloads."),
    "tokenizer": Obeyed(checks.name_or_path, str, "Another tokenizer's hub name or folder."),
    "tokenizer_revision": Obeyed(checks.text, str, "The tokenizer's branch, tag or commit."),
    "skip_tokenizer_init": Obeyed(checks.flag, bool, "Load no tokenizer: token ids only."),
    "load_format": Obeyed(
        _choice("auto", "safetensors", "pt", "dummy"),
        str,
        "auto, safetensors, pt, or dummy for random weights.",
        ignored_values=("fastsafetensors", "hf", "instanttensor", "npcache", "runai_streamer"),
    ),
    "hf_overrides": Obeyed(checks.mapping, dict, "Values that replace config.json's."),
    "dtype": Obeyed(_dtype, str, "auto, float32, float16 or bfloat16."),
    "mamba_ssm_cache_dtype": Obeyed(
        partial(_dtype, choices=get_args(StateDTypeName)),
        str,
        "The recurrent state's dtype: as for dtype, or int8.",
    ),
    "kv_cache_dtype": Obeyed(
        partial(_dtype, choices=("auto", "fp8")), str, "auto, or fp8 for keys and values in 8 bits."
    ),
    "device": Obeyed(_choice("auto", "cpu", "cuda"), str, "auto, cpu or cuda."),
    "kernels": Obeyed(
        _choice("auto", "torch", "cpp", "triton"), str, "auto, torch, cpp or triton."
    ),
    "attention_backend": Obeyed(
        _backend, str, "auto, triton, flash_attn, xformers or torch.", ignored_values=_VLLM_BACKENDS
    ),
    "limit_mm_per_prompt": Obeyed(_image_limit, dict, 'The most images, as {"image": 4}.'),
    "mm_processor_kwargs": Obeyed(_image_areas, dict, "An image's min_pixels and max_pixels."),
    "language_model_only": Obeyed(checks.flag, bool, "Load no vision tower: text only."),
    "seed": Obeyed(checks.integer, int, "Makes sampling repeatable."),
    "batch_invariant": Obeyed(checks.flag, bool, "Give a request the same bits in any batch."),
    "logprobs_mode": Obeyed(
        _choice(*get_args(LogprobsMode)),
        str,
        "raw_logprobs, raw_logits, processed_logprobs or processed_logits.",
    ),
    "generation_config": Obeyed(
        _generation_config,
        str,
        "Sampling defaults: auto for the model's, vllm for none, or a folder.",
    ),
    "override_generation_config": Obeyed(checks.mapping, dict, "Values that replace those."),
    "max_model_len": Obeyed(_model_length, int, "The most tokens in a prompt and its output."),
    "max_num_seqs": Obeyed(_count, int, "The most sequences that run at once."),
    "max_num_batched_tokens": Obeyed(_count, int, "The most tokens in one step."),
    "gpu_memory_utilization": Obeyed(_fraction, float, "The share of the GPU's memory to use."),
    "kv_cache_memory_bytes": Obeyed(_count, int, "The bytes for KV and recurrent state."),
    "enforce_eager": Obeyed(checks.flag, bool, "Don't use CUDA graphs."),
    "optimization_level": Obeyed(
        partial(checks.integer, low=0, high=3), int, "0 is enforce_eager. 1 to 3 are the default."
    ),
    "enable_prefix_caching": Obeyed(checks.flag, bool, "Cache prompts' prefixes (the default)."),
    "speculative_config": Obeyed(
        check_speculation, dict, "Speculative decoding's method and sizes."
    ),
    "spec_method": Obeyed(checks.text, str, "speculative_config's method."),
    "spec_model": Obeyed(checks.name_or_path, str, "speculative_config's model."),
    "spec_tokens": Obeyed(_count, int, "speculative_config's num_speculative_tokens."),
    "enable_lora": Obeyed(checks.flag, bool, "Let requests use LoRA adapters."),
    "max_loras": Obeyed(
        partial(checks.integer, low=1, high=MOST_LORAS), int, "The most adapters in one step."
    ),
    "max_lora_rank": Obeyed(_rank, int, "The highest rank that an adapter may have."),
    "max_expert_lora_rank": Obeyed(_rank, int, "A lower limit for the rank on experts."),
    "max_cpu_loras": Obeyed(_count, int, "The adapters that are cached in host memory."),
    "lora_target_modules": Obeyed(
        checks.texts, list[str], "The projections that adapters may change. By default, all."
    ),
    "tensor_parallel_size": Obeyed(_count, int, "The devices that share each layer."),
    "pipeline_parallel_size": Obeyed(_count, int, "The pipeline stages to split the layers into."),
    "data_parallel_size": Obeyed(
        partial(checks.integer, low=1, high=MOST_REPLICAS),
        int,
        "The replicas of the engine, for the server, run-batch and AsyncLLM.",
    ),
    "data_parallel_size_local": Obeyed(
        partial(checks.integer, low=0), int, "Without Ray, it must equal data_parallel_size."
    ),
    "data_parallel_backend": Obeyed(
        _choice("mp", "ray"), str, "ray is the same as distributed_executor_backend ray."
    ),
    "enable_expert_parallel": Obeyed(
        checks.flag, bool, "Give each tensor-parallel rank whole experts, not a slice of each."
    ),
    "distributed_executor_backend": Obeyed(
        _choice("uni", "mp", "ray", "external_launcher"),
        str,
        "mp on one machine, ray on several, or external_launcher under torchrun.",
    ),
    "quantization": Obeyed(
        partial(checks.one_of, choices=QUANT_FORMATS),
        str,
        "fp8 quantizes the weights as they load. A quantized checkpoint needs no value.",
    ),
    "cpu_offload_gb": Obeyed(
        partial(checks.number, low=0), float, "The GiB of each GPU's weights kept on the host."
    ),
    "kv_offloading_size": Obeyed(
        partial(checks.number, low=0), float, "The GiB of host memory that keep evicted prefixes."
    ),
    "enable_sleep_mode": Obeyed(checks.flag, bool, "Let sleep give the memory back."),
    "worker_extension_cls": Obeyed(
        lambda name, value: checks.text(name, value) if value != "" else None,
        str,
        "A class whose methods collective_rpc can call, as package.module.Class.",
    ),
    "otlp_traces_endpoint": Obeyed(
        checks.text, str, "The collector that gets each request's span."
    ),
    "disable_log_stats": Obeyed(checks.flag, bool, "Drop the server's periodic status line."),
}
