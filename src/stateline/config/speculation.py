"""Checks `speculative_config`."""

from collections.abc import Mapping
from dataclasses import replace

from stateline.config import checks
from stateline.config.engine import MOST_DRAFTS, SpeculativeConfig
from stateline.console import logger
from stateline.errors import InvalidArgumentError, UnsupportedArgumentError

# As in vLLM, a family's name means the same as "mtp".
_DRAFT_HEAD_METHODS = ("mtp", "qwen3_next_mtp", "qwen3_5_mtp", "nemotron_h_mtp")
# They choose how vLLM runs a draft, which changes no answer.
_KERNEL_KEYS = {
    "attention_backend",
    "disable_padded_drafter_batch",
    "draft_load_config",
    "draft_sample_method",
    "draft_tensor_parallel_size",
    "enforce_eager",
    "moe_backend",
    "use_local_argmax_reduction",
}


def check_speculation(name: str, value: object) -> SpeculativeConfig:
    if not isinstance(value, Mapping):
        raise checks.invalid(name, 'a dict such as {"method": "ngram", ...}', value)
    given = {key: entry for key, entry in value.items() if entry is not None}
    if given.get("model") in ("ngram", "[ngram]"):  # vLLM's older spelling
        given["method"] = "ngram"
        del given["model"]
    method = given.pop("method", "draft_model" if "model" in given else None)
    if method in _DRAFT_HEAD_METHODS:
        given.setdefault("num_speculative_tokens", 1)
    elif method not in ("ngram", "draft_model"):
        raise UnsupportedArgumentError(
            f"{name}'s method {method!r} isn't supported. Use 'mtp', 'ngram' or 'draft_model'."
        )
    drafts = checks.integer("num_speculative_tokens", given.pop("num_speculative_tokens", None), 1)
    if drafts > MOST_DRAFTS:
        raise InvalidArgumentError(
            f"num_speculative_tokens={drafts} is more than the {MOST_DRAFTS} drafts that a "
            "recurrent state's ring can take back. Lower it."
        )
    if method == "ngram":  # as in vLLM, each length defaults to the other, and both to 5
        low = given.pop("prompt_lookup_min", given.get("prompt_lookup_max", 5))
        longest = checks.integer("prompt_lookup_max", given.pop("prompt_lookup_max", low), 1, 32)
        shortest = checks.integer("prompt_lookup_min", low, 1, longest)
        config = SpeculativeConfig(drafts, shortest_ngram=shortest, longest_ngram=longest)
    elif method in _DRAFT_HEAD_METHODS:
        config = SpeculativeConfig(drafts, draft_head=True)
    else:
        model = checks.name_or_path("The draft's model", given.pop("model", None))
        revision = checks.text("revision", given.pop("revision")) if "revision" in given else None
        config = SpeculativeConfig(drafts, model, revision)
    adaptive = checks.flag("adaptive", given.pop("adaptive", True))
    for key in sorted(given.keys() & _KERNEL_KEYS):
        del given[key]
        logger.warning("%s's %s has no effect: the draft runs as its target does.", name, key)
    checks.other_arguments(f"{name} with method {method!r}", given, {})
    return replace(config, adaptive=adaptive)
