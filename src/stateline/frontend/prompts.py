"""Reads the forms that a prompt may take."""

from collections.abc import Mapping
from typing import Any, NamedTuple

from stateline.config import checks
from stateline.config.structured_outputs import ThinkBlock
from stateline.errors import InvalidArgumentError, UnsupportedArgumentError
from stateline.frontend.lengths import Truncation as Truncation
from stateline.frontend.tokenization.tokenizer import EncodeOptions, Tokenizer, require_tokenizer
from stateline.protocol.worker_messages import EncoderInput

PromptArgument = str | Mapping[str, Any]

_FORMS = 'a string, {"prompt": text} or {"prompt_token_ids": ids}'
_KEYS = ("prompt", "prompt_token_ids", "multi_modal_data", "cache_salt")
_TWO_PART_KEYS = ("encoder_prompt", "decoder_prompt", "cache_salt")


class Prompt(NamedTuple):
    """A prompt as tokens, with all else that the engine needs to know of it."""

    text: str | None
    token_ids: list[int]
    images: tuple[object, ...] = ()  # as given: they are decoded once they have been counted
    encoder_prompt: "Prompt | None" = None  # if set, the other fields are the decoder's
    encoder_inputs: tuple[EncoderInput, ...] = ()  # a reader fills these in
    cache_salt: str | None = None  # only prompts with the same one share anything
    boundaries: tuple[int, ...] = ()  # positions up to which later prompts will likely agree
    first_scored: int = 1  # prompt log-probabilities start here, so what is before can be reused
    opens_message: bool = False  # the output begins a chat message, and continues no text
    think_block: ThinkBlock | None = None  # set if a reasoning parser will read the output


def tokenize_prompts(
    prompts: object,
    tokenizer: Tokenizer | None,
    *,
    add_special_tokens: bool = True,
    truncation: Truncation | None = None,
) -> list[Prompt]:
    if isinstance(prompts, str | Mapping):
        prompts = [prompts]
    listed = checks.items("prompts", prompts, f"{_FORMS}, or a list of them")
    options = EncodeOptions(add_special_tokens, truncation)
    read, encoded = [], 0
    for index, given in enumerate(listed):
        prompt = _read_prompt(prompt_name(index, len(listed)), given, tokenizer, options)
        read.append(prompt._replace(cache_salt=_read_salt(given)))
        encoded += 0 if prompt.text is None else len(prompt.token_ids)
        if tokenizer and encoded > (most := tokenizer.limits.batch_tokens):
            raise InvalidArgumentError(
                f"The prompts' texts have over {most:,} tokens in all. Send fewer at a time."
            )
    return read


def prompt_name(index: int, count: int) -> str:
    """Return how an error's message names one of `count` prompts."""
    return "The prompt" if count == 1 else f"Prompt {index}"


def truncated(prompt: Prompt, truncation: Truncation | None, tokenizer: Tokenizer | None) -> Prompt:
    if truncation is None or len(prompt.token_ids) <= truncation.tokens:
        return prompt
    token_ids, text = truncation.apply(prompt.token_ids), None
    if prompt.text is not None and tokenizer:
        text = tokenizer.backend.decode(token_ids, skip_special_tokens=False)
    # Cut on the right, a chat has lost the opening of its answer.
    opens_message = prompt.opens_message and truncation.side == "left"
    return prompt._replace(
        text=text, token_ids=token_ids, boundaries=(), opens_message=opens_message
    )


def _read_salt(prompt: object) -> str | None:
    salt = prompt.get("cache_salt") if isinstance(prompt, Mapping) else None
    return None if salt is None else checks.text("cache_salt", salt)


def _read_prompt(
    name: str, prompt: object, tokenizer: Tokenizer | None, options: EncodeOptions
) -> Prompt:
    if not isinstance(prompt, Mapping) or "encoder_prompt" not in prompt:
        return _read_part(name, prompt, tokenizer, options)
    _refuse_other_keys(prompt, _TWO_PART_KEYS)
    options = options._replace(add_special_tokens=True)
    encoder = _read_part(name, prompt["encoder_prompt"], tokenizer, options)
    if (begun := prompt.get("decoder_prompt")) is None:
        return Prompt(None, [], encoder_prompt=encoder)
    # The tokenizer would end the text with an EOS, and it is to be continued.
    options = EncodeOptions(add_special_tokens=False)
    return _read_part(f"{name}'s decoder_prompt", begun, tokenizer, options)._replace(
        encoder_prompt=encoder
    )


def _read_part(
    name: str, prompt: object, tokenizer: Tokenizer | None, options: EncodeOptions
) -> Prompt:
    if isinstance(prompt, str):
        prompt = {"prompt": prompt}
    if not isinstance(prompt, Mapping):
        raise checks.invalid("A prompt", _FORMS, prompt)
    _refuse_other_keys(prompt, _KEYS)

    images = _read_media(prompt.get("multi_modal_data"))
    text = prompt.get("prompt")
    if text is not None and not isinstance(text, str):
        raise checks.invalid("prompt", "a string", text)
    if prompt.get("prompt_token_ids") is not None:
        token_ids = _read_token_ids(prompt["prompt_token_ids"])
        return truncated(Prompt(text, token_ids, images), options.truncation, tokenizer)
    if text is None:
        raise checks.invalid("A prompt", _FORMS, prompt)
    if not text:
        return Prompt(text, [], images)  # to be refused as empty, even where a BOS would be added
    tokenizer = require_tokenizer(tokenizer, "A text prompt")
    if images and tokenizer.bos_token and tokenizer.bos_token in text:
        # As in Meta's "<|image|><|begin_of_text|>...".
        options = options._replace(add_special_tokens=False)
    token_ids = tokenizer.encode_prompt(name, text, options)
    return truncated(Prompt(text, token_ids, images), options.truncation, tokenizer)


def _refuse_other_keys(prompt: Mapping[str, object], known: tuple[str, ...]) -> None:
    others = {key: value for key, value in prompt.items() if key not in known}
    checks.other_arguments("A prompt", others, {}, known)


def _read_media(media: object) -> tuple[object, ...]:
    if media is None:
        return ()
    if not isinstance(media, Mapping):
        raise checks.invalid("multi_modal_data", '{"image": one image or a list}', media)
    if others := [kind for kind in media if kind != "image"]:
        raise UnsupportedArgumentError(
            f"multi_modal_data has {others[0]!r}, but only 'image' is supported. Leave it out."
        )
    images: Any = media.get("image")
    if isinstance(images, list | tuple) or getattr(images, "ndim", None) == 4:
        return tuple(images)
    return () if images is None else (images,)


def _read_token_ids(given: object) -> list[int]:
    token_ids = checks.items("prompt_token_ids", given, "a list of token ids")
    if set(map(type, token_ids)) <= {int}:  # the usual case, without a Python call a token
        return token_ids
    return [checks.integer("Each of prompt_token_ids", token_id) for token_id in token_ids]
