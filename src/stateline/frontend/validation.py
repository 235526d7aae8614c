"""Validates prompts and sampling parameters against a model's limits."""

from collections.abc import Collection, Iterable
from dataclasses import replace

from stateline.config import checks
from stateline.errors import InvalidArgumentError
from stateline.frontend.lengths import too_long
from stateline.frontend.tokenization.tokenizer import Tokenizer, require_tokenizer
from stateline.grammar.lark import as_lark
from stateline.protocol.worker_messages import ModelFacts
from stateline.sampling_params import MAX_BAD_WORD_TOKENS, WHOLE_VOCABULARY, SamplingParams


def check_params(
    params: object, count: int, facts: ModelFacts, tokenizer: Tokenizer | None
) -> list[SamplingParams]:
    """Return the parameters of `count` prompts, as copies that the caller can no longer change."""
    if isinstance(params, SamplingParams):
        return [_checked_copy(params, facts.vocab_size, tokenizer)] * count
    listed = checks.items("sampling_params", params, "a SamplingParams or a list of them")
    if len(listed) != count:
        raise InvalidArgumentError(
            f"There are {count} prompts and {len(listed)} sampling_params. "
            "Pass one SamplingParams, or one for each prompt."
        )
    return [_checked_copy(each, facts.vocab_size, tokenizer) for each in listed]


def check_priorities(priority: object, count: int) -> list[int]:
    """Return the priorities of `count` prompts, given none, one, or one for each."""
    listed = list(priority) if isinstance(priority, Iterable) else [priority] * count
    if len(listed) != count:
        raise InvalidArgumentError(
            f"There are {count} prompts and {len(listed)} priorities. Pass one, or one for each."
        )
    return [
        0 if it is None else checks.integer("priority", it, -(2**63), 2**63 - 1) for it in listed
    ]


def check_not_empty(name: str, token_ids: list[int]) -> None:
    if not token_ids:
        raise InvalidArgumentError(f"{name} is empty. Give it at least one token.")


def check_prompt(
    name: str, token_ids: list[int], facts: ModelFacts, image_token_id: int | None = None
) -> None:
    """Refuse a prompt that is empty, too long, or has an id outside the vocabulary.

    The image token is exempt: it has an embedding, but can't be sampled.
    """
    check_not_empty(name, token_ids)
    check_length(name, len(token_ids), facts)
    text = token_ids if image_token_id is None else set(token_ids) - {image_token_id}
    check_in_vocabulary(name, text, facts.vocab_size)


def check_length(name: str, tokens: int, facts: ModelFacts) -> None:
    if facts.max_model_len is not None and tokens >= facts.max_model_len:
        raise too_long(
            facts.max_model_len,
            f"{name} has {tokens} tokens, which leaves no room for output within "
            f"max_model_len ({facts.max_model_len})",
            "Shorten it, or raise max_model_len",
            (tokens, facts.max_model_len - 1),
        )


def check_context_length(
    prompt_tokens: int, max_tokens: int | None, max_model_len: int | None
) -> None:
    """Refuse a request whose prompt and output can't both fit. Any output is at least one token."""
    output_tokens = max_tokens or 1
    if max_model_len is not None and prompt_tokens + output_tokens > max_model_len:
        finding = f"The request has {prompt_tokens} in its prompt and asks for {output_tokens} more"
        raise too_long(max_model_len, finding, "Lower one of them")


def _checked_copy(given: object, vocab_size: int, tokenizer: Tokenizer | None) -> SamplingParams:
    if not isinstance(given, SamplingParams):
        raise checks.invalid("Each of sampling_params", "a stateline.SamplingParams", given)
    params = given.clone()
    if params.stop:
        require_tokenizer(tokenizer, "A stop string")
    if structured := params.structured_outputs:
        require_tokenizer(tokenizer, "Structured output")
        if structured.grammar:
            params.structured_outputs = replace(structured, grammar=as_lark(structured.grammar))
    check_in_vocabulary("stop_token_ids", params.stop_token_ids, vocab_size)
    check_in_vocabulary("logprob_token_ids", params.logprob_token_ids or (), vocab_size)
    check_in_vocabulary("logit_bias", params.logit_bias or (), vocab_size)
    check_in_vocabulary("allowed_token_ids", params.allowed_token_ids or (), vocab_size)
    params.bad_words_token_ids = _encode_bad_words(params.bad_words, vocab_size, tokenizer)
    banned = {word[0] for word in params.bad_words_token_ids if len(word) == 1}
    if params.allowed_token_ids and banned.issuperset(params.allowed_token_ids):
        raise InvalidArgumentError("bad_words bans all of allowed_token_ids. Allow another token.")
    params.logprobs = _logprob_count("logprobs", params.logprobs, vocab_size)
    params.prompt_logprobs = _logprob_count("prompt_logprobs", params.prompt_logprobs, vocab_size)
    return params


def _encode_bad_words(
    words: list[str], vocab_size: int, tokenizer: Tokenizer | None
) -> list[list[int]]:
    """Return each word's tokens, as it is spelt at the start of a text, and after a space."""
    spellings = []
    for word in words:
        encode = require_tokenizer(tokenizer, "bad_words").encode
        for text in (word,) if word.isspace() else (word.lstrip(), f" {word.lstrip()}"):
            token_ids = encode(text, add_special_tokens=False)
            name = f"The number of tokens in {text!r}, one of bad_words,"
            checks.integer(name, len(token_ids), 1, MAX_BAD_WORD_TOKENS)
            if max(token_ids) < vocab_size:  # or else the model can't write it
                spellings.append(token_ids)
    return spellings


def check_in_vocabulary(name: str, token_ids: Collection[int], vocab_size: int) -> None:
    for token_id in (min(token_ids, default=0), max(token_ids, default=0)):
        if not 0 <= token_id < vocab_size:
            raise InvalidArgumentError(
                f"{name} has the token id {token_id}, which is outside the model's vocabulary. "
                f"Use ids from 0 to {vocab_size - 1}."
            )


def _logprob_count(name: str, count: int | None, vocab_size: int) -> int | None:
    if count == WHOLE_VOCABULARY:
        return vocab_size
    if count is not None and count > vocab_size:
        raise checks.invalid(name, f"at most the vocabulary's size, {vocab_size}", count)
    return count
