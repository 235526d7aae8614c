"""Checks the arguments of LoRA, which depend on one another."""

import json
from collections.abc import Mapping
from contextlib import suppress
from typing import Any

from stateline.config import checks
from stateline.config.engine import LoRAConfig
from stateline.console import logger
from stateline.errors import InvalidArgumentError

MOST_LORAS, HIGHEST_RANK = 256, 512
_DEFAULTS: dict[str, Any] = {
    "max_loras": 1,
    "max_lora_rank": 16,
    "max_expert_lora_rank": None,
    "max_cpu_loras": None,
    "lora_target_modules": [],
}
_LEAST_CACHED = 8  # adapters in host memory, unless `max_cpu_loras` is set


def take_lora_config(checked: dict[str, Any]) -> LoRAConfig | None:
    """Remove LoRA's arguments from `checked`, and return them as one setting."""
    given = {name: checked.pop(name, default) for name, default in _DEFAULTS.items()}
    if not checked.pop("enable_lora", False):
        for name in (name for name in given if given[name] != _DEFAULTS[name]):
            logger.warning("%s has no effect without enable_lora.", name)
        return None
    slots, rank = given["max_loras"], given["max_lora_rank"]
    expert_rank = given["max_expert_lora_rank"] or rank
    cached = given["max_cpu_loras"] or max(slots, _LEAST_CACHED)
    return LoRAConfig(
        slots,
        rank,
        checks.integer("With this max_lora_rank, max_expert_lora_rank", expert_rank, high=rank),
        checks.integer("With this max_loras, max_cpu_loras", cached, low=slots),
        tuple(given["lora_target_modules"]),
    )


def check_lora_modules(name: str, value: object) -> list[dict[str, str]]:
    """Return each adapter's `name`, `path` and perhaps `base_model_name`."""
    modules = [_lora_module(name, each) for each in checks.items(name, value, "a list")]
    if len({module["name"] for module in modules}) < len(modules):
        raise InvalidArgumentError(f"{name} gives two adapters the same name.")
    return modules


def _lora_module(flag: str, value: object) -> dict[str, str]:
    if isinstance(value, str) and value.lstrip().startswith("{"):
        with suppress(ValueError, RecursionError):
            value = json.loads(value)
    elif isinstance(value, str) and "=" in value:
        value = dict(zip(("name", "path"), value.split("=", 1), strict=True))
    if not isinstance(value, Mapping):
        raise checks.invalid(flag, 'NAME=PATH, or JSON with a "name" and a "path"', value)
    # The tensors' names tell which layout experts have, so vLLM's hint isn't needed.
    checks.other_arguments(
        flag, value, {}, ["name", "path", "base_model_name", "is_3d_lora_weight"]
    )
    keys = ["name", "path", *["base_model_name"] * bool(value.get("base_model_name"))]
    return {key: checks.text(f"In {flag}, {key}", value.get(key)) for key in keys}
