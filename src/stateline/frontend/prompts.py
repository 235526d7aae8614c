"""Reads the forms that a prompt may take."""

from collections.abc import Mapping
from typing import Any, NamedTuple

from stateline import checks
from stateline.checks import Fixed
from stateline.frontend.tokenizer import Tokenizer, require_tokenizer

PromptArgument = str | Mapping[str, Any]

_FORMS = 'a string, {"prompt": text} or {"prompt_token_ids": ids}'
_KEYS = ("prompt", "prompt_token_ids")
_FIXED = {"multi_modal_data": Fixed((None, {}), "prompts are text only")}


class Prompt(NamedTuple):
    text: str | None
    token_ids: list[int]


def read_prompts(prompts: object, tokenizer: Tokenizer | None) -> list[Prompt]:
    if isinstance(prompts, str | Mapping):
        prompts = [prompts]
    listed = checks.items("prompts", prompts, f"{_FORMS}, or a list of them")
    return [_read_prompt(prompt, tokenizer) for prompt in listed]


def _read_prompt(prompt: object, tokenizer: Tokenizer | None) -> Prompt:
    if isinstance(prompt, str):
        prompt = {"prompt": prompt}
    if not isinstance(prompt, Mapping):
        raise checks.invalid("A prompt", _FORMS, prompt)
    others = {key: value for key, value in prompt.items() if key not in _KEYS}
    checks.other_arguments("A prompt", others, _FIXED, _KEYS)

    text = prompt.get("prompt")
    if text is not None and not isinstance(text, str):
        raise checks.invalid("prompt", "a string", text)
    if prompt.get("prompt_token_ids") is not None:
        return Prompt(text, _read_token_ids(prompt["prompt_token_ids"]))
    if text is None:
        raise checks.invalid("A prompt", _FORMS, prompt)
    if not text:
        return Prompt(text, [])  # to be refused as empty, even where a BOS would be added
    tokenizer = require_tokenizer(tokenizer, "A text prompt")
    return Prompt(text, tokenizer.encode(text, add_special_tokens=True))


def _read_token_ids(given: object) -> list[int]:
    token_ids = checks.items("prompt_token_ids", given, "a list of token ids")
    if set(map(type, token_ids)) <= {int}:  # the usual case, without a Python call a token
        return token_ids
    return [checks.integer("Each of prompt_token_ids", token_id) for token_id in token_ids]
