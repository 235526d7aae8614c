"""Reads default sampling parameters and EOS tokens from a model's generation_config.json."""

from collections.abc import Iterable, Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

from stateline.config import checks
from stateline.config.arguments import Settings
from stateline.console import logger
from stateline.errors import InvalidArgumentError, ModelLoadError
from stateline.frontend.tokenization.tokenizer import Tokenizer
from stateline.loading.files import ModelFiles
from stateline.sampling_params import SamplingParams

# Every key of transformers' GenerationConfig that can change an answer is in one of these tables,
# or is read below or in preprocess.py. The others set caches, speculation and what is returned.
_SAMPLING_KEYS = {
    "temperature": "temperature",
    "top_p": "top_p",
    "top_k": "top_k",
    "min_p": "min_p",
    "repetition_penalty": "repetition_penalty",
    "presence_penalty": "presence_penalty",
    "frequency_penalty": "frequency_penalty",
    "skip_special_tokens": "skip_special_tokens",
    "max_new_tokens": "max_tokens",
    "min_new_tokens": "min_tokens",
    "num_return_sequences": "n",
    "stop_strings": "stop",
}
# Decoding options that vLLM ignores too, each with the value that turns it off.
_NOT_APPLIED: dict[str, object] = {
    "num_beams": 1,  # which stands for length_penalty, early_stopping and the groups of beams
    "penalty_alpha": 0,
    "dola_layers": None,
    "constraints": [],
    "force_words_ids": [],
    "no_repeat_ngram_size": 0,
    "encoder_no_repeat_ngram_size": 0,
    "encoder_repetition_penalty": 1,
    "min_length": 0,
    "typical_p": 1,
    "top_h": None,
    "epsilon_cutoff": 0,
    "eta_cutoff": 0,
    "guidance_scale": 1,
    "forced_eos_token_id": None,
    "exponential_decay_length_penalty": None,
    "begin_suppress_tokens": [],
}
# These are a logit_bias, except for their sequences of several tokens.
_BIAS_KEYS = ("sequence_bias", "bad_words_ids", "suppress_tokens")
_REFUSED = ("watermarking_config", "token_healing", "max_time", "forced_decoder_ids")
_READ_KEYS = {*_SAMPLING_KEYS, *_NOT_APPLIED, *_BIAS_KEYS, *_REFUSED, "do_sample", "eos_token_id"}
_BAN = -100.0  # the lowest logit_bias


def apply_hf_overrides(config: Mapping[str, Any], overrides: Mapping[str, Any]) -> dict[str, Any]:
    """Return config.json with `hf_overrides` applied. A nested section is merged key by key."""
    merged = {**config, **overrides}
    for key, section in overrides.items():
        if isinstance(section, Mapping) and isinstance(config.get(key), Mapping):
            merged[key] = {**config[key], **section}
    return merged


def chosen_generation_config(settings: Settings, files: ModelFiles) -> dict[str, Any]:
    """Return the generation config that `generation_config` names, with its overrides."""
    source, overrides = settings.generation_config, settings.override_generation_config
    if source == "vllm":
        chosen = {}
    elif source == "auto":
        chosen = dict(files.generation_config)
    elif (Path(source) / "generation_config.json").is_file():
        chosen = dict(ModelFiles.open(source).generation_config)
    else:
        raise checks.invalid("generation_config", "a folder with a generation_config.json", source)
    if "temperature" in overrides:
        chosen.pop("do_sample", None)  # if false, it would make the temperature 0
    if unread := sorted(overrides.keys() - _READ_KEYS):
        logger.warning("In override_generation_config, %s has no effect.", ", ".join(unread))
    return chosen | overrides


def most_output_tokens(settings: Settings, generation_config: Mapping[str, Any]) -> int | None:
    """As in vLLM, an operator's `max_new_tokens` is the server's limit. A model's is a default."""
    is_operators = settings.generation_config != "auto"
    source = generation_config if is_operators else settings.override_generation_config
    return checks.optional_integer("max_new_tokens", source.get("max_new_tokens"), 1)


