"""How to choose a request's tokens and when to stop. Names and defaults are vLLM's."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, fields
from enum import Enum

from stateline.config import checks
from stateline.config.checks import Fixed
from stateline.config.structured_outputs import StructuredOutputsParams
from stateline.errors import InvalidArgumentError

WHOLE_VOCABULARY = -1  # as `logprobs` or `prompt_logprobs`
MAX_LOGPROB_TOKEN_IDS = 256
MAX_BAD_WORDS = 128
MAX_BAD_WORD_CHARACTERS = 256
MAX_BAD_WORD_TOKENS = 32

_LARGEST_FACTOR = 1e6  # logits are multiplied or divided by these in float32
_GREEDY_BELOW = 1e-5
_INT32_MAX = 2**31 - 1
_FIXED = {
    "guided_decoding": Fixed((None,), "structured_outputs has taken its place"),
    "best_of": Fixed((None, 1), "all n sequences are returned"),
    "extra_args": Fixed((None, {}), "there are no sampling plug-ins"),
    "flat_logprobs": Fixed((False,), "log-probabilities are a list of dicts"),
    "logits_processors": Fixed((None, []), "there are no sampling plug-ins"),
    "prompt_logprob_start": Fixed((None,), "the whole prompt is scored"),
    "prompt_logprob_token_ids": Fixed((None,), "logprob_token_ids scores only the output"),
    "repetition_detection": Fixed((None,), "repetition doesn't end a sequence"),
    "routed_experts_prompt_start": Fixed((0,), "the experts' routes aren't returned"),
    "skip_clone": Fixed((False, True), "it takes True or False"),
    "skip_reading_prefix_cache": Fixed((None, False), "a new cache_salt makes a prompt start cold"),
    "stream_interval": Fixed((None, 1), "tokens are sent as they come"),
    "trace_decode_token_ids": Fixed((None,), "output follows no trace"),
    "watermarking": Fixed((None, False), "output has no watermark"),
    "spaces_between_special_tokens": Fixed((True,), "text is spaced as the tokenizer decodes it"),
    "truncate_prompt_tokens": Fixed((None,), "it has moved to tokenization_kwargs"),
}


class RequestOutputKind(Enum):
    """What each result of `AsyncLLM.generate` holds."""

    CUMULATIVE = 0  # everything so far
    DELTA = 1  # what is new since the last result
    FINAL_ONLY = 2  # everything, in one result at the end


@dataclass(init=False)
class SamplingParams:
    """A request's settings for sampling, stopping and logprobs.

    Values are validated here and again when a request is made, so attributes may be changed.
    """

    n: int
    temperature: float  # 0: greedy
    top_p: float
    top_k: int  # 0 or -1: off
    min_p: float
    seed: int | None
    max_tokens: int | None  # None: up to the model's length
    min_tokens: int
    stop: list[str]
    stop_token_ids: list[int]
    ignore_eos: bool
    presence_penalty: float
    frequency_penalty: float
    repetition_penalty: float
    logit_bias: dict[int, float] | None
    allowed_token_ids: list[int] | None
    bad_words: list[str]
    bad_words_token_ids: list[list[int]]  # the frontend fills these in
    logprobs: int | None
    prompt_logprobs: int | None
    logprob_token_ids: list[int] | None  # reported in place of the likeliest tokens
    thinking_token_budget: int | None  # after this many tokens, a think block is closed
    detokenize: bool
    skip_special_tokens: bool
    include_stop_str_in_output: bool
    structured_outputs: StructuredOutputsParams | None
    output_kind: RequestOutputKind

    def __init__(
        self,
        n: int = 1,
        *,
        temperature: float = 1.0,
        top_p: float = 1.0,
        top_k: int = 0,
        min_p: float = 0.0,
        seed: int | None = None,
        max_tokens: int | None = 16,
        min_tokens: int = 0,
        stop: str | Iterable[str] | None = None,
        stop_token_ids: Iterable[int] | None = None,
        ignore_eos: bool = False,
        presence_penalty: float = 0.0,
        frequency_penalty: float = 0.0,
        repetition_penalty: float = 1.0,
        logit_bias: Mapping[int, float] | None = None,
        allowed_token_ids: Iterable[int] | None = None,
        bad_words: Iterable[str] | None = None,
        bad_words_token_ids: Iterable[list[int]] = (),
        logprobs: int | None = None,
        prompt_logprobs: int | None = None,
        logprob_token_ids: Iterable[int] | None = None,
        thinking_token_budget: int | None = None,
        detokenize: bool = True,
        skip_special_tokens: bool = True,
        include_stop_str_in_output: bool = False,
        structured_outputs: StructuredOutputsParams | None = None,
        output_kind: RequestOutputKind = RequestOutputKind.CUMULATIVE,
        **others: object,
    ) -> None:
        checks.other_arguments("SamplingParams", others, _FIXED, [f.name for f in fields(self)])
        self.n = checks.integer("n", n, 1)
        temperature = checks.number("temperature", temperature, 0, _LARGEST_FACTOR)
        self.temperature = 0.0 if temperature < _GREEDY_BELOW else temperature
        self.top_p = checks.number("top_p", top_p, 0, 1, exclude_low=True)
        self.top_k = checks.integer("top_k", top_k, -1, _INT32_MAX)
        self.min_p = checks.number("min_p", min_p, 0, 1)
        seed = checks.optional_integer("seed", seed)
        self.seed = None if seed == -1 else seed  # vLLM's other spelling of "no seed"
        self.max_tokens = checks.optional_integer("max_tokens", max_tokens, 1)
        self.min_tokens = checks.integer("min_tokens", min_tokens, 0, _INT32_MAX)
        self.stop = _stop_strings(stop)
        self.stop_token_ids = _token_ids("stop_token_ids", stop_token_ids)
        self.ignore_eos = checks.flag("ignore_eos", ignore_eos)
        self.presence_penalty = checks.number("presence_penalty", presence_penalty, -2, 2)
        self.frequency_penalty = checks.number("frequency_penalty", frequency_penalty, -2, 2)
        self.repetition_penalty = checks.number(
            "repetition_penalty", repetition_penalty, 1 / _LARGEST_FACTOR, _LARGEST_FACTOR
        )
        self.logit_bias = _logit_bias(logit_bias)
        self.allowed_token_ids = _token_ids("allowed_token_ids", allowed_token_ids) or None
        if allowed_token_ids is not None and not self.allowed_token_ids:
            raise checks.invalid("allowed_token_ids", "None, or at least one token id", [])
        self.bad_words = _bad_words(bad_words)
        self.bad_words_token_ids = list(bad_words_token_ids)
        self.logprobs = checks.optional_integer("logprobs", logprobs, WHOLE_VOCABULARY)
        self.prompt_logprobs = checks.optional_integer(
            "prompt_logprobs", prompt_logprobs, WHOLE_VOCABULARY
        )
        self.logprob_token_ids = _token_ids("logprob_token_ids", logprob_token_ids) or None
        if self.logprob_token_ids:
            count = len(self.logprob_token_ids)
            checks.integer("The number of logprob_token_ids", count, high=MAX_LOGPROB_TOKEN_IDS)
            self.logprobs = self.logprobs or 0
        budget = checks.optional_integer("thinking_token_budget", thinking_token_budget, -1)
        self.thinking_token_budget = None if budget == -1 else budget
        self.detokenize = checks.flag("detokenize", detokenize)
        self.skip_special_tokens = checks.flag("skip_special_tokens", skip_special_tokens)
        self.include_stop_str_in_output = checks.flag(
            "include_stop_str_in_output", include_stop_str_in_output
        )
        if not isinstance(structured_outputs, StructuredOutputsParams | None):
            raise checks.invalid(
                "structured_outputs", "a StructuredOutputsParams", structured_outputs
            )
        self.structured_outputs = structured_outputs
        if not isinstance(output_kind, RequestOutputKind):
            raise checks.invalid("output_kind", "a RequestOutputKind", output_kind)
        self.output_kind = output_kind

        if self.max_tokens is not None and self.min_tokens > self.max_tokens:
            raise InvalidArgumentError(
                f"min_tokens ({self.min_tokens}) is more than max_tokens ({self.max_tokens}). "
                "Raise max_tokens."
            )
        if self.stop and not self.detokenize:
            raise InvalidArgumentError(
                "stop strings are matched in text, which detokenize=False turns off. "
                "Use stop_token_ids, or leave detokenize on."
            )

    @property
    def is_constrained(self) -> bool:
        """Whether sampling needs a bitmask, for a grammar or a thinking budget."""
        return self.structured_outputs is not None or self.thinking_token_budget is not None

    def clone(self) -> "SamplingParams":
        """Return an independent copy, checked afresh. A misspelt attribute is refused."""
        return SamplingParams(**vars(self))


def _stop_strings(stop: object) -> list[str]:
    if stop is None:
        return []
    strings = [stop] if isinstance(stop, str) else checks.items("stop", stop, "a string or a list")
    return [checks.valid_unicode("Each of stop", checks.text("Each of stop", it)) for it in strings]


def _bad_words(words: object) -> list[str]:
    listed = [] if words is None else checks.items("bad_words", words, "a list of strings")
    checks.integer("The number of bad_words", len(listed), high=MAX_BAD_WORDS)
    for word in listed:
        checks.valid_unicode("Each of bad_words", checks.text("Each of bad_words", word))
        checks.integer("The length of each of bad_words", len(word), high=MAX_BAD_WORD_CHARACTERS)
    return listed


def _token_ids(name: str, token_ids: object) -> list[int]:
    if token_ids is None:
        return []
    listed = checks.items(name, token_ids, "a list of token ids")
    return [checks.integer(f"Each of {name}", token_id, 0) for token_id in listed]


def _logit_bias(biases: object) -> dict[int, float] | None:
    if biases is None:
        return None
    if not isinstance(biases, Mapping):
        raise checks.invalid("logit_bias", "a dict from token id to bias", biases)
    checked = {}
    for key, bias in biases.items():
        if isinstance(key, str) and key.isdecimal() and len(key) < 20:  # JSON's keys are strings
            key = int(key)
        token_id = checks.integer("Each key of logit_bias", key, 0)
        checked[token_id] = checks.number(f"logit_bias[{token_id}]", bias, -100, 100)
    return checked or None
