"""`LLM`'s arguments, each declared once: its check, and how it reads as a command-line flag."""

import os
from collections.abc import Callable, Mapping
from dataclasses import dataclass, fields, replace
from functools import partial
from typing import Any, NamedTuple, get_args

from stateline.config import checks
from stateline.config.checks import Fixed
from stateline.config.engine import (
    MOST_DRAFTS,
    QUANT_FORMATS,
    DTypeName,
    EngineConfig,
    SpeculativeConfig,
    StateDTypeName,
)
from stateline.errors import InvalidArgumentError, UnsupportedArgumentError

# As in vLLM, a family's name means the same as "mtp".
_DRAFT_HEAD_METHODS = ("mtp", "qwen3_next_mtp", "qwen3_5_mtp", "nemotron_h_mtp")


class Argument(NamedTuple):
    """One of `LLM`'s arguments: its validator, and its type and help as a command-line flag."""

    check: Callable[[str, Any], Any]
    flag_type: type
    help: str


@dataclass(frozen=True)
class Settings:
    """`LLM`'s validated arguments, like vLLM's `EngineArgs`. Only `engine` goes to the workers."""

    engine: EngineConfig
    tokenizer: str | None = None
    tokenizer_revision: str | None = None
    skip_tokenizer_init: bool = False


def _name_or_path(name: str, value: object) -> str:
    return checks.text(name, os.fspath(value) if isinstance(value, os.PathLike) else value)


def _dtype(name: str, value: object, choices: tuple[str, ...] = get_args(DTypeName)) -> str:
    spelling = str(value).removeprefix("torch.")  # reads a torch.dtype without importing torch
    aliases = {"half": "float16", "float": "float32", "fp8_e4m3": "fp8", "float8_e4m3fn": "fp8"}
    return checks.one_of(name, aliases.get(spelling, spelling), choices)


def _overrides(name: str, value: object) -> dict[str, Any]:
    if not isinstance(value, Mapping):
        raise checks.invalid(name, "a dict of config.json's keys", value)
    return dict(value)


def _backend(name: str, value: object) -> str:
    spelling = str(getattr(value, "name", value)).lower()  # vLLM also takes a member of its enum
    spelling = spelling.removesuffix("_vllm_v1")
    spelling = {"triton_attn": "triton", "torch_sdpa": "torch"}.get(spelling, spelling)
    return checks.one_of(name, spelling, ("auto", "triton", "flash_attn", "xformers", "torch"))


def _image_limit(name: str, value: object) -> int | None:
    if not isinstance(value, Mapping):
        raise checks.invalid(name, 'a dict such as {"image": 4}', value)
    if others := [kind for kind, limit in value.items() if kind != "image" and limit]:
        raise UnsupportedArgumentError(
            f"{name} allows {others[0]!r}, but only 'image' is supported. Leave it out."
        )
    return checks.optional_integer(f"{name}['image']", value.get("image"), low=0)


def _model_length(name: str, value: object) -> int | None:
    if checks.integer(name, value) == -1:  # vLLM's spelling of "what fits", which is the default
        return None
    return checks.integer(name, value, low=1)


def _speculation(name: str, value: object) -> SpeculativeConfig:
    if not isinstance(value, Mapping):
        raise checks.invalid(name, 'a dict such as {"method": "ngram", ...}', value)
    given = {key: entry for key, entry in value.items() if entry is not None}
    if given.get("model") in ("ngram", "[ngram]"):  # vLLM's older spelling
        given["method"] = "ngram"
        del given["model"]
    method = given.pop("method", "draft_model" if "model" in given else None)
    if method in _DRAFT_HEAD_METHODS:
        given.setdefault("num_speculative_tokens", 1)
    elif method not in ("ngram", "draft_model"):
        raise UnsupportedArgumentError(
            f"{name}'s method {method!r} isn't supported. Use 'mtp', 'ngram' or 'draft_model'."
        )
    drafts = _count("num_speculative_tokens", given.pop("num_speculative_tokens", None))
    if drafts > MOST_DRAFTS:
        raise InvalidArgumentError(
            f"num_speculative_tokens={drafts} is more than the {MOST_DRAFTS} drafts that a "
            "recurrent state's ring can take back. Lower it."
        )
    if method == "ngram":  # as in vLLM, each length defaults to the other, and both to 5
        low = given.pop("prompt_lookup_min", given.get("prompt_lookup_max", 5))
        longest = checks.integer("prompt_lookup_max", given.pop("prompt_lookup_max", low), 1, 32)
        shortest = checks.integer("prompt_lookup_min", low, 1, longest)
        config = SpeculativeConfig(drafts, shortest_ngram=shortest, longest_ngram=longest)
    elif method in _DRAFT_HEAD_METHODS:
        config = SpeculativeConfig(drafts, draft_head=True)
    else:
        model = _name_or_path("The draft's model", given.pop("model", None))
        revision = checks.text("revision", given.pop("revision")) if "revision" in given else None
        config = SpeculativeConfig(drafts, model, revision)
    adaptive = checks.flag("adaptive", given.pop("adaptive", True))
    checks.other_arguments(f"{name} with method {method!r}", given, {})
    return replace(config, adaptive=adaptive)


def _choice(*choices: str) -> Callable[[str, Any], str]:
    return partial(checks.one_of, choices=choices)


_count = partial(checks.integer, low=1)
_fraction = partial(checks.number, low=0, high=1, exclude_low=True)

