"""What a model's own files say about sampling and stopping."""

from collections.abc import Iterable, Mapping
from typing import Any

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
        value = config.get("eos_token_id")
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
