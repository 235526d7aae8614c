"""What a model's own files say about sampling and stopping."""

from collections.abc import Iterable, Mapping
from typing import Any

from stateline.console import logger
from stateline.errors import InvalidArgumentError, ModelLoadError
from stateline.frontend.tokenizer import Tokenizer
from stateline.sampling_params import SamplingParams

_SAMPLING_KEYS = {
    "temperature": "temperature",
    "top_p": "top_p",
    "top_k": "top_k",
    "min_p": "min_p",
    "repetition_penalty": "repetition_penalty",
    "max_new_tokens": "max_tokens",
}
# What transformers' `generate` would do and Stateline doesn't, with the value that turns each off.
_NOT_APPLIED: dict[str, object] = {
    "num_beams": 1,
    "penalty_alpha": 0,
    "no_repeat_ngram_size": 0,
    "encoder_no_repeat_ngram_size": 0,
    "encoder_repetition_penalty": 1,
    "min_length": 0,
    "min_new_tokens": 0,
    "typical_p": 1,
    "epsilon_cutoff": 0,
    "eta_cutoff": 0,
    "guidance_scale": 1,
    "forced_eos_token_id": None,
    "exponential_decay_length_penalty": None,
    "bad_words_ids": [],
    "sequence_bias": [],
    "suppress_tokens": [],
    "begin_suppress_tokens": [],
    "stop_strings": [],
}


def overridden(config: Mapping[str, Any], overrides: Mapping[str, Any]) -> dict[str, Any]:
    """The config under `hf_overrides`, which change a section's keys one by one."""
    merged = {**config, **overrides}
    for key, section in overrides.items():
        if isinstance(section, Mapping) and isinstance(config.get(key), Mapping):
            merged[key] = {**config[key], **section}
    return merged


def warn_of_unapplied_settings(generation_config: Mapping[str, Any]) -> None:
    asked = [
        f"{key}={generation_config[key]}" + " (beam search)" * (key == "num_beams")
        for key, off in _NOT_APPLIED.items()
        if generation_config.get(key) not in (None, off)
    ]
    if asked:
        logger.warning(
            "The model's generation config asks for %s, which Stateline doesn't apply. Output "
            "follows SamplingParams alone, and may differ from transformers'.",
            ", ".join(asked),
        )


def default_sampling_params(generation_config: Mapping[str, Any]) -> SamplingParams:
    values = {
        name: generation_config[key]
        for key, name in _SAMPLING_KEYS.items()
        if generation_config.get(key) is not None
    }
    try:
        return SamplingParams(**values)
    except InvalidArgumentError as error:
        raise ModelLoadError(
            f"In generation_config.json, {error} Correct the file, or pass SamplingParams."
        ) from None


def find_eos_token_ids(
    configs: Iterable[Mapping[str, Any]], tokenizer: Tokenizer | None, vocab_size: int
) -> frozenset[int]:
    """Return the tokenizer's EOS and those of the configs."""
    named = [None if tokenizer is None else tokenizer.eos_token_id]
    for config in configs:
        for section in (config, config.get("text_config") or {}):
            value = section.get("eos_token_id")
            named += value if isinstance(value, list) else [value]
    token_ids = {each for each in named if isinstance(each, int) and 0 <= each < vocab_size}
    if tokenizer is None:
        return frozenset(token_ids)
    # Some published configs keep a default id, which in their vocabulary is a character like "#".
    return frozenset(
        token_id
        for token_id in token_ids
        if token_id == tokenizer.eos_token_id or not tokenizer.is_ordinary_text(token_id)
    )
