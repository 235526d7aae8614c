"""Turns `LLM`'s arguments into settings."""

import os
from collections.abc import Mapping
from dataclasses import dataclass, field, fields
from typing import Any

from stateline.config import checks
from stateline.config.engine import EngineConfig
from stateline.config.flag_table import LLM_ARGUMENTS, check_flags
from stateline.config.lora_arguments import take_lora_config
from stateline.console import logger
from stateline.errors import InvalidArgumentError

_BATCH_INVARIANT = "VLLM_BATCH_INVARIANT"
_SPECULATION_KEYS = {
    "spec_method": "method",
    "spec_model": "model",
    "spec_tokens": "num_speculative_tokens",
}


@dataclass(frozen=True)
class Settings:
    """`LLM`'s validated arguments, like vLLM's `EngineArgs`. Only `engine` goes to the workers."""

    engine: EngineConfig
    tokenizer: str | None = None
    tokenizer_revision: str | None = None
    skip_tokenizer_init: bool = False
    generation_config: str = "auto"  # or "vllm", or a folder
    override_generation_config: dict[str, Any] = field(default_factory=dict)
    chat_template: str | None = None
    max_logprobs: int | None = None
    otlp_traces_endpoint: str | None = None
    disable_log_stats: bool = False


def check_arguments(model: object, arguments: Mapping[str, object]) -> Settings:
    """Turn `LLM`'s arguments into settings. `None` asks for an argument's default."""
    checks.other_arguments("LLM", arguments, {}, LLM_ARGUMENTS)
    checked = check_flags(_with_one_speculative_config(arguments), LLM_ARGUMENTS)
    if checked.pop("optimization_level", None) == 0:
        checked["enforce_eager"] = True
    if "batch_invariant" not in checked:
        switch = os.environ.get(_BATCH_INVARIANT, "").strip() or "0"
        checked["batch_invariant"] = checks.one_of(_BATCH_INVARIANT, switch, ("0", "1")) == "1"
    checked["lora"] = take_lora_config(checked)
    checked["max_images"] = checked.pop("limit_mm_per_prompt", None)
    _place_replicas(checked)
    own = {it.name: checked.pop(it.name) for it in fields(Settings) if it.name in checked}
    settings = Settings(EngineConfig(checks.name_or_path("model", model), **checked), **own)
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


def require_raw_logprobs(settings: Settings, user: str) -> Settings:
    if (mode := settings.engine.logprobs_mode) != "raw_logprobs":
        raise InvalidArgumentError(
            f"{user} reads the model's own log-probabilities, so logprobs_mode can't be {mode!r}. "
            "Leave it out."
        )
    return settings


def _place_replicas(checked: dict[str, Any]) -> None:
    """Replace vLLM's arguments for where replicas run by the executor, which decides that here."""
    size, backend = checked.get("data_parallel_size", 1), "distributed_executor_backend"
    if checked.pop("data_parallel_backend", None) == "ray" and size > 1:
        checked[backend] = "ray"
    if checked.pop("data_parallel_size_local", size) == size:
        return
    if checked.get(backend) != "ray":
        raise InvalidArgumentError(
            "data_parallel_size_local differs from data_parallel_size, but one command starts "
            "every replica. For several machines, set data_parallel_backend to ray."
        )
    logger.warning("data_parallel_size_local has no effect: Ray places the replicas.")


def _with_one_speculative_config(arguments: Mapping[str, object]) -> dict[str, object]:
    """Move `spec_method` and its kin into `speculative_config`."""
    merged = dict(arguments)
    for name, key in _SPECULATION_KEYS.items():
        if (value := merged.pop(name, None)) is not None:
            config = checks.mapping("speculative_config", merged.get("speculative_config") or {})
            if key in config:
                raise InvalidArgumentError(f"{name} and speculative_config both set {key}.")
            merged["speculative_config"] = config | {key: value}
    return merged