ARGUMENTS = {
    "revision": Argument(checks.text, str, "The model's branch, tag or commit on the hub."),
    "download_dir": Argument(_name_or_path, str, "Where to keep downloads."),
    "tokenizer": Argument(_name_or_path, str, "Another tokenizer's hub name or folder."),
    "tokenizer_revision": Argument(checks.text, str, "The tokenizer's branch, tag or commit."),
    "skip_tokenizer_init": Argument(checks.flag, bool, "Load no tokenizer: token ids only."),
    "load_format": Argument(
        _choice("auto", "safetensors", "pt", "dummy"),
        str,
        "auto, safetensors, pt, or dummy for random weights.",
    ),
    "hf_overrides": Argument(_overrides, dict, "Values that replace config.json's."),
    "dtype": Argument(_dtype, str, "auto, float32, float16 or bfloat16."),
    "mamba_ssm_cache_dtype": Argument(
        partial(_dtype, choices=get_args(StateDTypeName)),
        str,
        "The recurrent state's dtype: as for dtype, or int8.",
    ),
    "kv_cache_dtype": Argument(
        partial(_dtype, choices=("auto", "fp8")), str, "auto, or fp8 for keys and values in 8 bits."
    ),
    "device": Argument(_choice("auto", "cpu", "cuda"), str, "auto, cpu or cuda."),
    "kernels": Argument(_choice("auto", "torch", "triton"), str, "auto, torch or triton."),
    "attention_backend": Argument(_backend, str, "auto, triton, flash_attn, xformers or torch."),
    "limit_mm_per_prompt": Argument(_image_limit, dict, 'The most images, as {"image": 4}.'),
    "seed": Argument(checks.integer, int, "Makes sampling repeatable."),
    "max_model_len": Argument(_model_length, int, "The most tokens in a prompt and its output."),
    "max_num_seqs": Argument(_count, int, "The most sequences that run at once."),
    "max_num_batched_tokens": Argument(_count, int, "The most tokens in one step."),
    "gpu_memory_utilization": Argument(_fraction, float, "The share of the GPU's memory to use."),
    "kv_cache_memory_bytes": Argument(_count, int, "The bytes for KV and recurrent state."),
    "enforce_eager": Argument(checks.flag, bool, "Don't use CUDA graphs."),
    "enable_prefix_caching": Argument(checks.flag, bool, "Cache prompts' prefixes (the default)."),
    "speculative_config": Argument(_speculation, dict, "Speculative decoding's method and sizes."),
    "tensor_parallel_size": Argument(_count, int, "The devices that share each layer."),
    "pipeline_parallel_size": Argument(
        _count, int, "The pipeline stages to split the layers into."
    ),
    "distributed_executor_backend": Argument(
        _choice("uni", "mp", "ray"), str, "mp on one machine, or ray on several."
    ),
    "quantization": Argument(
        partial(checks.one_of, choices=QUANT_FORMATS),
        str,
        "fp8 quantizes the weights as they load. A quantized checkpoint needs no value.",
    ),
    "cpu_offload_gb": Argument(
        partial(checks.number, low=0), float, "The GiB of each GPU's weights kept on the host."
    ),
    "kv_offloading_size": Argument(
        partial(checks.number, low=0), float, "The GiB of host memory that keep evicted prefixes."
    ),
}

FIXED = {
    "data_parallel_size": Fixed((1,), "an engine runs one copy of a model"),
    "disable_custom_all_reduce": Fixed((False, True), "it takes True or False"),
    "disable_log_stats": Fixed((False, True), "it takes True or False"),
    "enable_chunked_prefill": Fixed((None, True), "long prompts are always computed in chunks"),
    "enable_lora": Fixed((False,), "adapters can't be loaded"),
    "generation_config": Fixed(("auto",), "defaults come from the model's generation_config.json"),
    "kv_offloading_backend": Fixed(("native",), "prefixes are kept only in the host's memory"),
    "mamba_cache_dtype": Fixed(("auto",), "mamba_ssm_cache_dtype sets the state's dtype"),
    "mm_processor_kwargs": Fixed((None, {}), "images are prepared as the model's files say"),
    "swap_space": Fixed((0,), "preempted sequences are recomputed, not swapped"),
    "tokenizer_mode": Fixed(("auto", "hf"), "tokenizers are loaded through transformers"),
    "trust_remote_code": Fixed((False, True), "it takes True or False"),  # none is ever run
}


def check_arguments(model: object, arguments: Mapping[str, object]) -> Settings:
    """Turn `LLM`'s arguments into settings. `None` asks for an argument's default."""
    checks.other_arguments("LLM", arguments, FIXED, ARGUMENTS)
    checked = {
        name: ARGUMENTS[name].check(name, value)
        for name, value in arguments.items()
        if name in ARGUMENTS and value is not None
    }
    checked["max_images"] = checked.pop("limit_mm_per_prompt", None)
    own = {
        field.name: checked.pop(field.name) for field in fields(Settings) if field.name in checked
    }
    settings = Settings(EngineConfig(_name_or_path("model", model), **checked), **own)
    if settings.skip_tokenizer_init and settings.tokenizer is not None:
        raise InvalidArgumentError(
            "tokenizer names one to load, and skip_tokenizer_init=True loads none. Leave one out."
        )
    if settings.engine.kv_offloading_size and not settings.engine.enable_prefix_caching:
        raise InvalidArgumentError(
            "kv_offloading_size extends the prefix cache, and enable_prefix_caching=False switches "
            "that off. Leave one out."
        )
    return settings
