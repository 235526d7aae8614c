"""Parses the forms that a prompt may take (text, token ids, a dict), and tokenises them."""

from collections.abc import Mapping
from numbers import Integral
from typing import Any, NamedTuple

from stateline.config import checks
from stateline.config.checks import Fixed
from stateline.config.structured_outputs import ThinkBlock
from stateline.errors import InvalidArgumentError, UnsupportedArgumentError
from stateline.frontend.lengths import Truncation
from stateline.frontend.tokenization.tokenizer import EncodeOptions, Tokenizer, require_tokenizer
from stateline.protocol.worker_messages import EncoderInput

PromptArgument = str | list[int] | Mapping[str, Any]

_FORMS = 'a string, a list of token ids, {"prompt": text} or {"prompt_token_ids": ids}'
_KEYS = ("prompt", "prompt_token_ids", "multi_modal_data", "cache_salt")
_ENCODER_DECODER_KEYS = ("encoder_prompt", "decoder_prompt", "cache_salt")
_FIXED_KEYS = {
    "mm_processor_kwargs": Fixed((None, {}), "images' sizes are set when the engine starts"),
    "multi_modal_uuids": Fixed((None, {}), "images are told apart by their content"),
}


class Prompt(NamedTuple):
    """A tokenised prompt, with its images and its hints for the prefix cache."""

    text: str | None
    token_ids: list[int]
    images: tuple[object, ...] = ()  # as given: they are decoded once they have been counted
    encoder_prompt: "Prompt | None" = None  # if set, the other fields are the decoder's
    encoder_inputs: tuple[EncoderInput, ...] = ()  # the preprocessor fills these in
    cache_salt: str | None = None  # only prompts with the same salt share cached prefixes
    boundaries: tuple[int, ...] = ()  # where later prompts will likely diverge, for state snapshots
    first_scored: int = 1  # prompt logprobs start here, so what is before can be a cache hit
    opens_message: bool = False  # the output begins a chat message, rather than continuing text
    think_block: ThinkBlock | None = None  # set if a reasoning parser will read the output


def tokenize_prompts(
    prompts: object,
    tokenizer: Tokenizer | None,
    *,
    add_special_tokens: bool = True,
    truncation: Truncation | None = None,
) -> list[Prompt]:
    """Parse and tokenise one prompt, or a list of them, as `LLM.generate` takes them."""
    if isinstance(prompts, str | Mapping):
        prompts = [prompts]
    listed = checks.items("prompts", prompts, f"{_FORMS}, or a list of them")
    if listed and isinstance(listed[0], Integral):
        listed = [listed]
    options = EncodeOptions(add_special_tokens, truncation)
    parsed, encoded = [], 0
    for index, given in enumerate(listed):
        prompt = _parse_prompt(prompt_name(index, len(listed)), given, tokenizer, options)
        if isinstance(given, Mapping) and (salt := given.get("cache_salt")) is not None:
            prompt = prompt._replace(cache_salt=checks.text("cache_salt", salt))
        parsed.append(prompt)
        encoded += 0 if prompt.text is None else len(prompt.token_ids)
        if tokenizer and encoded > (most := tokenizer.limits.batch_tokens):
            raise InvalidArgumentError(
                f"The prompts' texts have over {most:,} tokens in all. Send fewer at a time."
            )
    return parsed


def read_tokenization_kwargs(
    given: object, max_model_len: int | None, *, add_special_tokens: bool = True
) -> EncodeOptions:
    """Read vLLM's `tokenization_kwargs`. Truncating to -1 leaves room for one token of output."""
    options = {} if given is None else checks.mapping("tokenization_kwargs", given)
    options = {key: value for key, value in options.items() if value is not None}
    known = ("add_special_tokens", "truncate_prompt_tokens", "truncation_side")
    checks.other_arguments("tokenization_kwargs", options, {}, known)
    adds = checks.flag("add_special_tokens", options.get("add_special_tokens", add_special_tokens))
    side = options.get("truncation_side", "left")
    checks.one_of("truncation_side", side, ("left", "right"))
    kept = checks.optional_integer(
        "truncate_prompt_tokens", options.get("truncate_prompt_tokens"), -1
    )
    if kept == 0:
        raise checks.invalid("truncate_prompt_tokens", "-1 or at least 1", kept)
    if kept == -1:
        kept = max_model_len and max_model_len - 1
    return EncodeOptions(adds, Truncation(kept, side) if kept else None)


def prompt_name(index: int, count: int) -> str:
    """Return how an error's message names one of `count` prompts."""
    return "The prompt" if count == 1 else f"Prompt {index}"


def truncated(prompt: Prompt, truncation: Truncation | None, tokenizer: Tokenizer | None) -> Prompt:
    """Return the prompt cut to `truncation`, with its text decoded from the tokens that remain."""
    if truncation is None or len(prompt.token_ids) <= truncation.tokens:
        return prompt
    kept, side = truncation
    token_ids = prompt.token_ids[-kept:] if side == "left" else prompt.token_ids[:kept]
    text = None
    if prompt.text is not None and tokenizer:
        text = tokenizer.backend.decode(token_ids, skip_special_tokens=False)
    # Cut on the right, a chat has lost the opening of its answer.
    opens_message = prompt.opens_message and side == "left"
    return prompt._replace(
        text=text, token_ids=token_ids, boundaries=(), opens_message=opens_message
    )


def _parse_prompt(
    name: str, prompt: object, tokenizer: Tokenizer | None, options: EncodeOptions
) -> Prompt:
    """Parse a plain prompt, or an encoder-decoder's pair of them."""
    if not isinstance(prompt, Mapping) or "encoder_prompt" not in prompt:
        return _parse_plain_prompt(name, prompt, tokenizer, options)
    checks.other_arguments("A prompt", prompt, _FIXED_KEYS, _ENCODER_DECODER_KEYS)
    options = options._replace(add_special_tokens=True)
    encoder = _parse_plain_prompt(name, prompt["encoder_prompt"], tokenizer, options)
    if (decoder := prompt.get("decoder_prompt")) is None:
        return Prompt(None, [], encoder_prompt=encoder)
    # The tokenizer would end the text with an EOS, and it is to be continued.
    options = EncodeOptions(add_special_tokens=False)
    parsed = _parse_plain_prompt(f"{name}'s decoder_prompt", decoder, tokenizer, options)
    return parsed._replace(encoder_prompt=encoder)


def _parse_plain_prompt(
    name: str, prompt: object, tokenizer: Tokenizer | None, options: EncodeOptions
) -> Prompt:
    if isinstance(prompt, str):
        prompt = {"prompt": prompt}
    elif isinstance(prompt, list):
        prompt = {"prompt_token_ids": prompt}
    if not isinstance(prompt, Mapping):
        raise checks.invalid("A prompt", _FORMS, prompt)
    checks.other_arguments("A prompt", prompt, _FIXED_KEYS, _KEYS)

    images = _parse_media(prompt.get("multi_modal_data"))
    text = prompt.get("prompt")
    if text is not None and not isinstance(text, str):
        raise checks.invalid("prompt", "a string", text)
    if prompt.get("prompt_token_ids") is not None:
        token_ids = _parse_token_ids(prompt["prompt_token_ids"])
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


def _parse_media(media: object) -> tuple[object, ...]:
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


def _parse_token_ids(given: object) -> list[int]:
    token_ids = checks.items("prompt_token_ids", given, "a list of token ids")
    if set(map(type, token_ids)) <= {int}:  # the usual case, without a Python call a token
        return token_ids
    return [checks.integer("Each of prompt_token_ids", token_id) for token_id in token_ids]