def warn_of_unapplied_settings(
    generation_config: Mapping[str, Any],
    config: Mapping[str, Any],
    max_model_len: int | None,
    tokenizer: Tokenizer | None,
) -> None:
    """Log one warning that names the generation settings that Stateline doesn't apply.

    Older checkpoints keep such settings in `config`, among stale defaults that nobody chose. So
    those are reported, and never obeyed.
    """
    settings = generation_config or config
    unapplied = [key for key, off in _NOT_APPLIED.items() if settings.get(key) not in (None, off)]
    if not generation_config:
        keys = ("min_new_tokens", "stop_strings", *_BIAS_KEYS)
        unapplied += [key for key in keys if config.get(key)]
    else:
        unapplied += [key for key in _BIAS_KEYS if _has_long_sequences(key, settings)]
        if settings.get("stop_strings") and tokenizer is None:
            unapplied.append("stop_strings")
        length = None if settings.get("max_new_tokens") else settings.get("max_length")
        if isinstance(length, int) and (max_model_len is None or length < max_model_len):
            unapplied.append("max_length")
    if unapplied:
        logger.warning(
            "The model's generation config asks for %s, which Stateline doesn't apply. Output "
            "may differ from transformers'.",
            ", ".join(
                f"{key}={settings[key]}" + " (beam search)" * (key == "num_beams")
                for key in unapplied
            ),
        )


def default_sampling_params(
    generation_config: Mapping[str, Any], vocab_size: int, tokenizer: Tokenizer | None
) -> SamplingParams:
    try:
        return _read_sampling_params(generation_config, vocab_size, tokenizer)
    except InvalidArgumentError as error:
        raise ModelLoadError(
            f"In generation_config.json, {error} Correct the file or override_generation_config, "
            "or pass SamplingParams."
        ) from None


def over_defaults(defaults: SamplingParams, **given: Any) -> SamplingParams:
    """Return the model's default sampling parameters, overridden by those that were `given`."""
    if (max_tokens := given.get("max_tokens")) is not None:
        given.setdefault("min_tokens", min(defaults.min_tokens, max_tokens))
    given["stop"] = given.get("stop") or defaults.stop  # some clients send "" or [] for none
    given["logit_bias"] = (defaults.logit_bias or {}) | (given.get("logit_bias") or {})
    return replace(defaults, **given)


def _read_sampling_params(
    settings: Mapping[str, Any], vocab_size: int, tokenizer: Tokenizer | None
) -> SamplingParams:
    for key in _REFUSED:
        if settings.get(key):
            raise InvalidArgumentError(f"{key} is set, which Stateline doesn't support.")
    values = {
        name: settings[key] for key, name in _SAMPLING_KEYS.items() if settings.get(key) is not None
    }
    do_sample = settings.get("do_sample")
    if do_sample is not None and not checks.flag("do_sample", do_sample):
        values["temperature"] = 0.0
    if settings.get("num_beams") not in (None, 1):
        values.pop("n", None)  # it counts beams
    if tokenizer is None:
        values.pop("stop", None)
    min_tokens = checks.integer("min_new_tokens", values.pop("min_tokens", 0), 0)
    # An id beyond the vocabulary is never sampled anyway.
    values["logit_bias"] = {
        token_ids[0]: bias
        for key in _BIAS_KEYS
        for token_ids, bias in _biases(key, settings)
        if len(token_ids) == 1 and token_ids[0] < vocab_size
    }
    params = SamplingParams(**values)
    if "max_tokens" not in values:
        params.max_tokens = max(params.max_tokens or 0, min_tokens)
    return replace(params, min_tokens=min(min_tokens, params.max_tokens or 0))


def _biases(key: str, settings: Mapping[str, Any]) -> list[tuple[list[int], float]]:
    """Return each sequence of tokens under `key`, with its bias."""
    biases = []
    for entry in checks.items(key, settings.get(key) or [], "a list"):
        match key, entry:
            case "suppress_tokens", int(token_id):
                biases.append(([token_id], _BAN))
            case "bad_words_ids", [int(), *_]:
                # As in transformers, an EOS can't be banned.
                eos = settings.get("eos_token_id")
                if entry not in ([each] for each in (eos if isinstance(eos, list) else [eos])):
                    biases.append((entry, _BAN))
            case "sequence_bias", [[int(), *_] as token_ids, int(bias) | float(bias)]:
                biases.append((token_ids, min(max(bias, _BAN), -_BAN)))
            case _:
                raise checks.invalid(f"each of {key}", "as transformers writes it", entry)
    return biases


def _has_long_sequences(key: str, settings: Mapping[str, Any]) -> bool:
    try:
        return any(len(token_ids) > 1 for token_ids, _ in _biases(key, settings))
    except InvalidArgumentError:  # reported when the defaults are used
        return False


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
    # An added token is never there by such an accident, even if it isn't special.
    meant = {tokenizer.eos_token_id, *tokenizer.backend.get_added_tokens_decoder()}
    return frozenset(
        token_id
        for token_id in token_ids
        if token_id in meant or not tokenizer.is_ordinary_text(token_id)
    )
