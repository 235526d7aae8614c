"""Reads adapter_config.json. An option that would change the result is obeyed, or refused."""

import re
import reprlib
import sys
from collections.abc import Callable, Mapping
from functools import partial
from typing import Any

from stateline.config import checks
from stateline.errors import InvalidArgumentError

_OBEYED = {"r", "lora_alpha", "use_rslora", "rank_pattern", "alpha_pattern", "target_parameters"}
# These describe the training, or choose the layers that the tensors name anyway.
_HARMLESS = {
    *("auto_mapping", "base_model_name_or_path", "peft_version", "revision", "task_type"),
    *("exclude_modules", "layers_pattern", "layers_to_transform", "target_modules"),
    *("ensure_weight_tying", "eva_config", "fan_in_fan_out", "inference_mode", "lora_dropout"),
    *("megatron_config", "megatron_core", "qalora_group_size", "runtime_config"),
}
_ACCEPTED: dict[str, list[object]] = {
    "peft_type": ["LORA"],
    "bias": ["none"],
    # The others, such as PiSSA, also change the base model's weights.
    "init_lora_weights": [True, "eva", "gaussian", "mica", "nora", "orthogonal"],
}
_rank = partial(checks.integer, low=1)
_alpha = partial(checks.number, low=-sys.float_info.max)


class PeftConfig:
    """An adapter's ranks and scales. Any option that it doesn't know must be off."""

    def __init__(self, stored: Mapping[str, Any]) -> None:
        for name, value in sorted(stored.items(), key=lambda item: item[0] != "peft_type"):
            if value and name not in _OBEYED | _HARMLESS and value not in _ACCEPTED.get(name, ()):
                raise InvalidArgumentError(
                    f"PEFT's option {name[:100]}={reprlib.repr(value)} isn't implemented. "
                    "Merge the adapter into its base model with merge_and_unload(), and run that. "
                    "If the key is only a note, remove it."
                )
        self.base_model = stored.get("base_model_name_or_path")
        self.version = tuple(map(int, re.findall(r"\d{1,9}", str(stored.get("peft_version")))))
        self._rank = _rank("r", stored.get("r"))
        self._alpha = _alpha("lora_alpha", stored.get("lora_alpha"))
        self._is_stabilised = checks.flag("use_rslora", stored.get("use_rslora") or False)
        self._ranks = _patterns(stored, "rank_pattern", _rank)
        self._alphas = _patterns(stored, "alpha_pattern", _alpha)
        listed = checks.items("target_parameters", stored.get("target_parameters") or [], "a list")
        self._parameters = tuple(f".{suffix}" for suffix in listed)

    def rank(self, name: str) -> int:
        """`name` is a module's, or a parameter's if `wraps` says so."""
        return _first_match(self._ranks, name, self._rank)

    def scale(self, name: str) -> float:
        alpha, rank = _first_match(self._alphas, name, self._alpha), self.rank(name)
        return alpha / (rank**0.5 if self._is_stabilised else rank)

    def wraps(self, parameter: str) -> bool:
        """Whether PEFT has adapted this parameter itself, as it must a stack of experts."""
        return f".{parameter}".endswith(self._parameters)


def _patterns(
    stored: Mapping[str, Any], name: str, check: Callable[[str, Any], Any]
) -> dict[re.Pattern[str], Any]:
    """Each key is a regular expression for the last parts of a dotted name."""
    given = checks.mapping(name, stored.get(name) or {})
    try:
        return {re.compile(rf"(.*\.)?({key})"): check(name, value) for key, value in given.items()}
    except (re.error, OverflowError, RecursionError) as error:
        raise InvalidArgumentError(f"A key of {name} is no regular expression: {error}.") from None


def _first_match(patterns: dict[re.Pattern[str], Any], name: str, default: Any) -> Any:
    return next((value for key, value in patterns.items() if key.fullmatch(name)), default)
